"""The kernels of a program's library calls.

Their thunks are moved into a carrier executable, where the n-th operand of each is the n-th parameter. The carrier is
captured twice, at different addresses, which shows the pointers among the kernels' arguments.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from jaxbridge import _core
from jaxbridge._core import FULL_ALIGNMENT
from jaxbridge._cuda import captured_graph, cuda_graph, driver, relocation
from jaxbridge._cuda.private_stream import PrivateStream
from jaxbridge._cuda.relocation import FAR, GPU_PAGE, CapturedGraph, Span, UnexplainedWordError
from jaxbridge._ir.errors import NotReplayableError
from jaxbridge._ir.graph import Edge, Graph, Kernel, LibraryCall, align_up
from jaxbridge._passes import kernels
from jaxbridge._xla import schema
from jaxbridge._xla.gpu import capture
from jaxbridge._xla.gpu.reader import USERS_KERNEL, aligned_start, slices_in

# A capture shows what a call launches, but not what else its handler does on the host. These do nothing else.
_KNOWN = re.compile(
    r"""
    (gemm | cublas_lt_matmul | triangular_solve | cudnn | norm | convolution | convolution_reorder | fft | select_k
     | custom_kernel)_thunk
    | __cub\$DeviceRadixSort | xla\.gpu\.ext\.cub_(sort_(keys | pairs) | scan) | __gpu\$TopK
    | cu_(threefry2x32_ffi | lu_pivots_to_permutation | cholesky_update_ffi | lgamma_ffi | digamma_ffi)
    | cusolver_(getrf | geqrf | orgqr | ormqr | potrf | syevd | gesvdj | gesvd)_ffi
    """,
    re.VERBOSE,
)
# A fill with this value stands before and after each call in the capture.
_SEPARATOR = 0x6A627365
_JACOBI, _JACOBI_SIZE = 2, 32
_WORKSPACE_SIZES = range(1 << 20, 256 << 20)
# Uninitialised bytes can differ between two captures by chance, which an address in disguise does every time.
_ATTEMPTS = 3


class LibraryKernels(NamedTuple):
    graphs: dict[bytes, Graph]
    """By thunk. Their regions are `operand_count` operands, then the workspaces."""
    operand_count: int
    workspaces: list[int]
    carrier: Any
    """It owns cuFFT's plans, and the code of XLA's own kernels among them."""


class _Pair(NamedTuple):
    """One call, captured at two places."""

    first: CapturedGraph
    second: CapturedGraph

    @property
    def used(self) -> list[Span]:
        return relocation.merge([*self.first.moved, *self.second.moved])


def check_known(call: LibraryCall) -> None:
    if not (_KNOWN.fullmatch(call.name) or USERS_KERNEL.fullmatch(call.name)):
        raise NotReplayableError(f"its custom call {call.name} is not known to be pure device work")
    # Trying would spoil the capture, about which XLA prints errors.
    if _waits(call):
        raise NotReplayableError(f"{call.name} waits for the GPU on matrices of this size, and cannot be captured")


def _waits(call: LibraryCall) -> bool:
    """Whether jaxlib iterates on one matrix at a time, by QR or by Jacobi's method.

    https://github.com/jax-ml/jax/blob/main/jaxlib/gpu/solver_kernels_ffi.cc
    """
    if call.name not in ("cusolver_syevd_ffi", "cusolver_gesvdj_ffi"):
        return call.name == "cusolver_gesvd_ffi"
    thunk = schema.message("Thunk", call.thunk).custom_call_thunk
    *batch, rows, columns = schema.message("Shape", thunk.operands[0].shaped_slice.shape).dimensions
    attributes, is_small = schema.named_attributes(thunk), max(rows, columns) <= _JACOBI_SIZE
    is_batched = math.prod(batch) > 1 and is_small
    if call.name == "cusolver_gesvdj_ffi":
        return not (is_batched and attributes["full_matrices"].b)
    algorithm = attributes["algorithm"].u8
    return not is_batched and (algorithm == _JACOBI or (is_small and not algorithm))


def _extents(call: LibraryCall) -> list[int]:
    return [align_up(operand.end - aligned_start(operand)) for operand in call.operands]


def fill_carrier(empty: bytes, calls: Sequence[LibraryCall], dnn_graphs: Sequence[bytes]) -> bytes:
    serialized = schema.Serialized.parse(empty)
    proto = serialized.executable
    allocations = proto.buffer_allocations.values
    parameters = {each.parameter_number: each.index for each in allocations if each.is_entry_computation_parameter}
    marker = proto.thunks.pop()
    result = marker.custom_call_thunk.results[0].shaped_slice.slice

    def add_fill(allocation: int, nbytes: int, value: int) -> None:
        fill = proto.thunks.add().memset32bit_value_thunk
        fill.dest_buffer.buffer_allocation_index, fill.dest_buffer.size, fill.value = allocation, nbytes, value

    for call in calls:
        # What an earlier call has left could be taken for indices.
        for number, nbytes in enumerate(_extents(call)):
            add_fill(parameters[number], nbytes, 0)
        add_fill(result.buffer_allocation_index, 4, _SEPARATOR)
        proto.thunks.add().MergeFromString(call.thunk)
        for part in slices_in(proto.thunks[-1]):
            part.buffer_allocation_index = parameters[part.buffer_allocation_index]
        add_fill(result.buffer_allocation_index, 4, _SEPARATOR)
    proto.thunks.append(marker)
    for number, thunk in enumerate(proto.thunks, 1):
        thunk.thunk_info.thunk_id = number
    proto.dnn_compiled_graphs.extend(dnn_graphs)
    return serialized.serialize()


def between_separators(graph: Graph) -> Iterator[Graph]:
    """Split a capture by call. A separator follows all that was enqueued before it, so a call's kernels adjoin."""
    assert graph.edges is not None
    pattern = kernels.fill_rows(0, _SEPARATOR.to_bytes(4, "little"), 4, 1, 0)
    marks = [
        index
        for index, node in enumerate(graph.nodes)
        if isinstance(node, Kernel) and (node.function, node.arguments[8:]) == (pattern.function, pattern.arguments[8:])
    ]
    for before, end in zip(marks[::2], marks[1::2], strict=True):
        start = before + 1
        edges = (tuple(Edge(at - start, data) for at, data in own if at >= start) for own in graph.edges[start:end])
        yield Graph(graph.nodes[start:end], tuple(edges))


def capture_all(
    gpu: _core.Gpu, calls: Sequence[LibraryCall], dnn_graphs: Sequence[bytes], imports: list[int]
) -> LibraryKernels:
    """Capture calls of one kind: either all of them launch a user's kernel, or none does."""
    calls = list({call.thunk: call for call in calls}.values())
    sizes = [max(column) for column in itertools.zip_longest(*map(_extents, calls), fillvalue=0)]
    # Few carriers then serve all programs.
    count, nbytes = -(-(len(sizes) + 1) // 16) * 16, max(1 << 28, 1 << max(sizes, default=0).bit_length())
    # In the second capture each operand moves by a distance of its own. Gaps keep an end from being a start.
    *offsets, end = itertools.accumulate((size + FULL_ALIGNMENT for size in sizes), initial=0)
    # An odd multiple of the alignment also shows an address that a library has rounded further.
    shifts = [FAR + FULL_ALIGNMENT * (2 * index + 1) for index in range(len(sizes))]
    with capture.lock, ExitStack() as cleanup:
        session, stream = capture.session(gpu), cleanup.enter_context(closing(PrivateStream(gpu)))
        carrier = session.load(fill_carrier(session.empty_carrier(count, nbytes), calls, dnn_graphs))
        block = cleanup.enter_context(stream.memory(end + max(shifts, default=0)))
        here = [block + offset for offset in offsets]
        there = [start + shift for start, shift in zip(here, shifts, strict=True)]
        unused = [block] * (count - len(sizes))
        if USERS_KERNEL.fullmatch(calls[0].name):
            # It may fault or never end on made-up data, so even its first launch is only captured.
            cuda_graph.destroy(session.capture(carrier, here + unused, nbytes))
        else:
            session.warm_up(carrier, here + unused, nbytes)

        def capture_at(starts: list[int]) -> list[CapturedGraph]:
            # While the first graph lives, the second gets other workspaces.
            cleanup.callback(cuda_graph.destroy, handle := session.capture(carrier, starts + unused, nbytes))
            graph, workspaces = captured_graph.read(handle, imports)
            # cuSOLVER passes pointers beyond a workspace, which would be as much its neighbour's.
            moved = [*map(Span, starts, sizes), *relocation.merge(workspaces, GPU_PAGE)]
            return [CapturedGraph(part, moved) for part in between_separators(graph)]

        @functools.cache
        def pairs(attempt: int) -> list[_Pair]:
            try:
                return [_Pair(*both) for both in zip(capture_at(here), capture_at(there), strict=True)]
            except NotReplayableError as refusal:
                names = ", ".join(sorted({call.name for call in calls}))
                raise NotReplayableError(f"{refusal}, in one of its library calls ({names})") from None

        found = list(zip(calls, pairs(0), strict=True))
        shared = relocation.merge(span for call, pair in found for span in _solver_workspaces(call, pair))
        graphs = {call.thunk: _relocated(call, at, pairs, shared) for at, call in enumerate(calls)}
        workspaces = [*pairs(0)[0].first.moved[len(sizes) :], *shared]
    return LibraryKernels(graphs, len(sizes), [span.nbytes for span in workspaces], carrier)


def _solver_workspaces(call: LibraryCall, pair: _Pair) -> Iterator[Span]:
    """Find the workspace for cuBLAS that each of cuSOLVER's handles owns. It needs no particular contents."""
    if not call.name.startswith("cusolver"):
        return
    used = pair.used
    for here, there in zip(pair.first.kernels, pair.second.kernels, strict=False):
        for word in set(relocation.words(here)) & set(relocation.words(there)):
            found = None if word < 1 << 32 or any(span.holds(word) for span in used) else driver.allocation_at(word)
            if found and not found.is_pinned and found.end - found.start in _WORKSPACE_SIZES:
                yield Span(found.start, found.end - found.start)


def _relocated(call: LibraryCall, index: int, pairs: Callable[[int], list[_Pair]], shared: Sequence[Span]) -> Graph:
    sizes = [span.nbytes for span in pairs(0)[index].first.moved]
    for attempt in range(_ATTEMPTS):
        pair = pairs(attempt)[index]
        if [span.nbytes for span in pair.first.moved] != sizes:
            break
        kind_of = captured_graph.address_kinds(pair.used, call.name == "fft_thunk")
        try:
            return relocation.relocate(pair.first._replace(shared=shared), pair.second, kind_of)
        except NotReplayableError as refusal:
            reason = str(refusal)
            if not isinstance(refusal, UnexplainedWordError):
                break
    raise NotReplayableError(f"{reason} ({call.name})")
