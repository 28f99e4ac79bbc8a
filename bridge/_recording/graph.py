"""A program as an immutable tree of GPU work on numbered regions of memory. No address is fixed yet."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxbridge._core import FULL_ALIGNMENT


class Role(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    """A result. It is a parameter too if that is donated."""
    SCRATCH = enum.auto()
    WORKSPACE = enum.auto()
    """Scratch that a library would otherwise find for itself."""
    CONSTANT = enum.auto()


class Region(NamedTuple):
    role: Role
    nbytes: int
    alignment: int = FULL_ALIGNMENT


class Slice(NamedTuple):
    region: int
    offset: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    def overlaps(self, other: "Slice") -> bool:
        return self.region == other.region and max(self.offset, other.offset) < min(self.end, other.end)


Slices = tuple[Slice, ...]


class Relocation(NamedTuple):
    """The word at `position` in a kernel's arguments is a region's address plus `addend`."""

    position: int
    region: int
    addend: int


class Code(NamedTuple):
    """A kernel function that has yet to be loaded, from a cubin or from PTX."""

    image: bytes
    name: str


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Code | int
    """An integer is the handle of a function that a library has loaded."""
    geometry: tuple[int, ...]
    """The grid, the block, and the bytes of dynamic shared memory."""
    offsets: tuple[int, ...]
    """Where each argument begins in `arguments`."""
    arguments: bytes
    relocations: tuple[Relocation, ...] = ()
    reads: Slices = ()
    writes: Slices = ()
    attributes: tuple[tuple[int, bytes], ...] = ()
    """CUDA's launch attributes, by number."""
    sets_condition: bool = False
    """Whether its first argument is the handle of the conditional node that it decides."""
    waits_first: bool = False
    """Whether on a Hopper GPU it waits for the kernels before it, so that it may be launched before they have ended."""


@dataclass(frozen=True, eq=False)
class Copy:
    to: Slice
    source: Slice

    @property
    def reads(self) -> Slices:
        return (self.source,)

    @property
    def writes(self) -> Slices:
        return (self.to,)


@dataclass(frozen=True, eq=False)
class Fill:
    to: Slice
    pattern: bytes = b"\0"


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """A thunk whose kernels only a capture can show."""

    name: str
    thunk: bytes
    """Serialized, with its slices rewritten to refer to `operands` by position."""
    operands: Slices
    """The memory that it uses. Slices that overlap have become one."""
    writes: Slices


@dataclass(frozen=True, eq=False)
class Callback:
    """A call of host code. `site` numbers one of ours that claims to be pure."""

    target: str
    site: int | None
    operands: Slices
    writes: Slices


@dataclass(frozen=True, eq=False)
class Captured:
    """The kernels of a library call or a pure callback, with the edges that the capture gave them."""

    graph: "Graph"
    reads: Slices
    writes: Slices


@dataclass(frozen=True, eq=False)
class While:
    """With `trip_count`, the condition need not be computed."""

    flag: Slice
    condition: "Graph"
    body: "Graph"
    trip_count: int | None = None


@dataclass(frozen=True, eq=False)
class Switch:
    """An index of one byte is a predicate, and true means branch 0. Any other that is out of range means the last."""

    index: Slice
    branches: tuple["Graph", ...]


@dataclass(frozen=True, eq=False)
class Exit:
    """Stands for a branch that needs the host. It raises the flag, after which the results are void."""


@dataclass(frozen=True, eq=False)
class Conditional:
    """A scheduled While or Switch: CUDA's conditional node, after the kernel that first decides it."""

    is_loop: bool
    test: Kernel
    bodies: tuple["Graph", ...]
    reads: Slices
    writes: Slices


Node = Kernel | Copy | Fill | LibraryCall | Callback | Captured | While | Switch | Exit | Conditional


class Edge(NamedTuple):
    after: int
    data: int = 0
    """CUDA's CUgraphEdgeData, as a word."""


@dataclass(frozen=True, eq=False)
class Graph:
    """Until it has been scheduled there are no `edges`, and the nodes run in order."""

    nodes: tuple[Node, ...] = ()
    edges: tuple[tuple[Edge, ...], ...] | None = None
    """For each node, the earlier ones that it waits for."""

    def walk(self) -> Iterator[Node]:
        """Its nodes at every depth."""
        for node in self.nodes:
            yield node
            match node:
                case While():
                    inner: tuple[Graph, ...] = (node.condition, node.body)
                case Switch():
                    inner = node.branches
                case Captured():
                    inner = (node.graph,)
                case Conditional():
                    inner = (Graph((node.test,)), *node.bodies)
                case _:
                    continue
            for graph in inner:
                yield from graph.walk()
