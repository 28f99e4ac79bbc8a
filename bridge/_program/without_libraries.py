"""This module compiles a program again, with ordinary operations in place of the libraries that cannot be saved."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.lax import dot_general_p

from jaxbridge._jax.internals.rules import Rule, Rules
from jaxbridge._program import runtime_calls, small_linalg
from jaxbridge._program.compilation import WITHOUT_YNNPACK, Variant
from jaxbridge._program.small_linalg import LIMITS, Function, Product, SizedRule, SizeLimits

_ANY = 1 << 62


def variants(on_gpu: bool) -> Iterator[Variant]:
    """Yield the ways to compile, from the quickest to run to the surest to need no library."""
    if on_gpu:
        # XLA writes a large product as a Triton kernel, unless that lacks the dtype or cuBLAS is quicker.
        yield Variant(_WITH_TRITON.lower, {"xla_gpu_cublas_fallback": False})
    yield Variant(_PLAIN.lower, {} if on_gpu else WITHOUT_YNNPACK)


def _unlimited(platform: str) -> SizeLimits:
    return LIMITS[platform]._replace(
        multiplications=_ANY, rows=_ANY, reflectors=_ANY, elements=_ANY, many_step_elements=_ANY
    )


def _product(keeps_large: bool, platform: str, lhs: ShapedArray, rhs: ShapedArray, **params: Any) -> Function | None:
    product = Product(lhs, rhs, params["dimension_numbers"])
    if keeps_large and product.multiplications > LIMITS[platform].multiplications and not product.has_vector:
        return None
    result, _ = dot_general_p.abstract_eval(lhs, rhs, **params)
    is_narrow = any(each.dtype.name not in small_linalg.PRODUCT_DTYPES for each in (lhs, rhs, result))
    if is_narrow and small_linalg.is_sum_of_terms(lhs, rhs, result, **params):
        return functools.partial(_widened_product, result.dtype, params["dimension_numbers"])
    return small_linalg.RULES[dot_general_p](_unlimited(platform), platform, lhs, rhs, **params)


def _widened_product(dtype: np.dtype, dimension_numbers: lax.DotDimensionNumbers, lhs: Array, rhs: Array) -> Array:
    """Multiply in at least 32 bits. Integers that are cut at the end wrap as they would have in each step."""
    wide = dtype if dtype.itemsize >= 4 else np.dtype("int32" if np.can_cast(dtype, "int32") else "float32")
    return lax.dot_general(lhs.astype(wide), rhs.astype(wide), dimension_numbers).astype(dtype)


def _rules(keeps_large: bool) -> Rules:
    def apply(rule: SizedRule, platform: str, *operands: ShapedArray, **params: object) -> Function | None:
        return rule(_unlimited(platform), platform, *operands, **params)

    rules: dict[Primitive, Rule] = {key: functools.partial(apply, rule) for key, rule in small_linalg.RULES.items()}
    rules[dot_general_p] = functools.partial(_product, keeps_large)
    rules |= runtime_calls.rules(gamma_on=("cpu", "cuda"), longest_sort=_ANY)
    return Rules(outside_loops=rules, in_loops=rules)


_WITH_TRITON, _PLAIN = _rules(keeps_large=True), _rules(keeps_large=False)
