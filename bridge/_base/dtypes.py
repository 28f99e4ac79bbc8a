"""The dtypes that JAX computes with, their DLPack codes, and dtypes and shapes as users write them."""

import operator
import re
from typing import Any

import numpy as np

from jaxbridge._base.errors import BridgeTypeError

NO_DLPACK_CODE = -1

# DLDataTypeCode in https://github.com/dmlc/dlpack/blob/main/include/dlpack/dlpack.h
_DLPACK_CODES = {
    **dict.fromkeys(["int8", "int16", "int32", "int64"], 0),
    **dict.fromkeys(["uint8", "uint16", "uint32", "uint64"], 1),
    **dict.fromkeys(["float16", "float32", "float64"], 2),
    "bfloat16": 4,
    "complex64": 5,
    "complex128": 5,
    "bool": 6,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}

NAMES = tuple(_DLPACK_CODES)
"""These dtypes cross DLPack."""


def named(name: str) -> np.dtype:
    if hasattr(np, name):
        return np.dtype(name)
    # This import can take longer than all the rest of loading a saved plan.
    import ml_dtypes

    dtype: np.dtype = np.dtype(getattr(ml_dtypes, name))
    return dtype


def from_dlpack_type(code: int, bits: int) -> np.dtype | None:
    candidates = (named(name) for name, own in _DLPACK_CODES.items() if own == code)
    return next((dtype for dtype in candidates if 8 * dtype.itemsize == bits), None)


def dlpack_code(dtype: np.dtype) -> int:
    """Return the DLPack type code of an input's dtype, or raise for one that JAX cannot compute with."""
    if is_packed(dtype):
        return NO_DLPACK_CODE
    if dtype.name not in _DLPACK_CODES:
        raise BridgeTypeError(
            f"JAX cannot compute with an array of dtype {dtype}. Convert it to a boolean, integer, "
            "floating or complex dtype with .astype(), or pass its numeric fields separately."
        )
    return _DLPACK_CODES[dtype.name]


def crosses_dlpack(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.name in _DLPACK_CODES


def is_packed(dtype: Any) -> bool:
    """Return whether only JAX's transfers can carry it, as for int4, which XLA packs and NumPy does not."""
    return isinstance(dtype, np.dtype) and dtype.type.__module__ == "ml_dtypes" and not crosses_dlpack(dtype)


def names_part_of_a_byte(dtype: object) -> bool:
    """Return whether a dtype of any library is an integer of fewer than eight bits."""
    return re.search(r"\bu?int[1-7]$", str(dtype)) is not None


def is_numeric(dtype: Any) -> bool:
    """Return False for the dtypes that only JAX understands, which are PRNG keys and float0."""
    return crosses_dlpack(dtype) or is_packed(dtype)


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else np.dtype(dtype.type)


def is_numpy_scalar(value: object) -> bool:
    return isinstance(value, np.generic)


def as_dtype(dtype: Any) -> np.dtype:
    try:
        # Torch's dtypes have NumPy's names, and NumPy takes None for float64.
        dtype = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
        converted: np.dtype = np.dtype("None" if dtype is None else dtype)
    except (TypeError, ValueError) as error:
        raise BridgeTypeError(f"{dtype!r} is not a dtype. Pass one such as numpy.float32.") from error
    return converted


def as_shape(shape: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError as error:
        raise BridgeTypeError(f"{shape!r} is not a shape. Pass an integer or a tuple of them.") from error


def is_wide(dtype: Any) -> bool:
    return dtype.name in _NARROWED


def is_wide_integer(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iu" and dtype.itemsize == 8


def narrowed(dtype: Any) -> Any:
    return np.dtype(_NARROWED[dtype.name]) if is_wide(dtype) else dtype
