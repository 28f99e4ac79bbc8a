"""The hooks that let CuPy code run inside a JAX program."""

import functools
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cupy


@functools.lru_cache(64)
def _external(stream: int | None, device: int) -> cupy.cuda.Stream:
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))


class Scope:
    __slots__ = ("_own", "_stream")

    def __init__(self, device: int, stream: int | None) -> None:
        self._stream, self._own = _external(stream, device), cupy.cuda.get_current_stream(device)

    def __enter__(self) -> None:
        self._stream.__enter__()

    def __exit__(self, *failure: object) -> None:
        self._stream.__exit__(*failure)
        # Leaving a stream goes back to the last that was entered, and forgets one that was chosen by use().
        self._own.use()


def _take_block(
    allocate: Callable[[int], cupy.cuda.MemoryPointer], blocks: list[tuple[cupy.cuda.MemoryPointer, int]], nbytes: int
) -> cupy.cuda.MemoryPointer:
    # The gap keeps one block's end from being the start of the next.
    memory = allocate(nbytes + 512)
    blocks.append((memory, nbytes))
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(memory.ptr, nbytes, memory, memory.device_id), 0)


def _return_blocks(pool: cupy.cuda.MemoryPool, device: int) -> None:
    with cupy.cuda.Device(device):
        pool.free_all_blocks()


class PrivatePool:
    """Its blocks come from the usual allocator, since freeing them to the driver would wait for the GPU."""

    def __init__(self, device: int) -> None:
        self._blocks: list[tuple[cupy.cuda.MemoryPointer, int]] = []
        self._pool = cupy.cuda.MemoryPool(functools.partial(_take_block, cupy.cuda.get_allocator(), self._blocks))
        # A CuPy pool that is dropped keeps its free blocks for good.
        weakref.finalize(self, _return_blocks, self._pool, device).atexit = False

    def use(self) -> Any:
        return cupy.cuda.using_allocator(self._pool.malloc)

    def blocks(self) -> list[tuple[int, int]]:
        return [(memory.ptr, nbytes) for memory, nbytes in self._blocks]
