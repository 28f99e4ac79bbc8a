"""Watching some of a callback's runs for what its library cannot prevent: written arguments, and unwritten results."""

import ctypes
import functools
import logging
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from jaxbridge import _core, _cuda, _driver, _memory, _ptx
from jaxbridge._core import Buffer
from jaxbridge._errors import BridgeMemoryError, BridgeValueError

FIRST_RUNS = 16
"""These are all watched. After them the gaps double, so that a loop pays next to nothing."""

# As a float of any width, this is NaN.
_POISON = 0xFF


def _restore_entry(width: int) -> str:
    body = f"""
    mad.lo.u64 %at, %word, {width}, %from;
    ld.u{8 * width} %old, [%at];
    mad.lo.u64 %at, %word, {width}, %to;
    ld.u{8 * width} %new, [%at];
    setp.ne.u32 %differs, %old, %new;
    @%differs st.u{8 * width} [%at], %old;
    @%differs st.u32 [%bell], 1;"""
    return f"""
.visible .entry restore{width}(
    .param .u64 destination, .param .u64 source, .param .u64 word_count, .param .u64 alarm
) {{
    .reg .pred %differs;
    .reg .u32 %old, %new;
    .reg .u64 %to, %from, %bell, %at;
    ld.param.u64 %to, [destination];
    ld.param.u64 %from, [source];
    ld.param.u64 %bell, [alarm];
    {_ptx.for_each_word(body)}
}}"""


@functools.cache
def _restore_kernels(gpu: _core.Gpu) -> dict[int, Any]:
    module = _driver.call("cuModuleLoadData", _ptx.module(*map(_restore_entry, (1, 4))))
    return {width: _driver.call("cuModuleGetFunction", module, f"restore{width}".encode()) for width in (1, 4)}


def fill_bytes(station: _core.Station, buffer: Buffer, value: int) -> None:
    if buffer.nbytes and station.stream is not None:
        _driver.call("cuMemsetD8Async", buffer.pointer, value, buffer.nbytes, station.stream.handle())
    elif buffer.nbytes:
        ctypes.memset(buffer.pointer, value, buffer.nbytes)


class Watch:
    """A watched run saves the arguments, and puts back what the function changes. That sets an alarm in host memory.

    The host never waits for the alarm. Once it has gone off, every run is watched.
    """

    def __init__(self, subject: str, guards_inputs: bool, poisons_outputs: bool) -> None:
        self._subject, self._guards_inputs, self._poisons_outputs = subject, guards_inputs, poisons_outputs
        self._alarm: Buffer | None = None
        self._first_runs_over: _cuda.Event | None = None
        self._watched = 0
        self.has_written = False

    @property
    def is_ringing(self) -> bool:
        return self._alarm is not None and bool(_memory.as_ndarray(self._alarm)[0])

    def run(self, station: _core.Station, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        self._watched += 1
        # Asked before the alarm is read, so that no write of those runs can come after.
        is_trusted = station.runs > FIRST_RUNS and (self._first_runs_over is None or self._first_runs_over.done())
        self._listen(station)
        is_trusted &= not self.has_written
        station.next_audit = 2 * station.runs if is_trusted else station.runs + 1
        with ExitStack() as afterwards:
            if self._guards_inputs and station.gpu is not None and station.runs == FIRST_RUNS:
                afterwards.callback(self._mark_end, station)
            for buffer in inputs if self._guards_inputs else ():
                if buffer.nbytes:
                    # A run that fits in memory is not to fail for being watched.
                    with suppress(MemoryError, BridgeMemoryError):
                        self._guard(station, buffer, afterwards)
            for buffer in outputs if self._poisons_outputs else ():
                fill_bytes(station, buffer, _POISON)
            station.run(inputs, outputs)
        self._listen(station)

    def _listen(self, station: _core.Station) -> None:
        if self.has_written or not self.is_ringing:
            return
        self.has_written, station.next_audit = True, 0
        remedy = "Work on a copy, or pass copy=True."
        if self._watched < station.runs:
            raise BridgeValueError(f"it writes to an argument, and earlier calls may have changed JAX arrays. {remedy}")
        logging.getLogger("jaxbridge").warning(
            "%s writes to an argument, so each call now saves and restores them all. %s", self._subject, remedy
        )

    def _mark_end(self, station: _core.Station) -> None:
        assert station.stream is not None
        self._first_runs_over = _cuda.Event(station.stream.handle())

    def _guard(self, station: _core.Station, buffer: Buffer, afterwards: ExitStack) -> None:
        if self._alarm is None:
            self._alarm = _new_alarm(station.gpu)
            station.alarm = self._alarm.pointer
        if station.gpu is None or station.stream is None:
            now = np.frombuffer(buffer, np.uint8)
            afterwards.callback(self._restore_on_host, now, now.copy())
            return
        stream, kernels = station.stream.handle(), _restore_kernels(station.gpu)
        saved = int(_driver.call("cuMemAllocAsync", buffer.nbytes, stream))
        afterwards.callback(_driver.call, "cuMemFreeAsync", saved, stream)
        station.gpu.copy(saved, buffer.pointer, buffer.nbytes, stream)
        width = 1 if buffer.nbytes % 4 or buffer.pointer % 4 else 4
        words = [buffer.pointer, saved, buffer.nbytes // width, self._alarm.pointer]
        afterwards.callback(_ptx.launch, kernels[width], words[2], list(map(ctypes.c_uint64, words)), stream)

    def _restore_on_host(self, now: np.ndarray, saved: np.ndarray) -> None:
        assert self._alarm is not None
        if not np.array_equal(now, saved):
            now[:] = saved
            _memory.as_ndarray(self._alarm)[0] = 1


class _Alarms:
    """Words of pinned memory, which a kernel can set. One that has been given out is never reused."""

    _WORDS = 1024

    def __init__(self, gpu: _core.Gpu) -> None:
        self._gpu, self._free = gpu, list[Buffer]()

    def take(self) -> Buffer:
        with suppress(IndexError):
            return self._free.pop()
        page = _memory.from_driver("pinned", 4 * self._WORDS, self._gpu, -1)
        self._free = [_memory.dense(page.pointer + 4 * at, (1,), _WORD, -1, page) for at in range(self._WORDS)]
        return self.take()


_WORD = np.dtype(np.uint32)
_alarms = functools.cache(_Alarms)


def _new_alarm(gpu: _core.Gpu | None) -> Buffer:
    alarm = _memory.host_buffer((1,), _WORD, None) if gpu is None else _alarms(gpu).take()
    _memory.as_ndarray(alarm)[0] = 0
    return alarm
