"""One route's graph: a recording with its memory laid out, and with the kernels that bring arguments in and out.

A launch is given a table of addresses. Each region lies at an offset from one entry of it, or is a constant.
"""

import collections
import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass

from jaxbridge import _core
from jaxbridge._core import CALL_BLOCK, GPU_ALIGNMENT_BYTES, HOST_FLAG, STREAM_BLOCK
from jaxbridge._cuda import driver
from jaxbridge._recording import cuda_graph, kernels, schedule
from jaxbridge._recording.graph import Copy, Graph, Kernel, Node, Region, Role, Slice
from jaxbridge._recording.instances import Instance, Resources
from jaxbridge._runtime.allocators import align_up, pinned_word

MANY_KERNELS = 24
"""Beyond this, copying small arrays to fixed addresses and back is quicker than pointing each kernel at them."""
STREAM_BLOCK_LIMIT = 16 << 20
# Pointing one kernel elsewhere takes about as long as copying this much.
_BYTES_PER_KERNEL, _COPY_LIMIT = 256 << 10, 2 << 20
# A second instance of more kernels than this would cost much memory.
_ALTERNATION_LIMIT = 256


@dataclass(frozen=True)
class Recording:
    """A program of kernels, copies, loops and branches in XLA's order, with its code and constants on the GPU."""

    regions: tuple[Region, ...]
    graph: Graph
    parameters: tuple[int, ...]
    results: tuple[int, ...]
    constants: dict[int, int]
    """The address of each."""
    resources: Resources

    @property
    def donors(self) -> dict[int, int]:
        """For each result that overwrites a parameter, that parameter."""
        numbers = {region: number for number, region in enumerate(self.parameters) if self.regions[region].nbytes}
        return {index: numbers[region] for index, region in enumerate(self.results) if region in numbers}


def _regions_used(node: Node) -> set[int]:
    if isinstance(node, Kernel):
        return {relocation.region for relocation in node.relocations}
    parts = [getattr(node, name, None) for name in ("to", "source", "flag", "index")]
    return {part.region for part in parts if isinstance(part, Slice)}


class Template:
    """`scalars` are the parameters whose values stand in the table, each as two entries.

    `outs` are the results that go into memory which the caller can see before the call has ended.
    If it `donates`, a result that overwrites a parameter shares its entry. Otherwise that parameter is only read.
    If it `has_storage`, the caller brings memory for XLA's scratch, but none for workspaces.
    """

    def __init__(
        self,
        recording: Recording,
        *,
        scalars: Container[int] = (),
        outs: Container[int] = (),
        donates: bool = True,
        has_storage: bool = False,
    ) -> None:
        self.recording, self.has_exit = recording, schedule.has_exit(recording.graph)
        self._regions = list(recording.regions)
        self._places: dict[int, tuple[int, int]] = {}
        self.alignments = [0] * 3
        """What each entry of the table must be a multiple of, if it is an array's address."""
        self.parameter_entries, self.result_entries = [-1] * len(recording.parameters), [-1] * len(recording.results)
        self.scalars = {number for number in range(len(recording.parameters)) if number in scalars}

        uses = [used for node in recording.graph.walk() if (used := _regions_used(node))]
        users = collections.Counter(region for used in uses for region in used)
        is_large = len(uses) > MANY_KERNELS
        # What the caller can see must be intact if the flag is raised.
        visible = [r for at, r in enumerate(recording.results) if at in outs or (donates and r in recording.parameters)]
        guarded = set(visible if self.has_exit else ())
        copied = guarded | (self._worth_copying(users) if is_large else set())

        first = self._bind_parameters(copied, donates)
        last = self._bind_results(copied, donates, first)
        control = self._add_region(Role.SCRATCH, 0)
        scheduler = schedule.Scheduler(control, self._add_region(Role.OUTPUT, 4, HOST_FLAG) if self.has_exit else None)
        nodes = (*first, *recording.graph.nodes, *(copy for copy in last if copy.source.region not in guarded))
        self.graph = scheduler.schedule(Graph(nodes), [copy for copy in last if copy.source.region in guarded])
        self._regions[control] = Region(Role.SCRATCH, scheduler.control_bytes)
        self.kernels = [node for node in self.graph.walk() if isinstance(node, Kernel)]
        self.block_bytes = self._lay_out_blocks(control, is_large, has_storage)
        """By entry: STREAM_BLOCK is kept from call to call on a stream, and CALL_BLOCK is taken for each."""
        recording.resources.functions.load(self.graph)

    @property
    def width(self) -> int:
        return len(self.alignments)

    def _add_entry(self, alignment: int) -> int:
        self.alignments.append(alignment)
        return self.width - 1

    def _add_region(self, role: Role, nbytes: int, entry: int | None = None) -> int:
        self._regions.append(Region(role, nbytes))
        if entry is not None:
            self._places[len(self._regions) - 1] = entry, 0
        return len(self._regions) - 1

    def _whole(self, region: int) -> Slice:
        return Slice(region, 0, self._regions[region].nbytes)

    def _bind_directly(self, region: int) -> int:
        entry = self._add_entry(self._regions[region].alignment)
        self._places[region] = entry, 0
        return entry

    def _bind_apart(self, region: int) -> tuple[int, Slice]:
        """An entry for the caller's array, which the program's own kernels do not touch."""
        entry, (role, nbytes, _) = self._add_entry(GPU_ALIGNMENT_BYTES), self._regions[region]
        return entry, self._whole(self._add_region(role, nbytes, entry))

    def _worth_copying(self, users: collections.Counter[int]) -> set[int]:
        copied, total = set(), 0
        for region in sorted(
            {*self.recording.parameters, *self.recording.results}, key=lambda r: self._regions[r].nbytes
        ):
            nbytes = self._regions[region].nbytes
            total += align_up(nbytes)
            if nbytes <= min(users[region] * _BYTES_PER_KERNEL, _COPY_LIMIT) and total <= STREAM_BLOCK_LIMIT // 2:
                copied.add(region)
        return copied

    def _bind_parameters(self, copied: set[int], donates: bool) -> list[Node]:
        """Returns the nodes that bring them in."""
        copies: list[Node] = []
        scalars = []
        for number, region in enumerate(self.recording.parameters):
            is_donated = self._regions[region].role is Role.OUTPUT
            if not self._regions[region].nbytes:
                continue
            if number in self.scalars:
                self.parameter_entries[number] = self.width
                low, high = (self._add_region(Role.INPUT, 0, self._add_entry(0)) for _ in range(2))
                scalars.append(kernels.ScalarArgument(self._whole(region), low, high))
            elif is_donated and donates:
                continue
            elif is_donated or region in copied:
                self.parameter_entries[number], callers = self._bind_apart(region)
                copies.append(Copy(self._whole(region), callers))
            else:
                self.parameter_entries[number] = self._bind_directly(region)
        step = kernels.SCALARS_PER_KERNEL
        return [*(kernels.scalars(scalars[at : at + step]) for at in range(0, len(scalars), step)), *copies]

    def _bind_results(self, copied: set[int], donates: bool, first: list[Node]) -> list[Copy]:
        """Returns the copies that take them out, and adds those that bring donated parameters in to `first`."""
        donors, last = self.recording.donors, []
        for index, region in enumerate(self.recording.results):
            if not self._regions[region].nbytes:
                continue
            is_in_place = donates and index in donors and donors[index] not in self.scalars
            if region in copied:
                self.result_entries[index], callers = self._bind_apart(region)
                last.append(Copy(callers, self._whole(region)))
                first += [Copy(self._whole(region), callers)] * is_in_place
            else:
                self.result_entries[index] = self._bind_directly(region)
            if is_in_place:
                self.parameter_entries[donors[index]] = self.result_entries[index]
        return last

    def _lay_out_blocks(self, control: int, is_large: bool, has_storage: bool) -> dict[int, int]:
        used = {relocation.region for kernel in self.kernels for relocation in kernel.relocations}
        sizes = {STREAM_BLOCK: 0, CALL_BLOCK: 0}
        for region in sorted(
            used - {*self._places, *self.recording.constants}, key=lambda r: (self._regions[r].nbytes, r)
        ):
            role, nbytes, _ = self._regions[region]
            fits = sizes[STREAM_BLOCK] + nbytes <= STREAM_BLOCK_LIMIT
            if role is Role.SCRATCH and region != control:
                is_kept = is_large and fits and not has_storage
            elif role is Role.WORKSPACE:
                is_kept = has_storage or (is_large and fits)
            else:
                is_kept = fits
            block = STREAM_BLOCK if is_kept else CALL_BLOCK
            self._places[region] = block, sizes[block]
            sizes[block] += align_up(max(nbytes, 1))
        return sizes

    def addresses(self, table: Sequence[int]) -> list[int]:
        """Of each region."""
        addresses = [self.recording.constants.get(region, 0) for region in range(len(self._regions))]
        for region, (entry, offset) in self._places.items():
            addresses[region] = table[entry] + offset
        return addresses

    def run_once(self, table: Sequence[int], stream: int) -> None:
        cuda_graph.run_once(self.graph, self.recording.resources.functions, self.addresses(table), stream)

    def append_to_capture(self, table: Sequence[int], stream: int, held: object) -> None:
        resources = self.recording.resources
        builder = cuda_graph.Builder(resources.functions, self.addresses(table))
        cuda_graph.append_to_capture(stream, self.graph, builder, (resources, held))

    def for_core(self) -> _core.Graph:
        resources, blank = self.recording.resources, self.addresses([0] * self.width)

        @functools.cache
        def patched(kernel: Kernel) -> _core.KernelPatches:
            places = [(self._places.get(region), at, addend) for at, region, addend in kernel.relocations]
            patches = [(at, place[0], place[1] + addend) for place, at, addend in places if place is not None]
            arguments = bytes(cuda_graph.arguments_at(kernel, blank))
            return _core.KernelPatches(resources.functions.node_params(kernel), kernel.offsets, arguments, patches)

        def allow_shared_memory() -> None:
            for kernel in self.kernels:
                resources.functions.allow_shared_memory(kernel)

        return _core.Graph(
            driver.addresses(_core.GRAPH_FUNCTIONS),
            list(map(patched, self.kernels)),
            width=self.width,
            instantiate=functools.partial(Instance, self.graph, resources, blank),
            allow_shared_memory=allow_shared_memory,
            new_flag=functools.partial(pinned_word, resources.functions.gpu) if self.has_exit else None,
            # A new stream may get a destroyed one's handle, and its block. One instance keeps their launches apart.
            alternates=len(self.kernels) <= _ALTERNATION_LIMIT and not self.block_bytes[STREAM_BLOCK],
        )
