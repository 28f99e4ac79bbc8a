"""The NumPy arrays and numbers that a function meets while it is traced: at that trace's precision, and copied.

JAX remembers each array's conversion by identity alone, so the first precision would hold for every later trace, in
plain JAX too. It also keeps views, which a later compilation of the same trace would read again.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import numpy as np

from jaxbridge._base import dtypes
from jaxbridge._jax.internals import overrides, private

_state = threading.local()


class InexactError(Exception):
    """The function asks for something that the call's integers cannot give exactly."""


class _Copy(np.ndarray):
    """Only traces refer to the memory of such an array."""


@contextmanager
def copying() -> Iterator[None]:
    """Remember one trace's copies, by the address and layout of their originals."""
    previous, _state.copies = getattr(_state, "copies", None), {}
    try:
        yield
    finally:
        _state.copies = previous


def has_wide_integers() -> bool:
    """Return whether this thread traces with 64-bit integers and x64 off. A function may turn x64 on for itself."""
    mode = overrides.current_mode()
    return mode is not None and mode.has_wide_integers and not jax.config.jax_enable_x64


def refuse_truncation(value: object) -> None:
    """Raise for NumPy integers whose values JAX is about to cut to 32 bits, unless the user asked for that."""
    if not (isinstance(value, np.ndarray | np.integer) and dtypes.is_wide_integer(value.dtype) and value.size):
        return
    mode, dtype = overrides.current_mode(), jax.typeof(np.asarray(value)).dtype
    if mode is not None and not mode.may_truncate and dtype != value.dtype and not hasattr(value, "aval"):
        values = _without_broadcast(np.asarray(value))
        for extreme in (int(values.min()), int(values.max())):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise InexactError(f"the {value.dtype} constant {extreme} would be cut to {dtype}")


def converted(
    original: Callable[..., object],
    operand: object,
    new_dtype: np.dtype | None = None,
    weak_type: bool = False,
    *args: object,
    **kwargs: object,
) -> object:
    """Check a constant that JAX converts to a dtype of its own choice, which it does with NumPy."""
    if new_dtype is None:
        refuse_truncation(operand)
    elif weak_type and type(operand) is int and new_dtype == np.int32:
        refuse_truncation(np.asarray(operand))
    return original(operand, new_dtype, weak_type, *args, **kwargs)


def canonical_value(original: Callable[[object], object], value: object) -> object:
    refuse_truncation(value)
    if isinstance(value, np.ndarray):
        is_plain = dtypes.is_numeric(value.dtype) and value.dtype.isnative and not np.ma.isMaskedArray(value)
        return _constant(value) if is_plain else original(value)
    if not (isinstance(value, int | np.integer) and has_wide_integers()):
        return original(value)
    if type(value) is int and 1 << 63 <= value < 1 << 64:
        return private("literals", "TypedInt")(value, np.dtype(np.uint64))
    with jax.enable_x64(True):
        return original(value)


def _constant(array: np.ndarray) -> object:
    typed, owner = private("literals", "TypedNdArray"), array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if type(owner) is _Copy and type(array) is typed:
        return array
    aval = jax.typeof(array if type(array) is typed else np.asarray(array))
    key = array.ctypes.data, array.strides, array.dtype, aval
    made = {} if getattr(_state, "copies", None) is None else _state.copies
    # JAX stores a constant once if it is the same object each time, but a function may refill an array between uses.
    if not (key in made and _holds(made[key], array)):
        made[key] = typed(_copy_as(np.asarray(array), aval.dtype), aval=aval)
    return made[key]


def _without_broadcast(array: np.ndarray) -> np.ndarray:
    return array[(*(slice(None) if step else slice(1) for step in array.strides), ...)]


def _copy_as(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    values = _without_broadcast(array)
    copy = _Copy(values.shape, dtype)
    np.copyto(copy, values, casting="unsafe")
    return np.broadcast_to(copy, array.shape)


def _holds(copy: np.ndarray, array: np.ndarray) -> bool:
    """Return whether a new copy would have the same bits."""
    old, new = (_without_broadcast(np.asarray(each)) for each in (copy, array))
    bits = np.dtype(f"u{min(old.itemsize, 8)}")
    return np.array_equal(np.ascontiguousarray(old).view(bits), np.ascontiguousarray(new, old.dtype).view(bits))
