"""`copyto` fills an array from a range of any other."""

import math
import operator
from typing import Any

import numpy as np

from jaxbridge._base import dtypes
from jaxbridge._base.backend import announce_write, call_hook
from jaxbridge._base.errors import BridgeTypeError, BridgeValueError, error_context
from jaxbridge._base.leaf_types import kind_of
from jaxbridge._jax import failures, pending, startup
from jaxbridge._program import gradients
from jaxbridge._program.arguments import read_array
from jaxbridge._replay.destinations import check_writable
from jaxbridge._transfer import conversion, sharded
from jaxbridge._transfer.copying import BufferRef


def copyto(dst: object, src: Any, *, offset: int = 0) -> None:
    """Fill `dst` from `src`'s elements in C order, beginning at `offset`. Only that range is read.

    The two may be of any libraries, devices, shapes and strides, and must have the same dtype. On a GPU the
    copy behaves like a kernel on the current stream. Host memory is free to use when this returns.
    A gradient is kept within its own library, and an array that requires one is refused for another.
    """
    startup.start()
    pending.raise_failures()
    if _copy_with_gradient(dst, src, offset):
        return
    with error_context("copyto: argument dst"):
        destination = read_destination(dst)
        check_writable(dst, destination.buffer)
    with error_context("copyto: argument src"):
        source = read_array(src)
        if source is None:
            sharded.require_local(src)
        shape, dtype = (src.shape, src.dtype) if source is None else (source.buffer.shape, source.buffer.dtype)
        _check_dtype(dtype, destination.buffer.dtype)
        if source is not None and source.backend is not destination.backend:
            gradients.refuse_leaving(src, destination.backend.name)
    start = _checked_offset(offset, destination.buffer.size, math.prod(shape))
    with error_context("copyto: argument dst"):
        announce_write(destination.backend, dst)
    if destination.buffer.size:
        failures.attempt("copyto", lambda: conversion.fill(destination, src, source, start))


def _copy_with_gradient(dst: object, src: object, offset: int) -> bool:
    """Let the arrays' library copy, if it follows the gradient of either."""
    with error_context("copyto: argument dst"):
        backend = kind_of(type(dst)).backend
    with error_context("copyto: argument src"):
        if backend is None or backend.gradients is None or kind_of(type(src)).backend is not backend:
            return False
        if not gradients.ask(backend, "tracks", [dst, src]):
            return False
        wanted, given = call_hook(backend, "intercept", [dst, src])
        if wanted is None or given is None:
            return False
        _check_dtype(given[1], wanted[1])
    start = _checked_offset(offset, math.prod(wanted[0]), math.prod(given[0]))
    with error_context("copyto: argument dst"):
        if cause := gradients.ask(backend, "copy_into", dst, src, start):
            raise BridgeValueError(cause)
    return True


def _check_dtype(dtype: Any, wanted: np.dtype) -> None:
    if not dtypes.is_numeric(dtype) or dtypes.native(dtype) != dtypes.native(wanted):
        raise BridgeTypeError(f"its dtype is {dtype}, and dst's is {wanted}. Cast it first.")


def read_destination(dst: object) -> BufferRef:
    place = read_array(dst)
    if place is None:
        raise BridgeTypeError("a JAX array cannot be changed. Use asarray to make a new one.")
    return place


def _checked_offset(offset: int, count: int, available: int) -> int:
    try:
        start = operator.index(offset)
    except TypeError:
        raise BridgeTypeError(f"copyto: offset={offset!r} is not an integer. Pass a count of elements.") from None
    if not 0 <= start <= available - count:
        raise BridgeValueError(
            f"copyto: dst takes {count} elements from offset {start}, but src has elements 0 to {available}. "
            "Change the offset or the size of dst."
        )
    return start
