"""Reading GPU executables. They are compiled for an H100, which need not be there."""

import functools
import itertools
import struct
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import offline
import pytest
import schemas
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from nested_programs import nested_program
from orderings import check_order
from programs import PROGRAMS

import jaxbridge as jb
from jaxbridge import _core
from jaxbridge._cuda.executor import LoadedGraph
from jaxbridge._ir.errors import NotReplayableError
from jaxbridge._ir.graph import Captured, Exit, Graph, HostCall, Kernel, LibraryCall, RegionKind, Slice, Switch, While
from jaxbridge._ir.recording import Usage
from jaxbridge._jax import command_buffers
from jaxbridge._passes import pipeline
from jaxbridge._program import compilation
from jaxbridge._xla import riegeli, schema, summary
from jaxbridge._xla.gpu import library_calls, reader

pytestmark = [
    pytest.mark.skipif(offline.plugin_folder() is None, reason="needs JAX's CUDA plug-in"),
    pytest.mark.route("default"),
]

X = np.zeros(64, np.float32)


def read(fn, *args, **options):
    return reader.read(offline.serialized(fn, *args, **options))


def nodes_of(found, kind):
    return [node for node in found.recording.graph.walk() if isinstance(node, kind)]


def looped(x):
    x = lax.while_loop(lambda x: x.sum() < 100, lambda x: jnp.cumsum(x) + np.sqrt(np.arange(64, dtype="f4")), x)
    return lax.cond(x[0] > 0, jnp.sort, jnp.negative, x), x


@functools.cache
def sample():
    return offline.serialized(looped, X)


ROOTS = {
    "GpuExecutableProto": "xla.gpu.GpuExecutableProto",
    "ExecutableAndOptionsProto": "xla.ExecutableAndOptionsProto",
    "SplitProtoManifest": "xla.SplitProtoManifest",
    "HloModuleProtoWithConfig": "xla.HloModuleProtoWithConfig",
    "AttributeProto": "xla.ffi.AttributeProto",
    "CompileOptionsProto": "xla.CompileOptionsProto",
}
# Some releases lack these.
OPTIONAL_FIELDS = {
    *("buffer_allocations_debug_summary", "gpu_topology", "dynamic_slice_thunk", "should_memzero", "target_device"),
    *("algorithm_proto", "require_exact_algorithm", "use_pdl", "table", "linear"),
}


def test_the_schema_is_the_one_that_the_plug_in_embeds():
    pool = offline.embedded_schemas()
    pairs = [(schema.message(name).DESCRIPTOR, pool.FindMessageTypeByName(full)) for name, full in ROOTS.items()]
    assert schemas.compare(pairs, OPTIONAL_FIELDS) == set(schema.MESSAGES) - (
        {"LinearOffset"} if jax.__version_info__ < (0, 12) else set()
    )


def test_no_slice_of_a_library_call_hides_in_a_field_that_is_only_passed_on():
    def holds_slice(message, seen=()):
        inner = [field.message_type for field in message.fields if field.message_type not in (None, message, *seen)]
        return message.name == "BufferAllocationSliceProto" or any(holds_slice(m, (*seen, message)) for m in inner)

    ours, theirs = (
        schema.message("Thunk").DESCRIPTOR,
        offline.embedded_schemas().FindMessageTypeByName("xla.gpu.ThunkProto"),
    )
    kinds = [field for field in ours.fields if field.message_type is not None]
    for kind in kinds:
        real = theirs.fields_by_number[kind.number].message_type.fields_by_number
        for field in kind.message_type.fields:
            if field.type == field.TYPE_BYTES and field.number in real and real[field.number].message_type:
                assert not holds_slice(real[field.number].message_type), field.full_name
    assert len(kinds) > 15


def test_loops_branches_and_regions():
    found = reader.read(sample())
    ((loop,), (switch,)) = nodes_of(found, While), nodes_of(found, Switch)
    assert (loop.trip_count, loop.flag.nbytes, len(switch.branches)) == (None, 1, 2)
    assert [found.recording.regions[at][:2] for at in found.recording.parameters] == [(RegionKind.INPUT, X.nbytes)]
    assert [found.recording.regions[at][:2] for at in found.recording.results] == [(RegionKind.OUTPUT, X.nbytes)] * 2
    assert all(kernel.function.image.startswith(b"\x7fELF") for kernel in nodes_of(found, Kernel))
    told = summary.summarise(found)
    assert (told.refusal, told.has_open_loop, told.has_exit, told.has_captures) == (None, True, False, False)


@pytest.mark.parametrize("enabled", [False, True])
def test_kernels_may_be_launched_early_only_if_xla_has_made_them_wait(enabled):
    found = read(looped, X, options={"xla_gpu_enable_pdl": enabled})
    assert any(kernel.waits_first for kernel in nodes_of(found, Kernel)) == enabled


def test_a_scan_that_was_compiled_with_xlas_default_passes_is_refused():
    def scanned(x):
        return lax.scan(lambda c, row: (c + lax.optimization_barrier(row), row), x[0], x)

    with pytest.raises(NotReplayableError, match="the host computes the addresses"):
        read(scanned, np.zeros((9, 1024), np.float32), options={})


def test_a_scan_has_its_trip_count_and_no_address_that_the_host_computes():
    program = PROGRAMS["scan"]
    (loop,) = nodes_of(read(program.fn, *program.values(0)), While)
    assert loop.trip_count == 16


@pytest.mark.parametrize(
    "dtype",
    ["bool", "int8", "uint16", "int32", "uint32", "int64", "float16", "bfloat16", "float32", "float64", "complex64"],
)
def test_constants_keep_their_bits(dtype):
    table = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, 512, np.uint8).view(jnp.dtype(dtype))
    with jax.enable_x64(True):
        found = read(lambda at: jnp.asarray(table)[at], np.zeros(4, np.int32))
    assert table.tobytes() in found.recording.constants.values() and found.objection is None


def test_a_constant_of_four_bits_is_packed():
    table = np.array([1, -2, 7, 0, -8], jnp.int4)
    found = read(lambda at: jnp.asarray(table)[at].astype("f4"), np.zeros(8, np.int32))
    assert bytes([0xE1, 0x07, 0x08]) in found.recording.constants.values() and found.objection is None


def test_a_fixed_slice_of_an_argument_goes_to_its_library_call():
    found, size = read(lambda w: w[1] @ w[3], np.zeros((5, 64, 64), "c8")), 64 * 64 * 8
    (call,) = nodes_of(found, LibraryCall)
    in_place = tuple(Slice(found.recording.parameters[0], at * size, size) for at in (1, 3))
    # Before JAX 0.11, XLA copies the slices first.
    assert (call.operands[:2] == in_place) == (jax.__version_info__ >= (0, 11))


@pytest.mark.parametrize("option", ["xla_gpu_detect_nan", "xla_gpu_detect_inf"])
def test_a_program_that_xla_checks_is_refused(option):
    assert option in summary.summarise(read(jnp.log, X, options={option: "DETECTION_MODE_FAIL"})).refusal


@pytest.mark.parametrize(
    ("fn", "adds_with_atomics"),
    [
        (lambda x, at: x.at[at].add(x), True),
        (lambda x, at: jax.grad(lambda x: jnp.sin(x[at]).sum())(x), True),
        (lambda x, at: x.at[at].add(x, unique_indices=True), False),
        (lambda x, at: x.at[at].set(x), False),
        (lambda x, at: at.at[at].add(1), False),
        (lambda x, at: x.sum() + x[at], False),
    ],
)
def test_the_program_says_whether_it_adds_with_atomics(fn, adds_with_atomics):
    assert read(fn, X, np.zeros(64, np.int32)).adds_with_atomics == adds_with_atomics


def test_a_donated_parameter_is_its_result():
    found = read(lambda x, y: (y.sum(), x + y), X, X, donated=0)
    assert found.recording.results[1] == found.recording.parameters[0] and summary.summarise(found).donated == (0,)


def chain(x):
    for _ in range(6):
        x = lax.optimization_barrier(x + 1)
    return x


@pytest.mark.parametrize(
    ("fn", "options", "exposed"),
    [
        (lambda x, y: (chain(x), y), None, {1}),
        (lambda x, y: (chain(x), y), command_buffers.OFF, set()),
        (lambda x, y: (x + 1, y), None, set()),
        (lambda x, y: (x + 1, y), {"xla_gpu_graph_min_graph_size": 1}, {1}),
        (lambda x, y: (chain(x), y * 2), None, set()),
        (lambda x, y: (x, x, np.arange(9.0), y + 1, x[:0]), None, {0}),
        (lambda x, y: lax.while_loop(lambda x: x[0] < y[0], chain, x), None, {0}),
        (lambda x, y: lax.cond(y[0] > 0, lambda: (x, chain(y)), lambda: (chain(y), y * 2)), None, {0}),
    ],
)
def test_which_arguments_a_command_buffer_may_copy(fn, options, exposed):
    assert summary.summarise(read(fn, X, X, options=options)).exposed == exposed


@pytest.mark.parametrize(
    ("fn", "own", "flag", "size"),
    [
        (jnp.sin, {}, 5, None),
        (lambda x: jax.jit(lambda x: lax.cond(x[0] > 0, lambda x: looped(x)[0], jnp.sin, x))(x), {}, 5, 3),
        (lambda x: lax.map(jnp.sin, x), {}, 5, 3),
        (lambda x: lax.map(jnp.sin, x), {"xla_gpu_graph_min_graph_size": 9}, 5, None),
        (lambda x: lax.map(jnp.sin, x), {}, 9, None),
    ],
)
def test_a_loop_gets_smaller_command_buffers_unless_the_user_has_chosen(monkeypatch, fn, own, flag, size):
    jaxpr, flags = jax.make_jaxpr(fn)(X).jaxpr, compilation._xla_flags()
    assert flags.xla_gpu_graph_min_graph_size == 5
    flags.xla_gpu_graph_min_graph_size = flag
    monkeypatch.setattr(compilation, "_xla_flags", lambda: flags)
    assert compilation._gpu_options(own, jaxpr).get("xla_gpu_graph_min_graph_size") == size


def on_host(x):
    return jax.pure_callback(np.sin, X, x)


def test_a_pure_callback_names_its_site(register):
    register("numpy", replace=True, **dict.fromkeys(["callback_scope", "private_pool", "allocate"], print))
    pure, impure = (jb.callback(np.sin, X, library="numpy", pure=is_pure) for is_pure in (True, False))
    (callback,) = nodes_of(read(pure, X), HostCall)
    assert _core.callback_sites[callback.site]().options.name == "sin" and len(callback.operands) == 2
    assert "without pure=True" in summary.summarise(read(impure, X)).refusal


def test_a_callback_in_a_branch_becomes_an_exit():
    def fn(x):
        return lax.while_loop(lambda x: x[0] < 9, lambda x: lax.cond(x[1] < 0, on_host, lambda x: x + 1, x), x)

    (switch,) = [node for node in summary.replayable(read(fn, X)).graph.walk() if isinstance(node, Switch)]
    assert [[type(node) for node in branch.nodes] == [Exit] for branch in switch.branches].count(True) == 1


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (on_host, "host callback"),
        (lambda x: lax.fori_loop(0, 9, lambda i, x: on_host(x), x), "host callback"),
        (lambda x: lax.cond(x[0] > 0, on_host, lambda x: on_host(-x), x), "host callback"),
        (lambda x: lax.cond(x[0] > 0, lambda: jax.debug.print("", ordered=True), lambda: None), "ordered effect"),
        (lambda x: lax.rng_uniform(x[0], x[1], (4,)), "state of its random numbers"),
        (lambda x: lax.linalg.tridiagonal(x.reshape(8, 8)), "cusolver_sytrd_ffi is not known"),
        (lambda x: x.astype(jnp.int4), "C order"),
    ],
)
def test_what_is_refused(fn, reason):
    with pytest.raises(NotReplayableError, match=reason):
        summary.replayable(read(fn, X))


def changed(change):
    serialized = schema.Serialized.parse(sample())
    change(serialized.executable)
    return serialized.serialize()


def first_kernel(proto):
    loop = next(thunk.while_thunk for thunk in proto.thunks if thunk.HasField("while_thunk"))
    return next(t.custom_kernel_thunk for t in loop.body_thunk_sequence.thunks if t.HasField("custom_kernel_thunk"))


NEXT_YEARS_FIELD = riegeli.varint(900 << 3) + b"\1"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda proto: proto.MergeFromString(NEXT_YEARS_FIELD), "field 900 of a GpuExecutableProto"),
        (lambda proto: proto.thunks.add().MergeFromString(NEXT_YEARS_FIELD), "field 900 of a Thunk"),
        (lambda proto: first_kernel(proto).args[0].slice.MergeFromString(NEXT_YEARS_FIELD), "field 900 of a Slice"),
        (lambda proto: proto.thunks.add(), "not of one kind"),
        (lambda proto: proto.thunks.add(all_reduce_thunk=b""), r"collective \(all_reduce\)"),
        (lambda proto: proto.thunks.add(dynamic_slice_thunk=b""), "the host computes the addresses"),
        (lambda proto: setattr(first_kernel(proto).args[0].slice, "offset", 1 << 20), "exceeds its allocation"),
        (lambda proto: first_kernel(proto).written.pop(), "cannot read"),
    ],
)
def test_what_is_unknown_or_inconsistent_is_refused(change, reason):
    assert len(reader.read(changed(lambda proto: None)).recording.graph.nodes) > 2
    with pytest.raises(NotReplayableError, match=reason):
        reader.read(changed(change))


def test_a_constant_without_a_value_is_an_objection():
    found = reader.read(changed(lambda proto: [setattr(c, "symbol_name", "other") for c in proto.constants]))
    assert "constants" in found.objection


@settings(max_examples=200)
@given(st.data())
def test_truncated_bytes_are_refused(data):
    with pytest.raises(NotReplayableError):
        reader.read(sample()[: data.draw(st.integers(0, len(sample()) - 1))])


@functools.cache
def uncompressed_sample():
    return changed(lambda proto: None)


@settings(max_examples=400)
@given(st.data(), st.sampled_from([sample, uncompressed_sample]))
def test_damaged_bytes_are_refused_or_stay_within_their_regions(data, source):
    damaged = bytearray(source())
    for _ in range(data.draw(st.integers(1, 4))):
        damaged[data.draw(st.randoms()).randrange(len(damaged))] ^= data.draw(st.integers(1, 255))
    try:
        found = reader.read(bytes(damaged))
    except NotReplayableError:
        return
    for kernel in nodes_of(found, Kernel):
        assert all(
            0 <= part.offset <= part.end <= found.recording.regions[part.region].nbytes
            for part in kernel.reads + kernel.writes
        )


def test_our_checksum_is_riegelis():
    """The first chunk of records ends in the first block here, and its header holds the checksum of its data."""
    file = sample()[sample().index(b"\x83\xafp\xd1") :]
    size, expected = struct.unpack_from("<Q8s", file, 64 + 8)
    assert size < 65000 and riegeli.checksum(file[104 : 104 + size]) == expected


@given(st.lists(st.binary(max_size=70), max_size=4), st.sampled_from([0, 0, 0, 65_400, 131_000]))
@settings(max_examples=15)
def test_records_survive_a_file(records, padding):
    records = [*records, bytes(padding)]
    assert riegeli.read(riegeli.write(records)) == records


def test_equal_library_calls_at_other_addresses_are_captured_once():
    def solves(a, b):
        return jax.scipy.linalg.solve_triangular(a, jnp.tanh(jax.scipy.linalg.solve_triangular(a, b)) + b)

    first, second = nodes_of(read(solves, X.reshape(8, 8), X.reshape(8, 8)), LibraryCall)
    library_calls.check_known(first)
    assert first.thunk == second.thunk and first.writes and set(first.writes) < set(first.operands)


def test_no_special_function_is_an_unknown_call():
    """A release of JAX may move one into jaxlib, and every model that uses it would take dispatch."""
    unary = "lgamma digamma erf erfc erf_inv bessel_i0e bessel_i1e expm1 log1p logistic tan asin acosh atanh cbrt"
    binary = "atan2 pow polygamma zeta igamma igammac"

    def fn(x):
        results = [getattr(lax, name)(x) for name in unary.split()]
        return [*results, *(getattr(lax, name)(x, x + 1) for name in binary.split()), lax.betainc(x, x + 1, x + 2)]

    found = read(fn, X)
    assert nodes_of(found, Kernel)
    for call in nodes_of(found, LibraryCall):
        library_calls.check_known(call)


def scheduled(found, **options):
    """The graph of a route, in which no two regions may share memory."""

    def as_kernels(node):
        return [Captured(Graph((), ()), node.operands, node.writes)] if isinstance(node, LibraryCall) else [node]

    recording = summary.replayable(found)
    recording = pipeline.for_gpu(replace(recording, graph=recording.graph.rewritten(as_kernels)), Usage(**options))
    loaded = LoadedGraph(mock.Mock(constants={at: (at + 1) << 24 for at in recording.constants}), recording)
    addresses = loaded.addresses([(entry + 1) << 40 for entry in range(recording.table.width)])
    ends = {}
    for part in (part for kernel in recording.kernels for part in kernel.reads + kernel.writes if part.nbytes):
        ends[part.region] = max(ends.get(part.region, 0), addresses[part.region] + part.end)
    spans = sorted((addresses[region], end) for region, end in ends.items())
    assert all(start > 0 and start % 256 == 0 for start, _ in spans)
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    for entry, nbytes in recording.table.block_bytes.items():
        assert all(end <= ((entry + 1) << 40) + nbytes for start, end in spans if start >> 40 == entry + 1)
    return recording.graph


@pytest.mark.parametrize("name", ["scan gradient", "solve", "adam step", "reversal in place", 2, 5])
def test_the_graph_orders_every_pair_of_nodes_whose_slices_clash(name):
    program = PROGRAMS.get(name) or nested_program(name)
    found = read(program.fn, *program.values(0), donated=program.donated)
    for options in ({}, {"donates": False}, {"outs": {0}, "has_storage": True}):
        assert check_order(scheduled(found, **options)) > 1


def test_so_does_that_of_an_adaptive_solver_with_its_checks():
    pytest.importorskip("diffrax")
    from real_programs import PROGRAMS

    fn, args = PROGRAMS["diffrax_adaptive"]()
    found = read(fn, *args)
    assert summary.summarise(found).has_exit and check_order(scheduled(found, outs={0})) > 50


@pytest.mark.parametrize(
    ("fn", "shape", "is_refused"),
    [
        (jnp.linalg.eigh, (16, 16), True),
        (jnp.linalg.eigh, (4, 16, 16), False),
        (jnp.linalg.eigh, (48, 48), False),
        (jnp.linalg.svd, (48, 48), True),
        (jnp.linalg.svd, (4, 16, 16), False),
        (jnp.linalg.svd, (4, 64, 64), True),
        (jnp.linalg.svd, (1100, 1100), True),
        (functools.partial(lax.linalg.eigh, implementation=lax.linalg.EighImplementation.JACOBI), (64, 64), True),
    ],
)
def test_the_solvers_that_wait_for_the_gpu_are_refused_before_a_capture(fn, shape, is_refused):
    refusal = summary.summarise(read(fn, np.ones(shape, "f4"))).refusal
    assert "cannot be captured" in refusal if is_refused else refusal is None
