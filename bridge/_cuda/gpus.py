"""This module finds each library's current stream on a GPU, orders streams, and keeps the one that staging uses."""

import collections
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol, cast

from jaxbridge import _core
from jaxbridge._base.backend import Backend, ProtocolBackend
from jaxbridge._base.errors import BridgeCaptureError, BridgeError
from jaxbridge._cuda import cuda_h as cu
from jaxbridge._cuda import driver, xla_threads


class Xla(Protocol):
    """What JAX tells about the GPUs that it uses."""

    def cuda_device(self, ordinal: int) -> Any: ...
    def preferred_gpu(self) -> int: ...
    def xla_stream(self, device: Any) -> int: ...


xla = cast(Xla, None)
"""The package `_jax` sets this as it is imported. Only a saved plan runs without it."""

_lock = threading.Lock()
# By JAX device too, because a client that replaces a cleared one has streams of its own.
_gpus: dict[tuple[int, object], _core.Gpu] = {}


def gpu(ordinal: int) -> _core.Gpu:
    """Return a GPU whose streams can be ordered with XLA's."""
    return open_gpu(ordinal, xla.cuda_device(ordinal))


def open_gpu(ordinal: int, jax_device: Any = None) -> _core.Gpu:
    with _lock:
        if (key := (ordinal, jax_device)) not in _gpus:
            addresses = driver.addresses(_core.DRIVER_FUNCTIONS)
            context = driver.call("cuDevicePrimaryCtxRetain", driver.call("cuDeviceGet", ordinal))
            find_stream = None if jax_device is None else functools.partial(xla.xla_stream, jax_device)
            _gpus[key] = _core.Gpu(ordinal, int(context), addresses, cu, find_stream, new_stream)
            if len(_gpus) == 1:
                _core.gpus_started.append(_gpus[key])
                gc.callbacks.append(_gpus[key].relax_collection)
            if jax_device is not None and jax_device.platform != "cpu":
                with entered(_gpus[key]):
                    xla_threads.relax()
        return _gpus[key]


def gpus_in_use() -> list[_core.Gpu]:
    return list(_gpus.values())


def new_stream() -> int:
    return int(driver.call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


@contextmanager
def entered(device: _core.Gpu) -> Iterator[_core.Gpu]:
    previous = device.enter()
    try:
        yield device
    finally:
        device.leave(previous)


@contextmanager
def current_stream(backend: Backend, ordinal: int) -> Iterator[tuple[_core.Gpu, _core.Stream]]:
    """Make a GPU current, and give a library's stream on it. Raise if that stream is capturing."""
    with entered(gpu(ordinal)) as device:
        yield device, device.current_stream(backend)


def capture_objection(backend: Backend | None, ordinal: int) -> str | None:
    """Say why nothing may be compiled or recorded now, if that would spoil a library's or a callback's capture."""
    if backend is None or not (backend.strict_capture or _core.in_callback()):
        return None
    try:
        with current_stream(backend, ordinal):
            return None
    except BridgeCaptureError:
        return (
            f"The current {backend.name} stream is capturing a CUDA graph, which compiling or recording would spoil. "
            "Run the same step once beforehand, on a stream other than the default or wrapped with replay=True."
        )


def _staging_stream(ordinal: int) -> int:
    with entered(gpu(ordinal)) as device:
        return device.staging_stream().handle()


STAGING = ProtocolBackend(name="staging", array_types=(object,), current_stream=_staging_stream)
"""This stands for the library of GPU memory that only jaxbridge sees."""


class CopyStream:
    """This enqueues copies on one stream. Its GPU must be current."""

    def __init__(self, device: _core.Gpu, stream: _core.Stream) -> None:
        self.gpu, self.handle = device, stream.handle()

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        self.gpu.copy(destination, source, nbytes, self.handle)

    def fence(self) -> "Event":
        return Event(self.handle)

    def wait(self) -> None:
        self.gpu.synchronize(self.handle)

    @staticmethod
    def is_pinned(pointer: int, nbytes: int) -> bool:
        allocation = driver.allocation_at(pointer)
        return allocation is not None and allocation.is_pinned and pointer + nbytes <= allocation.end


@contextmanager
def link(ordinal: int, *backends: Backend) -> Iterator[CopyStream]:
    """Give a stream whose copies behave like a kernel on the current stream of each of these libraries."""
    with entered(gpu(ordinal)) as device:
        streams = [device.current_stream(backend) for backend in backends]
        own = next((stream for stream in streams if stream.is_known()), None) or device.staging_stream()
        for stream in streams:
            device.order(stream.handle(), own.handle())
        try:
            yield CopyStream(device, own)
        finally:
            for stream in streams:
                device.order(own.handle(), stream.handle())


class Event:
    """An event is a fence for what is queued on a stream of the current GPU now."""

    _event: object = None

    def __init__(self, stream: int) -> None:
        self._event = driver.call("cuEventCreate", cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        driver.call("cuEventRecord", self._event, stream)

    def done(self) -> bool:
        return driver.has_passed(self._event)

    def result(self) -> None:
        driver.call("cuEventSynchronize", self._event)

    def __del__(self, is_stopped: Callable[[], bool] = _core.is_stopped) -> None:
        if self._event is not None and not is_stopped():
            # A GPU that has faulted refuses everything, and the next call reports that.
            with suppress(BridgeError):
                driver.call("cuEventDestroy", self._event)


class CrossStreamOwner:
    """This owns GPU memory that a second stream uses, and holds its own stream back before it lets go.

    A pool reuses freed memory on the allocating stream at once. `consumer=None` means XLA's stream.
    """

    def __init__(
        self, device: _core.Gpu, buffer: _core.Buffer, producer: _core.Stream, consumer: _core.Stream | None
    ) -> None:
        self._state = buffer, device, producer, consumer

    def __del__(self, is_stopped: Callable[[], bool] = _core.is_stopped) -> None:
        if not is_stopped():
            _postponed.append(self._state)
            for _ in range(len(_postponed)):
                with suppress(IndexError):
                    _order_release(*_postponed.popleft())


# Owners whose streams were capturing when they were dropped. A wait for other work would have spoiled the capture.
_postponed: collections.deque[tuple[_core.Buffer, _core.Gpu, _core.Stream, _core.Stream | None]] = collections.deque()


def _order_release(
    buffer: _core.Buffer, device: _core.Gpu, producer: _core.Stream, consumer: _core.Stream | None
) -> None:
    with entered(device):
        if device.is_capturing(producer) or (consumer is not None and device.is_capturing(consumer)):
            _postponed.append((buffer, device, producer, consumer))
        elif consumer is None:
            device.waits_for_xla(producer)
        else:
            device.order(consumer.handle(), producer.handle())
