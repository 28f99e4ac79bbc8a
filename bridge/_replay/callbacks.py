"""Pure callbacks in a recording. Each is tried alone first, where its kernels cannot be confused with XLA's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_uint64
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbridge import _copying, _core, _memory, _protocols
from jaxbridge._backend import call_hook
from jaxbridge._copying import Place
from jaxbridge._core import FULL_ALIGNMENT, Buffer
from jaxbridge._driver import RELAXED, call_raw
from jaxbridge._errors import BridgeDriverError, quoted
from jaxbridge._replay import graphs, relocation
from jaxbridge._replay.obstacle import Obstacle
from jaxbridge._replay.relocation import Meaning, Region
from jaxbridge._replay.studio import Studio

# Of both signs and changed by most arithmetic, yet zero if a kernel takes them for indices.
_SAMPLES = (0.75, -0.5, 0.25, -0.875, 0.625)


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


def audition(site: Any, stage: Studio, gpu: _core.Gpu) -> None:
    """Raises Obstacle unless a site only launches kernels, on nothing but its arguments, results and temporaries."""
    station, subject = site.station(gpu.ordinal, stage.stream), f"its {site.manner.subject}"
    with ExitStack() as cleanup:
        inputs, outputs = (
            [_placed(model, stage, cleanup) for model in side] for side in (station.inputs, station.outputs)
        )
        try:
            has_written = _writes_to_arguments(station, inputs, outputs)
            with allocating_apart([site], gpu, cleanup) as temporaries, site.pool.use():
                graph = _captured(station, inputs, outputs, cleanup)
            launches, workspaces = graphs.read(gpu, graph)
        except Obstacle as obstacle:
            raise Obstacle(f"{subject} is not pure: {obstacle}") from None
        except Exception as error:
            raise Obstacle(f"{subject} cannot be recorded ({quoted(error).splitlines()[0]})") from None
        if has_written or any(each.watch.has_written for each in list(site.stations.values())):
            raise Obstacle(f"{subject} writes to an argument")
        own = [*(Region(buffer.pointer, buffer.nbytes) for buffer in inputs + outputs), *temporaries, *workspaces]
        meaning = stage.interpreter(-math.inf, [])
        for word in {word for kernel in launches for word in relocation.words(kernel)}:
            if meaning(word) is Meaning.SHARED and not any(region.holds(word) for region in own):
                raise Obstacle(
                    f"{subject} uses GPU memory besides its arguments, which could move or be freed. "
                    "An array that it closes over must be an argument"
                )


def _placed(model: Buffer, stage: Studio, cleanup: ExitStack) -> Buffer:
    # Some room on, so that a pointer to the end is still within the block.
    return model.at(cleanup.enter_context(stage.zeros(model.nbytes + FULL_ALIGNMENT)), model.device, None)


def _writes_to_arguments(station: _core.Station, inputs: list[Buffer], outputs: list[Buffer]) -> bool:
    """A real run, which also gets whatever the function does only once out of the way."""
    assert station.stream is not None
    on_stream = _protocols.on_stream(int, station.stream.handle())
    places = [Place(buffer, on_stream) for buffer in inputs]
    samples = [_sample(buffer) for buffer in inputs]
    for place, sample in zip(places, samples, strict=True):
        _copying.copy(place, Place(_core.describe_ndarray(sample), on_stream))
    station.visit(inputs, outputs)
    for place, sample in zip(places, samples, strict=True):
        after = _memory.host_buffer(sample.shape, sample.dtype, None)
        _copying.copy(Place(after, on_stream), place)
        if _memory.as_ndarray(after).tobytes() != sample.tobytes():
            return True
    return False


def _sample(like: Buffer) -> np.ndarray:
    values = np.array(_SAMPLES if jnp.issubdtype(like.dtype, jnp.inexact) else [0]).astype(like.dtype)
    return np.tile(values, like.size // len(values) + 1)[: like.size]


def _captured(station: _core.Station, inputs: list[Buffer], outputs: list[Buffer], cleanup: ExitStack) -> int:
    assert station.stream is not None
    stream, graph = station.stream.handle(), c_uint64()
    call_raw("cuStreamBeginCapture", stream, RELAXED)
    try:
        station.run_in_scope(inputs, outputs)
    finally:
        # This fails if the capture has been spoiled. The function's own error, if any, says more.
        with suppress(BridgeDriverError):
            call_raw("cuStreamEndCapture", stream, byref(graph))
            cleanup.callback(graphs.destroy, graph.value)
    if not graph.value:
        raise Obstacle("it waits for the GPU, or leaves work on another stream")
    return graph.value
