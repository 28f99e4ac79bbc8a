"""This module decides how an array gets from one place to another: by a view, a copy, JAX or a backend's hooks.

`asarray`, `copyto`, shards and a call's arguments and results all ask here. The modules beside it do the work.
"""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding

from jaxbridge import _core
from jaxbridge._base import dtypes
from jaxbridge._base.backend import HOST, Backend, as_target, check_dtype, is_jax, reaches
from jaxbridge._base.errors import UNRESOLVED, BridgeBufferError, BridgeTypeError, BridgeValueError
from jaxbridge._core import Buffer
from jaxbridge._cuda import gpus
from jaxbridge._cuda.gpus import STAGING
from jaxbridge._jax import devices, internals, jax_ops, xla_pool
from jaxbridge._jax.devices import DeviceOption
from jaxbridge._memory import allocators
from jaxbridge._transfer import copying, create, hook_copy, jax_arrays, protocols, sharded
from jaxbridge._transfer.copying import BufferRef


@dataclass(frozen=True)
class Transfer:
    mode: Literal["shared", "copied", "staged", "scalar"]
    reason: str


def convert(
    subject: str, x: Any, source: BufferRef | None, target: Backend, device: DeviceOption, copy: bool | None
) -> object:
    """Return `x` as an array of `target`. `source` is the memory of `x`, or None if that is a JAX array."""
    if source is None:
        if device is not None or not is_jax(target):
            sharded.require_local(x)
        here = devices.location_of(devices.first_local(x.sharding.device_set))
    else:
        here = source.buffer.device
    wanted = devices.resolve(device, None if here == HOST else here)
    if is_jax(target):
        if source is not None:
            device = wanted or devices.device_at(source.buffer.device)
            return into_jax(subject, x, source, make_single_device_sharding(device), copy)
        if wanted is None or devices.sole_device(x.sharding) == wanted:
            return jax_ops.copy(x, x.dtype) if copy else x
        return within_jax(x, make_single_device_sharding(wanted), copy)
    is_own = source is not None and source.backend is target
    # With no device named, a copy of a staged array is staged too.
    target = as_target(target, is_own and wanted is None and source is not None and source.buffer.is_staged)
    location = devices.nearest_location(target, here) if wanted is None else devices.location_of(wanted)
    location = check_target(target, location, x.dtype if source is None else dtypes.native(source.buffer.dtype))
    if source is None:
        return out_of_jax(subject, x, target, location, copy)
    stays = location == here and (not source.buffer.is_staged or wanted is None or target.needs_staging is True)
    if is_own and stays and not copy and not dtypes.is_numpy_scalar(x):
        return x
    return _between(subject, x, source, target, location, copy)


def check_target(target: Backend, location: int | None, dtype: Any) -> int:
    if location is None or not reaches(target, location):
        where = "that device" if location is None else devices.location_name(location)
        raise BridgeValueError(f"{target.name} arrays cannot live on {where}. Choose another device or library.")
    if not dtypes.is_numeric(dtype):
        raise BridgeTypeError(f"only JAX has dtype {dtype}. Convert a key with jax.random.key_data.")
    check_dtype(target, dtype)
    return location


def is_in_place(sharding: Sharding, destination: Sharding) -> bool:
    """Return whether a JAX array need not move. Between shardings over the same devices, JAX's own rules apply."""
    if len(sharding.device_set) == 1 and sharding.memory_kind != destination.memory_kind:
        return False
    return bool(sharding.device_set == destination.device_set)


def within_jax(x: jax.Array, destination: Sharding, copy: bool | None, dtype: np.dtype | None = None) -> Any:
    stays = is_in_place(x.sharding, destination)
    if copy is False and not stays:
        raise copy_refused(_elsewhere(destination))
    # A JAX array may be a view of foreign memory, and a compiled copy reads it on the stream that we order.
    can_compile_copy = sharded.is_spread(x) or devices.sole_device(x.sharding) is not None
    if (dtype is not None and dtype != x.dtype) or (copy and stays and can_compile_copy):
        x, copy = jax_ops.copy(x, x.dtype if dtype is None else dtype), None
    return sharded.move(x, destination, may_alias=not copy)


def transfer_into(destination: Sharding, location: int | None, dtype: Any) -> Transfer | None:
    """Return how foreign memory gets into JAX, or None if `why_not_viewable` must decide."""
    if {devices.location_of(device) for device in destination.device_set} != {location}:
        return Transfer("staged", _elsewhere(destination))
    if (count := len(destination.device_set)) > 1:
        return Transfer("copied", f"it is distributed over {count} devices")
    if devices.sole_device(destination) is None:
        return Transfer("copied", f"the sharding is in {destination.memory_kind} memory")
    return None if dtypes.crosses_dlpack(dtype) else Transfer("copied", f"XLA packs {dtype} more tightly")


def why_not_viewable(buffer: Buffer) -> str | None:
    """Return why XLA cannot use this memory as it is, or None if it can."""
    if buffer.is_staged:
        return "XLA cannot reach its memory"
    if buffer.is_resolved:
        return UNRESOLVED
    if buffer.is_shareable():
        return None
    if not buffer.dtype.isnative:
        return "its byte order is not the machine's"
    if not dtypes.crosses_dlpack(buffer.dtype):
        return f"XLA packs {buffer.dtype} more tightly"
    if not buffer.c_contiguous:
        return "it is not contiguous in C order"
    return f"its address is not a multiple of {buffer.alignment}"


def copy_refused(reason: str) -> BridgeBufferError:
    return BridgeBufferError(
        f"it must be copied because {reason}, but copy=False. Change that, or allow the copy with copy=None."
    )


def into_jax(
    subject: str,
    x: object,
    source: BufferRef,
    destination: Sharding | None,
    copy: bool | None,
    dtype: np.dtype | None = None,
) -> Any:
    """Return a JAX view if `copy` is False, and otherwise a copy. With no destination it is an uncommitted copy."""
    buffer, backend = source
    if copy is not False or destination is None or buffer.nbytes == 0:
        buffer, _ = hook_copy.fetched(subject, source, for_gpu=False)
        return jax_arrays.to_jax(
            x, buffer, backend, destination, dtypes.native(buffer.dtype) if dtype is None else dtype
        )
    transfer = transfer_into(destination, buffer.device, dtypes.native(buffer.dtype))
    if reason := why_not_viewable(buffer) if transfer is None else transfer.reason:
        raise copy_refused(reason)
    (device,) = destination.device_set
    if buffer.device == HOST:
        return internals.entry_points().view(buffer, device)
    with gpus.current_stream(backend, buffer.device) as (gpu, stream):
        # The view is made after the wait, so that JAX's transfer streams come after it too.
        gpu.xla_waits_for(stream)
        return internals.entry_points().view(
            buffer.with_owner(gpus.CrossStreamOwner(gpu, buffer, stream, None)), device
        )


def out_of_jax(
    subject: str, x: jax.Array, target: Backend, location: int, copy: bool | None = None, *, exclusive: bool = False
) -> object:
    """Return `x` in another library. `exclusive` says that nobody else has it, so the target may write to it."""
    if copy is not False:
        if copy and jax_ops.lies_at(x, location):
            x, exclusive = jax_ops.copy(x, x.dtype), True
        return jax_arrays.from_jax(subject, x, target, location, exclusive=exclusive)
    if not jax_ops.lies_at(x, location):
        raise copy_refused(f"DLPack cannot export it whole on {devices.location_name(location)}")
    array = _core.make_array(copying.exported(x, target, location).buffer, target)
    if array is NotImplemented:
        raise copy_refused(_declines(target))
    return array


def _between(subject: str, x: object, source: BufferRef, target: Backend, location: int, copy: bool | None) -> object:
    here = source.buffer.device
    reason: str | None = f"it is not on {devices.location_name(location)}"
    if here == location and not copy:
        if copy is None and protocols.may_be_immutable(source):
            source.buffer.readonly = True
        array, reason = share(source, target)
        if reason is None and (copy is False or not source.buffer.readonly or create.is_read_only(array, target)):
            return array
    if copy is False:
        raise copy_refused(str(reason))
    if source.buffer.is_staged:
        source = hook_copy.fetched(subject, source, for_gpu=location != HOST)
        if location == HOST and source.buffer.dtype.isnative:
            return create.make(subject, source.buffer, target)
    elif here != location and HOST not in (here, location):
        # XLA knows which GPUs reach each other.
        device = devices.cuda_device(location)
        private = jax_arrays.to_jax(x, source.buffer, source.backend, device, source.buffer.dtype)
        return jax_arrays.from_jax(subject, private, target, location, exclusive=True)
    return create.duplicate(subject, source, target, location)


def share(source: BufferRef, target: Backend) -> tuple[object, str | None]:
    """Return an array of `target` on the same memory, or why there cannot be one."""
    buffer, backend = source
    if buffer.is_staged:
        return None, "only its backend's hooks can reach its memory"
    if buffer.is_resolved:
        return None, UNRESOLVED
    if not buffer.dtype.isnative or any(step < 0 or step % buffer.dtype.itemsize for step in buffer.strides or ()):
        return None, "DLPack consumers cannot be relied on to take its strides or byte order"
    if buffer.device != HOST:
        with (
            gpus.current_stream(backend, buffer.device) as (gpu, producer),
            gpus.current_stream(target, buffer.device) as (_, consumer),
        ):
            gpu.order(producer.handle(), consumer.handle())
            buffer = buffer.with_owner(gpus.CrossStreamOwner(gpu, buffer, producer, consumer))
    array = _core.make_array(buffer, target)
    return array, _declines(target) if array is NotImplemented else None


def fill(destination: BufferRef, src: Any, source: BufferRef | None, start: int) -> None:
    """Copy elements into given memory, from `start` on. `source` is as in `convert`."""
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
        parts = list(jax_arrays.parts(src, start, buffer.size)) if source is None else [(0, source)]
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
    """Copy from parts of a source, each a run of its elements with the index of the first."""
    stop = start + destination.buffer.size
    for first, part in parts:
        low, high = max(first, start), min(first + part.buffer.size, stop)
        copying.copy_range(destination, low - start, part, low - first, high - low)


def _temporary(like: Buffer) -> Buffer:
    if like.device == HOST:
        return allocators.host_buffer(like.shape, like.dtype, None)
    return xla_pool.scratch(like.shape, like.dtype, like.device, STAGING)


def _elsewhere(destination: Sharding) -> str:
    if len(destination.device_set) == 1 and devices.sole_device(destination) is None:
        return f"it is not in {destination.memory_kind} memory on {devices.names(destination.device_set)}"
    return f"it is not on {devices.names(destination.device_set)}"


def _declines(target: Backend) -> str:
    return f"the {target.name} backend cannot make an array on given memory there"
