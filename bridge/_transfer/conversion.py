"""How one array gets to another library or device: by a view, by a copy, through JAX or through a backend's hooks."""

from typing import Any

import jax

from jaxbridge import _core
from jaxbridge._base import dtypes
from jaxbridge._base.backend import HOST, Backend, as_target, check_dtype, is_jax, reaches
from jaxbridge._base.errors import BridgeTypeError, BridgeValueError
from jaxbridge._cuda import gpus
from jaxbridge._jax import devices, internals
from jaxbridge._jax.devices import Device, DeviceOption
from jaxbridge._runtime import jax_ops
from jaxbridge._transfer import copying, create, hook_copy, jax_arrays, protocols, sharded
from jaxbridge._transfer.copying import BufferRef


def convert(
    subject: str, x: Any, source: BufferRef | None, target: Backend, device: DeviceOption, copy: bool | None
) -> object:
    """`source` is the memory of `x`, or None if that is a JAX array."""
    if source is None:
        if device is not None or not is_jax(target):
            sharded.require_local(x)
        here = devices.location_of(devices.first_local(x.sharding.device_set))
    else:
        here = source.buffer.device
    wanted = devices.resolve(device, None if here == HOST else here)
    if is_jax(target):
        return _within_jax(x, wanted, copy) if source is None else into_jax(subject, x, source, wanted, copy)
    is_own = source is not None and source.backend is target
    # With no device named, a copy of a staged array is staged too.
    target = as_target(target, is_own and wanted is None and source is not None and source.buffer.is_staged)
    location = devices.nearest_location(target, here) if wanted is None else devices.location_of(wanted)
    location = check_target(target, location, x.dtype if source is None else dtypes.native(source.buffer.dtype))
    if source is None:
        return _from_jax(subject, x, target, location, copy)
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


def _within_jax(x: jax.Array, device: Device | None, copy: bool | None) -> Any:
    if device is None or devices.sole_device(x.sharding) == device:
        return jax_ops.copy(x, x.dtype) if copy else x
    if copy is False:
        raise jax_arrays.copy_refused(f"it is not on {device}")
    return sharded.move(x, device, may_alias=not copy)


def into_jax(subject: str, x: object, source: BufferRef, device: Device | None, copy: bool | None) -> Any:
    buffer, backend = source
    device = device or devices.device_at(buffer.device)
    location = devices.location_of(device)
    if copy is not False or buffer.nbytes == 0:
        buffer, _ = hook_copy.fetched(subject, source, for_gpu=False)
        return jax_arrays.to_jax(x, buffer, backend, device, dtypes.native(buffer.dtype))
    if reason := jax_arrays.why_not_viewable(buffer) if location == buffer.device else f"it is not on {device}":
        raise jax_arrays.copy_refused(reason)
    if buffer.device == HOST:
        return internals.entry_points().view(buffer, device)
    with gpus.current_stream(backend, buffer.device) as (gpu, stream):
        # The view is made after the wait, so that JAX's transfer streams come after it too.
        gpu.xla_waits_for(stream)
        return internals.entry_points().view(
            buffer.with_owner(gpus.CrossStreamOwner(gpu, buffer, stream, None)), device
        )


def _from_jax(subject: str, x: jax.Array, target: Backend, location: int, copy: bool | None) -> object:
    if copy is not False:
        is_copy = bool(copy) and jax_ops.lies_at(x, location)
        array = jax_ops.copy(x, x.dtype) if is_copy else x
        return jax_arrays.from_jax(subject, array, target, location, exclusive=is_copy)
    if not jax_ops.lies_at(x, location):
        raise jax_arrays.copy_refused(f"DLPack cannot export it whole on {devices.location_name(location)}")
    array = _core.make_array(copying.exported(x, target, location).buffer, target)
    if array is NotImplemented:
        raise jax_arrays.copy_refused(_declines(target))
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
        raise jax_arrays.copy_refused(str(reason))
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
    """An array of `target` on the same memory, or why there cannot be one."""
    buffer, backend = source
    if buffer.is_staged:
        return None, "only its backend's hooks can reach its memory"
    if buffer.is_resolved:
        return None, jax_arrays.UNRESOLVED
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


def _declines(target: Backend) -> str:
    return f"the {target.name} backend cannot make an array on given memory there"
