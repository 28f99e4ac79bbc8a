"""A recording, the graphs that are made from it, and the order in which they go."""

import atexit
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import byref, c_uint64
from dataclasses import replace
from typing import Any

from jaxbridge import _core, _cuda, _driver
from jaxbridge._driver import call_raw
from jaxbridge._errors import BridgeError
from jaxbridge._replay import graphs
from jaxbridge._replay.relocation import Kernel, Patch, Take

# A second instance of more kernels than this would cost much memory.
_ALTERNATION_LIMIT = 256


class _Undertaker:
    """Releases one GPU's objects on a thread of its own, so that dropping a function never waits.

    Its stream follows the launches of each instance that has been dropped.
    """

    def __init__(self, gpu: _core.Gpu) -> None:
        self._gpu, self.stream = gpu, _cuda.new_stream()
        # Unlike an executor, this kind of queue may be fed from a finaliser.
        self.jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="jaxbridge-undertaker", daemon=True)
        self._thread.start()
        atexit.register(self.retire)

    def _work(self) -> None:
        while (job := self.jobs.get()) is not None:
            # A GPU that has faulted refuses everything, and the next call reports that.
            with suppress(BridgeError), _cuda.entered(self._gpu), _driver.relaxed():
                job()
                del job

    def retire(self) -> None:
        self.jobs.put(None)
        self._thread.join()


undertaker = functools.cache(_Undertaker)


class Recording:
    """Kernels, and the pointers in their arguments.

    Regions are numbered as the twin's parameters, then XLA's scratch, then the workspaces of libraries.
    """

    _graph = 0

    def __init__(self, gpu: _core.Gpu, executable: Any, take: Take, patches: list[Patch], alignment: int) -> None:
        self.gpu, self.undertaker, self._executable = gpu, undertaker(gpu), executable
        self.patches, self.alignment = patches, alignment
        self.sizes = [region.nbytes for region in take.regions]
        # The captured graph is about to go, so a copy takes over the launch attributes.
        self._graph, nodes = graphs.build(take.kernels)
        self.kernels = [replace(kernel, node=node) for kernel, node in zip(take.kernels, nodes, strict=True)]

    def __del__(self, is_stopped: Any = _core.is_stopped) -> None:
        if self._graph and not is_stopped():
            job = functools.partial(_unload, self.gpu, self.undertaker.stream, self._graph, self._executable)
            self._executable = None
            self.undertaker.jobs.put(job)


def _unload(gpu: _core.Gpu, stream: int, graph: int, executable: Any) -> None:
    """The executable owns the code and the constants, so it is held until the launches have ended."""
    graphs.destroy(graph)
    gpu.synchronize(stream)


class Template:
    """One route's graph: a recording's kernels, and any of the route's own."""

    _graph = 0

    def __init__(self, recording: Recording, kernels: Sequence[Kernel], patches: Sequence[Patch]) -> None:
        self.recording, self.kernels, self.patches = recording, kernels, patches
        self._graph, self._nodes = graphs.build(kernels)

    def __del__(self, is_stopped: Any = _core.is_stopped) -> None:
        if self._graph and not is_stopped():
            self.recording.undertaker.jobs.put(functools.partial(graphs.destroy, self._graph))

    def for_core(self, width: int, lanes_keep_memory: bool) -> _core.Graph:
        """`width` is the length of the address table."""
        by_kernel: dict[int, list[Patch]] = {}
        for patch in self.patches:
            by_kernel.setdefault(patch.kernel, []).append(patch)
        nodes = [(self._nodes[index], self.kernels[index], own) for index, own in by_kernel.items()]
        addresses = _driver.addresses(_core.GRAPH_FUNCTIONS)
        # A new stream may get a destroyed one's handle, and its lane. Only one instance keeps their launches apart.
        alternates = len(self.kernels) <= _ALTERNATION_LIMIT and not lanes_keep_memory
        return _core.Graph(addresses, nodes, width, functools.partial(_Instance, self, self._graph), alternates)


class _Instance:
    handle = 0

    def __init__(self, template: Template, graph: int) -> None:
        self._template, handle = template, c_uint64()
        with _driver.relaxed():
            call_raw("cuGraphInstantiateWithFlags", byref(handle), graph, 0)
        self.handle = handle.value

    def __del__(self, is_stopped: Any = _core.is_stopped) -> None:
        if self.handle and not is_stopped():
            keeper = self._template.recording.undertaker
            keeper.jobs.put(functools.partial(_destroy_instance, self.handle, keeper.stream))


def _destroy_instance(handle: int, stream: int) -> None:
    # An upload is ordered after the instance's launches, whose own stream may be gone or capturing by now.
    call_raw("cuGraphUpload", handle, stream)
    call_raw("cuGraphExecDestroy", handle)
