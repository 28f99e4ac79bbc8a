"""NVIDIA Warp arrays for jaxbridge. They are read through their own `__dlpack__`."""

from typing import Any

import numpy as np
import warp as wp

from jaxbridge import Backend

Shape = tuple[int, ...]


def wrap_pointer(
    pointer: int, shape: Shape, strides: Shape | None, dtype: np.dtype[Any], device: int, owner: Any
) -> Any:
    return wp.array(
        ptr=pointer,
        # Warp has no 0-d arrays.
        shape=shape or (1,),
        strides=strides,
        dtype=wp.dtype_from_numpy(dtype),
        device="cpu" if device < 0 else f"cuda:{device}",
        # Warp holds the deleter for as long as the array, and the deleter holds the owner.
        deleter=lambda address, size: owner,
    )


BACKEND = Backend(
    name="warp",
    array_types=(wp.array,),
    platforms=("cpu", "cuda"),
    wrap_pointer=wrap_pointer,
    supports_dtype=lambda dtype: dtype.isbuiltin == 1 and dtype.kind in "biuf",
)
