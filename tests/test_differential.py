"""Programs of every kind against plain jax.jit, with 20 calls in flight on fresh, poisoned buffers."""

import dataclasses
import pathlib
import shutil
import struct
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from programs import DEVICE_CONTROL_FLOW, PROGRAMS, Program, positive
from stall import stalled

import jaxbridge as jb
from jaxbridge._replay import relocation

pytestmark = [pytest.mark.gpu, pytest.mark.route("default")]

CALLS = 20
NOT_REPLAYED = {
    "cond": "branch",
    "while": "while loop",
    "random gamma": "while loop",
    "qr": "would share",
    "eigh": "custom call",
    "svd": "custom call",
}


def poisoning(cp):
    """An allocator whose every block is full of NaNs."""

    def allocate(nbytes):
        memory = cp.get_default_memory_pool().malloc(nbytes)
        memory.memset_async(0xFF, nbytes, cp.cuda.get_current_stream())
        return memory

    return cp.cuda.using_allocator(allocate)


def compare(cp, program, calls=CALLS, options=None):
    """Returns the report of the calls."""
    jitted, sets = program.jitted(), [program.values(seed) for seed in range(calls)]
    with jax.enable_x64(program.is_wide), cp.cuda.Stream(non_blocking=True) as stream, poisoning(cp):
        expected = [[np.asarray(y) for y in jax.tree.leaves(jitted(*values))] for values in sets]
        f = jb.wrap(jitted if options is None else jax.jit(program.fn, compiler_options=options))
        inputs = [list(map(cp.asarray, values)) for values in sets]
        report = f.explain(*inputs[0])
        f(*map(cp.copy, inputs[0]))
        with stalled(stream, 0.05):
            results = [f(*arrays) for arrays in inputs]
            # XLA reuses its own memory meanwhile.
            [jnp.full(1 << power, np.nan) for power in range(4, 20, 3)]
        for result, wanted, arrays, values in zip(results, expected, inputs, sets, strict=True):
            for got, want in zip(map(cp.asnumpy, jax.tree.leaves(result)), wanted, strict=True):
                assert (got.shape, got.dtype) == (want.shape, want.dtype)
                if program.exact:
                    assert got.tobytes() == want.tobytes(), f"off by up to {abs(got - want).max()}"
                else:
                    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * abs(want).max())
            for index, (array, value) in enumerate(zip(arrays, values, strict=True)):
                assert index in program.donated or array.get().tobytes() == value.tobytes()
    return report


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_bits_as_jit(cp, counted, name):
    report = compare(cp, PROGRAMS[name])
    if name in NOT_REPLAYED:
        assert report.route == "dispatch" and NOT_REPLAYED[name] in report.reason, report.reason
    else:
        assert (report.route, counted("replays"), counted("recordings")) == ("replay", CALLS + 1, 1), report.reason


def test_scraps_of_pointers_in_a_librarys_arguments_do_not_prevent_replay(cp, monkeypatch):
    """They are planted, since what cuDNN and cuFFT leave in the gaps of their structs is a matter of chance."""
    large = cp.cuda.alloc((1 << 32) + (1 << 22))
    boundary, relocate = ((large.ptr >> 32) + 1) << 32, relocation.relocate

    def route_with(scrap):
        def planted(first, second, *rest):
            def plant(take):
                *others, last = take.kernels
                arguments = last.arguments + bytes(-len(last.arguments) % 8) + struct.pack("<Q", scrap(first))
                return take._replace(kernels=[*others, dataclasses.replace(last, arguments=arguments)])

            return relocate(plant(first), plant(second), *rest)

        monkeypatch.setattr(relocation, "relocate", planted)
        return compare(cp, PROGRAMS["conv float16"], calls=2).route

    assert route_with(lambda take: boundary + 9) == "replay"
    assert route_with(lambda take: take.regions[0].start) == "replay"
    assert route_with(lambda take: large.ptr) == "dispatch"


@pytest.mark.parametrize("name", ["cond", "while"])
def test_xla_may_be_told_to_decide_on_the_gpu(cp, name):
    assert compare(cp, PROGRAMS[name], options=DEVICE_CONTROL_FLOW).route == "dispatch"


def test_most_programs_replay():
    assert len(PROGRAMS) >= 60 and set(NOT_REPLAYED) <= set(PROGRAMS) and len(NOT_REPLAYED) <= 0.2 * len(PROGRAMS)


@pytest.mark.parametrize("shape", [(1, 1), (700, 700), (3, 200, 200)], ids=str)
@pytest.mark.parametrize("solver", [jnp.linalg.cholesky, jnp.linalg.inv], ids=lambda solver: solver.__name__)
def test_solvers_choose_other_kernels_at_other_sizes(cp, solver, shape):
    print(compare(cp, Program(lambda a: solver(positive(a)), [(shape, np.float64)]), calls=3).reason)


SANITIZED = ["inputs and constants as results", "comparison", "hvp", "real fft and back", "sort", "solve", "scan"]


def test_a_sample_passes_compute_sanitizer():
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        pytest.skip("needs compute-sanitizer")
    # Without a pool each array is an allocation of its own, so an overrun is seen.
    code = f"""
import faulthandler; faulthandler.dump_traceback_later(120, exit=True)
import cupy as cp, jax, jaxbridge as jb
from programs import PROGRAMS

cp.cuda.set_allocator(None)
for name in {SANITIZED}:
    f = jb.wrap(lambda shift, *xs: (PROGRAMS[name].fn(*xs), shift), replay=True)
    results = [f(0.5 + seed, *map(cp.asarray, PROGRAMS[name].values(seed))) for seed in range(3)]
    jb.synchronize()
print("replays", jb.stats()["replays"])
"""
    # Following the compilers that XLA starts can crash the sanitizer itself, and its target then waits for ever.
    options = ["--target-processes=application-only", "--error-exitcode=9", "--report-api-errors=no"]
    command = [sanitizer, *options, sys.executable, "-c", code]
    benchmarks = pathlib.Path(sys.modules["programs"].__file__).parent
    done = subprocess.run(command, cwd=benchmarks, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[-3000:] + done.stderr[-9000:]
    assert f"replays {3 * len(SANITIZED)}" in done.stdout
