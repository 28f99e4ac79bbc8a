"""copyto: filling an array from a range of any other."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxbridge import _core
from jaxbridge._base import dtypes
from jaxbridge._base.backend import HOST, announce_write, call_hook
from jaxbridge._base.errors import BridgeTypeError, BridgeValueError, error_context
from jaxbridge._base.leaf_types import kind_of
from jaxbridge._core import Buffer
from jaxbridge._cuda.gpus import STAGING
from jaxbridge._program import gradients
from jaxbridge._program.arguments import read_array
from jaxbridge._runtime import allocators, failures, pending, startup
from jaxbridge._transfer import copying, hook_copy, sharded
from jaxbridge._transfer.copying import BufferRef
from jaxbridge._transfer.jax_arrays import UNRESOLVED, readable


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
        destination = writable(dst)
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
        failures.attempt("copyto", lambda: fill(destination, src, source, start))


def _copy_with_gradient(dst: object, src: object, offset: int) -> bool:
    """Has their library do it, if it follows the gradient of either."""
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


def writable(dst: object) -> BufferRef:
    place = read_array(dst)
    if place is None:
        raise BridgeTypeError("a JAX array cannot be changed. Use asarray to make a new one.")
    buffer = place.buffer
    if buffer.is_resolved:
        raise BridgeValueError(f"{UNRESOLVED}. Pass a plain array.")
    if buffer.readonly or dtypes.is_numpy_scalar(dst):
        raise BridgeValueError("it is read-only. Pass a writable array.")
    if buffer.is_broadcast():
        raise BridgeValueError("it is broadcast, so its elements share memory. Pass an array of its own.")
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


def fill(destination: BufferRef, src: Any, source: BufferRef | None, start: int) -> None:
    """`source` is what `read_array` gives for `src`."""
    buffer = destination.buffer
    if source is not None and source.buffer.is_staged:
        is_direct = (
            buffer.device == HOST
            and buffer.c_contiguous
            and not buffer.is_staged
            and buffer.dtype == source.buffer.dtype
        )
        allocator = allocators.pinned_allocator(source.backend, for_gpu=buffer.device != HOST)
        host_side = buffer if is_direct else allocators.host_buffer(buffer.shape, source.buffer.dtype, allocator)
        hook_copy.receive([hook_copy.Request("copyto: argument src", source, host_side, start)])
        if is_direct:
            return
        parts = [(0, BufferRef(host_side, source.backend))]
        start = 0
    else:
        parts = list(_jax_parts(src, start, buffer.size)) if source is None else [(0, source)]
    if buffer.is_staged and len(parts) == 1:
        hook_copy.send("copyto", destination, parts[0][1], start - parts[0][0])
    elif buffer.is_staged or any(_core.overlaps(buffer, part.buffer) for _, part in parts):
        bounce = BufferRef(_temporary(buffer), STAGING)
        _copy_parts(bounce, parts, start)
        if buffer.is_staged:
            hook_copy.send("copyto", destination, bounce, is_private=True)
        else:
            copying.copy(destination, bounce)
    else:
        _copy_parts(destination, parts, start)


def _copy_parts(destination: BufferRef, parts: list[tuple[int, BufferRef]], start: int) -> None:
    """Each part is a run of the source, with the index of its first element."""
    stop = start + destination.buffer.size
    for first, part in parts:
        low, high = max(first, start), min(first + part.buffer.size, stop)
        copying.copy_range(destination, low - start, part, low - first, high - low)


def _jax_parts(array: jax.Array, start: int, count: int) -> Iterator[tuple[int, BufferRef]]:
    """The shards that hold a range, if each is a run of the elements. Otherwise the whole, gathered."""
    shards = {0: array}
    if sharded.is_spread(array) and array.sharding.shard_shape(array.shape)[1:] == array.shape[1:]:
        row = math.prod(array.shape[1:])
        shards = {(s.index[0].start or 0) * row if s.index else 0: s.data for s in array.addressable_shards}
    for first, shard in shards.items():
        if first < start + count and start < first + shard.size:
            yield first, readable(shard)


def _temporary(like: Buffer) -> Buffer:
    if like.device == HOST:
        return allocators.host_buffer(like.shape, like.dtype, None)
    return allocators.scratch(like.shape, like.dtype, like.device, STAGING)
