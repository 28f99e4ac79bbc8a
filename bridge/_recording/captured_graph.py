"""Reading a captured CUDA graph as kernels, and asking the driver what their arguments point to."""

import bisect
import ctypes
import functools
import graphlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint
from ctypes import c_uint64 as Handle
from typing import Any

from jaxbridge._base.errors import BridgeDriverError
from jaxbridge._cuda import driver
from jaxbridge._cuda.driver import call_raw
from jaxbridge._recording import kernels, relocation
from jaxbridge._recording.cuda_graph import AttributeValue, KernelParams, parameters_of
from jaxbridge._recording.errors import NotReplayableError
from jaxbridge._recording.graph import Edge, Graph, Kernel
from jaxbridge._recording.relocation import AddressKind, KindOf, Span

_KERNEL, _COPY, _FILL, _EMPTY, _ALLOCATE, _FREE = 0, 1, 2, 5, 10, 11
_DEVICE_MEMORY, _UNIFIED_MEMORY = 2, 4
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2
_INVALID_VALUE, _NOT_SUPPORTED = 1, 801
# Cooperative, cluster dimension and cluster scheduling policy, with their sizes. The others are only hints.
_LAUNCH_ATTRIBUTES = {2: 4, 4: 12, 5: 4}


class _CopySide(ctypes.Structure):
    _fields_ = (
        *((name, c_size_t) for name in ("x", "y", "z", "level")),
        ("memory", c_int),
        *((name, c_size_t) for name in ("host", "device", "array", "reserved", "pitch", "height")),
    )


class _CopyParams(ctypes.Structure):
    _fields_ = (("source", _CopySide), ("to", _CopySide), ("nbytes", c_size_t), ("rows", c_size_t), ("depth", c_size_t))


class _FillParams(ctypes.Structure):
    _fields_ = (
        ("to", Handle),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("itemsize", c_uint),
        ("count", c_size_t),
        ("rows", c_size_t),
    )


class _AllocateParams(ctypes.Structure):
    _fields_ = (("pool_and_access", Handle * 13), ("nbytes", c_size_t), ("address", Handle))


def _get(query: str, node: int, kind: Any) -> Any:
    value = kind()
    call_raw(query, node, byref(value))
    return value


def _host_memory() -> Callable[[int], bool]:
    """Whether the host could read an address, when this was called."""
    with open("/proc/self/maps", "rb") as lines:
        spans = [fields[0].split(b"-") for fields in map(bytes.split, lines) if fields[1].startswith(b"r")]
    edges = [int(edge, 16) for span in spans for edge in span]
    return lambda address: bisect.bisect(edges, address) % 2 == 1


def address_kinds(used: Sequence[Span], has_tables: bool = False) -> KindOf:
    """`used` is the memory of the captures, some of which has been freed.

    `has_tables` says that any other memory of the library is a table that its kernels only read.
    """
    is_on_host = functools.cache(_host_memory)

    @functools.cache
    def kind_of(word: int) -> AddressKind:
        if not 1 << 32 <= word < 1 << 57:
            return AddressKind.NOTHING
        if any(region.holds(word) for region in used):
            return AddressKind.SHARED
        if (found := driver.allocation_at(word)) is not None:
            if has_tables and not found.is_pinned:
                return AddressKind.CONSTANT
            return AddressKind.SPLICED if relocation.looks_spliced(word, found.start) else AddressKind.SHARED
        return AddressKind.HOST if is_on_host()(word) else AddressKind.NOTHING

    return kind_of


def read(graph: int) -> tuple[Graph, list[Span]]:
    """Its work as kernels, each after those that it depends on; and the memory that it allocates for itself."""
    (nodes,) = _listed("cuGraphGetNodes", graph, columns=1)
    before: dict[int, list[tuple[int, int]]] = {node: [] for node in nodes}
    for first, second, data in zip(*_listed("cuGraphGetEdges", graph, columns=3), strict=True):
        before[second].append((first, data))
    order = graphlib.TopologicalSorter({node: [first for first, _ in edges] for node, edges in before.items()})
    launches: list[Kernel] = []
    edges, workspaces, is_on_host = [], [], _host_memory()
    # What waiting for each node comes to, once the nodes that launch nothing are gone.
    stands_for: dict[int, list[int]] = {}
    for node in order.static_order():
        kind = _get("cuGraphNodeGetType", node, c_int).value
        after = {index: data for first, data in before[node] for index in stands_for[first]}
        if kind in (_EMPTY, _ALLOCATE, _FREE):
            stands_for[node] = list(after)
            if kind == _ALLOCATE:
                workspaces.append(_allocation(node))
        else:
            stands_for[node] = [len(launches)]
            launches.append(_as_kernel(node, kind, is_on_host))
            edges.append(tuple(Edge(*edge) for edge in sorted(after.items())))
    return Graph(tuple(launches), tuple(edges)), workspaces


def allocations_between(earlier: Sequence[int], last: Sequence[int]) -> list[Span]:
    """The memory that a capture's nodes allocate, going back from `last` until `earlier`."""
    seen, waiting, spans = set(earlier), list(last), []
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += _listed("cuGraphNodeGetDependencies", node, columns=2)[0]
            if _get("cuGraphNodeGetType", node, c_int).value == _ALLOCATE:
                spans.append(_allocation(node))
    return spans


def _allocation(node: int) -> Span:
    params = _get("cuGraphMemAllocNodeGetParams", node, _AllocateParams)
    return Span(params.address, params.nbytes)


def _listed(query: str, graph: int, columns: int) -> list[list[int]]:
    count = c_size_t()
    call_raw(query, graph, *[0] * columns, byref(count))
    arrays = [(Handle * count.value)() for _ in range(columns)]
    if count.value:
        call_raw(query, graph, *arrays, byref(count))
    return [list(array) for array in arrays]


def _as_kernel(node: int, kind: int, is_on_host: Callable[[int], bool]) -> Kernel:
    if kind == _KERNEL:
        return _read_kernel(node)
    if kind == _FILL:
        fill = _get("cuGraphMemsetNodeGetParams", node, _FillParams)
        element = fill.value.to_bytes(4, "little")[: fill.itemsize]
        return kernels.fill_rows(fill.to, element, fill.count * fill.itemsize, fill.rows, fill.pitch)
    if kind != _COPY:
        raise NotReplayableError(f"it gives the GPU something other than kernels and copies (graph node type {kind})")
    copy = _get("cuGraphMemcpyNodeGetParams", node, _CopyParams)
    sides = copy.to, copy.source
    if any(side.memory not in (_DEVICE_MEMORY, _UNIFIED_MEMORY) or is_on_host(side.device) for side in sides):
        raise NotReplayableError("it copies to or from the host")
    if copy.depth != 1 or any(side.z for side in sides):
        raise NotReplayableError("it makes a three-dimensional copy")
    to, start = (side.device + side.y * side.pitch + side.x for side in sides)
    return kernels.copy_rows(to, start, copy.nbytes, copy.rows, (copy.to.pitch, copy.source.pitch))


def _read_kernel(node: int) -> Kernel:
    params = _get("cuGraphKernelNodeGetParams", node, KernelParams)
    places = list(parameters_of(params.function))
    arguments = bytearray(max(map(sum, places), default=0))
    for (offset, size), address in zip(places, _argument_addresses(params, places), strict=True):
        arguments[offset : offset + size] = ctypes.string_at(address, size)
    offsets, attributes = tuple(offset for offset, _ in places), tuple(_launch_attributes(node))
    return Kernel(params.function, tuple(params.geometry), offsets, bytes(arguments), attributes=attributes)


def _argument_addresses(params: KernelParams, places: Sequence[tuple[int, int]]) -> list[int]:
    """A launch gives either a table of them, or one buffer among its extra options, as some of cuBLAS's do."""
    if params.arguments or not places:
        return [params.arguments[index] for index in range(len(places))]
    options, extra = dict[int, int](), ctypes.cast(params.extra, ctypes.POINTER(Handle))
    for at in itertools.takewhile(lambda at: extra and extra[at], itertools.count(0, 2)):
        options[extra[at]] = extra[at + 1]
    is_known = options.keys() == {_BUFFER_POINTER, _BUFFER_SIZE}
    if not is_known or c_size_t.from_address(options[_BUFFER_SIZE]).value < max(map(sum, places)):
        raise NotReplayableError("a kernel's arguments are packed in a way that jaxbridge cannot read")
    return [options[_BUFFER_POINTER] + offset for offset, _ in places]


def _launch_attributes(node: int) -> Iterator[tuple[int, bytes]]:
    for attribute, size in _LAUNCH_ATTRIBUTES.items():
        value = AttributeValue()
        status = driver.raw_function("cuGraphKernelNodeGetAttribute")(Handle(node), attribute, byref(value))
        # A GPU without clusters may refuse the question.
        if status not in (0, _INVALID_VALUE, _NOT_SUPPORTED):
            raise BridgeDriverError(f"cuGraphKernelNodeGetAttribute failed with error {status}.")
        if any(value.raw[:size]):
            yield attribute, value.raw[:size]
