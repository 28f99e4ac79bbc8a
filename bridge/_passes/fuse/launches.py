"""Each piece of a fused kernel's work as a launch: XLA's kernels, and our own for copies, fills, checks and tests."""

import functools
import math
from dataclasses import dataclass

from jaxbridge._ir import cubin
from jaxbridge._ir.ensemble import Move
from jaxbridge._ir.graph import Captured, Code, Copy, Fill, Kernel, Node, Slice, Slices
from jaxbridge._ir.recording import Flag
from jaxbridge._passes.fuse.body import Body
from jaxbridge._passes.fuse.parser import NotFusableError

WARP = 32
VOTE = "vote"
"""Our own kernels set the fused kernel's predicate of this name. The number of threads that do is a test's outcome."""
FIRST, TOTAL = "first_member", "all_members"
"""An ensemble's kernel has these registers: the number of its part's first member, and the size of the batch."""


@dataclass(frozen=True, eq=False)
class Launch:
    body: Body
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: Slices
    reads: Slices
    writes: Slices
    shared_bytes: int = 0

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def warps_per_block(self) -> int:
        return -(-self.threads // WARP)

    @property
    def warps(self) -> int:
        return math.prod(self.grid) * self.warps_per_block


class Launches:
    """The launches of one recording's nodes. Each kernel is parsed once."""

    def __init__(self) -> None:
        self._bodies: dict[Code, Body | str] = {}

    def of(self, node: Node) -> Launch:
        match node:
            case Kernel(function=Code() as code) if not node.attributes:
                return _of_kernel(node, self._body(code))
            case Copy():
                return copy(node.to, node.source)
            case Fill():
                return _fill(node)
        raise NotFusableError(
            "is launched by a library, by XLA with TMA, or by your own code"
            if isinstance(node, Captured)
            else "is not a kernel"
        )

    def _body(self, code: Code) -> Body:
        if code not in self._bodies:
            try:
                text = cubin.ptx_of(code.image)
                self._bodies[code] = "was compiled without its PTX" if text is None else Body(text)
            except NotFusableError as refusal:
                self._bodies[code] = str(refusal)
        if isinstance(body := self._bodies[code], str):
            raise NotFusableError(body)
        return body


def _of_kernel(kernel: Kernel, body: Body) -> Launch:
    places = {relocation.position: relocation[1:] for relocation in kernel.relocations}
    # Of two slices that begin at one address, the longer stands for both.
    parts = {(part.region, part.offset): part for part in sorted(kernel.reads + kernel.writes)}
    try:
        arguments = tuple(parts[places[kernel.offsets[at]]] for at in range(len(body.entry.parameters)))
    except LookupError:
        raise NotFusableError("takes an argument that is not an array") from None
    grid, block, shared = kernel.geometry[:3], kernel.geometry[3:6], body.entry.shared_bytes + kernel.geometry[6]
    launch = Launch(body, grid, block, arguments, kernel.reads, kernel.writes, shared)
    if launch.threads % WARP and (body.needs_whole_warps or (launch.threads > WARP and body.has_barrier)):
        raise NotFusableError("synchronises a part of a warp")
    return launch


@functools.lru_cache(256)
def _own(count: int, code: str) -> Body:
    """Make a kernel of `count` pointers, which `code` finds in %a0 and so on."""
    parameters = ", ".join(f".param .u64 p{at}" for at in range(count))
    loads = "".join(f"ld.param.u64 %a{at}, [p{at}];" for at in range(count))
    return Body(
        f".version 7.0 .target sm_50 .address_size 64 .entry own({parameters}) "
        f"{{ .reg .b64 %a<{count}>; .reg .b32 %w<4>, %i, %j; .reg .pred %is; {loads} {code} }}"
    )


def _word(width: int) -> tuple[str, str]:
    """Return the type of an access to so many bytes, and its registers."""
    return {16: ("v4.b32", "{%w0, %w1, %w2, %w3}"), 8: ("v2.b32", "{%w0, %w1}")}.get(width, (f"u{8 * width}", "%w0"))


def _on_each(count: int, parts: Slices, code: str) -> Launch:
    """Run `code` on `count` threads, each with its number in %i. It writes the first of `parts`."""
    start = "mov.u32 %i, %tid.x;"
    if count > WARP:
        start += f"mov.u32 %j, %ctaid.x; mad.lo.u32 %i, %j, {WARP}, %i; setp.ge.u32 %is, %i, {count}; @%is ret;"
    grid, block = (-(-count // WARP), 1, 1), (min(count, WARP) or 1, 1, 1)
    return Launch(_own(len(parts), start + code), grid, block, parts, parts[1:], parts[:1])


def _on_words(to: Slice, sources: Slices, width: int, produce: str) -> Launch:
    """Give each word a thread. `produce` sets WORD, and finds the source's word at %a1."""
    parts, (kind, word) = (to, *sources), _word(width)
    code = "".join(f"mad.wide.u32 %a{at}, %i, {width}, %a{at};" for at in range(len(parts)))
    code += f"{produce} st.global.KIND [%a0], WORD;".replace("KIND", kind).replace("WORD", word)
    return _on_each(to.nbytes // width, parts, code)


def copy(to: Slice, source: Slice) -> Launch:
    return _on_words(to, (source,), math.gcd(16, to.nbytes, to.offset, source.offset), "ld.global.KIND WORD, [%a1];")


def move_members(move: Move, members: int, gathers: bool) -> Launch:
    """Copy a part's members in or out. Past the end of the batch, the last is read again and nothing is written."""
    width, batch = math.gcd(16, move.rows.inner_bytes), Slice(move.region, 0, 1)
    words, (kind, word) = move.rows.inner_bytes // width, _word(width)
    members, total = (members, TOTAL) if move.is_mapped else (1, "1")
    ours, theirs = ("%a0", "%a1") if gathers else ("%a1", "%a0")
    code = f"""
        .reg .b64 %member, %total, %at; mov.u64 %total, {total};
        {_divided("%w0", "%w1", "%i", words)} {_divided("%w2", "%w3", "%w0", members)}
        cvt.u64.u32 %member, %w3; add.u64 %member, %member, {FIRST}; setp.ge.u64 %is, %member, %total;
        {"@%is sub.u64 %member, %total, 1;" if gathers else "@%is ret;"}
        cvt.u64.u32 %at, %w2; mad.lo.u64 %at, %at, %total, %member;
        mad.lo.u64 {theirs}, %at, {move.rows.inner_bytes}, {theirs}; mad.wide.u32 {theirs}, %w1, {width}, {theirs};
        mad.wide.u32 {ours}, %i, {width}, {ours};
        ld.global.{kind} {word}, [%a1]; st.global.{kind} [%a0], {word};"""
    return _on_each(move.own.nbytes // width, (move.own, batch) if gathers else (batch, move.own), code)


def _divided(quotient: str, remainder: str, number: str, divisor: int) -> str:
    if divisor.bit_count() == 1:
        return (
            f"shr.u32 {quotient}, {number}, {divisor.bit_length() - 1}; and.b32 {remainder}, {number}, {divisor - 1};"
        )
    return f"div.u32 {quotient}, {number}, {divisor}; mad.lo.s32 {remainder}, {quotient}, {-divisor}, {number};"


def _fill(node: Fill) -> Launch:
    value = int.from_bytes((node.pattern * 4)[:4], "little")
    produce = "".join(f"mov.b32 %w{at}, {value};" for at in range(4))
    return _on_words(node.to, (), math.gcd(16, node.to.nbytes, node.to.offset), produce)


def _choose(index: Slice, count: int) -> str:
    """Put the number of a Switch's branch in %w0, from its index at %a0."""
    if index.nbytes == 1:
        return "ld.global.u8 %w0, [%a0]; setp.eq.u32 %is, %w0, 0; selp.u32 %w0, 1, 0, %is;"
    return f"ld.global.u32 %w0, [%a0]; min.u32 %w0, %w0, {count - 1};"


def branch_test(index: Slice, count: int, blocks: int) -> Launch:
    """In each block, have as many threads vote as the number of the branch to take."""
    body = _own(1, f"{_choose(index, count)} mov.u32 %i, %tid.x; setp.lt.u32 {VOTE}, %i, %w0;")
    return Launch(body, (blocks, 1, 1), (max(count - 1, 1), 1, 1), (index,), (index,), ())


def loop_test(condition: Slice, flag: Flag | None, blocks: int) -> Launch:
    """In each block, have one thread vote if the loop goes on. On void data it might never end."""
    parts = (condition,) if flag is None else (condition, flag.device)
    code = f"ld.global.u8 %w0, [%a0]; setp.ne.u32 {VOTE}, %w0, 0;"
    code += "" if flag is None else f"ld.global.u32 %w1, [%a1]; setp.eq.and.u32 {VOTE}, %w1, 0, {VOTE};"
    return Launch(_own(len(parts), code), (blocks, 1, 1), (1, 1, 1), parts, parts, ())


def raise_flag(flag: Flag, index: Slice | None = None, choice: int = 0) -> Launch:
    """Raise the flag: always, or if `index` chooses the branch `choice` of two."""
    reads = () if index is None else (index,)
    code = "setp.eq.u32 %is, 0, 0;" if index is None else f"{_choose(index, 2)} setp.eq.u32 %is, %w0, {choice};"
    # A volatile store keeps the host's copy out of shared memory.
    code += f"@%is st.global.u32 [%a{len(reads)}], 1; @%is st.volatile.global.u32 [%a{len(reads) + 1}], 1;"
    return Launch(_own(len(reads) + 2, code), (1, 1, 1), (1, 1, 1), (*reads, *flag), reads, (flag.device,))
