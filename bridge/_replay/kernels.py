"""Three small kernels: copy, fill, and write given bytes.

The driver refuses to point a graph's copy node at memory of another kind. A kernel it will point anywhere.
"""

import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxbridge import _core, _driver, _ptx
from jaxbridge._replay.obstacle import Obstacle
from jaxbridge._replay.relocation import Kernel, Patch

_MAX_BLOCKS, _MAX_ROWS = 1 << 20, 65535
_WIDTHS = (1, 2, 4, 8, 16)


def _rows(name: str, width: int) -> str:
    """Block (x, y) does a part of row y. `source` is an address for a copy and a bit pattern for a fill."""
    value = "v2.u64" if width == 16 else f"u{8 * width}"
    registers = "{%low, %high}" if width == 16 else "%low"
    load = f"mad.lo.u64 %at, %word, {width}, %from;\n    ld.global.{value} {registers}, [%at];\n"
    store = f"mad.lo.u64 %at, %word, {width}, %to;\n    st.global.{value} [%at], {registers};"
    return f"""
.visible .entry {name}{width}(
    .param .u64 destination, .param .u64 source, .param .u64 word_count, .param .u64 to_pitch, .param .u64 from_pitch
) {{
    .reg .u32 %y;
    .reg .u64 %to, %from, %pitch, %row, %at, %low, %high;
    mov.u32 %y, %ctaid.y;
    cvt.u64.u32 %row, %y;
    ld.param.u64 %to, [destination];
    ld.param.u64 %pitch, [to_pitch];
    mad.lo.u64 %to, %row, %pitch, %to;
    ld.param.u64 %from, [source];
    ld.param.u64 %pitch, [from_pitch];
    mad.lo.u64 %from, %row, %pitch, %from;
    mov.u64 %low, %from;
    mov.u64 %high, %from;
    {_ptx.for_each_word(load + store if name == "copy" else store)}
}}"""


# An entry is an address, a count of bytes, and up to 16 of them. Each thread writes one byte.
_ENTRY_BYTES, _ENTRIES = 32, 8
_DEPOSIT = f"""
.visible .entry deposit(.param .align 8 .b8 entries[{_ENTRY_BYTES * _ENTRIES}]) {{
    .reg .pred %is_used;
    .reg .u32 %thread, %entry, %value;
    .reg .u64 %cursor, %to, %count, %byte;
    mov.u32 %thread, %tid.x;
    shr.u32 %entry, %thread, 4;
    and.b32 %thread, %thread, 15;
    cvt.u64.u32 %byte, %thread;
    mov.u64 %cursor, entries;
    mad.wide.u32 %cursor, %entry, {_ENTRY_BYTES}, %cursor;
    ld.param.u64 %to, [%cursor];
    ld.param.u64 %count, [%cursor+8];
    setp.lt.u64 %is_used, %byte, %count;
    @!%is_used ret;
    add.u64 %cursor, %cursor, %byte;
    ld.param.u8 %value, [%cursor+16];
    add.u64 %to, %to, %byte;
    st.global.u8 [%to], %value;
    ret;
}}"""


class Deposit(NamedTuple):
    """A number that travels with the launch. Its value is two words of the address table, from `word` on."""

    region: int
    nbytes: int
    word: int


def source() -> bytes:
    entries = [_rows(name, width) for name in ("copy", "fill") for width in _WIDTHS]
    return _ptx.module(*entries, _DEPOSIT)


@functools.cache
def _functions(gpu: _core.Gpu) -> dict[str, int]:
    module = _driver.call("cuModuleLoadData", source())
    names = ["deposit", *(f"{name}{width}" for name in ("copy", "fill") for width in _WIDTHS)]
    return {name: int(_driver.call("cuModuleGetFunction", module, name.encode())) for name in names}


def with_deposits(
    gpu: _core.Gpu, deposits: Sequence[Deposit], launches: Sequence[Kernel], patches: Sequence[Patch]
) -> tuple[list[Kernel], list[Patch]]:
    """A recording, after kernels that write numbers into its regions."""
    first: list[Kernel] = []
    own = []
    for start in range(0, len(deposits), _ENTRIES):
        arguments = bytearray(_ENTRY_BYTES * _ENTRIES)
        for at, (region, nbytes, word) in zip(range(0, len(arguments), _ENTRY_BYTES), deposits[start:], strict=False):
            arguments[at + 8] = nbytes
            fields = [(at, region), (at + 16, word), (at + 24, word + 1)]
            own += [Patch(len(first), position, index, 0) for position, index in fields]
        geometry = (1, 1, 1, 16 * _ENTRIES, 1, 1, 0)
        first.append(Kernel(_functions(gpu)["deposit"], geometry, (0,), _after_last(len(first)), bytes(arguments)))
    shift = len(first)
    rest = [replace(k, after=tuple((i + shift, data) for i, data in k.after) or _after_last(shift)) for k in launches]
    return first + rest, own + [patch._replace(kernel=patch.kernel + shift) for patch in patches]


def _after_last(count: int) -> tuple[tuple[int, int], ...]:
    return ((count - 1, 0),) if count else ()


def copy(gpu: _core.Gpu, to: int, start: int, nbytes: int, rows: int, pitches: tuple[int, int]) -> Kernel:
    pitches = pitches if rows > 1 else (0, 0)
    return _launch(gpu, "copy", math.gcd(16, to, start, nbytes, *pitches), to, start, nbytes, rows, pitches)


def fill(gpu: _core.Gpu, to: int, element: bytes, nbytes: int, rows: int, pitch: int) -> Kernel:
    pattern, pitch = int.from_bytes(element * (8 // len(element)), "little"), pitch if rows > 1 else 0
    return _launch(gpu, "fill", math.gcd(16, to, nbytes, pitch), to, pattern, nbytes, rows, (pitch, 0))


def _launch(
    gpu: _core.Gpu, name: str, width: int, to: int, origin: int, nbytes: int, rows: int, pitches: tuple[int, int]
) -> Kernel:
    if rows > _MAX_ROWS:
        raise Obstacle(f"it makes a {name} of more than {_MAX_ROWS} separate rows")
    words = nbytes // width
    geometry = (min(max(-(-words // _ptx.THREADS), 1), _MAX_BLOCKS), rows, 1, _ptx.THREADS, 1, 1, 0)
    arguments = struct.pack("<5Q", to, origin, words, *pitches)
    return Kernel(_functions(gpu)[f"{name}{width}"], geometry, (0, 8, 16, 24, 32), (), arguments)
