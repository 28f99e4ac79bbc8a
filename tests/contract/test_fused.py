"""Fused kernels on a GPU. The rest of the suite runs with them too, as the route "fused"."""

import pathlib
import shutil
import subprocess
import sys
import types

import fusing
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import racecheck
from jax import lax
from libraries import run_python
from nested_programs import awkward_program, short_rows
from stall import poisoning

import jaxbridge as jb
from jaxbridge._cuda import driver
from jaxbridge._passes.fuse import emitter
from jaxbridge._program import compilation, small_linalg
from jaxbridge._replay import tuning
from jaxbridge._routes import replay as replay_route

pytestmark = [pytest.mark.gpu, pytest.mark.route("default")]

X = np.linspace(1, 2, 50, dtype=np.float32)
WHOLE, LAUNCHES = "run as 1 fused kernel", 6


def solve(x):
    return lax.while_loop(lambda x: x.sum() < 500, lambda x: x + jnp.sin(jnp.roll(x, 1)) ** 2 / 8 + 0.01, x)


def like_jit(fn, *args):
    """With the product's options, since XLA's autotuner may choose another order for a sum."""
    traced = (fn if hasattr(fn, "trace") else jax.jit(fn)).trace(*args)
    return small_linalg.lower(traced).compile(compilation._gpu_options({}, traced.jaxpr.jaxpr))


def bits(results):
    return [np.asarray(y.get() if hasattr(y, "get") else y).tobytes() for y in jax.tree.leaves(results)]


def solved(x):
    return bits(like_jit(solve, x)(x))


@pytest.mark.parametrize("seed", [*range(24), "short rows"])
def test_every_team_gives_xlas_bits(cp, monkeypatch, seed):
    program = short_rows() if seed == "short rows" else awkward_program(seed)
    jitted, sets = program.jitted(), [program.values(number) for number in range(6)]
    reference = like_jit(jitted, *sets[0])
    expected = [bits(reference(*values)) for values in sets]
    for name, team in fusing.TEAMS.items():
        fusing.force(monkeypatch, team)
        f = jb.wrap(jitted, replay=True)
        with poisoning(cp):
            results = [f(*map(cp.asarray, values)) for values in sets]
        assert list(map(bits, results)) == expected, name
        told = f.explain(*map(cp.asarray, sets[0])).fusion
        assert "fused kernel" in told or team.largest < fusing.ANY_SIZE, (name, told)


def test_float64_functions_keep_their_bits(cp, monkeypatch):
    def fn(x):
        return lax.fori_loop(0, 9, lambda i, x: jnp.tan(x * 1e9) ** 2 % 3 + (1 + x) ** x[0] / 99 + jnp.exp(-x), x)

    fusing.force(monkeypatch)
    f, x = jb.wrap(fn, replay=True), X.astype("f8")
    with jax.enable_x64(True):
        assert [bits(f(cp.asarray(x * n))) for n in (1, 2)] == [bits(jax.jit(fn)(x * n)) for n in (1, 2)]
    assert WHOLE in f.explain(cp.asarray(x)).fusion


def test_steady_use_earns_tuning_and_ten_calls_do_not(cp, monkeypatch):
    clock, tuned, quickest = types.SimpleNamespace(now=1.0), [], tuning.Tuner.quickest
    monkeypatch.setattr(replay_route, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(tuning.Tuner, "quickest", lambda *args: tuned.append(1) or quickest(*args))
    f, x, expected = jb.wrap(solve, replay=True), cp.asarray(X), solved(X)
    for count in range(1, 41):
        clock.now += 10
        assert bits(f(x)) == expected and (count > 10 or not tuned)
    assert tuned == [1]


def test_explain_says_what_is_fused_and_what_stops_the_rest(cp, monkeypatch):
    def fn(x, a):
        return (a @ (a * solve(x)[0])).sum()

    monkeypatch.setattr(tuning.Tuner, "quickest", lambda self, parameters: self.untimed())
    f, args = jb.wrap(fn, replay=True), (cp.asarray(X), cp.ones((32, 32), "c8"))
    assert "1 of its 1 loops can be fused" in f.explain(*args).fusion
    f(*args)
    told = f.explain(*args)
    assert "1 of its 1 loops run as" in told.fusion and "a matrix product of shape [32, 32]" in str(told)


def test_a_wrong_fused_kernel_never_serves_a_call(cp, monkeypatch, caplog):
    chain = emitter.Emitter._chain
    fusing.force(monkeypatch)
    monkeypatch.setattr(
        emitter.Emitter, "_chain", lambda *args: (x.replace("0f3C23D70A", "0f3C23D700") for x in chain(*args))
    )
    f = jb.wrap(lambda x: solve(x / 64) - 8, replay=True)
    assert bits(f(cp.asarray(X))) == bits(f(cp.asarray(X))) == bits(like_jit(f, X)(X))
    assert "fused kernels differ" in f.explain(cp.asarray(X)).fusion and "Please report" in caplog.text


def test_a_fused_loop_needs_no_conditional_node(cp, monkeypatch):
    monkeypatch.setattr(driver, "has_conditional_nodes", lambda: False)
    f = jb.wrap(solve, replay=True)
    with cp.cuda.Stream(non_blocking=True) as stream:
        x = cp.asarray(X)
        assert bits(f(x)) == solved(X)
        stream.begin_capture()
        y = f(x)
        graph = stream.end_capture()
        # CUDA allows no second instance of a graph with conditional nodes.
        second = cp.cuda.runtime.graphInstantiate(graph.graph)
        x += 1
        cp.cuda.runtime.graphLaunch(second, stream.ptr)
        assert bits(y) == solved(X + 1)
        cp.cuda.runtime.graphExecDestroy(second)


@pytest.mark.parametrize("mode", ["Relaxed", "Global"])
def test_a_capture_after_a_warm_up_gets_the_fused_kernel(cp, monkeypatch, mode):
    monkeypatch.setattr(tuning, "_MARGIN", float("inf"))
    f = jb.wrap(solve)
    with cp.cuda.Stream(non_blocking=True) as stream:
        f(x := cp.asarray(X))
        stream.synchronize()
        stream.begin_capture(getattr(cp.cuda.runtime, f"streamCaptureMode{mode}"))
        y = f(x)
        graph = stream.end_capture()
        graph.launch(stream)
        assert bits(y) == solved(X) and "jaxbridge_fused" in graph.debug_dot_str()


def test_a_warm_start_stays_fused_and_leaves_a_users_dump_alone(tmp_path):
    code = """
        import cupy, jax, jaxbridge as jb
        from jaxbridge._replay import tuning
        tuning._MARGIN, hits = float("inf"), []
        jax.monitoring.register_event_listener(lambda name, **rest: hits.append("cache_hits" in name))
        f = jb.wrap(lambda x: jax.lax.fori_loop(0, 99, lambda i, x: jax.numpy.roll(x, 1) + i, x))
        print(f.explain(cupy.ones(9, "f4")).fusion, any(hits))
    """
    variables = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_FLAGS": f"--xla_dump_to={tmp_path / 'dump'}",
    }
    cold, warm = (run_python(code, gpu=True, **variables) for _ in range(2))
    assert cold.endswith(f"{WHOLE} False") and warm.endswith(f"{WHOLE} True") and list(tmp_path.glob("dump/*.txt"))


def sanitized(tool, folder, program, teams, damage=""):
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        pytest.skip("needs compute-sanitizer")
    folders = [str(pathlib.Path(sys.modules[name].__file__).parent) for name in ("programs", "fusing")]
    # Without conditional nodes the fused kernel is the first recording, and is compared with XLA's run.
    code = f"""
import pathlib, sys; sys.path += {folders}
import cupy as cp, fusing, jax, jaxbridge as jb, pytest
from jaxbridge._cuda import driver
from jaxbridge._replay import comparison, tuning
from nested_programs import awkward_program, short_rows
from programs import Program

def assemble(text, assemble=tuning.assemble):
    pathlib.Path({str(folder)!r}, name).write_bytes(cubin := assemble(text))
    return cubin

tuning.assemble = assemble
cp.cuda.set_allocator(None)
driver.has_conditional_nodes, program = lambda: False, {program}
{damage}
jitted = program.jitted()
for name in {teams}:
    tuning.TEAMS = (fusing.TEAMS[name]._replace(largest=fusing.ANY_SIZE),)
    fusing.force(pytest.MonkeyPatch(), *tuning.TEAMS)
    f = jb.wrap(jitted, replay=True)
    # The call that fuses may still launch the unfused graph.
    for _ in range(1 + {LAUNCHES}):
        f(*map(cp.asarray, program.values(0)))
        cp.cuda.Device().synchronize()
    print(f.explain(*map(cp.asarray, program.values(0))).fusion, flush=True)
"""
    options = ["--target-processes=application-only", "--print-limit=0", "--report-api-errors=no"]
    command = [sanitizer, f"--tool={tool}", "--kernel-name=kns=jaxbridge_fused", *options, sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    return done.stdout + done.stderr


def races(folder, program, teams, damage=""):
    output = sanitized("racecheck", folder, program, teams, damage)
    assert output.count(WHOLE) == len(teams) and "RACECHECK SUMMARY" in output, output[:8000]
    listings = [subprocess.check_output(["nvdisasm", "-c", folder / name], text=True) for name in teams]
    parts = zip(output.split(WHOLE), listings, strict=False)
    return [pair for part, sass in parts for pair in racecheck.races(part, sass, LAUNCHES)]


@pytest.mark.parametrize("seed", [0, 3, 5])
def test_every_team_passes_memcheck(tmp_path, seed):
    output = sanitized("memcheck", tmp_path, f"awkward_program({seed})", list(fusing.TEAMS))
    assert "ERROR SUMMARY: 0 errors" in output and output.count(WHOLE) == len(fusing.TEAMS), output[:8000]


def test_shuffles_name_only_the_lanes_that_take_part(tmp_path):
    output = sanitized("synccheck", tmp_path, "short_rows()", list(fusing.TEAMS))
    assert "ERROR SUMMARY: 0 errors" in output and output.count(WHOLE) == len(fusing.TEAMS), output[:8000]


@pytest.mark.parametrize("seed", [0, 4, 5])
def test_every_team_passes_racecheck(tmp_path, seed):
    assert not races(tmp_path, f"awkward_program({seed})", list(fusing.TEAMS))


def test_racecheck_sees_a_missing_barrier(tmp_path):
    program = "Program(lambda x: jax.lax.fori_loop(0, 20, lambda i, x: jax.numpy.sin(x[::-1]) + x, x), [(600,)])"
    damage = """
tuning.assemble = lambda text, assemble=tuning.assemble: assemble(text.replace(b"barrier.sync.aligned 0;", b""))
comparison.disagreement = lambda *args: None
"""
    assert races(tmp_path, program, ["eight warps"], damage)
