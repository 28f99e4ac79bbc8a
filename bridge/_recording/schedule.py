"""From a program in XLA's order to the graph that CUDA runs. Pure functions.

Counted loops are unrolled, neighbouring copies become one kernel, and kernels are ordered only where slices clash.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from jaxbridge._core import COPIES_PER_KERNEL
from jaxbridge._recording import kernels
from jaxbridge._recording.errors import NotReplayableError
from jaxbridge._recording.graph import (
    Callback,
    Captured,
    Conditional,
    Copy,
    Edge,
    Exit,
    Fill,
    Graph,
    Kernel,
    Node,
    Slice,
    Slices,
    Switch,
    While,
)
from jaxbridge._recording.kernels import Test
from jaxbridge._runtime.ffi_targets import CALLBACK

UNROLL_LIMIT = 512
"""A counted loop of at most this many nodes in all needs no conditional node."""
TURN_SIZE = 128
"""A longer one repeats its body to about this many nodes, since a WHILE node costs about 6 µs a turn on an H100."""
# Every copy in a kernel gets as many blocks as the largest.
_MERGED_COPY_LIMIT = 1 << 20
_EXIT = Graph((Exit(),))

Step = Kernel | Copy | Captured | Conditional


def with_exits(graph: Graph) -> Graph:
    """Each branch that calls the host becomes an Exit. Raises if the host is called outside any branch."""
    nodes = []
    for node in graph.nodes:
        if isinstance(node, Callback) and node.site is None:
            if node.target == CALLBACK:
                raise NotReplayableError("it holds a callback without pure=True, which must run on every call")
            raise NotReplayableError("it holds a host callback or a debug print, which must run on every call")
        if isinstance(node, While):
            node = replace(node, condition=with_exits(node.condition), body=with_exits(node.body))
        elif isinstance(node, Switch):
            branches = tuple(map(_branch_with_exits, node.branches))
            if all(branch is _EXIT for branch in branches):
                with_exits(node.branches[0])
            node = replace(node, branches=branches)
        nodes.append(node)
    return Graph(tuple(nodes))


def _branch_with_exits(branch: Graph) -> Graph:
    try:
        return with_exits(branch)
    except NotReplayableError:
        return _EXIT


def rewritten(graph: Graph, rewrite: Callable[[Node], Iterable[Node]]) -> Graph:
    """Innermost nodes first."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, While):
            node = replace(node, condition=rewritten(node.condition, rewrite), body=rewritten(node.body, rewrite))
        elif isinstance(node, Switch):
            node = replace(node, branches=tuple(rewritten(branch, rewrite) for branch in node.branches))
        nodes += rewrite(node)
    return Graph(tuple(nodes))


def size(graph: Graph) -> int:
    return sum(not isinstance(node, Captured) for node in graph.walk())


def unrolled(graph: Graph, limit: int = UNROLL_LIMIT, turn_size: int = TURN_SIZE) -> Graph:
    def unroll(node: Node) -> Sequence[Node]:
        if not isinstance(node, While) or node.trip_count is None:
            return [node]
        body, count = node.body.nodes, size(node.body)
        if node.trip_count * count <= limit or node.trip_count <= 1:
            return body * node.trip_count if count else ()
        repeats = min(max(turn_size // count, 1), node.trip_count)
        turns, rest = divmod(node.trip_count, repeats)
        return [While(node.flag, Graph(), Graph(body * repeats), turns), *body * rest]

    return rewritten(graph, unroll)


def has_exit(graph: Graph) -> bool:
    return any(isinstance(node, Exit) for node in graph.walk())


class Scheduler:
    """`control` is a region for the flag and the counters of loops; it needs `control_bytes` afterwards.

    `host_flag` is the region of the flag's copy in host memory, if the program has an Exit.
    """

    def __init__(self, control: int, host_flag: int | None) -> None:
        self._control, self.control_bytes = control, 0
        self._host_flag = None if host_flag is None else Slice(host_flag, 0, 4)
        self._flag = None if host_flag is None else self._new_word()

    def _new_word(self) -> Slice:
        self.control_bytes += 8
        return Slice(self._control, self.control_bytes - 8, 8)

    def schedule(self, graph: Graph, last: Sequence[Copy] = ()) -> Graph:
        """The `last` copies are made at the end, unless the flag has been raised."""
        if self._flag is None:
            return _ordered(self._steps([*graph.nodes, *last]))
        steps = [kernels.fill(Fill(self._flag)), *self._steps(graph.nodes)]
        return _ordered([*steps, self._unless_raised(last)] if last else steps)

    def _steps(self, nodes: Iterable[Node]) -> list[Step]:
        """Once the flag is raised no loop goes on, no branch is entered, and no library's or callback's kernel runs.

        XLA's own kernels are safe on any data and end, so guarding them would only add conditional nodes.
        """
        lowered = [step for node in nodes for step in self._lower(node)]
        if self._flag is None:
            return lowered
        steps: list[Step] = []
        may_be_raised = False
        for raises, group in itertools.groupby(lowered, lambda step: self._flag in step.writes):
            run = list(group)
            foreign = [at for at, step in enumerate(run) if isinstance(step, Captured)]
            if foreign and may_be_raised:
                run[foreign[0] : foreign[-1] + 1] = [self._unless_raised(run[foreign[0] : foreign[-1] + 1])]
            steps += run
            may_be_raised |= raises
        return steps

    def _unless_raised(self, steps: Sequence[Step]) -> Conditional:
        return _conditional(False, kernels.set_condition(Test.ALWAYS, None, 0, self._flag, 1), [steps])

    def _lower(self, node: Node) -> Sequence[Step]:
        match node:
            case Kernel() | Copy() | Captured():
                return [node]
            case Fill():
                return [kernels.fill(node)] if node.to.nbytes else []
            case Exit():
                return [self._raise_flag(Test.ALWAYS, None, 0, 0)]
            case While(trip_count=int(turns)):
                counter = self._new_word()
                start, count_down = (
                    kernels.set_condition(test, counter, turns, self._flag, 0)
                    for test in (Test.START_COUNT, Test.COUNT_DOWN)
                )
                return [_conditional(True, start, [[*self._steps(node.body.nodes), count_down]])] if turns else []
            case While():
                test = kernels.set_condition(Test.LOOP, node.flag, 0, self._flag, 0)
                body = [*self._steps([*node.body.nodes, *node.condition.nodes]), test]
                return [*self._inline(node.condition), _conditional(True, test, [body])]
            case Switch():
                return self._lower_switch(node)
        raise TypeError(f"a {type(node).__name__} has not been captured")

    def _inline(self, graph: Graph) -> list[Step]:
        return [step for node in graph.nodes for step in self._lower(node)]

    def _lower_switch(self, node: Switch) -> Sequence[Step]:
        count, how = len(node.branches), Test.PREDICATE if node.index.nbytes == 1 else Test.INDEX
        exits = [at for at, branch in enumerate(node.branches) if any(isinstance(n, Exit) for n in branch.nodes)]
        if count == 2 and len(exits) == 1:
            # A run-time check. Its other branch can run in any case, which saves a conditional node.
            return [self._raise_flag(how, node.index, count, exits[0]), *self._inline(node.branches[1 - exits[0]])]
        bodies = [self._steps(branch.nodes) for branch in node.branches]
        if not any(bodies):
            return []
        return [_conditional(False, kernels.set_condition(how, node.index, count, self._flag, count), bodies)]

    def _raise_flag(self, test: Test, value: Slice | None, count: int, choice: int) -> Kernel:
        assert self._flag is not None and self._host_flag is not None
        return kernels.raise_flag(test, value, count, choice, self._flag, self._host_flag)


def _conditional(is_loop: bool, test: Kernel, bodies: Sequence[Sequence[Step]]) -> Conditional:
    steps = [test, *itertools.chain(*bodies)]
    reads = tuple(dict.fromkeys(part for step in steps for part in step.reads))
    writes = tuple(dict.fromkeys(part for step in steps for part in step.writes))
    return Conditional(is_loop, test, tuple(map(_ordered, bodies)), reads, writes)


def clashes(first: Step, second: Step) -> bool:
    """Whether the two must keep their order."""

    def overlaps(these: Slices, those: Slices) -> bool:
        return any(this.overlaps(that) for this in these for that in those)

    return overlaps(first.writes, second.reads + second.writes) or overlaps(first.reads, second.writes)


def _merged(steps: Iterable[Step]) -> Iterator[Kernel | Captured | Conditional]:
    group: list[Copy] = []
    for step in steps:
        if group and not (isinstance(step, Copy) and _may_join(group, step)):
            yield kernels.copies(group)
            group = []
        if isinstance(step, Copy):
            group.append(step)
        else:
            yield step
    if group:
        yield kernels.copies(group)


def _may_join(group: Sequence[Copy], copy: Copy) -> bool:
    fits = len(group) < COPIES_PER_KERNEL and max(copy.to.nbytes, group[0].to.nbytes) <= _MERGED_COPY_LIMIT
    return fits and not any(clashes(earlier, copy) for earlier in group)


def _ordered(steps: Sequence[Step]) -> Graph:
    """Each node waits for the latest that it clashes with, leaving out any edge that others imply.

    Nothing runs beside a conditional node. With such nodes in parallel inside a loop, as NUTS has them, the GPU hung
    under driver 580.

    Sets of nodes are the bits of an integer. Each written region is cut into cells at the ends of all its slices.
    """
    nodes = tuple(_merged(steps))
    cuts: dict[int, set[int]] = {part.region: set() for node in nodes for part in node.writes}
    for part in {part for node in nodes for part in node.reads + node.writes if part.region in cuts}:
        cuts[part.region] |= {part.offset, part.end}
    cells = {cut: at for at, cut in enumerate((region, end) for region, ends in cuts.items() for end in sorted(ends))}

    def cells_of(parts: Slices) -> set[int]:
        spans = (range(cells[p.region, p.offset], cells[p.region, p.end]) for p in parts if p.region in cuts)
        return set(itertools.chain(*spans))

    writers, users = [0] * len(cells), [0] * len(cells)
    ancestors: list[int] = []
    edges, barrier = [], 0
    for index, node in enumerate(nodes):
        own, needed, written = 1 << index, barrier, cells_of(node.writes)
        if isinstance(node, Conditional):
            needed, barrier = own - 1, own
        for cell in cells_of(node.reads) - written:
            needed |= writers[cell]
            users[cell] |= own
        for cell in written:
            needed |= users[cell]
            writers[cell] = users[cell] = own
        after, implied = [], 0
        while needed:
            after.append(latest := needed.bit_length() - 1)
            implied |= ancestors[latest] | 1 << latest
            needed &= ~implied
        ancestors.append(implied)
        edges.append(tuple(map(Edge, after)))
    return Graph(nodes, tuple(edges))
