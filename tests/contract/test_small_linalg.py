"""Where small linear algebra becomes ordinary operations, and what must work as before."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import offline
import pytest
from jax import lax
from jax.experimental import io_callback
from real_programs import PROGRAMS

import jaxbridge as jb
from jaxbridge._program import compilation, small_linalg

pytestmark = pytest.mark.route("default")

A = np.float32([[0, 2, 1], [3, 1, 0], [1, 0, 4]])
needs_plugin = pytest.mark.skipif(offline.plugin_folder() is None, reason="needs JAX's CUDA plug-in")


@jax.jit
def step(a):
    return jnp.linalg.solve(a @ a.mT, a)


def looped(a):
    return lax.fori_loop(0, 3, lambda _, a: lax.cond(a.sum() > 0, step, jnp.negative, a), a)


def libraries_in(fn, *shapes, on="cpu", is_part=False):
    """Count the products and the LU factorisations that are left to XLA."""
    sharding = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0] if on == "cpu" else offline.device())
    specs = [jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding) for shape in shapes]
    text = small_linalg.lower(jax.jit(fn).trace(*specs), is_part).as_text()
    return text.count("stablehlo.dot_general"), text.count("getrf")


def test_a_wrapped_function_is_lowered_so_and_jit_is_not(monkeypatch):
    programs, finish = [], compilation._finish
    monkeypatch.setattr(compilation, "_finish", lambda *args: programs.append(finish(*args)) or programs[-1])
    jitted = jax.jit(lambda a: (looped(a), jnp.tile(a, (40, 40)).sum()))
    for got, want in zip(jb.wrap(jitted)(A), jitted(A), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
    assert not re.search(r"lapack|ynn_| dot\(", programs[0].text)
    assert "lapack" in jitted.lower(A).as_text()


def test_on_the_cpu_sizes_decide_and_one_large_operation_leaves_the_whole_program_alone():
    assert libraries_in(step, (12, 12)) == libraries_in(looped, (3, 3)) == (0, 0)
    assert libraries_in(step, (13, 13)) == libraries_in(step, (500, 3, 3)) == (0, 1)
    assert libraries_in(lambda a, b: (looped(a), b @ b), (3, 3), (182, 182)) == (2, 1)
    assert libraries_in(lambda a, b: (looped(a), b @ b), (3, 3), (181, 181)) == (0, 0)
    assert libraries_in(lambda a, b: (looped(a), b @ b @ b), (3, 3), (181, 181)) == (3, 1)
    for rows, left in ((84, 0), (85, 1)):
        assert libraries_in(lambda b: lax.fori_loop(0, 3, lambda _, b: b @ b, b), (rows, rows)) == (left, 0)
    assert libraries_in(lambda b: (c := b.astype("bfloat16")) @ c, (41, 41)) == (1, 0)
    for large in (jnp.sin, jnp.sum, lambda x: jnp.convolve(x[:9], x[:3])):
        assert libraries_in(lambda a, x, large=large: (looped(a), large(x)), (3, 3), (200_000,)) == (1, 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("spec", "lhs", "rhs"),
    [("ij,jk", (64, 256), (256, 96)), ("ji,kj", (101, 50), (33, 101)), ("bij,bjk->bik", (3000, 3, 3), (3000, 3, 3))],
)
def test_on_the_cpu_medium_products_replay_and_padding_spreads_no_nan(spec, lhs, rhs, dtype):
    a, b = (np.random.default_rng(0).integers(-9, 9, shape).astype(dtype) for shape in (lhs, rhs))
    a.flat[-1], b.flat[0] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        want = np.einsum(spec, a, b)
    for replay in (False, True):
        np.testing.assert_array_equal(jb.wrap(lambda a, b: jnp.einsum(spec, a, b), replay=replay)(a, b), want)


def test_on_the_cpu_a_product_with_a_vector_keeps_the_bits_of_jit():
    a, x = np.random.default_rng(0).standard_normal((200, 8), np.float32), np.linspace(0, 1, 8, dtype=np.float32)
    assert jb.wrap(jnp.matmul)(a, x).tobytes() == np.asarray(jax.jit(jnp.matmul)(a, x)).tobytes()


@pytest.mark.parametrize("total", [lambda x: (x * x).sum(), lambda x: x @ x])
def test_a_loop_of_long_sums_keeps_ynnpack(total):
    def options(size, turns):
        def fn(x):
            return lax.fori_loop(0, turns, lambda _, x: x / total(x), x) if turns else x / total(x)

        return compilation._cpu_options({}, jax.make_jaxpr(fn)(np.ones(size, "f4")).jaxpr)

    assert options(1024, 9) and options(4096, 0) and not options(4096, 9)


def test_a_choice_of_ynnpack_fusions_is_kept(monkeypatch):
    jaxpr, name = jax.make_jaxpr(jnp.sum)(A).jaxpr, "xla_cpu_experimental_ynn_fusion_type"
    assert compilation._cpu_options({}, jaxpr) == {name: ""}
    assert compilation._cpu_options({name: "reduce"}, jaxpr) == {}
    monkeypatch.setenv("XLA_FLAGS", f"--{name}=reduce")
    assert compilation._cpu_options({}, jaxpr) == {}


@needs_plugin
def test_on_a_gpu_only_loops_change_even_where_they_share_a_function_with_the_rest():
    assert libraries_in(step, (3, 3), on="gpu") == (1, 1)
    assert libraries_in(step, (3, 3), on="gpu", is_part=True) == (0, 0)
    assert libraries_in(looped, (32, 32), on="gpu") == (0, 0)
    assert libraries_in(looped, (33, 33), on="gpu") == libraries_in(looped, (4000, 3, 3), on="gpu") == (0, 1)
    assert libraries_in(looped, (4, 32, 32), on="gpu") == libraries_in(looped, (5, 17, 17), on="gpu") == (0, 0)
    assert libraries_in(looped, (5, 32, 32), on="gpu") == (0, 1)
    assert libraries_in(looped, (65, 65), on="gpu") == (1, 1)
    for fn in (lambda a: looped(step(a)), lambda a: step(looped(a))):
        assert libraries_in(fn, (3, 3), on="gpu") == (1, 1)


@needs_plugin
@pytest.mark.parametrize(("name", "most"), [("kalman_filter", 25), ("ilqr_cartpole", 55)])
def test_on_a_gpu_a_filter_and_a_planner_are_a_few_ordinary_kernels(name, most):
    fn, args = PROGRAMS[name]()
    sharding = jax.sharding.make_single_device_sharding(offline.device())
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    text = small_linalg.lower(jax.jit(fn).trace(*specs)).compile().as_text()
    assert not re.search(r'custom_call_target="(?!AllocateBuffer)|__triton|__cudnn', text)
    assert 0 < text.count(" fusion(") <= most


@needs_plugin
@pytest.mark.parametrize(("shape", "rows"), [((512,), 512), ((64,), 2048), ((256, 4), 256)])
def test_on_a_gpu_a_larger_product_in_a_loop_is_one_sum_that_xla_may_tune(shape, rows):
    def fn(a, b):
        return jax.lax.fori_loop(0, 9, lambda _, b: (a @ b)[: len(b)], b)

    sharding = jax.sharding.make_single_device_sharding(offline.device())
    traced = jax.jit(fn).trace(*(jax.ShapeDtypeStruct(s, "f4", sharding=sharding) for s in [(rows, shape[0]), shape]))
    assert small_linalg.lower(traced).as_text().count("stablehlo.reduce(") == 1
    assert compilation._FUSION_AUTOTUNER not in compilation._gpu_options({}, traced.jaxpr.jaxpr)
    assert compilation._gpu_options({}, traced.jaxpr.jaxpr, is_part=True)[compilation._FUSION_AUTOTUNER] is False


def test_work_that_a_library_hides_in_its_own_primitive_is_judged_by_its_operands():
    lx = pytest.importorskip("lineax")

    def solve(a, b):
        return lx.linear_solve(lx.MatrixLinearOperator(a), b, lx.LU(), throw=False).value

    assert libraries_in(solve, (3, 3), (3,)) == (0, 0)

    def iterate(a, b):
        return lx.linear_solve(lx.MatrixLinearOperator(a), b, lx.BiCGStab(1e-3, 1e-3), throw=False).value

    assert not small_linalg.is_small(jax.make_jaxpr(iterate)(np.eye(400), np.ones(400)).jaxpr)


@pytest.mark.parametrize("on", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_at_the_limits_both_routes_give_the_same_bits_and_are_accurate(request, on):
    xp = request.getfixturevalue("cp") if on == "gpu" else np

    def solve(library, a):
        linalg = library.linalg
        return linalg.inv(a), linalg.cholesky(a @ a.mT), *linalg.qr(a[..., :10])

    rows = small_linalg.LIMITS["cuda" if on == "gpu" else on].rows
    stack = np.random.default_rng(0).standard_normal((4, rows, rows)) + 3 * rows**0.5 * np.eye(rows)[::-1]
    single, jitted = stack.astype(np.float32), jax.jit(lambda stack: lax.map(lambda a: solve(jnp, a), stack))
    dispatched, replayed = (
        jb.wrap(jitted, replay=flag, to="numpy")(xp.asarray(single)) for flag in (False, on == "gpu" or None)
    )
    for got, other, exact in zip(dispatched, replayed, solve(np, stack), strict=True):
        assert got.tobytes() == other.tobytes()
        assert abs(got - exact).max() < 1e-5 * abs(exact).max()


def test_ordered_effects_keep_their_order_through_a_loop():
    seen = []

    def fn(a):
        def note(number):
            io_callback(lambda number: seen.append(int(number)), None, number, ordered=True)

        note(-1)
        a = lax.fori_loop(0, 3, lambda turn, a: (note(turn), step(a))[1], a)
        note(3)
        return a

    np.testing.assert_allclose(jb.wrap(fn)(A), np.linalg.inv(A).T, atol=1e-5)
    jax.effects_barrier()
    assert seen == [-1, 0, 1, 2, 3]


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
def test_sharded_programs_are_left_to_xla(axis_type):
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])
    a = jax.device_put(np.stack([A, A.T]), jax.NamedSharding(mesh, jax.P("batch")))
    for fn in (step, jax.shard_map(step, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))):
        np.testing.assert_array_equal(jb.wrap(fn)(a), jax.jit(fn)(a))
