"""Telling pointers from data in recorded kernel arguments. Pure functions.

The program is captured twice, with every buffer at another address. A word that moved with a buffer points into it.
"""

import enum
import struct
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jaxbridge._replay.obstacle import Obstacle

_WORD = struct.Struct("<Q")
# cuSOLVER passes pointers beyond its workspace, and does not use them.
_OVERREACH = 1 << 26
FAR = 1 << 20
"""More than a library rounds an address by."""
_GPU_PAGE = 1 << 21


class Meaning(enum.Enum):
    """What a word is, taken as an address."""

    NOTHING = enum.auto()
    HOST = enum.auto()
    """Memory of this process that no kernel was meant to see."""
    CONSTANT = enum.auto()
    SPLICED = enum.auto()
    """Within reach of a kernel, but see `looks_spliced`."""
    SHARED = enum.auto()
    """Any other memory that a kernel can reach."""


class Region(NamedTuple):
    start: int
    nbytes: int

    def holds(self, address: int, margin: int = 0) -> bool:
        """A pointer to the end counts: kernels are given those as bounds."""
        return self.start - margin <= address <= self.start + self.nbytes + margin


@dataclass(frozen=True)
class Kernel:
    """One launch. Two are equal if they differ in nothing but the values of their arguments."""

    function: int
    geometry: tuple[int, ...]
    """The grid, the block, and the bytes of shared memory."""
    offsets: tuple[int, ...]
    """Where each argument begins in `arguments`."""
    after: tuple[tuple[int, int], ...]
    """The index of each kernel that it depends on, with the driver's data for that edge."""
    arguments: bytes = field(compare=False)
    node: int = field(default=0, compare=False)
    """The captured node that holds its launch attributes, if any."""


class Take(NamedTuple):
    """One capture, and where the buffers lay in it."""

    kernels: Sequence[Kernel]
    regions: Sequence[Region]
    pooled: int = 0
    """How many of the last regions are a callback's temporaries. A pool need not use its blocks in one order."""

    @property
    def fixed(self) -> Sequence[Region]:
        """The regions that play the same part in every take."""
        return self.regions[: len(self.regions) - self.pooled]

    def with_pool(self, blocks: Iterable[Region]) -> "Take":
        merged = merge(blocks)
        return Take(self.kernels, [*self.regions, *merged], len(merged))

    def block_of(self, word: int) -> int | None:
        return next((at for at in range(len(self.fixed), len(self.regions)) if self.regions[at].holds(word)), None)


class Slot(NamedTuple):
    """One word of a kernel function's arguments, in any of its launches."""

    function: int
    word: int


class Patch(NamedTuple):
    """The word at `position` in a kernel's arguments is a region's address plus `addend`."""

    kernel: int
    position: int
    region: int
    addend: int


def merge(regions: Iterable[Region]) -> list[Region]:
    """Those that overlap or touch become one, in the order of their first appearance."""
    merged: list[tuple[int, Region]] = []
    for order, region in sorted(enumerate(regions), key=lambda pair: pair[1]):
        if merged and merged[-1][1].holds(region.start):
            earliest, (start, nbytes) = merged.pop()
            order, region = min(order, earliest), Region(start, max(nbytes, region.start + region.nbytes - start))
        merged.append((order, region))
    return [region for _, region in sorted(merged)]


def looks_spliced(word: int, block_start: int) -> bool:
    """Whether a word is a small int32 beside half of an old pointer, as cuDNN and cuFFT leave in a struct's gaps.

    That points just past a multiple of 4 GiB, which may lie within any large block. A library's own block is
    small, and is noticed by the pointer to its start.
    """
    low = word % (1 << 32)
    return 0 < low < _GPU_PAGE and block_start < word - low


def relocate(first: Take, second: Take, meaning: Callable[[int], Meaning], plain: Container[Slot] = ()) -> list[Patch]:
    """Every pointer into a region. Raises unless each other word is known to be safe as the first take has it.

    Those in `plain` slots are known to be safe already.
    """
    sizes = [[region.nbytes for region in take.fixed] for take in (first, second)]
    if list(first.kernels) != list(second.kernels) or sizes[0] != sizes[1]:
        raise Obstacle("the kernels that it launches depend on where its arrays lie")
    by_shift: dict[int, list[int]] = {}
    for index, (before, after) in enumerate(zip(first.fixed, second.fixed, strict=True)):
        if before.start == after.start:
            raise Obstacle("XLA puts its scratch at one address every time, so pointers to it cannot be found")
        by_shift.setdefault(after.start - before.start, []).append(index)
    patches = []
    for index, (here, there) in enumerate(zip(first.kernels, second.kernels, strict=True)):
        for position, (old, new) in enumerate(zip(_words(here), _words(there), strict=True)):
            owner = first.block_of(old) if first.pooled and second.block_of(new) is not None else None
            if owner is None:
                owner = _owner(old, first.regions, by_shift.get(new - old, ()))
            if owner is not None:
                patches.append(Patch(index, position * _WORD.size, owner, old - first.regions[owner].start))
            elif Slot(here.function, position) in plain:
                continue
            elif old == new and meaning(old) is Meaning.SHARED and not _is_left_behind(old, first, second):
                raise Obstacle("a library gives it memory of its own, which calls on two streams would share")
            elif old != new and not _is_padding(old, new, meaning):
                raise Obstacle("a kernel has an argument that changes in a way that jaxbridge cannot follow")
    return patches


def conjecture(first: Take, second: Take, meaning: Callable[[int], Meaning]) -> tuple[list[Patch], set[Slot]]:
    """Every pointer into a region, and the slots that never hold one. That those are plain remains to be shown.

    CuPy and torch leave parts of their arguments uninitialised, so a word that changes need not matter.
    """
    slots = {Slot(kernel.function, position) for kernel in first.kernels for position in range(len(_words(kernel)))}
    patches = relocate(first, second, meaning, slots)

    def is_outside(word: int, take: Take) -> bool:
        # An array that the function closes over can lie anywhere in a block.
        is_reachable = meaning(word) in (Meaning.SHARED, Meaning.SPLICED)
        return is_reachable and not any(region.holds(word) for region in take.regions)

    for here, there in zip(first.kernels, second.kernels, strict=True):
        for old, new in zip(_words(here), _words(there), strict=True):
            if is_outside(old, first) and is_outside(new, second):
                raise Obstacle(
                    "it uses GPU memory besides its arguments, which could move or be freed. "
                    "An array that it closes over must be an argument"
                )
    return patches, slots - {Slot(first.kernels[each.kernel].function, each.position // _WORD.size) for each in patches}


def apply(kernels: Sequence[Kernel], patches: Iterable[Patch], addresses: Sequence[int]) -> list[Kernel]:
    """The kernels as they are with their regions at `addresses`."""
    blocks = [bytearray(kernel.arguments) for kernel in kernels]
    for kernel, position, region, addend in patches:
        _WORD.pack_into(blocks[kernel], position, (addresses[region] + addend) % (1 << 64))
    return [replace(kernel, arguments=bytes(block)) for kernel, block in zip(kernels, blocks, strict=True)]


def _words(kernel: Kernel) -> list[int]:
    return [word for (word,) in _WORD.iter_unpack(kernel.arguments + bytes(-len(kernel.arguments) % _WORD.size))]


def _owner(word: int, regions: Sequence[Region], moved_alike: Sequence[int]) -> int | None:
    for margin in (0, _OVERREACH):
        if owners := [index for index in moved_alike if regions[index].holds(word, margin)]:
            return owners[0] if len(owners) == 1 else None
    return None


def _is_left_behind(word: int, first: Take, second: Take) -> bool:
    """Whether a word that stayed points into a buffer that moved far. cuFFT's plans hold scraps of old pointers."""
    return any(
        abs(after.start - before.start) >= FAR and region.start <= word < region.start + region.nbytes
        for before, after in zip(first.fixed, second.fixed, strict=True)
        for region in (before, after)
    )


def _is_padding(old: int, new: int, meaning: Callable[[int], Meaning]) -> bool:
    """Whether a word that changed is what lay on the stack, in a gap of a struct, as happens with cuFFT.

    Nothing computed from GPU addresses is a host address, and a pointer in use is not null in one run of two.
    """
    meanings = {meaning(old), meaning(new)}
    return Meaning.HOST in meanings or (0 in (old, new) and meanings != {Meaning.NOTHING})
