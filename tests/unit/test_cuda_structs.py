"""The structs and numbers that go to the driver through ctypes, against NVIDIA's own. No GPU is needed."""

import ctypes
import operator

import pytest

from jaxbridge._cuda import driver, gpus
from jaxbridge._recording import capture, captured_graph, cuda_graph
from jaxbridge._runtime import allocators

cu = pytest.importorskip("cuda.bindings.driver")


def filled(kind, **fields):
    theirs = kind()
    for name, value in fields.items():
        setattr(theirs, name, value)
    return theirs


def test_a_kernels_parameters():
    sizes = [f"{part}Dim{axis}" for part in ("grid", "block") for axis in "XYZ"]
    fields = dict(zip([*sizes, "sharedMemBytes"], range(1, 8), strict=True))
    theirs = filled(cu.CUDA_KERNEL_NODE_PARAMS, func=8, extra=9, kern=10, ctx=11, **fields)
    ours = cuda_graph.KernelParams.from_address(theirs.getPtr())
    assert [*ours.geometry, ours.function, ours.extra, ours.kernel, ours.context] == list(range(1, 12))


def test_a_conditional_nodes_parameters():
    theirs = filled(cu.CUgraphNodeParams, type=cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL)
    inner = theirs.conditional
    inner.handle, inner.size, inner.ctx = 3, 4, 5
    inner.type = cu.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_SWITCH
    ours = cuda_graph.ConditionalParams.from_address(theirs.getPtr())
    assert (ours.node_type[0], ours.type) == (cuda_graph._CONDITIONAL, cuda_graph._SWITCH)
    assert (ours.handle, ours.size, ours.context) == (3, 4, 5)


def test_a_programmatic_edge():
    kind = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    theirs = filled(cu.CUgraphEdgeData, from_port=cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, type=int(kind))
    assert ctypes.c_uint64.from_address(theirs.getPtr()).value == cuda_graph._PROGRAMMATIC_EDGE


def test_a_copys_parameters():
    names = ["XInBytes", "Y", "Z", "Device", "Pitch"]
    sides = dict(zip([side + name for side in ("src", "dst") for name in names], range(1, 11), strict=True))
    kinds = {
        "srcMemoryType": cu.CUmemorytype.CU_MEMORYTYPE_DEVICE,
        "dstMemoryType": cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED,
    }
    theirs = filled(cu.CUDA_MEMCPY3D, WidthInBytes=11, Height=12, Depth=13, **sides, **kinds)
    ours = captured_graph._CopyParams.from_address(theirs.getPtr())
    found = [getattr(side, name) for side in (ours.source, ours.to) for name in ("x", "y", "z", "device", "pitch")]
    assert [*found, ours.nbytes, ours.rows, ours.depth] == list(range(1, 14))
    assert (ours.source.memory, ours.to.memory) == (captured_graph._DEVICE_MEMORY, captured_graph._UNIFIED_MEMORY)


def test_a_fills_and_an_allocations_parameters():
    theirs = filled(cu.CUDA_MEMSET_NODE_PARAMS, dst=1, pitch=2, value=3, elementSize=4, width=5, height=6)
    ours = captured_graph._FillParams.from_address(theirs.getPtr())
    assert [ours.to, ours.pitch, ours.value, ours.itemsize, ours.count, ours.rows] == list(range(1, 7))
    theirs = filled(cu.CUDA_MEM_ALLOC_NODE_PARAMS, bytesize=1, dptr=2)
    ours = captured_graph._AllocateParams.from_address(theirs.getPtr())
    assert (ours.nbytes, ours.address) == (1, 2)


NODE_TYPES = {"KERNEL": "KERNEL", "COPY": "MEMCPY", "FILL": "MEMSET", "EMPTY": "EMPTY"}
NODE_TYPES |= {"ALLOCATE": "MEM_ALLOC", "FREE": "MEM_FREE"}
NUMBERS = [
    *((captured_graph, f"_{ours}", f"CUgraphNodeType.CU_GRAPH_NODE_TYPE_{name}") for ours, name in NODE_TYPES.items()),
    (captured_graph, "_NOT_SUPPORTED", "CUresult.CUDA_ERROR_NOT_SUPPORTED"),
    (cuda_graph, "_INVALID_VALUE", "CUresult.CUDA_ERROR_INVALID_VALUE"),
    (cuda_graph, "_WHILE", "CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE"),
    (cuda_graph, "_SET_DEPENDENCIES", "CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES"),
    (cuda_graph, "_CAPTURING", "CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE"),
    (cuda_graph, "_STATIC_SHARED_BYTES", "CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES"),
    (cuda_graph, "_DYNAMIC_SHARED_LIMIT", "CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"),
    (cuda_graph, "_DEVICE_SHARED_LIMIT", "CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    (cuda_graph, "_MAJOR_CAPABILITY", "CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR"),
    (captured_graph, "_BUFFER_POINTER", "CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT"),
    (captured_graph, "_BUFFER_SIZE", "CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT"),
    (capture, "_RELEASE_THRESHOLD", "CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD"),
    (driver, "RELAXED", "CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED"),
    (driver, "_HOST_MEMORY", "CUmemorytype.CU_MEMORYTYPE_HOST"),
    (driver, "_OUT_OF_MEMORY", "CUresult.CUDA_ERROR_OUT_OF_MEMORY"),
    (driver, "_NOT_READY", "CUresult.CUDA_ERROR_NOT_READY"),
    (gpus, "_NON_BLOCKING", "CUstream_flags.CU_STREAM_NON_BLOCKING"),
    (gpus, "_DISABLE_TIMING", "CUevent_flags.CU_EVENT_DISABLE_TIMING"),
    (allocators, "_ATTACH_GLOBAL", "CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL"),
]


def test_the_numbers():
    ours = {theirs: getattr(module, name) for module, name, theirs in NUMBERS}
    assert ours == {name: operator.attrgetter(name)(cu) for name in ours}
    launch = ["COOPERATIVE", "CLUSTER_DIMENSION", "CLUSTER_SCHEDULING_POLICY_PREFERENCE"]
    expected = [getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}") for name in launch]
    assert list(captured_graph._LAUNCH_ATTRIBUTES) == expected
