"""From a program to its recording, in three steps that are each taken once: analyse, compile the twin, capture."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxbridge import _core, _cuda, _driver, _dtypes, _memory
from jaxbridge._core import FULL_ALIGNMENT, Buffer
from jaxbridge._program import Program, compiler_options_here
from jaxbridge._replay import callbacks, hlo, relocation, studio, twin
from jaxbridge._replay.obstacle import Obstacle, failures_as_obstacles
from jaxbridge._replay.recording import Recording
from jaxbridge._replay.relocation import FAR, Take
from jaxbridge._replay.studio import rounded

T = TypeVar("T")

LAUNCH_LIMIT = 10_000


class Twin(NamedTuple):
    executable: Any
    analysis: hlo.Analysis
    scratch_bytes: int
    donors: dict[int, int]
    """For each result that overwrites a donated parameter, that parameter."""


def _step(method: Callable[["Recorder"], T]) -> Callable[["Recorder"], T]:
    """Remember a step's result. Any failure becomes the program's obstacle for good."""

    @functools.wraps(method)
    def once(self: "Recorder") -> T:
        with self._lock:
            if self.obstacle is None and method not in self._results:
                try:
                    with failures_as_obstacles(), _cuda.entered(self._gpu), _driver.relaxed():
                        self._results[method] = method(self)
                except Obstacle as obstacle:
                    self.obstacle = str(obstacle)
            if self.obstacle is not None:
                self._results.clear()
                raise Obstacle(self.obstacle)
            result: T = self._results[method]
            return result

    return once


class Recorder:
    """One program's way to a recording, which all its routes share. It must not keep the program alive."""

    def __init__(self, program: Program, gpu: _core.Gpu) -> None:
        assert program.blueprint is not None
        self._program, self._blueprint, self._gpu = weakref.proxy(program), program.blueprint, gpu
        self._lock = threading.RLock()
        self._results: dict[Any, Any] = {}
        self.kept = [index for index, form in enumerate(program.in_formats) if form.sharding is not None]
        """The arguments that the program reads: its parameters."""
        self.obstacle: str | None = None
        self.is_recorded = False

    @functools.cached_property
    def inputs(self) -> list[Buffer]:
        types = jax.tree.leaves(self._program.compiled.args_info)
        return [self._model(types[index]) for index in self.kept]

    @functools.cached_property
    def results(self) -> list[Buffer]:
        return [self._model(out_type) for out_type in self._program.out_types]

    def _model(self, like: Any) -> Buffer:
        shape, dtype = like.shape, like.dtype
        if jax.numpy.issubdtype(dtype, jax.dtypes.prng_key):
            words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, dtype))
            shape, dtype = words.shape, words.dtype
        if not _dtypes.crosses_dlpack(dtype):
            raise Obstacle(f"an argument or a result has dtype {dtype}, which only JAX can lay out")
        return _memory.dense(1, shape, dtype, self._gpu.ordinal, None)

    def result_regions(self) -> list[int | None]:
        """Each result's parameter in the twin; None if it is empty."""
        return [self.compile().analysis.aliases.get(index) for index in range(len(self.results))]

    @_step
    def analyse(self) -> hlo.Analysis:
        analysis = hlo.analyse(self._program.text or "")
        if analysis.launches > LAUNCH_LIMIT:
            raise Obstacle(f"its loops unroll to {analysis.launches:,} launches, and the limit is {LAUNCH_LIMIT:,}")
        twin.check_signature(self._blueprint.module, [[m.shape for m in side] for side in (self.inputs, self.results)])
        return analysis

    @_step
    def compile(self) -> Twin:
        donors = {index: at for index, at in self.analyse().aliases.items() if self.results[index].nbytes}
        if donors:
            # XLA may copy a result into its donated memory last of all. Without the donation it has no need to.
            with suppress(Obstacle):
                return self._compile_twin(donors)
        return self._compile_twin({})

    def _compile_twin(self, donors: dict[int, int]) -> Twin:
        module = twin.make_twin(self._blueprint.module, donors)
        executable = studio.on(self._gpu).compile(module, self._blueprint.options | compiler_options_here("gpu"))
        analysis = hlo.analyse(executable.hlo_modules()[0].to_string(), twin.MARKER)
        fresh = [index for index, model in enumerate(self.results) if model.nbytes and index not in donors]
        if analysis.aliases != donors | {index: at for at, index in enumerate(fresh, len(self.kept))}:
            raise Obstacle("XLA does not write its results where they are asked for")
        return Twin(executable, analysis, executable.get_compiled_memory_stats().temp_size_in_bytes, donors)

    @_step
    def record(self) -> Recording:
        compiled, pairs = self.compile(), zip(self.results, self.result_regions(), strict=True)
        models = self.inputs + [model for model, at in pairs if at is not None and at >= len(self.kept)]
        with studio.lock, ExitStack() as cleanup:
            recording = _film(self._gpu, compiled, models, self._program.alignment, cleanup)
        _core.counters.recordings += 1
        self.is_recorded = True
        return recording


def _film(gpu: _core.Gpu, compiled: Twin, models: Sequence[Buffer], least: int, cleanup: ExitStack) -> Recording:
    stage, executable, sites = studio.on(gpu), compiled.executable, callbacks.sites_of(compiled.analysis.sites)
    plain = {slot for site in sites for slot in callbacks.audition(site, stage, gpu)}
    # In the second take each parameter moves by a distance of its own. Gaps keep an end from being a start.
    offsets = np.cumsum([0, *(rounded(model.nbytes) + FULL_ALIGNMENT for model in models)]).tolist()
    block = cleanup.enter_context(stage.zeros(offsets.pop() + FAR + (len(models) + 1) * FULL_ALIGNMENT))

    def placed(step: int, shift: int) -> list[Buffer]:
        starts = [block + offset + step * (index + 1) + shift for index, offset in enumerate(offsets)]
        return [model.at(start, gpu.ordinal, None) for model, start in zip(models, starts, strict=True)]

    def take(parameters: list[Buffer]) -> Take:
        with callbacks.allocating_apart(sites, gpu, cleanup) as temporaries:
            taken = stage.take(executable, parameters, cleanup)
        return taken.with_pool(temporaries)

    stage.rehearse(executable, placed(0, 0))
    first = take(placed(0, 0))
    if first.regions[len(models)].nbytes != compiled.scratch_bytes:
        raise Obstacle("XLA's scratch buffer is not where jaxbridge expects it")

    def relocated(alignment: int) -> Recording:
        second = take(placed(FULL_ALIGNMENT, FAR + alignment % FULL_ALIGNMENT))
        meaning = stage.interpreter(
            compiled.analysis.constant_bytes, relocation.merge([*first.regions, *second.regions])
        )
        return Recording(gpu, executable, first, relocation.relocate(first, second, meaning, plain), alignment)

    # A library may choose its kernels by their arguments' alignment.
    if least < FULL_ALIGNMENT:
        with suppress(Obstacle):
            return relocated(least)
    return relocated(FULL_ALIGNMENT)


_recorders: weakref.WeakKeyDictionary[Program, Recorder] = weakref.WeakKeyDictionary()


def recorder_of(program: Program, gpu: _core.Gpu) -> Recorder:
    return _recorders.setdefault(program, Recorder(program, gpu))
