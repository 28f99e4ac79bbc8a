"""Pure callbacks in a recording. Each is tried alone first, where its kernels cannot be confused with XLA's."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_uint64
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbridge import _copying, _core, _memory, _protocols
from jaxbridge._backend import Backend, call_hook
from jaxbridge._copying import Place
from jaxbridge._core import FULL_ALIGNMENT, Buffer
from jaxbridge._driver import RELAXED, call_raw
from jaxbridge._errors import BridgeDriverError, quoted
from jaxbridge._replay import graphs, relocation
from jaxbridge._replay.obstacle import Obstacle
from jaxbridge._replay.relocation import Patch, Region, Slot, Take
from jaxbridge._replay.studio import Studio, rounded
from jaxbridge._watch import POISON, fill_bytes

# Of both signs and changed by most arithmetic, yet zero if a kernel takes them for indices.
_SAMPLES = (0.75, -0.5, 0.25, -0.875, 0.625)
_WRITES = "it writes to an argument"


def sites_of(numbers: Sequence[int]) -> list[Any]:
    return [_core.callback_sites[number]() for number in numbers]


@contextmanager
def allocating_apart(sites: Sequence[Any], gpu: _core.Gpu, cleanup: ExitStack) -> Iterator[list[Region]]:
    """Captured runs allocate from new pools, which last until `cleanup`. Their blocks join the list at the end."""
    backends = dict.fromkeys(site.manner.backend for site in sites)
    pools = {backend: call_hook(backend, "private_pool", gpu.ordinal) for backend in backends}
    cleanup.callback(pools.clear)
    blocks: list[Region] = []
    try:
        for site in sites:
            site.pool = pools[site.manner.backend]
        yield blocks
    finally:
        for site in sites:
            site.pool = None
    blocks += [Region(*block) for pool in pools.values() for block in pool.blocks()]


def audition(site: Any, stage: Studio, gpu: _core.Gpu) -> set[Slot]:
    """Which of its kernels' arguments are no addresses.

    Raises Obstacle unless a site only launches kernels, on nothing but its arguments, results and temporaries.
    """
    station, subject = site.station(gpu.ordinal, stage.stream), f"its {site.manner.subject}"
    with ExitStack() as cleanup:
        try:
            here, there = (_Rig(station, site.manner.backend, stage, cleanup, spacing) for spacing in (1, 2))
            # These real runs also get whatever the function does only once out of the way.
            expected, again = (rig.try_out(rig.call) for rig in (here, there))
            if any(each.watch.has_written for each in list(site.stations.values())):
                raise Obstacle(_WRITES)
            if again != expected:
                raise Obstacle("it gives other values each time")
            first = here.take()
            patches, plain = relocation.conjecture(first, there.take(), stage.interpreter(-math.inf, []))
            # An address in disguise would still lead to the first place, where there is now nothing to read.
            here.erase()
            if there.try_out(functools.partial(there.replay, first, patches)) != expected or not here.is_erased():
                raise Obstacle("a kernel has an argument that is computed from addresses")
            return plain
        except Obstacle as obstacle:
            raise Obstacle(f"{subject} is not pure: {obstacle}") from None
        except Exception as error:
            raise Obstacle(f"{subject} cannot be recorded ({quoted(error).splitlines()[0]})") from None


class _Rig:
    """One place for a site's arguments, results and temporaries. `spacing` sets the distances between them."""

    def __init__(
        self, station: _core.Station, backend: Backend, stage: Studio, cleanup: ExitStack, spacing: int
    ) -> None:
        assert station.gpu is not None
        self._station, self._gpu, self._stage, self._cleanup = station, station.gpu, stage, cleanup
        models = station.inputs + station.outputs
        *offsets, end = itertools.accumulate((rounded(m.nbytes) + spacing * FULL_ALIGNMENT for m in models), initial=0)
        block = cleanup.enter_context(stage.zeros(end))
        placed = [model.at(block + offset, model.device, None) for model, offset in zip(models, offsets, strict=True)]
        self._inputs, self._outputs = placed[: len(station.inputs)], placed[len(station.inputs) :]
        self._pool = call_hook(backend, "private_pool", station.gpu.ordinal)
        self._stream, self._on_stream = stage.stream, _protocols.on_stream(int, stage.stream)

    def call(self) -> None:
        self._station.visit(self._inputs, self._outputs)

    def replay(self, take: Take, patches: Sequence[Patch]) -> None:
        addresses = [buffer.pointer for buffer in self._inputs + self._outputs]
        addresses += [self._cleanup.enter_context(self._stage.zeros(r.nbytes)) for r in take.regions[len(addresses) :]]
        graphs.run_once(self._gpu, relocation.apply(take.kernels, patches, addresses), self._stream)

    def erase(self) -> None:
        for buffer in self._inputs + self._outputs + self._temporaries():
            fill_bytes(self._station, buffer, 0)

    def is_erased(self) -> bool:
        """Whether its temporaries still are. A stray write to anything else shows in the results."""
        return not any(self._read(buffer).any() for buffer in self._temporaries())

    def _temporaries(self) -> list[Buffer]:
        return [_memory.dense(start, (n,), _memory.BYTE, self._gpu.ordinal, None) for start, n in self._pool.blocks()]

    def try_out(self, run: Callable[[], None]) -> list[bytes]:
        """Digests of the results for sample arguments."""
        samples = list(map(_sample, self._inputs))
        for buffer, sample in zip(self._inputs, samples, strict=True):
            _copying.copy(Place(buffer, self._on_stream), Place(_core.describe_ndarray(sample), self._on_stream))
        for buffer in self._outputs:
            fill_bytes(self._station, buffer, POISON)
        run()
        if [_digest(self._read(buffer)) for buffer in self._inputs] != list(map(_digest, samples)):
            raise Obstacle(_WRITES)
        return [_digest(self._read(buffer)) for buffer in self._outputs]

    def _read(self, buffer: Buffer) -> np.ndarray:
        host = _memory.host_buffer((buffer.size,), buffer.dtype, None)
        _copying.copy(Place(host, self._on_stream), Place(buffer, self._on_stream))
        return _memory.as_ndarray(host)

    def take(self) -> Take:
        graph = c_uint64()
        with self._pool.use():
            call_raw("cuStreamBeginCapture", self._stream, RELAXED)
            try:
                self._station.run_in_scope(self._inputs, self._outputs)
            finally:
                # This fails if the capture has been spoiled. The function's own error, if any, says more.
                with suppress(BridgeDriverError):
                    call_raw("cuStreamEndCapture", self._stream, byref(graph))
                    self._cleanup.callback(graphs.destroy, graph.value)
        if not graph.value:
            raise Obstacle("it waits for the GPU, or leaves work on another stream")
        launches, workspaces = graphs.read(self._gpu, graph.value)
        given = [Region(each.pointer, each.nbytes) for each in self._inputs + self._outputs]
        return Take(launches, [*given, *workspaces]).with_pool(Region(*block) for block in self._pool.blocks())


def _digest(array: np.ndarray) -> bytes:
    return hashlib.blake2b(array.view(np.uint8).data).digest()


def _sample(like: Buffer) -> np.ndarray:
    values = np.array(_SAMPLES if jnp.issubdtype(like.dtype, jnp.inexact) else [0]).astype(like.dtype)
    return np.tile(values, like.size // len(values) + 1)[: like.size]
