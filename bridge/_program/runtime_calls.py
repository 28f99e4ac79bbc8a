"""Rules that keep gamma functions, `top_k` and unstable sorts out of jaxlib's and XLA's runtimes."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxbridge._jax.internals.rules import Rule, Usual


def rules(gamma_on: Collection[str], longest_sort: int) -> dict[Primitive, Rule]:
    """Return rules for the gamma functions on these platforms, and for the CPU's sorts up to this size."""

    # Since JAX 0.12 these are custom calls: https://github.com/jax-ml/jax/blob/main/jax/_src/lax/special.py
    def gamma(platform: str, x: ShapedArray) -> Usual | None:
        return Usual.FOR_EXPORT if platform in gamma_on else None

    def is_short(platform: str, x: ShapedArray) -> bool:
        return platform == "cpu" and 0 < x.size <= longest_sort

    # A median sorts one array, in which the order of equal elements does not matter.
    def sort(platform: str, x: ShapedArray, *others: ShapedArray, **params: Any) -> Callable[..., object] | None:
        if params["is_stable"] or others or not is_short(platform, x):
            return None
        return functools.partial(lax.sort_p.bind, **params | {"is_stable": True})

    # For other dtypes XLA makes a sort of it already.
    def top_k(platform: str, x: ShapedArray, **params: Any) -> Callable[..., object] | None:
        if x.dtype != np.float32 or not is_short(platform, x):
            return None
        return functools.partial(_top_k, k=params["k"], axis=params["axis"])

    return {lax.lgamma_p: gamma, lax.digamma_p: gamma, lax.sort_p: sort, lax.top_k_p: top_k}


def _top_k(x: Array, k: int, axis: int) -> list[Array]:
    """XLA orders floats by sign and bits, so that -NaN < -inf and -0 < 0, and takes the first of equals first.

    https://github.com/openxla/xla/blob/main/xla/backends/cpu/runtime/topk_lib.h
    """
    bits = lax.bitcast_convert_type(x, np.int32)
    keys = lax.select(bits < 0, bits & np.iinfo(np.int32).max, ~bits)
    _, *ordered = lax.sort((keys, x, lax.broadcasted_iota(np.int32, x.shape, axis)), axis)
    return [lax.slice_in_dim(each, 0, k, axis=axis) for each in ordered]
