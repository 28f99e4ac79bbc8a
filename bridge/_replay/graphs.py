"""CUDA graphs: reading a captured one as a list of kernels, and building one from such a list.

These calls go through ctypes, at a fixed version of the driver's interface: cuda-bindings 12 and 13 give the same
names different arguments. The graph's GPU must be current throughout.
"""

import bisect
import ctypes
import dataclasses
import graphlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import byref, c_int, c_size_t, c_uint
from ctypes import c_uint64 as Handle
from typing import Any

from jaxbridge import _core, _driver
from jaxbridge._driver import call_raw
from jaxbridge._errors import BridgeCaptureError, BridgeDriverError
from jaxbridge._replay import kernels
from jaxbridge._replay.obstacle import Obstacle
from jaxbridge._replay.relocation import Kernel, Region

_KERNEL, _COPY, _FILL, _EMPTY, _ALLOCATE, _FREE = 0, 1, 2, 5, 10, 11
_DEVICE_MEMORY, _UNIFIED_MEMORY = 2, 4
_SET_DEPENDENCIES, _INVALID_VALUE, _CAPTURING = 1, 1, 1


class KernelParams(ctypes.Structure):
    _fields_ = (
        ("function", Handle),
        ("geometry", c_uint * 7),
        ("arguments", ctypes.POINTER(Handle)),
        ("extra", Handle),
        ("kernel", Handle),
        ("context", Handle),
    )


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


def destroy(graph: int) -> None:
    call_raw("cuGraphDestroy", graph)


def host_memory() -> Callable[[int], bool]:
    """Whether the host could read an address, when this was called."""
    with open("/proc/self/maps", "rb") as lines:
        spans = [fields[0].split(b"-") for fields in map(bytes.split, lines) if fields[1].startswith(b"r")]
    edges = [int(edge, 16) for span in spans for edge in span]
    return lambda address: bisect.bisect(edges, address) % 2 == 1


def read(gpu: _core.Gpu, graph: int) -> tuple[list[Kernel], list[Region]]:
    """Its work as kernels, each after those that it depends on; and the memory that it allocates for itself."""
    (nodes,) = _listed("cuGraphGetNodes", graph, columns=1)
    before: dict[int, list[tuple[int, int]]] = {node: [] for node in nodes}
    for first, second, data in zip(*_listed("cuGraphGetEdges", graph, columns=3), strict=True):
        before[second].append((first, data))
    order = graphlib.TopologicalSorter({node: [first for first, _ in edges] for node, edges in before.items()})
    launches: list[Kernel] = []
    workspaces, is_on_host = [], host_memory()
    # What waiting for each node comes to, once the nodes that launch nothing are gone.
    stands_for: dict[int, list[int]] = {}
    for node in order.static_order():
        kind = _get("cuGraphNodeGetType", node, c_int).value
        after = {index: data for first, data in before[node] for index in stands_for[first]}
        if kind in (_EMPTY, _ALLOCATE, _FREE):
            stands_for[node] = list(after)
            if kind == _ALLOCATE:
                allocation = _get("cuGraphMemAllocNodeGetParams", node, _AllocateParams)
                workspaces.append(Region(allocation.address, allocation.nbytes))
        else:
            stands_for[node] = [len(launches)]
            kernel = _as_kernel(gpu, node, kind, is_on_host)
            launches.append(dataclasses.replace(kernel, after=tuple(sorted(after.items()))))
    return launches, workspaces


def _listed(query: str, graph: int, columns: int) -> list[list[int]]:
    count = c_size_t()
    call_raw(query, graph, *[0] * columns, byref(count))
    arrays = [(Handle * count.value)() for _ in range(columns)]
    if count.value:
        call_raw(query, graph, *arrays, byref(count))
    return [list(array) for array in arrays]


def _get(query: str, node: int, kind: Any) -> Any:
    value = kind()
    call_raw(query, node, byref(value))
    return value


def _as_kernel(gpu: _core.Gpu, node: int, kind: int, is_on_host: Callable[[int], bool]) -> Kernel:
    if kind == _KERNEL:
        return _read_kernel(node)
    if kind == _FILL:
        fill = _get("cuGraphMemsetNodeGetParams", node, _FillParams)
        element = fill.value.to_bytes(4, "little")[: fill.itemsize]
        return kernels.fill(gpu, fill.to, element, fill.count * fill.itemsize, fill.rows, fill.pitch)
    if kind != _COPY:
        raise Obstacle(f"it gives the GPU something other than kernels and copies (graph node type {kind})")
    copy = _get("cuGraphMemcpyNodeGetParams", node, _CopyParams)
    sides = copy.to, copy.source
    if any(side.memory not in (_DEVICE_MEMORY, _UNIFIED_MEMORY) or is_on_host(side.device) for side in sides):
        raise Obstacle("it copies to or from the host")
    if copy.depth != 1 or any(side.z for side in sides):
        raise Obstacle("it makes a three-dimensional copy")
    to, start = (side.device + side.y * side.pitch + side.x for side in sides)
    return kernels.copy(gpu, to, start, copy.nbytes, copy.rows, (copy.to.pitch, copy.source.pitch))


def _read_kernel(node: int) -> Kernel:
    params = _get("cuGraphKernelNodeGetParams", node, KernelParams)
    offsets: list[int] = []
    arguments = b""
    offset, size = c_size_t(), c_size_t()
    query = _driver.raw_function("cuFuncGetParamInfo")
    while not (status := query(Handle(params.function), c_size_t(len(offsets)), byref(offset), byref(size))):
        if not params.arguments or offset.value < len(arguments):
            raise Obstacle("a kernel's arguments are packed in a way that jaxbridge cannot read")
        arguments = arguments.ljust(offset.value, b"\0") + ctypes.string_at(params.arguments[len(offsets)], size.value)
        offsets.append(offset.value)
    # This is how the driver says that there are no more.
    if status != _INVALID_VALUE or not params.function:
        raise BridgeDriverError(f"cuFuncGetParamInfo failed with error {status}.")
    return Kernel(params.function, tuple(params.geometry), tuple(offsets), (), arguments, node)


def build(launches: Sequence[Kernel]) -> tuple[int, list[int]]:
    """A new graph, and its node for each kernel."""
    graph, nodes = Handle(), []
    call_raw("cuGraphCreate", byref(graph), 0)
    try:
        for kernel in launches:
            nodes.append(_add(graph.value, kernel))
            for index, data in kernel.after:
                edge = [byref(Handle(word)) for word in (nodes[index], nodes[-1], data)]
                call_raw("cuGraphAddDependencies", graph, *edge, 1)
    except BaseException:
        destroy(graph.value)
        raise
    return graph.value, nodes


def run_once(gpu: _core.Gpu, launches: Sequence[Kernel], stream: int) -> None:
    """Returns when they have finished."""
    graph, instance = build(launches)[0], Handle()
    with ExitStack() as cleanup:
        cleanup.callback(destroy, graph)
        call_raw("cuGraphInstantiateWithFlags", byref(instance), graph, 0)
        cleanup.callback(call_raw, "cuGraphExecDestroy", instance)
        call_raw("cuGraphLaunch", instance, stream)
        gpu.synchronize(stream)


def _add(graph: int, kernel: Kernel) -> int:
    node, arguments = Handle(), ctypes.create_string_buffer(kernel.arguments)
    table = (Handle * len(kernel.offsets))(*(ctypes.addressof(arguments) + offset for offset in kernel.offsets))
    call_raw(
        "cuGraphAddKernelNode", byref(node), graph, 0, 0, byref(KernelParams(kernel.function, kernel.geometry, table))
    )
    if kernel.node:
        call_raw("cuGraphKernelNodeCopyAttributes", node, kernel.node)
    return node.value


def _keep_alive(graph: int, owner: object) -> None:
    """Until the graph, its copies and their launches have all gone. It slows each launch, so ours do without."""
    user_object = Handle()
    # The last argument of each call says: run the destructor on any thread; take over our reference.
    call_raw("cuUserObjectCreate", byref(user_object), *_core.hold_for_driver(owner), 1, 1)
    call_raw("cuGraphRetainUserObject", graph, user_object, 1, 1)


def append_to_capture(stream: int, launches: Sequence[Kernel], owner: object) -> None:
    """Add kernels to what a stream is capturing, which then keeps `owner` alive."""
    status, count, outer, tips, edges, child = c_int(), c_size_t(), Handle(), Handle(), Handle(), Handle()
    call_raw("cuStreamGetCaptureInfo", stream, byref(status), 0, byref(outer), byref(tips), byref(edges), byref(count))
    if status.value != _CAPTURING:
        raise BridgeCaptureError(
            "The stream's capture has been spoiled. If its mode is global, record the function first, with explain."
        )
    graph, _ = build(launches)
    try:
        _keep_alive(outer.value, owner)
        call_raw("cuGraphAddChildGraphNode", byref(child), outer, tips, count, graph)
    finally:
        destroy(graph)
    call_raw("cuStreamUpdateCaptureDependencies", stream, byref(child), 0, 1, _SET_DEPENDENCIES)
