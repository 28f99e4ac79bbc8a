"""Rules that keep gamma functions and unstable sorts out of jaxlib's and XLA's runtimes."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxbridge._jax.internals.rules import Rule, Usual


def rules(gamma_on: Collection[str], longest_sort: int) -> dict[Primitive, Rule]:
    """Return rules for the gamma functions on these platforms, and for the CPU's sorts up to this size."""

    # Since JAX 0.12 these are custom calls: https://github.com/jax-ml/jax/blob/main/jax/_src/lax/special.py
    def gamma(platform: str, x: ShapedArray) -> Usual | None:
        return Usual.FOR_EXPORT if platform in gamma_on else None

    # A median sorts one array, in which the order of equal elements does not matter.
    def sort(platform: str, x: ShapedArray, *others: ShapedArray, **params: Any) -> Callable[..., object] | None:
        if platform != "cpu" or params["is_stable"] or others or not 0 < x.size <= longest_sort:
            return None
        return functools.partial(lax.sort_p.bind, **params | {"is_stable": True})

    return {lax.lgamma_p: gamma, lax.digamma_p: gamma, lax.sort_p: sort}
