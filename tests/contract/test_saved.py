"""A saved plan gives the plan's results, on each device."""

import collections
import concurrent.futures
import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from libraries import FAST_PATHS, LIBRARIES, aligned, run_python
from real_programs import PROGRAMS
from saving import load, manifest_of, reloaded, saved, simulated_cubins  # noqa: F401
from scipy import special
from tensors import needs_torch

import jaxbridge as jb
from jaxbridge._replay import tuning

pytestmark = [pytest.mark.route("default"), pytest.mark.skipif(not FAST_PATHS, reason="saving needs replay")]
X = np.linspace(0, 1, 8, dtype=np.float32)
equal = np.testing.assert_array_equal


def is_simulated(lib):
    return lib.name == "simulated"


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def real_lib(request):
    return LIBRARIES[request.param]()


def test_containers_numbers_and_keywords(replay_lib):
    def fn(scale, state, unused, *, shift):
        return {"b": [state["x"] * scale, None], "a": (state["y"][0] + shift,)}, {7: state["y"][1]}, ()

    def arguments(scale):
        x = replay_lib.array(X)
        return scale, {"y": [replay_lib.array(X + 1), replay_lib.array(X[:0])], "x": x, "none": None}, x

    f = load(saved(jb.wrap(fn).plan(*arguments(1.0), shift=np.float32(0))))
    for scale, shift in [(2.0, np.float32(1)), (3, 2.0), (np.float32(4), np.array(3, np.float32))] * 2:
        result = f(*arguments(scale), shift=shift)
        expected = {"b": [X * np.float32(scale), None], "a": (X + 1 + shift,)}, {7: X[:0]}, ()
        assert jax.tree.structure(result) == jax.tree.structure(expected) == jax.tree.structure(f.out_specs)
        jax.tree.map(replay_lib.check, result, expected)
    assert (f.out_specs[0]["a"][0].shape, f.out_specs[0]["a"][0].dtype) == (X.shape, X.dtype)


def test_static_arguments_are_left_out_and_donated_ones_are_not_changed(replay_lib):
    x = replay_lib.array(X)
    f = load(saved(jb.wrap(lambda n, x: x + n, static_argnums=0, donate_argnums=1).plan(3, x)))
    replay_lib.check(f(x), X + 3)
    replay_lib.check(x, X)


@pytest.mark.parametrize("size", [8, 100_000])
def test_out_storage_and_views(replay_lib, size):
    values = np.arange(size, dtype=np.float32)
    x, out, wide = replay_lib.array(values), replay_lib.array(values * 0), replay_lib.array(np.repeat(values[:8], 2))
    f = reloaded(lambda x: (x[::-1] + 1, x.max()), x)
    storage = replay_lib.array(np.zeros(f.temp_storage_bytes, np.uint8))
    first, second = f.compute(x, out=(out, None), temp_storage=storage)
    assert first is out and replay_lib.read(second) == size - 1
    replay_lib.check(out, values[::-1] + 1)
    replay_lib.check(f.compute(x, out=(x, None))[0], values[::-1] + 1)
    if size == 8:
        f.compute(wide[::2], out=(wide[1::2], None))
        equal(replay_lib.read(wide), np.stack([values, values[::-1] + 1], 1).ravel())


def test_a_loop_needs_arguments_once(replay_lib):
    plan = jb.wrap(lambda x: lax.while_loop(lambda x: x[-1] < 99, lambda x: x * 2, x)).plan(x := replay_lib.array(X))
    with pytest.raises(ValueError, match=r"cannot be saved, because it has a while loop.*plan\.save\(file, \*args\)"):
        saved(plan)
    data = saved(plan, x)
    assert saved(plan) == data
    replay_lib.check(load(data)(replay_lib.array(X * 10)), X * 10 * 16)


def test_a_failed_check_raises_and_leaves_out_alone(replay_lib):
    def fn(x):
        return lax.cond(x[0] < 0, lambda x: jax.pure_callback(abs, X, x), lambda x: x, x) + 1

    if is_simulated(replay_lib):
        replay_lib.simulation.takes_callback_branch = lambda x: x[0] < 0
    good, bad, out = replay_lib.array(X), replay_lib.array(X - 1), replay_lib.array(X * 0)
    with pytest.raises(ValueError, match="meet its checks"):
        saved(jb.wrap(fn).plan(good), bad)
    f = reloaded(fn, good)
    with pytest.raises(RuntimeError, match="fn: a run-time check has failed"):
        f.compute(bad, out=out)
    replay_lib.check(out, X * 0)
    replay_lib.check(f(good), X + 1)


@pytest.mark.parametrize("name", ["flax_mlp_policy", "kalman_filter", "diffrax_adaptive", "numpyro_nuts_step"])
def test_real_programs(real_lib, name):
    fn, args = PROGRAMS[name]()
    leaves, tree = jax.tree.flatten(args)
    plan = jb.wrap(lambda *leaves: jax.tree.leaves(fn(*tree.unflatten(leaves)))).plan(*map(real_lib.array, leaves))
    given = list(map(real_lib.array, leaves))
    f = load(saved(plan, *given))
    for got, expected in zip(f(*given), plan.compute(*given), strict=True):
        # Only the network's products come from a library. On a GPU, the sampler adds with atomics.
        is_exact = name != "flax_mlp_policy" and (real_lib.name, name) != ("cupy", "numpyro_nuts_step")
        np.testing.assert_allclose(real_lib.read(got), real_lib.read(expected), atol=0 if is_exact else 1e-2, rtol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.int32])
def test_products_and_solves_need_no_library(real_lib, dtype):
    a, b = (np.random.default_rng(0).integers(-3, 4, shape).astype(dtype) for shape in [(2, 70, 80), (2, 80, 90)])
    real_lib.check(reloaded(lambda a, b: a @ b, *map(real_lib.array, (a, b)))(*map(real_lib.array, (a, b))), a @ b)
    if dtype == np.float64:
        given = real_lib.array(a[0, :, :70]), real_lib.array(b[0, :70])
        solved = reloaded(jnp.linalg.solve, *given)(*given)
        np.testing.assert_allclose(real_lib.read(solved), np.linalg.solve(a[0, :, :70], b[0, :70]), atol=1e-9)


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize(
    ("lhs", "rhs", "result"),
    [
        ("int8", "int8", "int32"),
        ("uint8", "int8", "int32"),
        ("int8", "int8", "int8"),
        ("int16", "int16", "int32"),
        ("int8", "float32", "float32"),
        ("bool", "bool", "bool"),
        ("float8_e4m3fn", "float8_e4m3fn", "float32"),
    ],
)
def test_quantised_products_need_no_library(real_lib, lhs, rhs, result, rows):
    def fn(a, b):
        return lax.dot(a.astype(lhs), b.astype(rhs), preferred_element_type=result)

    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 16, (rows, 80), np.int32), rng.integers(-15, 16, (80, 90), np.int32)
    a[0] = 0
    given = real_lib.array(a), real_lib.array(b)
    real_lib.check(reloaded(fn, *given)(*given), (a.astype(lhs).astype(int) @ b.astype(rhs).astype(int)).astype(result))


def test_gamma_functions_and_a_median_need_no_library(real_lib):
    def fn(x):
        return lax.lgamma(x), lax.fori_loop(0, 2, lambda _, total: total + lax.digamma(x), 0 * x), jnp.median(x)

    x = np.random.default_rng(0).uniform(-3, 30, 701).astype(np.float32)
    got = reloaded(fn, real_lib.array(x))(real_lib.array(x))
    for result, expected in zip(got, (special.gammaln(x), 2 * special.digamma(x), np.median(x)), strict=True):
        np.testing.assert_allclose(real_lib.read(result), expected, rtol=1e-3, atol=1e-3)


def test_constants_keys_and_libm_keep_their_bits(real_lib):
    weights = np.linspace(-2, 2, 4096)

    def fn(key, x):
        y = weights * x[1]
        return jax.random.split(key)[0], jax.random.normal(key, (3,)), jnp.log(y), jnp.arctan2(y * 1e-310, x[0]), y**y

    key, x = jax.random.key(1), real_lib.array(X.astype(float))
    plan = jb.wrap(fn).plan(key, x)
    results = load(saved(plan))(real_lib.array(jax.random.key_data(key)), x)
    new_key, *others = plan.compute(key, x)
    equal(real_lib.read(results[0]), jax.random.key_data(new_key))
    assert [real_lib.read(y).tobytes() for y in results[1:]] == [real_lib.read(y).tobytes() for y in others]


@pytest.mark.parametrize("size", [0, 1, 300])
def test_an_ensemble(real_lib, size):
    def doublings(x, limit):
        return lax.while_loop(lambda s: s[0].sum() < limit, lambda s: (jnp.sin(s[0]) + s[0] * 2 + X, s[1] + 1), (x, 0))

    x = real_lib.array(np.random.default_rng(0).random((size, 8), np.float32))
    f = jb.vmap(doublings, in_axes=(0, None))
    assert not size or "members in parts" in f.explain(x, 99.0).reason
    loaded = load(saved(plan := f.plan(x, 99.0), x, 99.0))
    for got, expected in zip(loaded(x, 1e4), plan.compute(x, 1e4), strict=True):
        real_lib.check(got, real_lib.read(expected))


def test_a_call_like_the_last_is_checked_too():
    f, out = reloaded(lambda t, x: x[::-1] * t, 1.0, X), X.copy()
    for _ in range(3):
        equal(f(2.0, X), X[::-1] * 2)
    equal(f(2.0, np.repeat(X, 2)[::2]), X[::-1] * 2)
    with pytest.raises(TypeError, match="this is float64"):
        f(2.0, X.astype(float))
    for _ in range(4):
        f.compute(2.0, out, out=out)
    equal(out, X * 16)


Point = collections.namedtuple("Point", "x")


@pytest.mark.parametrize(
    ("fn", "x", "message"),
    [
        (lambda x: jax.pure_callback(abs, X, x), X, "it holds a .*callback"),
        (lambda x: jnp.linalg.eigh(jnp.outer(x, x))[0], X, "syevd|eigh"),
        (jnp.fft.fft, X, "FFT|fft"),
        (lambda p: p.x + 1, Point(X), "an argument holds a .*Point.*tuples, lists and dicts"),
        (Point, X, "its result holds a .*Point"),
        (lambda x: {1.5: x}, X, "keys .*Use strings or integers"),
        (lambda pair: pair[0](pair[1]), (jnp.sin, X), "static"),
    ],
)
def test_what_cannot_be_saved_is_named(real_lib, tmp_path, fn, x, message):
    plan = jb.wrap(fn).plan(jax.tree.map(lambda x: x if callable(x) else real_lib.array(x), x))
    with pytest.raises(jb.BridgeError, match=f"cannot be saved.*({message})"):
        plan.save(tmp_path / "plan.jxb")
    assert not list(tmp_path.iterdir())


def test_equal_dtypes_are_one():
    equal(reloaded(lambda x: x + 1, np.arange(3))(np.arange(3, dtype=np.longlong)), [1, 2, 3])


def test_wrong_arguments_are_named(replay_lib):
    def fn(n, state):
        return state["x"] + n

    x = replay_lib.array(X)
    f = reloaded(fn, 1, {"x": x})
    storage = replay_lib.array(np.zeros(f.temp_storage_bytes, np.uint8))
    for args, kwargs, message in [
        ((1, {"x": x[1:]}), {}, r"fn: args\[1\]\['x'\]: the plan is for float32\[8\], and this is float32\[7\]"),
        ((1, {"x": X.astype(">f4")}), {}, "this is >f4"),
        ((1.5, {"x": x}), {}, r"args\[0\]: the plan is for int32\[\], and this is a Python float"),
        ((1 << 31, {"x": x}), {}, r"args\[0\]: it does not fit int32"),
        ((1, {"x": 1.0}), {}, "this is a Python float"),
        ((1, {"y": x}), {}, r"args\[1\] has the keys \['y'\]"),
        ((1, x), {}, "the plan is for a dict"),
        ((1,), {}, "args has 1 items. Pass 2"),
        ((1, {"x": x}), {"other": x}, "kwargs has the keys"),
        ((1, {"x": jnp.asarray(X)}), {}, "a saved plan cannot take a jax"),
        ((1, {"x": "text"}), {}, "a saved plan cannot take a str"),
        ((1, {"x": len}), {}, "a saved plan cannot take"),
        ((1, {"x": x}), {"out": x[1:]}, "out: it is float32"),
        ((1, {"x": x}), {"out": np.broadcast_to(X[0], 8)}, "out: it is read-only"),
        ((1, {"x": x}), {"temp_storage": storage[1:]}, "temp_storage: it has"),
    ]:
        with pytest.raises(jb.BridgeError, match=message):
            f.compute(*args, **kwargs)
        replay_lib.check(f(1, {"x": x}), X + 1)
    with pytest.raises(jb.BridgeError, match=r"cannot take a .*Tracer"):
        jax.jit(lambda x: f(1, {"x": x}))(X)
    with pytest.raises(TypeError, match="Send its file"):
        pickle.dumps(f)


def test_a_numpy_scalar_is_not_written_to(real_lib):
    x, scalar = real_lib.array(np.ones((), "f4")), np.float32(0)
    f = reloaded(lambda x: x * 2, x)
    with pytest.raises(jb.BridgeError, match="out: it is read-only"):
        f.compute(x, out=scalar)
    assert scalar == 0


def test_streams_captures_and_host_arrays(gpu_lib):
    f = reloaded(lambda x, y: x * 2 + y, gpu_lib.array(X), gpu_lib.array(X))
    with gpu_lib.new_stream():
        x, out = gpu_lib.array(X), gpu_lib.array(X * 0)
        with gpu_lib.capture() as launchers:
            f.compute(f(x, x), x, out=out)
        gpu_lib.write(x, X * 2)
        launchers[0]()
        gpu_lib.check(out, (X * 4 + X * 2) * 2 + X * 2)
        gpu_lib.check(f(X, x), X * 4)
        with gpu_lib.capture(), pytest.raises(RuntimeError, match="cannot join, because it has arrays on the host"):
            f(X, x)
    result = f(X, X[::-1])
    assert type(result) is np.ndarray
    equal(result, X * 2 + X[::-1])
    with pytest.raises(ValueError, match="out: it is on cpu, and the plan runs on cuda:0"):
        f.compute(x, x, out=X.copy())
    with pytest.raises(ValueError, match="no C function"):
        f.c_function()


def test_large_host_arrays_reach_a_gpu(gpu_lib):
    values = np.arange(1 << 20, dtype=np.float32)
    equal(reloaded(lambda x: x + 1, gpu_lib.array(values))(values), values + 1)


def test_another_architecture_is_refused(simulation):
    f = reloaded(lambda x: x + 1, simulation.array(X))
    with pytest.raises(RuntimeError, match="saved for sm_90, and cuda:1 is sm_80"):
        f(simulation.array(X, device=1))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", pytest.param("torch", marks=needs_torch)])
def test_fused_kernels_run_in_a_process_without_jax(tmp_path, monkeypatch, library):
    import cupy

    # Other processes on the GPU could make the unfused graph seem quicker.
    monkeypatch.setattr(tuning, "_MARGIN", float("inf"))
    x = cupy.asarray(X)
    plan = jb.wrap(lambda x: lax.fori_loop(0, 200, lambda i, x: jnp.sin(x[::-1]) + x.mean(), x)).plan(x)
    plan.save(tmp_path / "f.jxb")
    assert "fused" in str(manifest_of((tmp_path / "f.jxb").read_bytes())["gpu"])
    code = f"""
        import sys, {library} as xp, jaxbridge as jb
        sys.modules["jax"] = sys.modules["llvmlite"] = None
        f, x = jb.load({str(tmp_path / "f.jxb")!r}), xp.asarray({X.tolist()}, dtype=xp.float32)
        if {library == "torch"}:
            x = x.cuda()
            with xp.cuda.graph(graph := xp.cuda.CUDAGraph()):
                y = f(x)
            graph.replay()
            assert (y == f(x)).all()
        print(f(x).tolist())
    """
    assert run_python(code, gpu=True, CUDA_DISABLE_PTX_JIT="1" * (library == "cupy")) == str(plan.compute(x).tolist())


def test_the_plan_of_a_method_saves_and_has_a_c_function(tmp_path):
    class Counter:
        step = 3

        @jb.wrap(static_argnums=0)
        def past(self, limit):
            return lax.while_loop(lambda n: n < limit, lambda n: n + self.step, 0)

    limit, result = np.array(10, np.int32), np.zeros((), np.int32)
    plan = Counter().past.plan(limit)
    plan.save(tmp_path / "f.jxb", limit)
    scratch = np.empty(plan.temp_storage_bytes, np.uint8)
    assert plan.c_function()(limit.ctypes.data, result.ctypes.data, scratch.ctypes.data) == 0
    assert jb.load(tmp_path / "f.jxb")(limit) == result == 12


def test_another_backends_arrays(plugin):
    lib = LIBRARIES["plugin"]()
    lib.check(reloaded(lambda x: x + 1, X)(lib.array(X)), X + 1)


@needs_torch
def test_tensors_need_no_jax_and_lose_no_gradient(tmp_path):
    jb.wrap(lambda x: x * 2).plan(X).save(tmp_path / "f.jxb")
    run_python(f"""
        import sys, pytest, torch, jaxbridge as jb
        sys.modules["jax"] = sys.modules["llvmlite"] = None
        f, x = jb.load({str(tmp_path / "f.jxb")!r}), torch.ones(8, requires_grad=True)
        with torch.no_grad():
            assert torch.equal(f(x), x * 2)
        with pytest.raises(ValueError, match="a saved plan has no derivative"):
            f(x)
        loss = (x * x).sum()
        f.compute(torch.ones(8), out=x.detach())
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()
    """)


def test_threads_and_many_libraries_at_once():
    files = [saved(jb.wrap(lambda x, n=n: lax.fori_loop(0, 9, lambda i, x: x[::-1] + n, x)).plan(X)) for n in (1, 2)]

    def use(number):
        f = load(files[number % 2])
        return f(X * 0)[0], f

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        sums, plans = zip(*pool.map(use, range(40)), strict=True)
        assert list(sums) == [9, 18] * 20
        assert list(pool.map(lambda n: plans[0](X * 0 + n)[0], range(200))) == list(range(9, 209))
    plans = None
    gc.collect()
    with open("/proc/self/maps") as maps:
        assert maps.read().count("libplan.so") < 40


def test_the_c_function_outlives_its_plan():
    f = reloaded(lambda t, unused, x: x * t, 1.0, X, X)
    function, scratch = f.c_function(), np.empty(f.temp_storage_bytes + 1, np.uint8)[1:]
    del f
    gc.collect()
    t, x, out = np.array(3, np.float32), aligned(X, 4), aligned(X, 4)
    assert function(t.ctypes.data, None, x.ctypes.data, out.ctypes.data, scratch.ctypes.data) == 0
    equal(out, X * 3)
