"""Where memory comes from: each kind by its own call, the host's pools, and XLA's pool."""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxbridge import _core
from jaxbridge._base import settings
from jaxbridge._base.backend import HOST, Backend, Shape, hook_failure
from jaxbridge._base.errors import BridgeError
from jaxbridge._core import Buffer
from jaxbridge._cuda import cuda_h as cu
from jaxbridge._cuda import driver, gpus
from jaxbridge._jax import devices
from jaxbridge._runtime import jax_ops
from jaxbridge._staging import pool
from jaxbridge._staging.pool import Allocator, Block

_LARGEST_DEFAULT_LIMIT = 8 << 30
BYTE = np.dtype(np.uint8)
_PAGE_WORDS = 1024
_UPLOAD_LIMIT = 32 << 20
# Below this, malloc reuses pages by itself.
_POOLED_RESULT_BYTES = 128 << 10
_words_lock = threading.Lock()


class DriverMemory:
    """Memory of one kind from the CUDA driver, freed when this is dropped."""

    pointer = 0

    def __init__(self, kind: str, nbytes: int, gpu: _core.Gpu) -> None:
        allocate, flags, self._free = {
            "pinned": ("cuMemHostAlloc", [cu.CU_MEMHOSTALLOC_PORTABLE], "cuMemFreeHost"),
            "device": ("cuMemAlloc", [], "cuMemFree"),
            "managed": ("cuMemAllocManaged", [cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL], "cuMemFree"),
        }[kind]
        self._gpu = gpu
        with gpus.entered(gpu), driver.relaxed():
            self.pointer = int(driver.call(allocate, max(nbytes, 1), *flags))

    def __del__(self, is_stopped: Callable[[], bool] = _core.is_stopped) -> None:
        if self.pointer and not is_stopped():
            # A GPU that has faulted refuses everything, and the next call reports that.
            with suppress(BridgeError), gpus.entered(self._gpu), driver.relaxed():
                # The driver waits for work in flight, which CuPy's and torch's pools rely on too. To ask for that
                # with cuCtxSynchronize would spoil any capture in the process.
                driver.call(self._free, self.pointer)


def align_up(nbytes: int) -> int:
    return -(-nbytes // _core.FULL_ALIGNMENT) * _core.FULL_ALIGNMENT


def contiguous_buffer(pointer: int, shape: Shape, dtype: np.dtype, device: int, owner: object) -> Buffer:
    return _core.from_description((pointer, shape, None, dtype, device), owner)


def from_driver(kind: str, nbytes: int, gpu: _core.Gpu, device: int) -> Buffer:
    memory = DriverMemory(kind, nbytes, gpu)
    return contiguous_buffer(memory.pointer, (nbytes,), BYTE, device, memory)


def scratch(shape: Shape, dtype: np.dtype, ordinal: int, backend: Backend) -> Buffer:
    """Memory from XLA's pool for use on a library's current stream. A pool of our own would compete for the card."""
    layout = contiguous_buffer(1, shape, dtype, ordinal, None)
    with gpus.current_stream(backend, ordinal) as (gpu, stream):
        array = jax_ops.empty_bytes(pool.size_class(layout.nbytes), devices.cuda_device(ordinal))
        exported = _core.export_array(array, backend, gpu, stream, True)
    return layout.at(exported.pointer, ordinal, exported)


def in_xla_pool(nbytes: int, gpu: _core.Gpu) -> Buffer:
    """Fully aligned memory that is ready now. XLA reuses it in its own stream's order once it has been dropped."""
    device, padded = devices.cuda_device(gpu.ordinal), nbytes + _core.FULL_ALIGNMENT
    # An upload is quicker than compiling a program that allocates.
    if nbytes > _UPLOAD_LIMIT:
        array = jax_ops.empty_bytes(pool.size_class(padded), device)
    else:
        with jax.transfer_guard("allow"):
            array = jax_ops.put(np.zeros(padded, BYTE), device)
    exported = _core.export_array(array, None, None, None, True)
    return contiguous_buffer(align_up(exported.pointer), (nbytes,), BYTE, gpu.ordinal, exported)


def pinned_word(gpu: _core.Gpu) -> np.ndarray:
    """A zero that kernels can set and the host can read."""
    with _words_lock:
        return next(_pinned_words(gpu))


@functools.cache
def _pinned_words(gpu: _core.Gpu) -> Iterator[np.ndarray]:
    """None is ever freed or reused, since a kernel that sets it may outlive its owner."""
    pages: list[np.ndarray] = []

    def word(number: int) -> np.ndarray:
        page, at = divmod(number, _PAGE_WORDS)
        while page >= len(pages):
            pages.append(as_ndarray(from_driver("pinned", 4 * _PAGE_WORDS, gpu, HOST)).view(np.uint32))
            pages[-1][:] = 0
        return pages[page][at : at + 1]

    return map(word, itertools.count())


def pin_with_driver(nbytes: int) -> Buffer:
    gpu = next(iter(gpus.gpus_in_use()), None) or gpus.gpu(devices.preferred_gpu())
    return from_driver("pinned", nbytes, gpu, HOST)


@dataclass(frozen=True)
class _PinWithHook:
    """Equal wherever the hook is the same, so that the pool reuses its blocks."""

    hook: Callable[[int], Any]
    backend: Backend = field(compare=False)

    def __call__(self, nbytes: int) -> np.ndarray:
        try:
            return pool.pin(self.hook, nbytes)
        except Exception as error:
            raise hook_failure(self.backend, "allocate_pinned", error) from error


def pinned_allocator(*backends: Backend, for_gpu: bool = True) -> Allocator | None:
    """The first of these libraries' own; else the driver's, if a GPU is to use the memory."""
    for backend in backends:
        if backend.allocate_pinned is not None:
            return _PinWithHook(backend.allocate_pinned, backend)
    return pin_with_driver if for_gpu else None


def _pool_limit() -> int:
    if (limit := settings.pinned_limit()) is not None:
        return limit
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8, _LARGEST_DEFAULT_LIMIT)


@functools.cache
def pinned_pool() -> pool.Pool:
    """Of pinned memory, which transfers pass through."""
    return pool.Pool(_pool_limit())


@functools.cache
def result_pool() -> pool.Pool:
    """Of ordinary memory, for arrays that come from a GPU."""
    return pool.Pool(_pool_limit())


def take(allocator: Allocator | None, nbytes: int, *, can_wait: bool = False) -> Block:
    return pool.pageable(nbytes) if allocator is None else pinned_pool().take(allocator, nbytes, can_wait=can_wait)


def host_buffer(shape: Shape, dtype: np.dtype, allocator: Allocator | None) -> Buffer:
    """Dense host memory, from the pinned pool where there is an allocator and room."""
    layout = contiguous_buffer(1, shape, dtype, HOST, None)
    block = take(allocator if layout.nbytes else None, layout.nbytes)
    return layout.at(block.pointer, HOST, block)


def result_buffer(shape: Shape, dtype: np.dtype) -> Buffer:
    """Dense host memory for the caller to keep.

    It is never pinned: other libraries read pinned memory after they have returned, and a forked child shares it.
    """
    layout = contiguous_buffer(1, shape, dtype, HOST, None)
    is_pooled = layout.nbytes >= _POOLED_RESULT_BYTES
    block = result_pool().take(pool.private_pages, layout.nbytes) if is_pooled else pool.pageable(layout.nbytes)
    return layout.at(block.pointer, HOST, block)


def as_ndarray(buffer: Buffer) -> np.ndarray:
    """NumPy's view of host memory, which keeps its owner alive."""
    return np.ndarray(buffer.shape, buffer.dtype, buffer, buffer.pointer - buffer.span()[0], buffer.strides)
