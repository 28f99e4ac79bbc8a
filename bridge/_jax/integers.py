"""Tracing with the integers of x64 and everything else as it is without: the floats, and the random numbers.

JAX has no such mode, so its dtype rules are overridden while one of our traces runs.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike, DTypeLike

from jaxbridge._base.dtypes import is_wide_integer, narrowed
from jaxbridge._jax import constants, mixed_integers
from jaxbridge._jax.internals import overrides

_Function = Callable[..., Any]
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


class InexactError(Exception):
    """The function asks for something that 64-bit integers cannot give exactly."""


@contextmanager
def widened() -> Iterator[None]:
    try:
        overrides = _in_place()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InexactError(f"jaxbridge does not know the internals of JAX {jax.__version__} ({error})") from error
    with overrides:
        yield


@overrides.once
def _in_place() -> overrides.Overrides:
    dtypes, core = import_module("jax._src.dtypes"), import_module("jax._src.core")
    random, of = sys.modules[jax.random.randint.__module__], overrides.of_function
    avals = core.pytype_aval_mappings
    return overrides.Overrides(
        constants.has_wide_integers,
        [
            of(dtypes, "_canonicalize_dtype", _canonical_dtype),
            of(dtypes, "default_int_dtype", _as_with_x64),
            of(dtypes, "default_uint_dtype", _as_with_x64),
            overrides.Override(avals[int], _type_of_int, [functools.partial(avals.__setitem__, int)]),
            of(dtypes, "to_inexact_dtype", _as_for_narrow),
            of(dtypes, "to_floating_dtype", _as_for_narrow),
            of(dtypes, "lattice_result_type", _promoted),
            of(import_module("jax._src.numpy.util"), "promote_dtypes_inexact", _promoted_to_floats),
            of(random.prng, "random_bits", _random_bits),
            of(random, "_randint", _random_integers),
            of(random.prng, "random_seed", _seeded),
            of(import_module("jax._src.pjit"), "_get_fastpath_data", _no_fast_path),
            overrides.of_method(core.Primitive, "bind", _bind),
            *mixed_integers.control_flow(),
        ],
    )


def _as_with_x64(original: Callable[[], np.dtype]) -> np.dtype:
    with jax.enable_x64(True):
        return original()


def _as_for_narrow(original: Callable[[DTypeLike], np.dtype], dtype: DTypeLike) -> np.dtype:
    return original(narrowed(np.dtype(dtype)) if is_wide_integer(np.dtype(dtype)) else dtype)


def _canonical_dtype(original: _Function, x64: bool, *args: object) -> object:
    wide = original(True, *args)
    return wide if is_wide_integer(wide) else original(x64, *args)


def _type_of_int(original: _Function, value: int) -> object:
    return jax.typeof(import_module("jax._src.dtypes").canonicalize_value(value))


def _no_fast_path(*unused: object, **also_unused: object) -> None:
    """JAX's compiled call path would cut a Python or NumPy integer to 32 bits."""


def _promoted(original: _Function, *args: object) -> tuple[object, bool]:
    dtype, is_weak = original(*args)
    if _kind(dtype) == "b" or not all(_kind(original(arg)[0]) in "biu" for arg in args):
        return dtype, is_weak
    with jax.enable_x64(True):
        dtype, is_weak = original(*args)
    if not jnp.issubdtype(dtype, np.integer):
        raise InexactError("it mixes uint64 with a signed integer, and no integer dtype holds both")
    # A Python number arrives in 32 bits.
    dtype = _INT64 if is_weak and dtype == _INT32 else dtype
    for arg in args:
        _require_room(_python_integer(arg), dtype)
    return dtype, is_weak


def _kind(dtype: object) -> str:
    return dtype.kind if isinstance(dtype, np.dtype) else "V"


def _promoted_to_floats(
    original: Callable[..., list[jax.Array]], *args: ArrayLike, **kwargs: object
) -> list[jax.Array]:
    try:
        return original(*args, **kwargs)
    except InexactError:
        return original(*(jnp.asarray(arg, np.float32) for arg in args), **kwargs)


def _random_bits(
    original: Callable[..., jax.Array], key: jax.Array, bit_width: int, *args: object, **kwargs: object
) -> jax.Array:
    return original(key, min(bit_width, 32), *args, **kwargs)


def _random_integers(
    original: Callable[..., jax.Array],
    key: jax.Array,
    minval: ArrayLike,
    maxval: ArrayLike,
    shape: Sequence[int],
    dtype: DTypeLike,
    *rest: object,
) -> jax.Array:
    """Those of the 32-bit call wherever it could be given the bounds, and 64-bit ones elsewhere."""
    if not is_wide_integer(np.dtype(dtype)):
        return original(key, minval, maxval, shape, dtype, *rest)
    bounds: list[jax.Array | np.ndarray] = []
    fits: bool | np.bool_ | np.ndarray | jax.Array = True
    for bound in (minval, maxval):
        # A NumPy array, so that what is known now is decided now.
        bound = bound if isinstance(bound, jax.Array) else np.asarray(bound)
        if is_wide_integer(bound.dtype):
            cut = bound.astype(narrowed(bound.dtype))
            bound, fits = cut, fits & (cut == bound)
        bounds.append(bound)
    narrow = original(key, *bounds, shape, narrowed(np.dtype(dtype)), *rest).astype(dtype)
    if not isinstance(fits, jax.Array) and np.all(fits):
        return narrow
    with jax.enable_x64(True):
        return jnp.where(fits, narrow, original(key, minval, maxval, shape, dtype, *rest))


def _seeded(original: Callable[..., jax.Array], seeds: ArrayLike, *args: object, **kwargs: object) -> jax.Array:
    if not isinstance(seeds, jax.Array):
        # The 32-bit call cuts such a constant too.
        constant = np.asarray(np.int64(seeds) if isinstance(seeds, int) else seeds)
        seeds = constant.astype(narrowed(constant.dtype))
    elif seeds.dtype == _INT64:
        # A negative int32 leaves the key's high word zero. A seed that needs 64 bits keeps them all.
        seeds = jnp.where(seeds == seeds.astype(_INT32), seeds & 0xFFFFFFFF, seeds)
    return original(seeds, *args, **kwargs)


def _bind(original: _Function, primitive: Primitive, /, *args: object, **params: Any) -> object:
    if primitive.name in ("pure_callback", "io_callback") and not isinstance(params["callback"], _HostCallback):
        params["callback"] = _HostCallback(params["callback"], tuple(aval.dtype for aval in params["result_avals"]))
    _check_constants(primitive, params, list(map(_python_integer, args)))
    return mixed_integers.bind(original, primitive, args, params)


@dataclass(frozen=True)
class _HostCallback:
    """It runs with x64 on, for its arguments' sake, where JAX would not narrow its results to the declared dtypes."""

    callback: _Function
    dtypes: tuple[np.dtype, ...]

    def __call__(self, *args: object) -> list[np.ndarray]:
        results = [np.asarray(result) for result in self.callback(*args)]
        for index, (result, dtype) in enumerate(zip(results, self.dtypes, strict=False)):
            if result.dtype != dtype and narrowed(result.dtype) == narrowed(dtype):
                results[index] = result.astype(dtype)
                if dtype.kind in "iu" and not np.array_equal(results[index], result):
                    raise OverflowError(f"The callback's result {index} does not fit {dtype}. Declare {result.dtype}.")
        return results


def _check_constants(primitive: Primitive, params: Mapping[str, Any], values: Sequence[int | None]) -> None:
    """Refuses a Python integer that needs 64 bits and meets a narrower array, to whose dtype JAX would cut it."""
    if all(value is None for value in values):
        return
    if primitive.name == "convert_element_type":
        _require_room(values[0], params["new_dtype"])
    for jaxpr in mixed_integers.inner_jaxprs(params) if primitive.name in ("jit", "cond") else ():
        known = dict(zip(jaxpr.invars[::-1], values[::-1], strict=False))
        for equation in jaxpr.eqns:
            operands = [None if isinstance(x, jax.extend.core.Literal) else known.get(x) for x in equation.invars]
            _check_constants(equation.primitive, equation.params, operands)


def _python_integer(value: object) -> int | None:
    """One beyond 32 bits, or an array that has just been made of one. jax.jit takes the others, and wraps them."""
    if isinstance(value, jax.core.Tracer):
        literal = getattr(value, "val", None)
        value = literal.val if isinstance(literal, jax.extend.core.Literal) else None
    if isinstance(value, jax.Array | np.ndarray) and value.shape == () and is_wide_integer(value.dtype):
        value = int(value) if getattr(value, "weak_type", False) else None
    return int(value) if isinstance(value, int) and not -(1 << 31) <= value < 1 << 31 else None


def _require_room(value: int | None, dtype: np.dtype) -> None:
    if value is not None and _kind(dtype) in "iu" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise InexactError(f"the constant {value} does not fit the {dtype} array that it meets")
