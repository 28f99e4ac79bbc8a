"""The NumPy arrays and numbers that a function meets while it is traced: at that trace's precision, and copied.

JAX remembers each array's conversion by identity alone, so the first precision would hold for every later trace, in
plain JAX too. It also keeps views, which a later compilation of the same trace would read again.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import jax
import numpy as np

from jaxbridge._base import dtypes
from jaxbridge._jax.internals import overrides

Copies = dict[tuple[Any, ...], tuple[Callable[[], object], Any]]
"""By address and layout: a weak reference to the array that owns the memory, and the constant that was made of it."""

_state = threading.local()


class _Copy(np.ndarray):
    """Memory that only traces refer to."""


@contextmanager
def copying(earlier: Copies) -> Iterator[Copies]:
    """Gives the copies that are made. An array among `earlier` keeps the values that it had then."""
    previous, made = getattr(_state, "copies", None), Copies()
    _state.copies = earlier, made
    try:
        with _in_place():
            yield made
    finally:
        _state.copies = previous
        for key in [key for key, (owner, _) in made.items() if owner() is None]:
            del made[key]


@overrides.once
def _in_place() -> overrides.Overrides:
    dtypes = import_module("jax._src.dtypes")
    return overrides.Overrides(
        overrides.current_mode,
        [
            overrides.of_function(dtypes, "canonicalize_value", _canonical_value),
            overrides.of_function(dtypes, "_maybe_canonicalize_explicit_dtype", _requested_dtype),
        ],
    )


def has_wide_integers() -> bool:
    """Not where the function has turned x64 on for itself."""
    mode = overrides.current_mode()
    return mode is not None and mode.has_wide_integers and not jax.config.jax_enable_x64


def _requested_dtype(original: Callable[..., np.dtype], dtype: np.dtype, *args: object) -> np.dtype:
    if dtypes.is_wide_integer(dtype) and has_wide_integers():
        return dtype
    with overrides.suspended():
        return original(dtype, *args)


def _canonical_value(original: Callable[[object], object], value: object) -> object:
    if isinstance(value, np.ndarray):
        is_plain = dtypes.is_numeric(value.dtype) and value.dtype.isnative and not np.ma.isMaskedArray(value)
        return _constant(value) if is_plain else original(value)
    if not (isinstance(value, int | np.integer) and has_wide_integers()):
        return original(value)
    if type(value) is int and 1 << 63 <= value < 1 << 64:
        return import_module("jax._src.literals").TypedInt(value, np.dtype(np.uint64))
    with jax.enable_x64(True):
        return original(value)


def _constant(array: np.ndarray) -> object:
    typed, owner = import_module("jax._src.literals").TypedNdArray, array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if type(owner) is _Copy and type(array) is typed:
        return array
    aval = jax.typeof(array if type(array) is typed else np.asarray(array))
    key = array.ctypes.data, array.strides, array.dtype, aval
    earlier, made = getattr(_state, "copies", None) or (Copies(), Copies())
    if key in earlier and earlier[key][0]() is owner:
        return earlier[key][1]
    # JAX stores a constant once if it is the same object each time, but a function may refill an array between uses.
    if not (key in made and made[key][0]() is owner and _holds(made[key][1], array)):
        made[key] = weakref.ref(owner), typed(_copy_as(np.asarray(array), aval.dtype), aval=aval)
    return made[key][1]


def _without_broadcast(array: np.ndarray) -> np.ndarray:
    return array[(*(slice(None) if step else slice(1) for step in array.strides), ...)]


def _copy_as(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    values = _without_broadcast(array)
    copy = _Copy(values.shape, dtype)
    np.copyto(copy, values, casting="unsafe")
    return np.broadcast_to(copy, array.shape)


def _holds(copy: np.ndarray, array: np.ndarray) -> bool:
    """Whether a new copy would have the same bits."""
    old, new = (_without_broadcast(np.asarray(each)) for each in (copy, array))
    bits = np.dtype(f"u{min(old.itemsize, 8)}")
    return np.array_equal(np.ascontiguousarray(old).view(bits), np.ascontiguousarray(new, old.dtype).view(bits))
