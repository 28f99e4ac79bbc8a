"""Choosing the products, factorisations and solves that are lowered to ordinary operations.

A library call can neither be fused with its neighbours on a GPU nor be part of a CPU kernel. The ordinary form rounds
differently, so only types and sizes choose it, and every route runs the same executable.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.lax import conv_general_dilated_p, dot_general_p, dynamic_slice_p, gather_p, linalg, slice_p
from jax.stages import Lowered, Traced

from jaxbridge._jax import plain_linalg
from jaxbridge._jax.internals.rules import Rule, Rules, geqrf_p
from jaxbridge._program import runtime_calls

Function = Callable[..., object]
SizedRule = Callable[..., Function | None]
"""It takes the limits, and then what a `Rule` does."""
Axes = tuple[Sequence[int], Sequence[int]]


class SizeLimits(NamedTuple):
    """The largest operations that become ordinary ones. Counts include the batch."""

    multiplications: int
    """In a product. On the CPU, also in all of a program's medium ones together."""
    rows: int
    """In a Cholesky or LU factorisation, or a triangular matrix."""
    reflectors: int
    """In a QR factorisation, which has one for each row or column, whichever are fewer."""
    elements: int
    """In an operand of a factorisation or a solve."""
    many_step_elements: int
    """The same for a QR factorisation, and for more steps than are unrolled. Each step goes over them all."""
    unrolled: int
    """Steps that are taken with no loop. A loop compiles sooner, but a GPU's dispatch launches it turn by turn."""


LIMITS = {
    "cuda": SizeLimits(1 << 18, rows=32, reflectors=24, elements=1 << 15, many_step_elements=1 << 12, unrolled=16),
    # XLA's compiler for the CPU can take many minutes over the steps that suit a GPU, so none are unrolled.
    "cpu": SizeLimits(6_000_000, rows=12, reflectors=0, elements=1 << 12, many_step_elements=1 << 12, unrolled=1),
}
# The most elements in an array of a small program, and in one that it reduces.
_SMALL_ARRAY, _SMALL_REDUCTION = 1 << 17, 1 << 15
# YNNPACK takes reductions from this size on. It saves as much on this many terms as replay does on an operation.
_LONG_REDUCTION, _TERMS_PER_OPERATION = 4096, 100
# On the CPU, XLA splits a longer sum itself, but first stores all its terms.
_CPU_GROUP = 32
# A product with more multiplications is computed in blocks of as many terms as the CPU's registers hold.
_BLOCKED_PRODUCT, _BLOCK_TERMS = 1 << 15, 16
# A product with more multiplications is of medium size. In a loop it counts so many times more.
_SMALL_PRODUCT, _TURNS = 1 << 16, 9
# On a GPU, XLA gives each result of a sum up to a warp, unless the number of terms is below 32 and does not divide it.
_WARP, _FUSABLE_THREADS = 32, 8192
# With more multiplications, by a vector and by a matrix, a product is quicker on the whole GPU than in a fused kernel.
_GPU_VECTOR_PRODUCT, _GPU_MATRIX_PRODUCT = 1 << 15, 1 << 17
# Above this many elements, XLA's own top_k is quicker than a replayed sort.
_LONGEST_SORT = 256

_LAPACK_DTYPES = ("float32", "float64", "complex64", "complex128")
PRODUCT_DTYPES = ("bfloat16", "float16", "int32", "int64", "uint32", "uint64", *_LAPACK_DTYPES)


def lower(traced: Traced, is_part: bool = False) -> Lowered:
    """Lower as `traced.lower()` does, but with small linear algebra as ordinary operations.

    A part of a batch is fused whole, so it needs them outside loops too.
    """
    if is_part:
        return _FOR_PARTS.lower(traced)
    return (_FOR_SMALL_PROGRAMS if is_small_on_cpu(traced.jaxpr.jaxpr) else _FOR_LARGE_PROGRAMS).lower(traced)


def is_small(jaxpr: Jaxpr) -> bool:
    """Return whether no operation is large enough to gain from the whole GPU."""
    if any(product.needs_whole_gpu for body in _bodies(jaxpr) for product in _products(body)):
        return False
    return all(map(_is_small_operation, equations(jaxpr))) and not _medium_products(jaxpr)


def has_blocked_product(jaxpr: Jaxpr) -> bool:
    return any(product.is_blocked for product in _products(jaxpr))


def _medium_products(jaxpr: Jaxpr) -> int:
    """Count the multiplications of the products of two matrices that are not small."""
    return sum(product.multiplications for product in _products(jaxpr) if product.is_medium)


def _products(jaxpr: Jaxpr) -> "Iterator[Product]":
    return (_product_of(each) for each in equations(jaxpr) if each.primitive is dot_general_p)


def _product_of(equation: JaxprEqn) -> "Product":
    return Product(equation.invars[0].aval, equation.invars[1].aval, equation.params["dimension_numbers"])


def is_small_on_cpu(jaxpr: Jaxpr) -> bool:
    """Return whether it is small but for a few products, and YNNPACK would not be quicker at its loops' long sums."""
    bodies = _bodies(jaxpr)
    # Replay saves its time once in a call, while YNNPACK's threads gain at every turn of a loop.
    work = _medium_products(jaxpr) + _TURNS * sum(map(_medium_products, bodies))
    if work > LIMITS["cpu"].multiplications or not all(map(_is_small_operation, equations(jaxpr))):
        return False
    repeated = [equation for body in bodies for equation in equations(body)]
    terms = sum(size for size in map(_reduced, repeated) if size >= _LONG_REDUCTION)
    return terms <= _TERMS_PER_OPERATION * len(repeated)


def has_loop(jaxpr: Jaxpr) -> bool:
    return bool(_loops(jaxpr))


def _loops(jaxpr: Jaxpr) -> list[JaxprEqn]:
    # Lineax's primitive does not show its solver's loop.
    return [each for each in equations(jaxpr) if each.primitive.name in ("scan", "while", "linear_solve")]


def _bodies(jaxpr: Jaxpr) -> list[Jaxpr]:
    return [body for loop in _loops(jaxpr) for body in jaxprs_in_params(loop.params)]


def _reduced(equation: JaxprEqn) -> int:
    """Return how many elements it reduces. XLA makes a reduction of the product of two vectors."""
    is_inner_product = equation.primitive is dot_general_p and size_of(equation.outvars[0]) == 1
    return (
        max(map(size_of, equation.invars)) if is_inner_product or equation.primitive.name.startswith("reduce_") else 0
    )


def size_of(value: Any) -> int:
    return math.prod(getattr(value.aval, "shape", ()))


def _is_small_operation(equation: JaxprEqn) -> bool:
    def fit(values: Sequence[Any], limit: int) -> bool:
        return all(size_of(value) <= limit for value in values)

    if equation.primitive is dot_general_p:
        product = _product_of(equation)
        if product.is_medium:
            return all(getattr(each.aval, "dtype", None) in ("float32", "float64") for each in equation.invars)
        return product.multiplications <= _SMALL_ARRAY
    if equation.primitive.name.startswith("reduce"):
        return fit(equation.invars, _SMALL_REDUCTION)
    if any(True for _ in jaxprs_in_params(equation.params)):
        # Its body is judged instead, so that a loop may stack any number of small results.
        return True
    # Operands count too, since a library's own primitive, such as Lineax's solve, shows nothing of its work.
    operands = [] if equation.primitive in (slice_p, dynamic_slice_p, gather_p) else equation.invars
    return equation.primitive is not conv_general_dilated_p and fit([*operands, *equation.outvars], _SMALL_ARRAY)


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of a program and, once each, those of the programs inside it."""
    seen, waiting = set[Jaxpr](), [jaxpr]
    while waiting:
        for equation in waiting.pop().eqns:
            yield equation
            waiting += (inner := set(jaxprs_in_params(equation.params)) - seen)
            seen |= inner


class Product:
    """A `dot_general`, seen as the product of two stacks of matrices."""

    def __init__(self, lhs: Any, rhs: Any, dimension_numbers: tuple[Axes, Axes]) -> None:
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
        lhs_free = [axis for axis in range(lhs.ndim) if axis not in (*lhs_summed, *lhs_batch)]
        rhs_free = [axis for axis in range(rhs.ndim) if axis not in (*rhs_summed, *rhs_batch)]
        self._lhs_order, self._rhs_order = (*lhs_batch, *lhs_free, *lhs_summed), (*rhs_batch, *rhs_summed, *rhs_free)
        batch, rows, terms = (math.prod(lhs.shape[axis] for axis in axes) for axes in (lhs_batch, lhs_free, lhs_summed))
        columns = math.prod(rhs.shape[axis] for axis in rhs_free)
        self._lhs_shape, self._rhs_shape = (batch, rows, terms), (batch, terms, columns)
        self.multiplications = batch * rows * terms * columns
        self.results, self.terms = batch * rows * columns, terms
        self.has_vector = batch == 1 and 1 in (rows, columns)
        self.is_blocked = self.multiplications > _BLOCKED_PRODUCT and not self.has_vector
        self.is_medium = self.multiplications > _SMALL_PRODUCT and not self.has_vector
        self.needs_whole_gpu = self.multiplications > (_GPU_VECTOR_PRODUCT if self.has_vector else _GPU_MATRIX_PRODUCT)

    def compute(
        self, result: ShapedArray, matmul: Callable[..., jax.Array], lhs: jax.Array, rhs: jax.Array
    ) -> jax.Array:
        lhs, rhs = (
            jax.lax.reshape(lhs, self._lhs_shape, self._lhs_order),
            jax.lax.reshape(rhs, self._rhs_shape, self._rhs_order),
        )
        return matmul(lhs, rhs, dtype=result.dtype).reshape(result.shape)


def _product(limits: SizeLimits, platform: str, lhs: ShapedArray, rhs: ShapedArray, **params: Any) -> Function | None:
    product, (result, _) = (
        Product(lhs, rhs, params["dimension_numbers"]),
        dot_general_p.abstract_eval(lhs, rhs, **params),
    )
    if (
        not is_sum_of_terms(lhs, rhs, result, **params)
        or any(each.dtype.name not in PRODUCT_DTYPES for each in (lhs, rhs, result))
        or not 0 < product.multiplications <= limits.multiplications
        # For these XLA writes a kernel of its own, and a faster one.
        or (platform == "cpu" and product.has_vector and result.dtype.kind != "c")
    ):
        return None
    if platform != "cpu":
        matmul = functools.partial(plain_linalg.matmul, group=_gpu_group(product), unroll=product.terms)
    elif product.is_blocked:
        matmul = functools.partial(plain_linalg.blocked_matmul, group=_BLOCK_TERMS)
    else:
        matmul = functools.partial(plain_linalg.matmul, group=_CPU_GROUP, unroll=1)
    return functools.partial(product.compute, result, matmul)


def is_sum_of_terms(lhs: ShapedArray, rhs: ShapedArray, result: ShapedArray, **params: Any) -> bool:
    """Return whether a product may be computed in its result's kind of number, by any method and in any order."""
    if isinstance(params["precision"], jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return False
    # XLA drops fractions and imaginary parts only from the finished sum.
    keeps_kind = all(np.can_cast(each.dtype, result.dtype, "same_kind") for each in (lhs, rhs))
    return keeps_kind and params.get("reduction_order") is None


def _gpu_group(product: Product) -> int:
    """Return how many terms to add at a time, so that a product with many results has one thread for each."""
    if product.needs_whole_gpu or product.results * min(product.terms, _WARP) <= _FUSABLE_THREADS:
        return product.terms
    return next(size for size in range(_WARP - 1, 0, -2) if (product.terms % size or size) not in (2, 4, 8, 16))


def _by_rows(
    function: Function, limits: SizeLimits, platform: str, a: ShapedArray, *others: ShapedArray, **params: Any
) -> Function | None:
    rows = a.shape[-2]
    most = limits.elements if rows - 1 <= limits.unrolled else limits.many_step_elements
    if rows > limits.rows or not _are_small(most, a, *others):
        return None
    return _batched(functools.partial(function, unroll=_unroll(rows - 1, limits.unrolled), **params), a.ndim - 2)


def _by_reflectors(
    function: Function, limits: SizeLimits, platform: str, a: ShapedArray, *others: ShapedArray, **params: Any
) -> Function | None:
    reflectors = min(a.shape[-2:])
    if reflectors > limits.reflectors or not _are_small(limits.many_step_elements, a, *others):
        return None
    # A reflection takes several kernels.
    return _batched(functools.partial(function, unroll=_unroll(reflectors, limits.unrolled // 2), **params), a.ndim - 2)


def _unroll(steps: int, most: int) -> int:
    """Return how many steps each turn of the loop takes."""
    return max(most if steps <= most else most // 2, 1)


def _are_small(most: int, *operands: ShapedArray) -> bool:
    return all(0 < each.size <= most and each.dtype.name in _LAPACK_DTYPES for each in operands)


def _permutation(limits: SizeLimits, platform: str, pivots: ShapedArray, *, permutation_size: int) -> Function | None:
    if pivots.shape[-1] > limits.rows or not 0 < pivots.size <= limits.elements:
        return None
    function = functools.partial(plain_linalg.lu_pivots_to_permutation, permutation_size=permutation_size)
    return _batched(function, pivots.ndim - 1)


def _batched(function: Function, rank: int) -> Function:
    return _batched(jax.vmap(function), rank - 1) if rank else function


RULES: dict[Primitive, SizedRule] = {
    dot_general_p: _product,
    linalg.cholesky_p: functools.partial(_by_rows, plain_linalg.cholesky),
    linalg.lu_p: functools.partial(_by_rows, plain_linalg.lu),
    linalg.lu_pivots_to_permutation_p: _permutation,
    linalg.triangular_solve_p: functools.partial(_by_rows, plain_linalg.triangular_solve),
    geqrf_p: functools.partial(_by_reflectors, plain_linalg.geqrf),
    linalg.ormqr_p: functools.partial(_by_reflectors, plain_linalg.ormqr),
    linalg.householder_product_p: functools.partial(_by_reflectors, plain_linalg.householder_product),
}


def _rules_on(*platforms: str) -> dict[Primitive, Rule]:
    def apply(rule: SizedRule, platform: str, *operands: ShapedArray, **params: object) -> Function | None:
        return rule(LIMITS[platform], platform, *operands, **params) if platform in platforms else None

    own: dict[Primitive, Rule] = {primitive: functools.partial(apply, rule) for primitive, rule in RULES.items()}
    return own | runtime_calls.rules(set(platforms) - {"cpu"}, _LONGEST_SORT if "cpu" in platforms else 0)


_FOR_SMALL_PROGRAMS = Rules(outside_loops=_rules_on("cpu"), in_loops=_rules_on("cpu", "cuda"))
_FOR_LARGE_PROGRAMS = Rules(outside_loops={}, in_loops=_rules_on("cuda"))
_FOR_PARTS = Rules(outside_loops=_rules_on("cpu", "cuda"), in_loops=_rules_on("cpu", "cuda"))
