"""Keeping XLA's own threads from spoiling other libraries' captures.

While any thread captures in global mode, as torch does, CUDA forbids some calls to all threads that are not in relaxed
mode. XLA makes such calls unasked. One thread queries each of its streams every five seconds:
https://github.com/openxla/xla/blob/main/xla/stream_executor/cuda/host_callback_registry.cc
Another keeps an executable until its last run has ended, and so unloads one that was dropped meanwhile:
ThenRelease in https://github.com/openxla/xla/blob/main/xla/pjrt/local_device_state.h

XLA has no setting for this. It calls the driver through a table, and makes a context current before it frees anything.
We point those entries and the query's at functions that first put the thread in relaxed mode.
"""

import ctypes
import functools
import mmap
import re

import numpy as np

from jaxbridge import _core
from jaxbridge._cuda import driver
from jaxbridge._ir.cubin import sections

_SYMBOL = np.dtype([("name", "u4"), ("rest", "u4"), ("value", "u8"), ("size", "u8")])
# More than the driver has functions.
_TABLE_WORDS = 1024
_CALLS = "cuStreamQuery", "cuCtxSetCurrent", "cuCtxPushCurrent_v2"


def symbols_in(path: bytes, *names: bytes) -> list[int]:
    """Return the offset of each of these symbols that a shared library has. Local ones count too."""
    with open(path, "rb") as file:
        found = sections(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    symbols, strings = np.frombuffer(found.get(b".symtab", b""), _SYMBOL), found.get(b".strtab", b"")
    text = np.frombuffer(strings, np.uint8)
    offsets = []
    for name in names:
        # NumPy lets the first compilation go on meanwhile.
        matching = np.flatnonzero(symbols["name"] < len(text) - len(name))
        for at, letter in reversed(list(enumerate(name + b"\0"))):
            matching = matching[text[symbols["name"][matching] + at] == letter]
        offsets += symbols["value"][matching].tolist()
    return offsets


@functools.cache
def relax() -> None:
    """Change the table of JAX's CUDA plug-in for good, if that is loaded and has one. A GPU must be current."""
    with open("/proc/self/maps", "rb") as maps:
        plugin = re.search(rb"^(\w+)-\w+ \S+ 0+ \S+ \d+ +(.*/xla_cuda_plugin\.so)$", maps.read(), re.MULTILINE)
    offsets = [] if plugin is None else symbols_in(plugin[2], b"_cuda_tramp_table", *map(str.encode, _CALLS))
    if plugin is None or len(offsets) != 1 + len(_CALLS):
        return
    table, *stubs = (int(plugin[1], 16) + offset for offset in offsets)
    query, set_context, push_context = map(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t), stubs)
    with driver.relaxed():
        # The first call of each fills its entry in.
        stream, context = driver.call("cuStreamCreate", 1), int(driver.call("cuCtxGetCurrent"))
        query(int(stream))
        set_context(context)
        push_context(context)
        driver.call("cuCtxPopCurrent")
        driver.call("cuStreamDestroy", stream)
    library, entries = ctypes.CDLL("libcuda.so.1"), (ctypes.c_size_t * _TABLE_WORDS).from_address(table)
    exchange, *calls = (
        ctypes.cast(library[name], ctypes.c_void_p).value or 0
        for name in ("cuThreadExchangeStreamCaptureMode", *_CALLS)
    )
    for call, relaxing in zip(calls, _core.relaxing_calls(exchange, calls), strict=True):
        if call in entries[:]:
            entries[entries[:].index(call)] = relaxing
