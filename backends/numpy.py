"""NumPy arrays and scalars."""

from typing import Any

import numpy as np

from jaxbridge import Backend
from jaxbridge._backends.subclasses import own_arithmetic


def _wrap_pointer(
    pointer: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: np.dtype,
    device: int,
    owner: Any,
) -> np.ndarray:
    # Unlike numpy.from_dlpack, this takes bfloat16 and float8 on every NumPy version.
    return np.ndarray(shape, dtype, owner, 0, strides)


def _refuse(cls: type) -> str | None:
    if issubclass(cls, np.ma.MaskedArray):
        return "its mask would be dropped. Pass x.filled(value), or x.data and x.mask separately."
    # JAX's own subclass only remembers a dtype.
    if cls.__module__.startswith("jax."):
        return None
    is_scalar = issubclass(cls, np.generic)
    base = next(c for c in cls.__mro__ if c.__module__ in ("numpy", "ml_dtypes")) if is_scalar else np.ndarray
    return own_arithmetic(cls, base, "Pass its plain values, as from numpy.asarray")


BACKEND = Backend(
    name="numpy",
    array_types=(np.ndarray, np.generic),
    wrap_pointer=_wrap_pointer,
    refuse=_refuse,
)
