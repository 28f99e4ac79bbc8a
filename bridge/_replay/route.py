"""The replay route's policy: when to record, and the slow ways of a replayed call."""

import threading
from collections.abc import Sequence
from typing import Any

from jaxbridge import _core, _cuda, _driver, _fallbacks, _memory, _strided, _transfer
from jaxbridge._core import Buffer
from jaxbridge._cuda import STAGING
from jaxbridge._destinations import Destinations
from jaxbridge._dispatch import DispatchRoute
from jaxbridge._donation import first_donor
from jaxbridge._dtypes import is_numeric
from jaxbridge._errors import BridgeCaptureError, BridgeValueError, naming
from jaxbridge._intake import Crossing
from jaxbridge._replay import graphs, relocation
from jaxbridge._replay.obstacle import Obstacle, failures_as_obstacles
from jaxbridge._replay.ports import Ports, home_of, travels_with_launch
from jaxbridge._replay.recorder import recorder_of

PATIENCE = 32
"""Calls that take dispatch before a recording is made, for each operation that must be compiled again."""
SIZE_LIMIT = 256 << 20
"""Beyond this the GPU takes longer than dispatch does, and a recording would only cost memory."""

_LOST_DONATION_LIMIT = 16 << 20
_LEGACY_STREAM = 1
_CAPTURING = "A stream is capturing a CUDA graph, which this call cannot join"


def refusal(name: str, reason: str) -> BridgeValueError:
    return BridgeValueError(f"{name}: replay=True cannot be met, because {reason}. Change that, or use replay=None.")


class ReplayRoute(_core.Replay):
    """`fallback` is `dispatch`, or a route in front of it. Raises Obstacle if the call's arrays rule replay out.

    An `eager` route records at its first call, whether or not that pays. One that `insists` does so, or raises.
    """

    first_donor = staticmethod(first_donor)

    def __init__(
        self, dispatch: DispatchRoute, fallback: _core.Route, destinations: Destinations, *, eager: bool, insists: bool
    ) -> None:
        assert dispatch.location is not None
        self._home, self._gpu = home_of(dispatch), _cuda.gpu(dispatch.location)
        self.dispatch, self._destinations, self._insists = dispatch, destinations, insists
        self._recorder, self._is_eager = recorder_of(dispatch.program, self._gpu), eager or insists
        self._ports: Ports | None = None
        self._noted: set[int] = set()
        self._has_waited, self._deciding = False, threading.RLock()
        self.blame, self.rebuild = dispatch.blame, dispatch.rebuild
        super().__init__(
            function=dispatch.name,
            fallback=fallback,
            gpu=self._gpu,
            out_tree=dispatch.program.compiled.out_tree,
            patience=0 if self._is_eager or self._recorder.is_recorded else PATIENCE,
        )
        if self._home is not None and self._home.strict_capture:
            self.watched = self._home

    @property
    def reason(self) -> str:
        assert self._ports is not None
        count, stream = len(self._ports.template.kernels), "the caller's" if self._home else "the staging"
        return f"a recording of its {count} kernel{'s' * (count != 1)} is launched on {stream} stream"

    def consider(self) -> None:
        """Called when patience runs out. A longer program takes longer to compile, and must earn that."""
        extra = 0
        if not (self._is_eager or self._has_waited or self._recorder.is_recorded):
            self._has_waited = True
            try:
                extra = PATIENCE * (self._recorder.analyse().operations - 1)
            except Obstacle as obstacle:
                self.dispatch.stand_in(obstacle)
        if extra > 0:
            self.patience = extra
        else:
            self.decide()

    def hurry(self) -> None:
        """The call may be a warm-up for a capture, in which it would be too late to record."""
        self.decide(must=True)
        self.watched = None

    def decide(self, must: bool = False) -> bool:
        """Record now if that is sound and, unless it `must`, pays. Returns whether calls are replayed."""
        with self._deciding:
            try:
                if not self.is_installed:
                    self._record(must or self._is_eager)
            except Obstacle as obstacle:
                self.dispatch.stand_in(obstacle)
                if self._insists:
                    raise refusal(self.dispatch.name, str(obstacle)) from None
        return self.is_installed

    def _record(self, must: bool) -> None:
        recorder = self._recorder
        with _cuda.entered(self._gpu), _driver.relaxed():
            recorder.analyse()
            if not recorder.is_recorded and (objection := _cuda.capture_objection(self._home, self._gpu.ordinal)):
                self.dispatch.reason = "it has not been recorded"
                raise BridgeCaptureError(objection)
            if not must:
                self._check_that_it_pays()
            recording = recorder.record()
            with failures_as_obstacles():
                self._ports = Ports(self.dispatch, self._home, recorder, recording, self._destinations)
        self.install(**self._ports.settings)

    def _check_that_it_pays(self) -> None:
        recorder, intakes = self._recorder, self.dispatch.intakes
        inputs, results = (sum(model.nbytes for model in side) for side in (recorder.inputs, recorder.results))
        saves_a_copy = self._home is not None and self._home.own_results
        if inputs + results + self.dispatch.program.scratch_bytes > SIZE_LIMIT and not saves_a_copy:
            raise Obstacle(f"it works on more than {SIZE_LIMIT >> 20} MiB, so replay would save no time")
        staged = sum(intake.argument.nbytes for intake in intakes if intake.is_ferried)
        if staged + (results if self._home is None else 0) > _core.SHUTTLE_SIZE:
            raise Obstacle(f"it stages more than {_core.SHUTTLE_SIZE >> 20} MiB, so replay would save no time")
        lost = set(recorder.analyse().aliases) - set(recorder.compile().donors)
        if sum(recorder.results[index].nbytes for index in lost) > _LOST_DONATION_LIMIT:
            raise Obstacle("a recording would copy large donated arrays that XLA updates in place")

    def crossings(self, leaves: Sequence[Any], buffers: Sequence[Any]) -> list[Crossing]:
        assert self._ports is not None
        crossings, alignment = self.dispatch.crossings(leaves, buffers), self._ports.template.recording.alignment
        for index, (intake, buffer) in enumerate(zip(self.dispatch.intakes, buffers, strict=False)):
            if index not in self._ports.read:
                if crossings[index].mode != "scalar":
                    crossings[index] = Crossing("shared", "the program does not read it")
            elif travels_with_launch(intake):
                crossings[index] = Crossing("scalar", "its value travels with the launch")
            elif crossings[index].mode == "shared" and buffer is not None and buffer.pointer % alignment:
                crossings[index] = Crossing("copied", f"its address is not a multiple of {alignment}")
        return crossings

    # The compiled core calls the rest.

    def retries(self, error: Exception, is_first: bool) -> bool:
        if isinstance(error, BridgeCaptureError) and self.is_installed:
            return False
        # An `out` that has been written may be an input.
        return self.dispatch.retries(error, is_first and not self._destinations.outs)

    def may_fall_back(self) -> bool:
        if not self._insists:
            _fallbacks.note(f"{self.dispatch.name} takes dispatch whenever its library's pool is full.")
        return not self._insists

    def record_for_capture(self, error: BridgeCaptureError) -> None:
        if not self.decide(must=True):
            raise error

    def join_capture(
        self, leaves: list[Any], buffers: list[Any], stream: _core.Stream, others: list[_core.Stream] | None
    ) -> Any:
        assert self._ports is not None
        problem = None
        if self._home is None:
            problem = "its results go to the host. Ask for them on the GPU"
        elif self._ports.ferried:
            path = next(iter(self._ports.ferried.values())).argument.path
            problem = f"argument {path} is on the host. Move it to the GPU first"
        elif not all(is_numeric(out_type.dtype) for out_type in self.dispatch.program.out_types):
            problem = "a PRNG key among its results would belong to JAX. Return jax.random.key_data of it"
        elif others:
            problem = "its arrays' libraries are on different streams. Make one stream current in all of them"
        elif stream.handle() == _LEGACY_STREAM:
            problem = "it is made on the default stream. Make the capturing stream current"
        if problem is not None:
            raise BridgeCaptureError(f"{self.dispatch.name}: {_CAPTURING}, because {problem}.")
        with _driver.relaxed():
            return self.run_captured(leaves, buffers, stream)

    def append_to_capture(self, errand: _core.Errand, addresses: list[int]) -> None:
        assert self._ports is not None
        template = self._ports.template
        launches = relocation.apply(template.kernels, template.patches, addresses)
        graphs.append_to_capture(errand.stream.handle(), launches, (template.recording, errand.held))

    def permit_copy(self, index: int, leaves: list[Any], buffers: list[Any], is_needed: bool) -> None:
        """A donated array that goes to its `out` is not copied in the sense of `copy=False`."""
        intake, count = self.dispatch.intakes[index], len(self.dispatch.intakes)
        if not intake.may_copy or (index not in self._noted and _fallbacks.is_heard()):
            given = [None if i.argument.sharding else b for i, b in zip(self.dispatch.intakes, buffers, strict=False)]
            crossing = self.crossings(leaves[:count], given)[index]
            self._noted.add(index)
            if is_needed or crossing.mode == "copied":
                with naming(intake.argument.subject):
                    intake.permit(Crossing("copied", crossing.reason))

    def library_copy(self, index: int, leaf: Any, buffer: Buffer) -> Buffer | None:
        """The home library's own copy, which is quicker than ours."""
        intake = self.dispatch.intakes[index]
        library = intake.argument.library
        if library is not self._home or library.make_contiguous is None or intake.is_ferried:
            return None
        with naming(intake.argument.subject):
            return _transfer.contiguous(leaf, buffer, library)

    def copy_strided(self, stream: _core.Stream, destination: Buffer, source: Buffer) -> None:
        # A donated array and its heir may differ in dtype, but not in size.
        if destination.dtype != source.dtype:
            destination = _memory.dense(destination.pointer, source.shape, source.dtype, source.device, None)
        _strided.copy_range(_cuda.Link(self._gpu, stream), destination, 0, source, 0, source.size)

    def allocate_scratch(self, nbytes: int) -> Buffer:
        return _memory.scratch((nbytes,), _memory.BYTE, self._gpu.ordinal, STAGING)
