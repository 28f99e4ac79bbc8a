"""What a recording holds on the GPU, the instances of its graphs, and the order in which they go."""

import atexit
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress

import numpy as np

from jaxbridge import _core
from jaxbridge._base.errors import BridgeError
from jaxbridge._cuda import driver, gpus
from jaxbridge._cuda.driver import call_raw
from jaxbridge._recording import cuda_graph
from jaxbridge._recording.graph import Graph
from jaxbridge._recording.private_stream import PrivateStream
from jaxbridge._runtime.allocators import align_up


class DeferredReleaser:
    """Releases one GPU's objects on a thread of its own, so that dropping a function never waits.

    Its stream follows the launches of each instance that has been dropped.
    """

    def __init__(self, gpu: _core.Gpu) -> None:
        self._gpu, self.stream = gpu, gpus.new_stream()
        # Unlike an executor, this kind of queue may be fed from a finaliser.
        self.jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="jaxbridge-releaser", daemon=True)
        self._thread.start()
        atexit.register(self.retire)

    def _work(self) -> None:
        while (job := self.jobs.get()) is not None:
            # A GPU that has faulted refuses everything, and the next call reports that.
            with suppress(BridgeError), gpus.entered(self._gpu), driver.relaxed():
                job()
                del job

    def retire(self) -> None:
        self.jobs.put(None)
        self._thread.join()


releaser = functools.cache(DeferredReleaser)


class Resources:
    """A recording's code and constants. `owners` keep the code of its captured kernels alive."""

    _block = 0

    def __init__(self, gpu: _core.Gpu, owners: Sequence[object]) -> None:
        self.functions, self.releaser, self._owners = cuda_graph.Functions(gpu), releaser(gpu), owners

    def upload(self, constants: Mapping[int, bytes]) -> dict[int, int]:
        """The address of each."""
        *offsets, nbytes = itertools.accumulate((align_up(len(data)) for data in constants.values()), initial=0)
        if nbytes:
            padded = b"".join(data.ljust(align_up(len(data)), b"\0") for data in constants.values())
            with closing(PrivateStream(self.functions.gpu)) as stream:
                self._block = stream.allocate(nbytes)
                stream.write(self._block, np.frombuffer(padded, np.uint8))
        return {region: self._block + offset for region, offset in zip(constants, offsets, strict=True)}

    def __del__(self, is_stopped: Callable[[], bool] = _core.is_stopped) -> None:
        if hasattr(self, "releaser") and not is_stopped():
            job = functools.partial(_unload, self.functions, self.releaser.stream, self._block, self._owners)
            self._owners = ()
            self.releaser.jobs.put(job)


def _unload(functions: cuda_graph.Functions, stream: int, block: int, owners: object) -> None:
    if block:
        driver.call("cuMemFreeAsync", block, stream)
    functions.gpu.synchronize(stream)
    functions.unload()


class Instance:
    """A graph that can be launched, once its kernels have been pointed at memory."""

    handle = 0

    def __init__(self, graph: Graph, resources: Resources, addresses: Sequence[int]) -> None:
        self._resources, builder = resources, cuda_graph.Builder(resources.functions, addresses)
        with driver.relaxed():
            self._graph, self.handle = cuda_graph.instantiate(graph, builder)
        self.kernel_nodes = builder.kernel_nodes

    def __del__(self, is_stopped: Callable[[], bool] = _core.is_stopped) -> None:
        if self.handle and not is_stopped():
            job = functools.partial(_destroy_instance, self._graph, self.handle, self._resources.releaser.stream)
            self._resources.releaser.jobs.put(job)


def _destroy_instance(graph: int, handle: int, stream: int) -> None:
    # An upload is ordered after the instance's launches, whose own stream may be gone or capturing by now.
    call_raw("cuGraphUpload", handle, stream)
    call_raw("cuGraphExecDestroy", handle)
    cuda_graph.destroy(graph)
