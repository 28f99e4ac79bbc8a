"""Fusing without a GPU: reading PTX, sharing launches out, and assembling the kernels of real executables."""

import itertools
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import offline
import pytest
from fusing import TEAMS
from jax import lax
from nested_programs import awkward_program, short_rows

from jaxbridge._cuda.assembler import assemble
from jaxbridge._ir.graph import LibraryCall, Slice, While
from jaxbridge._passes.fuse.body import Body, Space
from jaxbridge._passes.fuse.emitter import FUSED
from jaxbridge._passes.fuse.launches import Launch
from jaxbridge._passes.fuse.levels import levels, rounds
from jaxbridge._passes.fuse.parser import NotFusableError
from jaxbridge._passes.fuse.placement import SharedLayout
from jaxbridge._passes.fuse.runs import Fuser
from jaxbridge._passes.ordering import clashes
from jaxbridge._xla import summary
from jaxbridge._xla.gpu import library_calls, reader

pytestmark = pytest.mark.route("default")
needs_plugin = pytest.mark.skipif(offline.plugin_folder() is None, reason="needs JAX's CUDA plug-in")

X = np.zeros(100, np.float32)
BLOCK = TEAMS["one block"]


def body(code, before=""):
    return Body(f"""
        .version 8.0 .target sm_90 .address_size 64 {before}
        .visible .entry k(.param .u64 .ptr .align 16 k_0, .param .u64 k_1) .reqntid 32, 1, 1 {{
        .reg .b64 %rd<9>; .reg .b32 %r<9>; .reg .pred %p<2>;
        ld.param.b64 %rd1, [k_0]; cvta.to.global.u64 %rd2, %rd1; ld.param.b64 %rd3, [k_1]; {code} ret; }}""")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("wgmma.fence.sync.aligned;", "instruction wgmma"),
        ("exit;", "instruction exit"),
        ("barrier.cluster.arrive;", "instruction barrier.cluster"),
        ("ld.shared::cluster.b32 %r1, [%r2];", "instruction ld.shared::cluster"),
        ("bar.arrive 0, 64;", "instruction bar.arrive"),
        ("bar.sync 1, 64;", "named barrier"),
        ("mov.u32 %r1, %warpid;", "register %warpid"),
        ("mov.u64 %rd4, %clock64;", "register %clock64"),
        ("st.local.b64 [%rd8], %rd2;", "stores an address"),
        ("ld.param.b32 %r1, [k_0+4];", "takes a parameter apart"),
        ("ld.global.b32 %r1, [state];", "variable state"),
        (".branchtargets a, b;", "not understood"),
    ],
)
def test_what_is_not_understood_is_refused(code, reason):
    with pytest.raises(NotFusableError, match=reason):
        body(code, ".global .align 4 .b8 state[4];")


def test_an_access_follows_its_argument():
    kernel = body("add.s64 %rd4, %rd2, 8; ld.global.nc.v2.b32 {%r1, %r2}, [%rd4]; ld.global.nc.b32 %r3, [%rd3];")

    def loads(*spaces):
        return [line.split()[0] for line in kernel.text(spaces).splitlines() if line.startswith("ld")]

    assert loads(Space.SHARED, Space.READ_ONLY) == ["ld.shared.v2.b32", "ld.global.nc.b32"]
    assert loads(Space.READ_ONLY, Space.GLOBAL) == ["ld.global.nc.v2.b32", "ld.global.b32"]


@pytest.mark.parametrize(
    ("code", "global_only"),
    [
        ("st.global.b32 [%rd2], %r1;", set()),
        ("atom.global.add.f32 %r1, [%rd3], %r2;", {1}),
        ("ld.b32 %r1, [%rd1];", {0}),
        ("ld.global.v4.b64 {%rd4, %rd5, %rd6, %rd7}, [%rd2];", {0}),
    ],
)
def test_what_cannot_lie_in_shared_memory(code, global_only):
    assert body(code).global_only == global_only


@pytest.mark.parametrize(
    "code",
    [
        "selp.b64 %rd4, %rd2, %rd3, %p1; ld.global.b32 %r1, [%rd4];",
        "again: ld.global.b32 %r1, [%rd5]; mov.b64 %rd5, %rd2; mov.b64 %rd5, %rd3; bra again;",
    ],
)
@pytest.mark.parametrize(("limit", "placed"), [(1024, 2), (512, 0)])
def test_arguments_that_one_load_chooses_between_lie_in_one_space(code, limit, placed):
    parts = Slice(0, 0, 16), Slice(1, 0, 512)
    launch = Launch(body(code), (1, 1, 1), (1, 1, 1), parts, parts, ())
    assert len(SharedLayout([(launch, True)], 0, limit, (), ()).offsets) == placed


@pytest.mark.parametrize("seed", range(40))
def test_launches_that_clash_keep_their_order(seed):
    rng, bodies = random.Random(seed), [body(""), body("bar.sync 0;", ".shared .align 4 .b8 tile[3000];")]

    def parts():
        return tuple(Slice(0, 4 * rng.randrange(30), rng.choice([4, 8])) for _ in range(rng.randrange(3)))

    def launch(kernel):
        grid, block = rng.choice([1, 1, 1, 40]), rng.choice([1, 1, 32, 128])
        return Launch(kernel, (grid, 1, 1), (block, 1, 1), (), parts(), parts(), kernel.entry.shared_bytes)

    launches = [launch(rng.choice(bodies)) for _ in range(60)]
    found = levels(launches)
    places = {
        x: (at, task, task.launches.index(x)) for at, own in enumerate(found) for task in own for x in task.launches
    }
    assert len(places) == len(launches) == sum(len(task.launches) for level in found for task in level)
    for first, second in itertools.combinations(launches, 2):
        (level, task, at), (later_level, later_task, later_at) = places[first], places[second]
        assert not clashes(first, second) or level < later_level or (task is later_task and at < later_at)
    for level, (warps, blocks) in itertools.product(found, [(4, 1), (32, 1), (32, 8)]):
        split = list(rounds(level, warps, blocks, 16 << 10))
        assert sorted(id(each.task) for own in split for each in own) == sorted(map(id, level))
        for own in split:
            assert all(a.end == b.first for a, b in itertools.pairwise(own)) and own[-1].end <= warps
            assert own[-1].shared + own[-1].groups * own[-1].task.shared_bytes <= 16 << 10
            barriers = [x.barrier + group for x in own if x.task.width > 1 for group in range(x.groups)]
            assert len(set(barriers)) == len(barriers) and set(barriers) <= set(range(1, 16))


def fuser_of(fn, *args, shared_bytes=64 << 10, **options):
    return Fuser(summary.replayable(reader.read(offline.serialized(fn, *args, **options))), shared_bytes)


def assembled(recording):
    """The names of the kernels, once each fused one has been assembled."""
    codes = [kernel.function for kernel in recording.kernels]
    assert all(assemble(code.image).startswith(b"\x7fELF") for code in codes if code.name == FUSED)
    return [code.name for code in codes]


@needs_plugin
@pytest.mark.parametrize("seed", [0, 3])
def test_a_nest_becomes_one_kernel_for_every_team(seed):
    program = awkward_program(seed)
    fuser = fuser_of(program.fn, *program.values(0), donated=program.donated)
    for team in TEAMS.values():
        names = assembled(fused := fuser.fuse({None: team}))
        assert names == [FUSED] if team.largest > 256 else FUSED in names
        assert all(kernel.geometry[6] <= 64 << 10 for kernel in fused.kernels)


def solver(x):
    def step(x):
        x = jnp.sort(jnp.sin(x) + x ** x[0]) / x.sum()
        return lax.cond(x[1] < 0, lambda: jax.pure_callback(np.sin, x, x), lambda: x)

    return lax.while_loop(lambda x: x.max() < 9, step, x)


@needs_plugin
@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (9, 0), (10, 0), (12, 0)], ids=str)
def test_turing_to_blackwell_assemble_with_float64_functions_and_a_check(capability):
    with jax.enable_x64(True):
        fuser = fuser_of(solver, X.astype("f8"), capability=capability)
    (kernel,) = (fused := fuser.fuse({None: BLOCK})).kernels
    assert (
        assembled(fused) == [FUSED] and f".target sm_{capability[0]}{capability[1]}".encode() in kernel.function.image
    )
    assert fused.flag.device in kernel.writes and fused.flag.host.region in {r.region for r in kernel.relocations}


@needs_plugin
def test_a_library_call_stays_between_fused_kernels_and_is_named():
    def fn(x, a):
        def small(x):
            return lax.while_loop(lambda x: x.sum() < 9, jnp.cumsum, x)

        return lax.fori_loop(0, 5, lambda _, x: small((a @ (a * small(x)[0]))[0, :100].real), x)

    fuser = fuser_of(fn, X, np.zeros((300, 300), "c8"))
    (loop,) = (node for node in fuser.fuse({None: TEAMS["eight warps"]}).graph.walk() if isinstance(node, While))
    assert [getattr(getattr(node, "function", None), "name", None) for node in loop.body.nodes].count(FUSED) == 2
    assert any(each.startswith("a matrix product of shape [") for each in fuser.obstacles(64))


@needs_plugin
def test_gamma_functions_fuse_in_a_loop_and_replay_outside_one():
    def step(x):
        return lax.lgamma(x) + lax.digamma(x)

    fuser = fuser_of(lambda x: lax.while_loop(lambda x: x[0] < 9, step, x), X)
    assert assembled(fuser.fuse({None: BLOCK})) == [FUSED]
    calls = [node for node in fuser_of(step, X).recording.graph.walk() if isinstance(node, LibraryCall)]
    assert len(calls) == (2 if jax.__version_info__ >= (0, 12, 1) else 0)
    for call in calls:
        library_calls.check_known(call)


@needs_plugin
def test_sums_of_short_rows_fuse_although_their_last_warp_is_not_full():
    program = short_rows()
    fuser = fuser_of(program.fn, *program.values(0))
    assert any(size > 32 and size % 32 for size in (kernel.geometry[3] for kernel in fuser.recording.kernels))
    (kernel,) = (fused := fuser.fuse({None: BLOCK})).kernels
    assert assembled(fused) == [FUSED] and re.search(rb"shfl\.sync.*%_mask", kernel.function.image)


@needs_plugin
def test_each_loop_may_have_its_own_team():
    def fn(x):
        return lax.while_loop(lambda x: x[0] < 9, jnp.sin, lax.while_loop(lambda x: x[1] < 9, jnp.cumsum, x))

    fuser = fuser_of(fn, X)
    first, second = (node for node in fuser.recording.graph.nodes if isinstance(node, While))
    nodes = fuser.fuse({None: None, first: TEAMS["cluster"], second: None}).graph.nodes
    assert [type(node) for node in nodes[-2:]] == [type(fuser.recording.kernels[0]), While] and nodes[-2].geometry[
        0
    ] == 8


@needs_plugin
def test_an_executable_without_ptx_stays_as_it_is():
    fuser = fuser_of(solver, X, options={})
    assert FUSED not in assembled(fuser.fuse({None: BLOCK}))
    assert "was compiled without its PTX" in next(fuser.obstacles(64))
