"""Writing a fused kernel's PTX. A launch becomes a range of warps, a dependency a barrier, and a loop a branch.

https://docs.nvidia.com/cuda/parallel-thread-execution/#parallel-synchronization-and-communication-instructions-bar
"""

import itertools
import math
import re
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from jaxbridge._ir.graph import Code, Kernel, Relocation, Slice, align_up
from jaxbridge._passes.fuse import launches
from jaxbridge._passes.fuse.body import MASK, SYNC, Space
from jaxbridge._passes.fuse.launches import VOTE, WARP, Launch
from jaxbridge._passes.fuse.levels import Assignment, Task, rounds
from jaxbridge._passes.fuse.parser import SHARED_ALIGNMENT
from jaxbridge._passes.fuse.placement import SharedLayout
from jaxbridge._passes.fuse.steps import Branch, Loop, Step, Straight, walk

FUSED = "jaxbridge_fused"
# As many of XLA's blocks as this may have their shared memory at once.
_CONCURRENT_BLOCKS = 8
_HOPPER = 90
# A block of one warp has no loop over a task's units if they have at most this many instructions in all.
_UNROLLED = 1500


class Team(NamedTuple):
    """The threads that run a fused kernel: one block or a cluster of them, each of at most `warps`."""

    blocks: int
    warps: int
    largest: int
    """The most warps that a kernel may have and still join. It is at most 2**16."""


def emit(steps: Sequence[Step], team: Team, shared_bytes: int, fresh: Container[int], dead: Container[int]) -> Kernel:
    """Return the kernel, with PTX as its code. `SharedLayout` explains the last two arguments."""
    uses = list(walk(steps))
    every = [launch for launch, _ in uses]
    warps = min(team.warps, max(4, *(math.ceil(launch.warps / team.blocks) for launch in every)))
    own_bytes = room_for_blocks(every, _CONCURRENT_BLOCKS, shared_bytes // 4)
    # A cluster's blocks cannot see each other's shared memory by plain loads.
    placement = SharedLayout(uses, own_bytes, shared_bytes if team.blocks == 1 else 0, fresh, dead)
    emitter = Emitter(every, team.blocks, warps, placement)
    lines = [*emitter.move(placement.loaded, 1), *emitter.sequence(steps), *emitter.move(placement.stored, 0)]
    return emitter.kernel(lines)


def room_for_blocks(every: Sequence[Launch], count: int, limit: int) -> int:
    """Return the shared memory to keep for `count` of XLA's blocks, or for fewer if that would pass `limit`."""
    largest = align_up(max(launch.shared_bytes for launch in every), SHARED_ALIGNMENT)
    return max(largest, min(count * largest, limit))


def _quotient(to: str, number: str, divisor: int) -> str:
    """Divide a number that is below 2**32 / divisor. For `div`, ptxas would work the reciprocal out at run time."""
    if divisor.bit_count() == 1:
        return f"shr.u32 {to}, {number}, {divisor.bit_length() - 1};"
    return f"mul.hi.u32 {to}, {number}, {(1 << 32) // divisor + 1};"


def _remainder(to: str, number: str, divisor: int) -> str:
    if divisor.bit_count() == 1:
        return f"and.b32 {to}, {number}, {divisor - 1};"
    return f"{_quotient('%_times', number, divisor)} mad.lo.s32 {to}, %_times, {-divisor}, {number};"


class Emitter:
    """Writes one kernel for `every` launch. Its blocks get more than `warps` if one of XLA's needs that."""

    def __init__(self, every: Sequence[Launch], blocks: int, warps: int, placement: SharedLayout) -> None:
        self._launches, self._blocks, self._placement, self._own_bytes = every, blocks, placement, placement.start
        self._labels, self._regions = itertools.count(), dict[int, None]()
        self._warps = max(warps, *(Task([launch]).width for launch in every))
        self._moves: dict[Launch, int] = {}

    def kernel(self, lines: Sequence[str]) -> Kernel:
        place, entries = self._placement, [launch.body.entry for launch in self._launches]
        version, target = max((entry.version, entry.target) for entry in entries)
        waits = "griddepcontrol.wait;" * (int(re.sub(r"\D", "", target)) >= _HOPPER)
        cluster = f".reqnctapercluster {self._blocks}, 1, 1" * (self._blocks > 1)
        helpers, code = "\n".join(dict.fromkeys(text for entry in entries for text in entry.helpers)), "\n".join(lines)
        text = f""".version {version[0]}.{version[1]}
.target {target}
.address_size 64
.extern .shared .align 256 .b8 arena[];
{helpers}
.visible .entry {FUSED}({", ".join(f".param .u64 region{region}" for region in self._regions)})
.reqntid {WARP * self._warps}, 1, 1 .minnctapersm 1 {cluster} {{
.reg .u32 %_lane, %_warp, %_block, %_thread, %_in_block, %_unit, %_group, %_times;
.reg .u32 %_barrier, %_mask, %_votes, %_own32, %_base32;
.reg .u64 %_own, %_base;
.reg .pred %_is, {VOTE};
{waits}
mov.u32 %_thread, %tid.x; and.b32 %_lane, %_thread, 31; shr.u32 %_warp, %_thread, 5;
// This tells ptxas that branches on the warp's number do not diverge.
{"shfl.sync.idx.b32 %_warp, %_warp, 0, 31, -1;" if self._warps > 1 else "mov.u32 %_warp, 0;"}
mov.u32 %_block, {"%ctaid.x" if cluster else 0}; mov.u32 %_base32, arena; cvt.u64.u32 %_base, %_base32;
setp.ne.u32 {VOTE}, 0, 0;
{code}
ret;
}}
"""
        reads = [part for launch in self._launches for part in launch.reads if place.offset_of(part) is None]
        writes = [part for launch in self._launches for part in launch.writes if place.offset_of(part) is None]
        return Kernel(
            Code(text.encode(), FUSED),
            (self._blocks, 1, 1, WARP * self._warps, 1, 1, place.end),
            tuple(range(0, 8 * len(self._regions), 8)),
            bytes(8 * len(self._regions)),
            tuple(Relocation(8 * at, region, 0) for at, region in enumerate(self._regions)),
            tuple(dict.fromkeys([*reads, *place.loaded])),
            tuple(dict.fromkeys([*writes, *place.stored])),
        )

    def _label(self) -> str:
        return f"$_{next(self._labels)}"

    def move(self, spans: Sequence[Slice], at_home: int) -> Iterator[str]:
        """Copy spans between shared memory and their regions. The argument `at_home` is the one in its region."""
        moves = [launches.copy(span, span) for span in spans]
        self._moves |= dict.fromkeys(moves, at_home)
        return self._level([Task([move]) for move in moves], False) if moves else iter(())

    def sequence(self, steps: Sequence[Step]) -> Iterator[str]:
        for step in steps:
            top, end = self._label(), self._label()
            match step:
                case Straight():
                    for level in step.levels:
                        yield from self._level(level, step.votes and level is step.levels[-1])
                case Loop(trip_count=None):
                    yield f"setp.eq.u32 %_is, %_votes, 0; @%_is bra.uni {end}; {top}:"
                    yield from self.sequence(step.body)
                    yield f"setp.ne.u32 %_is, %_votes, 0; @%_is bra.uni {top}; {end}:"
                case Loop(trip_count=int(count)):
                    turns, kind = f"%_turns{top[2:]}", "u32" if count < 1 << 32 else "u64"
                    yield f'{{ .reg .{kind} {turns}; mov.{kind} {turns}, {count}; {top}: .pragma "nounroll";'
                    yield from self.sequence(step.body)
                    yield f"sub.{kind} {turns}, {turns}, 1; setp.ne.{kind} %_is, {turns}, 0; @%_is bra.uni {top}; }}"
                case Branch():
                    for number, body in enumerate(step.bodies):
                        yield f"setp.ne.u32 %_is, %_votes, {number}; @%_is bra.uni {(other := self._label())};"
                        yield from self.sequence(body)
                        yield f"bra.uni {end}; {other}:"
                    yield f"{end}:"

    def _level(self, tasks: Sequence[Task], votes: bool) -> Iterator[str]:
        is_in_use = False
        for assigned in rounds(tasks, self._warps, self._blocks, self._own_bytes):
            # Rounds reuse named barriers and shared memory.
            if any(each.task.width > 1 or each.task.shared_bytes for each in assigned):
                yield "barrier.sync.aligned 0;" * (is_in_use and self._warps > 1)
                is_in_use = True
            end = self._label()
            if assigned[-1].end < self._warps:
                yield f"setp.ge.u32 %_is, %_warp, {assigned[-1].end}; @%_is bra.uni {end};"
            yield from self._search(assigned, end)
            yield f"{end}: bar.warp.sync -1;"
        if self._blocks > 1:
            yield "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
        if votes and self._warps == 1:
            yield f"vote.sync.ballot.b32 %_votes, {VOTE}, -1; popc.b32 %_votes, %_votes; setp.ne.u32 {VOTE}, 0, 0;"
        elif votes:
            yield f"barrier.red.popc.aligned.u32 %_votes, 0, {VOTE}; setp.ne.u32 {VOTE}, 0, 0;"
        elif self._blocks == 1 and self._warps > 1:
            yield "barrier.sync.aligned 0;"

    def _search(self, assigned: Sequence[Assignment], end: str) -> Iterator[str]:
        """Send each warp to its task, by halves."""
        if len(assigned) == 1:
            yield from (*self._task(assigned[0], end), f"bra {end};")
            return
        half, upper = len(assigned) // 2, self._label()
        yield f"setp.ge.u32 %_is, %_warp, {assigned[half].first}; @%_is bra.uni {upper};"
        yield from (*self._search(assigned[:half], end), f"{upper}:", *self._search(assigned[half:], end))

    def _task(self, assigned: Assignment, end: str) -> Iterator[str]:
        task, first, groups, barrier, shared = assigned
        stride, top = groups * self._blocks, self._label()
        yield f"sub.u32 %_in_block, %_warp, {first};"
        yield _quotient("%_group", "%_in_block", task.width) if groups > 1 else "mov.u32 %_group, 0;"
        yield f"mad.lo.s32 %_in_block, %_group, {-task.width}, %_in_block;"
        yield f"mad.lo.u32 %_unit, %_group, {self._blocks}, %_block;"
        if task.shared_bytes:
            yield f"mad.lo.u32 %_own32, %_group, {task.shared_bytes}, %_base32; add.u32 %_own32, %_own32, {shared};"
            yield "cvt.u64.u32 %_own, %_own32;"
        if task.units < stride:
            yield f"setp.ge.u32 %_is, %_unit, {task.units}; @%_is bra.uni {end};"
        sync = f"bar.sync {'%_barrier' if groups > 1 else barrier}, {WARP * task.width};"
        yield f"add.u32 %_barrier, %_group, {barrier}; {top}:"
        within = sync if task.width > 1 else f"bar.warp.sync {MASK};"
        yield from self._chain(task.launches, within)
        if self._warps == self._blocks == 1 and task.units * task.cost <= _UNROLLED:
            # With constant units ptxas folds the indices, and overlaps one unit's loads with another's.
            for unit in range(1, task.units):
                body = task.launches[0].body
                yield "bar.warp.sync -1;" * (body.has_barrier or body.exchanges_in_warps) + f"mov.u32 %_unit, {unit};"
                yield from self._chain(task.launches, within)
        elif task.units > stride:
            yield "bar.warp.sync -1;" + sync * (task.width > 1)
            yield f"add.u32 %_unit, %_unit, {stride}; setp.lt.u32 %_is, %_unit, {task.units}; @%_is bra.uni {top};"

    def _chain(self, chain: Sequence[Launch], sync: str) -> Iterator[str]:
        """Between launches of one thread nothing waits, so ptxas can keep a value in its register."""
        parts: list[list[Launch]] = []
        for launch in chain:
            # Given a constant in that way, ptxas could round differently from the hardware's approximation.
            is_joined = parts and parts[-1][-1].threads == launch.threads == 1 and not launch.body.approximates
            parts[-1:] = [[*parts[-1], launch]] if is_joined else [*parts[-1:], [launch]]
        for part in parts:
            launch, skip = part[0], self._label()
            yield "bar.warp.sync -1;" * (part is not parts[0])
            if launch.warps_per_block == 1:
                yield "mov.u32 %_thread, %_lane;"
            elif launch.warps == launch.warps_per_block and not launch.body.has_barrier:
                yield f"mad.lo.u32 %_thread, %_unit, {WARP}, %_lane;"
            else:
                yield "" if launch.body.has_barrier else _remainder("%_in_block", "%_unit", launch.warps_per_block)
                yield f"mad.lo.u32 %_thread, %_in_block, {WARP}, %_lane;"
            whole, rest = divmod(launch.threads, WARP)
            mask = str((1 << (rest or WARP)) - 1)
            if rest:
                yield f"setp.ge.u32 %_is, %_thread, {launch.threads}; @%_is bra {skip};"
            if rest and whole and launch.body.exchanges_in_warps:
                # Only the block's last warp lacks some lanes.
                yield f"setp.lt.u32 %_is, %_thread, {whole * WARP}; selp.b32 %_mask, -1, {mask}, %_is;"
                mask = "%_mask"
            yield from (self._pasted(each).replace(SYNC, sync).replace(MASK, mask) for each in part)
            yield f"{skip}:"

    def address(self, to: str, part: Slice) -> str:
        """Put the address of a slice of global memory in a register."""
        return f"{self.parameter(to, part.region)} cvta.to.global.u64 {to}, {to}; add.u64 {to}, {to}, {part.offset};"

    def parameter(self, to: str, region: int) -> str:
        self._regions[region] = None
        return f"ld.param.u64 {to}, [region{region}];"

    def _pasted(self, launch: Launch) -> str:
        lines, spaces, place = [f"{{ .reg .u64 %_arg<{len(launch.arguments)}>;"], [], self._placement
        for number, part in enumerate(launch.arguments):
            offset = None if self._moves.get(launch) == number else place.offset_of(part)
            if offset is None:
                lines.append(self.address(f"%_arg{number}", part))
                spaces.append(Space.GLOBAL if place.span_of(part) in place.written else Space.READ_ONLY)
            else:
                lines.append(f"add.u64 %_arg{number}, %_base, {offset};")
                spaces.append(Space.SHARED)
        for name, axis in launch.body.grid_registers:
            sizes, at, to = launch.block if name.endswith("tid") else launch.grid, "xyz".index(axis), f"%_{name}_{axis}"
            lines.append(f".reg .u32 {to};")
            if name.startswith("n") or sizes[at] == 1:
                lines.append(f"mov.u32 {to}, {sizes[at] if name.startswith('n') else 0};")
                continue
            flat, per_block = ("%_thread", 1) if name == "tid" else ("%_unit", launch.warps_per_block)
            step = math.prod(sizes[:at]) * (1 if launch.body.has_barrier else per_block)
            lines.append(_quotient(to, flat, step))
            lines.append(_remainder(to, to, sizes[at]) * (math.prod(sizes[at + 1 :]) > 1))
        return "\n".join([*lines, launch.body.text(spaces), "$_leave: }"])
