"""jaxbridge.vmap gives jax.vmap's values, whatever the batch's size and axes are, and compiles once."""

import copy
import gc
import os
import pickle
import re
import threading
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from equinox.internal import unvmap_any, unvmap_max, while_loop
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching
from libraries import FAST_PATHS, CuPy
from tensors import needs_torch, torch

import jaxbridge as jb
from jaxbridge import vmap
from jaxbridge._program import parts
from jaxbridge._routes import ensemble

pytestmark = [pytest.mark.route("default"), pytest.mark.skipif(not FAST_PATHS, reason="parts need replay")]


def collatz(n):
    """It takes from 0 to 178 steps below 1,000, and never ends for 0, so padding with zeros would hang."""

    def step(state):
        n, steps, peak = state
        return jnp.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1, jnp.maximum(peak, n)

    return lax.while_loop(lambda state: state[0] != 1, step, (n, jnp.int32(0), n))[1:]


def grow(x, rate):
    return lax.while_loop(lambda x: x.sum() < 5000, lambda x: x + rate + x[::-1] % 3, x)


def checked(x):
    return lax.while_loop(lambda x: x < 100, lambda x: eqx.error_if(x, x < 0, "it is negative") * 2 + 1, x)


def numbers(*shape):
    return (np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape) * 37 % 997) + 1


def expect(lib, f, fn, *args, in_axes=0, out_axes=0, parted=True):
    given = jax.tree.map(lambda x: lib.array(x) if isinstance(x, np.ndarray) else x, args)
    jax.tree.map(lib.check, f(*given), jax.jit(jax.vmap(fn, in_axes, out_axes))(*args))
    assert ("in parts of" in (reason := f.explain(*given).reason)) == parted, reason


@pytest.fixture(params=[1, 4])
def members(request, monkeypatch):
    choose = parts.members_for
    monkeypatch.setattr(parts, "members_for", lambda *args: choose(*args) and request.param)


def test_any_batch_size_gets_the_right_values_from_one_compilation(shared, counted):
    f, (steps, peaks) = vmap(collatz), jax.jit(jax.vmap(collatz))(numbers(300_001))
    for size in (0, 1, 2, 31, 32, 33, 1000, 300_001, 5):
        jax.tree.map(shared.check, f(shared.array(numbers(size))), (np.array(steps)[:size], np.array(peaks)[:size]))
    assert (counted("compiles"), counted("replays")) == (1, 9)


def test_every_library_runs_in_parts(lib):
    expect(lib, vmap(collatz), collatz, numbers(70))


@pytest.mark.parametrize(("in_axes", "out_axes"), [((1, None), 0), ([-1, 0], -1), ((0, 0), 1), ((None, 0), 2)], ids=str)
def test_axes(shared, members, in_axes, out_axes):
    shape = [3, 2] if in_axes[0] is None else np.insert([3, 2], in_axes[0] % 3, 11)
    args = numbers(*shape), 7 if in_axes[1] is None else numbers(11)
    expect(shared, vmap(grow, in_axes, out_axes), grow, *args, in_axes=in_axes, out_axes=out_axes)


def test_trees_of_axes_keywords_and_results_that_are_not_mapped(shared, members):
    def fn(tree, mode, *, rate):
        y = grow(tree["x"] + tree["table"].sum(), rate) * mode
        return {"y": y, "shared": tree["table"] * 2, "flags": (y > 1000, y.astype(jnp.int8)), "empty": tree["empty"]}

    in_axes = {"x": 1, "table": None, "empty": 0, "unused": 0}, None
    out_axes = {"y": 1, "shared": None, "flags": 0, "empty": 0}
    tree = {"x": numbers(5, 9), "table": numbers(3) % 5, "empty": numbers(9, 0), "unused": numbers(9)}
    f, given = vmap(fn, in_axes, out_axes, static_argnums=1), jax.tree.map(shared.array, tree)
    got = f(given, 3, rate=shared.array(numbers(9)))
    jax.tree.map(shared.check, got, jax.vmap(fn, in_axes, out_axes)(tree, 3, rate=numbers(9)))
    assert "in parts of" in f.explain(given, 3, rate=shared.array(numbers(9))).reason


def test_members_too_large_for_shared_memory(shared):
    def fn(x, n):
        return lax.fori_loop(0, n % 7, lambda i, xs: [jnp.roll(x, 1) + i for x in xs], [x * k for k in range(1, 6)])

    expect(shared, vmap(fn), fn, numbers(700, 4001), numbers(700))


def test_members_with_long_series_get_small_parts(shared):
    def fn(series, start):
        return lax.fori_loop(0, start, lambda i, total: total + series[i * 97], 0)

    f, args = vmap(fn), (numbers(3, 200_000), numbers(3))
    expect(shared, f, fn, *args)
    assert "in parts of 1," in f.explain(*map(shared.array, args)).reason


def test_atomics_branches_and_small_linear_algebra(shared, members):
    def fn(a, n):
        def step(i, x):
            x = lax.cond(i % 2 == n % 2, jnp.sin, jnp.cos, x.at[jnp.array([0, 0, 2])].add(x))
            return jnp.linalg.solve(a @ a.T + 3 * jnp.eye(3), x)

        return a @ lax.fori_loop(0, n % 9, step, a[0])

    a = np.random.default_rng(0).normal(size=(50, 3, 3)).astype(np.float32)
    f, given = vmap(fn), (shared.array(a), shared.array(numbers(50)))
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(shared.read(f(*given)), jax.jit(jax.vmap(fn))(a, numbers(50)), atol=1e-4)
        assert "in parts of" in f.explain(*given).reason


def test_sums_of_short_rows(shared, members):
    def fn(x):
        return lax.while_loop(lambda x: x[0, 0] < 9000, lambda x: x + x.sum(1, keepdims=True)[::-1] % 900 + 1, x)

    expect(shared, vmap(fn), fn, numbers(70, 21, 2))


def test_views_and_wide_arrays(shared):
    f, x = vmap(collatz), shared.array(numbers(99).astype(np.int64))
    for index in (np.s_[1:], np.s_[::-2]):
        steps, peaks = f(x[index])
        assert peaks.dtype == np.int64
        shared.check(steps, jax.vmap(collatz)(numbers(99)[index])[0])


def test_typed_keys_and_weak_types_go_in_and_out(shared, members, counted):
    def walk(key):
        def step(state):
            key, own = jax.random.split(state[0])
            return key, state[1] + jax.random.randint(own, (), 0, 9), state[2] + 1

        return lax.while_loop(lambda state: state[1] < 50, step, (key, jnp.int32(0), 0))

    f = vmap(walk)
    for size in (9, 2):
        keys = jax.random.split(jax.random.key(size), size)
        for got, wanted in zip(f(keys), jax.jit(jax.vmap(walk))(keys), strict=True):
            assert jax.typeof(got) == jax.typeof(wanted) and (got == wanted).all() and not got.committed
    assert (counted("compiles"), counted("replays")) == (1, 2)


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_check_that_fails_in_one_member_raises_and_leaves_donated_arrays_intact(shared, members, is_warm, counted):
    f, good = vmap(checked, donate_argnums=0), numbers(203) % 90
    if is_warm:
        expect(shared, f, checked, good)
        assert (counted("compiles"), counted("replays")) == (1, 1)
    for at in (0, 77, 202):
        bad = shared.array(values := np.where(np.arange(203) == at, -1, good))
        with pytest.raises(Exception, match="it is negative"):
            shared.read(f(bad))
            jb.synchronize()
        shared.check(bad, values)
    expect(shared, f, checked, good)


def test_a_plan_fills_out_even_over_its_input(shared, counted):
    f, x = vmap(checked), shared.array(values := numbers(100) % 90)
    plan, wanted = f.plan(x), jax.vmap(checked)(values)
    storage, out = shared.array(np.zeros(plan.temp_storage_bytes, np.uint8)), shared.array(values * 0)
    assert plan.out_specs.shape == (100,) and plan.compute(x, out=out, temp_storage=storage) is out
    shared.check(out, wanted)
    shared.check(plan.compute(x, out=x), wanted)
    assert (counted("compiles"), counted("replays")) == (1, 2)


def test_scratch_does_not_grow_with_the_batch(shared):
    f = vmap(lambda n: collatz(n)[0])
    sizes = [f.plan(jax.ShapeDtypeStruct((size,), np.int32)).temp_storage_bytes for size in (1 << 20, 1 << 24)]
    # The rest is room for copies of the argument and the result.
    assert sizes[1] - sizes[0] <= 3 * 4 * ((1 << 24) - (1 << 20)) and sizes[0] < (3 * 4 + 1) << 20


@pytest.mark.gpu
@pytest.mark.parametrize("is_strict", [False, True])
def test_a_capture_takes_a_new_batch_size(is_strict):
    cupy, f = CuPy(), vmap(collatz)
    f(cupy.array(numbers(5)))
    x = cupy.array(numbers(90))
    with cupy.new_stream():
        with cupy.capture(is_strict) as launchers:
            results = f(x)
        x[...] = x[::-1].copy()
        launchers[0]()
        jax.tree.map(cupy.check, results, jax.vmap(collatz)(numbers(90)[::-1]))


@pytest.mark.parametrize(
    ("in_axes", "args", "message"),
    [
        (0, (numbers(4, 2), numbers(5)), "argument rate: its axis 0 has 5 members, and x has 4"),
        (0, (numbers(4, 2), 3), r"argument rate: its shape is \(\), so it has no axis 0"),
        ((2, 0), (numbers(4, 2), numbers(4)), "argument x: its shape"),
        ((0,), (numbers(4, 2), numbers(4)), "in_axes has 1 entries, and the call has 2"),
        (((0, 0), 0), (numbers(4, 2), numbers(4)), "argument x is shaped"),
        (None, (numbers(4, 2), numbers(4)), "maps none"),
    ],
)
def test_axes_that_do_not_fit_name_the_argument(in_axes, args, message):
    with pytest.raises(jb.BridgeError, match=message):
        vmap(grow, in_axes)(*args)


def test_the_functions_own_errors_are_jax_vmaps():
    with pytest.raises(jb.BridgeError, match="in_axes must be"):
        vmap(grow, "rows")
    with pytest.raises(ValueError, match="out_axes"):
        vmap(collatz, out_axes=None)(numbers(3))


@jax.custom_batching.custom_vmap
def neighbours(n):
    return n


neighbours.def_vmap(lambda size, batched, n: (n[::-1], True))


largest_p = Primitive("largest")
largest_p.def_abstract_eval(lambda n: n)
batching.primitive_batchers[largest_p] = lambda args, axes: (args[0].max(), None)


def drawn(n):
    key = jax.random.fold_in(jax.random.key(0, impl="rbg"), n)
    return collatz(jax.random.randint(key, (), 1, 99))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda n: n * 2, "it has no loop"),
        (lambda n: (jnp.full(99, collatz(n)[0]) @ numbers(99, 99)).max(), "products, with 9,801 multiplications"),
        (lambda n: collatz(jax.pure_callback(np.abs, n, n, vmap_method="expand_dims")), "it calls the host"),
        (lambda n: jax.debug.callback(lambda: None) or collatz(n), "it has an effect"),
        (lambda n: collatz(neighbours(n)), "custom_vmap"),
        (drawn, "rbg keys"),
        (lambda n: jax.jit(unvmap_max)(collatz(n)[1]) - n, "unvmap_max reduces"),
        (lambda n: eqx.filter_jit(unvmap_max)(collatz(n)[1]) - n, "unvmap_max reduces"),
        (lambda n: lax.cond(unvmap_any(n > 990), jnp.negative, jnp.abs, collatz(n)[0]), "unvmap_any reduces"),
        (lambda n: lax.while_loop(lambda n: unvmap_any(n > 9), lambda n: n // 2, n), "unvmap_any reduces"),
        (lambda n: while_loop(lambda n: n < 5000, lambda n: n + unvmap_max(n), n, kind="lax"), "unvmap_max reduces"),
        (lambda n: while_loop(lambda n: unvmap_any(n > 9), lambda n: n // 2, n, kind="lax"), "unvmap_any reduces"),
        (lambda n: collatz(n)[0] + largest_p.bind(n), "reduce_max reduces"),
        (lambda n: (jnp.fft.fft(jnp.zeros(4) + collatz(n)[0]).real[0]).astype(jnp.int32), "library|runtime"),
    ],
)
def test_what_cannot_gain_is_jax_vmap_and_says_why(shared, fn, reason):
    expect(shared, f := vmap(fn), fn, numbers(70), parted=False)
    assert re.match(f"it is jax.vmap, because [^;]*({reason})", f.explain(shared.array(numbers(70))).reason)


def test_the_libraries_own_reductions_over_the_batch_keep_the_parts(shared):
    dx, lx = pytest.importorskip("diffrax"), pytest.importorskip("lineax")

    def solve(rate):
        term, steps, times = dx.ODETerm(lambda t, y, _: -rate * y), dx.PIDController(1e-5, 1e-5), jnp.arange(3.0)
        ys = dx.diffeqsolve(term, dx.Tsit5(), 0, 2, None, 1.0, saveat=dx.SaveAt(ts=times), stepsize_controller=steps).ys
        doubled = lx.MatrixLinearOperator(2 * jnp.eye(3), lx.positive_semidefinite_tag)
        return lx.linear_solve(doubled, ys, lx.CG(1e-5, 1e-5)).value

    f, rates = vmap(solve), np.linspace(0.1, 3, 70, dtype="f4")
    np.testing.assert_allclose(f(shared.array(rates)).tolist(), np.exp(-rates[:, None] * np.arange(3)) / 2, atol=1e-4)
    assert "in parts of" in (reason := f.explain(shared.array(rates)).reason), reason


def test_a_loop_of_equinox_in_a_custom_derivative_keeps_the_parts(shared):
    optx = pytest.importorskip("optimistix")
    f = vmap(jax.grad(lambda a: optx.root_find(lambda y, a: y**3 - a, optx.Newton(1e-5, 1e-5), 1.0, a).value))
    cubes = np.linspace(1, 9, 70, dtype="f4")
    np.testing.assert_allclose(f(shared.array(cubes)).tolist(), cubes ** (-2 / 3) / 3, rtol=1e-4)
    assert "in parts of" in (reason := f.explain(shared.array(cubes)).reason), reason


def test_a_packed_argument_may_be_shared_or_mapped(shared):
    def fn(tree, n):
        return grow(tree["a"] + tree["b"], n)

    for axis, shape in ((None, (3,)), (0, (6, 3))):
        tree = {"a": numbers(*shape), "b": numbers(*shape) % 5}
        f, given = vmap(fn, (axis, 0)), (jb.pack(jax.tree.map(shared.array, tree)), shared.array(numbers(6)))
        shared.check(f(*given), jax.vmap(fn, (axis, 0))(tree, numbers(6)))
        assert ("in parts of" in f.explain(*given).reason) == (axis is None)


def test_parts_that_differ_from_xla_serve_no_call(shared, monkeypatch, counted, caplog):
    right = ensemble.Parts._run_xla_on
    monkeypatch.setattr(ensemble.Parts, "_run_xla_on", lambda *args: [y + 1 for y in right(*args)])
    f = vmap(collatz)
    jax.tree.map(shared.check, f(shared.array(numbers(70))), jax.vmap(collatz)(numbers(70)))
    assert counted("replays") == 0 and "differs from XLA" in caplog.text
    expect(shared, f, collatz, numbers(70), parted=False)


def test_under_a_transformation_it_is_jax_vmap():
    f = vmap(lambda x: lax.fori_loop(0, 3, lambda _, x: x * x, x))
    np.testing.assert_allclose(jax.grad(lambda x: f(x).sum())(jnp.ones(4)), 8)


@needs_torch
def test_under_autograd_it_is_jax_vmap(device):
    f, x = vmap(lambda x: lax.fori_loop(0, 3, lambda _, x: x * x, x)), torch.ones(4, device=device, requires_grad=True)
    f(x).sum().backward()
    assert x.grad.tolist() == [8] * 4 and "in parts of" in f.explain(x.detach()).reason


@pytest.mark.parametrize("duplicate", [lambda f: pickle.loads(pickle.dumps(f)), copy.deepcopy, jb.wrap])
def test_a_copy_runs_in_parts(shared, duplicate):
    def fn(tree):
        return grow(tree["x"], tree["rate"])

    in_axes = [{"x": 1, "rate": None}]
    f = duplicate(vmap(fn, in_axes, 1))
    expect(shared, f, fn, {"x": numbers(2, 40), "rate": 5}, in_axes=in_axes, out_axes=1)
    assert repr(f) == "<jaxbridge.vmap of fn>"


def test_several_threads_share_one_function(shared):
    f, results = vmap(collatz), {}

    def work(size):
        results[size] = [shared.read(f(shared.array(numbers(size)))[0]) for _ in range(5)]

    threads = [threading.Thread(target=work, args=(size,)) for size in (3000, 3001, 3002)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    wanted = np.array(jax.vmap(collatz)(numbers(3002))[0])
    assert len(results) == 3 and all((np.array(got) == wanted[:size]).all() for size, got in results.items())


def test_the_cpus_threads_follow_the_callers_affinity():
    reasons = []

    def work():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        reasons.append(vmap(collatz).explain(numbers(9999)).reason)

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert "1 thread" in reasons[0]
    assert f"{len(os.sched_getaffinity(0))} thread" in vmap(collatz).explain(numbers(9999)).reason


def test_a_plan_for_the_cpu_has_a_c_function():
    plan, x, y = vmap(lambda n: collatz(n)[0]).plan(numbers(70)), numbers(71)[1:], np.zeros(70, np.int32)
    plan.compute(x)
    scratch = np.empty(plan.temp_storage_bytes, np.uint8)
    assert plan.c_function()(x.ctypes.data, y.ctypes.data, scratch.ctypes.data) == 0
    assert (y == jax.vmap(collatz)(x)[0]).all()


def test_its_code_goes_with_it(shared):
    f = vmap(collatz)
    f(shared.array(numbers(9)))
    ((_, made),) = f._router._parts.values()
    made = weakref.ref(made)
    del f
    gc.collect()
    assert made() is None
