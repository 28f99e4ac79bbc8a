"""Saved plans: the time from starting Python to the first result, the installed size, and a call. Results are checked.

On the CPU, ONNX Runtime (with jax2onnx) and IREE are timed too, if they are installed and can take the program.
"""

import importlib.util
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from machine import Machine
from real_programs import PROGRAMS
from real_programs.common import Program
from turns import TURN_SECONDS, calls_in, cell, ratio, schedule, summary, time_turn

import jaxbridge

NAMES = ["flax_mlp_policy", "kalman_filter", "diffrax_adaptive", "numpyro_nuts_step"]
MEGABYTES, SLOWER, SOONER = 15, 1.05, 5
EXTRA_SECONDS = {"numpy": 0.1, "cupy": 0.2}

# Each script runs in the program's folder. JAX's must import the program's libraries and make its model.
READ = "import numpy as np; args = list(np.load('args.npz').values())\n"
BARE = {"numpy": "import numpy", "cupy": "import cupy; (cupy.zeros(1) + 1).get()"}
OURS = READ + "import {xp} as xp, jaxbridge; jaxbridge.load('plan.jxb')(*map(xp.asarray, args))[0].tolist()"
JIT = """import jax, real_programs
jax.config.update('jax_compilation_cache_dir', 'cache')
jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)
fn, args = real_programs.PROGRAMS[{name!r}]()
jax.block_until_ready(jax.jit(fn)(*args))"""
PEERS = {
    "ONNX Runtime": """import onnxruntime
session = onnxruntime.InferenceSession('model.onnx')
feeds = {each.name: x for each, x in zip(session.get_inputs(), args)}
call = lambda: session.run(None, feeds)""",
    "IREE": """import iree.runtime
main = iree.runtime.load_vm_flatbuffer_file('model.vmfb', driver='local-sync').main
call = lambda: [y.to_host() for y in main(*args)]""",
}


def forward_pass() -> Program:
    """A network that draws no random number, which every peer can take."""
    rng = np.random.default_rng(0)
    a, b, x = (rng.normal(0, 0.1, shape).astype(np.float32) for shape in [(27, 64), (64, 6), (1, 27)])
    return lambda a, b, x: (hidden := jax.numpy.tanh(x @ a), hidden @ b), (a, b, x)


def convert(peer: str, fn: Callable[..., Any], leaves: list[np.ndarray]) -> None:
    if peer == "IREE":
        from iree.compiler import compile_str

        text, host = jax.jit(fn, keep_unused=True).lower(*leaves).as_text(), ["--iree-llvmcpu-target-cpu=host"]
        code = compile_str(text, input_type="stablehlo", target_backends=["llvm-cpu"], extra_args=host)
        Path("model.vmfb").write_bytes(code)
    else:
        from jax2onnx import to_onnx

        model = to_onnx(fn, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
        Path("model.onnx").write_bytes(model.SerializeToString())


def flattened(name: str) -> tuple[Callable[..., Any], list[np.ndarray]]:
    fn, args = PROGRAMS.get(name, forward_pass)()
    leaves, tree = jax.tree.flatten(args)
    return lambda *leaves: jax.tree.leaves(fn(*tree.unflatten(leaves))), leaves


def start(machine: Machine, folder: Path, *arguments: object) -> subprocess.Popen[bytes]:
    path = os.pathsep.join([str(Path(__file__).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = os.environ | {"PYTHONPATH": path} | ({} if machine.is_gpu else {"JAX_PLATFORMS": "cpu"})
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=folder, env=env)


def seconds_of(machine: Machine, folder: Path, code: str, repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        if start(machine, folder, "-c", code).wait():
            raise RuntimeError(f"this script has failed:\n{code}")
        times.append(time.perf_counter() - began)
    return min(times)


def agree(machine: Machine, results: list[Any], expected: list[Any]) -> bool:
    pairs = zip(map(machine.to_host, results), map(machine.to_host, expected), strict=True)
    return all(np.allclose(got, wanted, rtol=1e-2, atol=1e-2) for got, wanted in pairs)


def save(
    machine: Machine, folder: Path, plan: jaxbridge.Plan, leaves: list[np.ndarray]
) -> dict[str, Callable[[], Any]]:
    np.savez(folder / "args.npz", *leaves)
    arrays = list(map(machine.array, leaves))
    plan.save(folder / "plan.jxb", *arrays)
    saved = jaxbridge.load(folder / "plan.jxb")
    calls = {"saved": partial(saved.compute, *arrays), "plan": partial(plan.compute, *arrays)}
    if not agree(machine, calls["saved"](), calls["plan"]()):
        raise AssertionError(f"{folder.name} is wrong")
    return calls


def add_peers(machine: Machine, folder: Path, calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Add the call of each peer that gives the right results, and return its seconds to the first."""
    seconds, args = {}, list(np.load(folder / "args.npz").values())
    for peer, script in PEERS.items():
        try:
            exec(script.replace("'model.", f"'{folder}/model."), names := {"args": args})
            if agree(machine, names["call"](), calls["plan"]()):
                calls[peer], seconds[peer] = names["call"], seconds_of(machine, folder, f"{READ}{script}\ncall()")
        except Exception as error:
            logging.info("%s cannot run %s: %s", peer, folder.name, error)
    return seconds


def measure(
    machine: Machine, folder: Path, calls: dict[str, Callable[[], Any]], rounds: int, bare: float
) -> dict[str, Any]:
    xp, name = machine.xp.__name__, folder.name
    seconds = {} if machine.is_gpu else add_peers(machine, folder, calls)
    # They take turns, since a machine's speed can change by more than the target allows.
    turns = [
        (bare or seconds_of(machine, folder, BARE[xp], 1), seconds_of(machine, folder, OURS.format(xp=xp), 1))
        for _ in range(1 if machine.is_gpu else 15)
    ]
    seconds["bare"], seconds["saved"] = map(min, zip(*turns, strict=True))
    if name in NAMES and not machine.is_gpu:
        seconds["jit"] = seconds_of(machine, folder, JIT.format(name=name), 1)
    counts = {who: calls_in(TURN_SECONDS, machine, call, warm_up=20, trial=20) for who, call in calls.items()}
    samples: dict[str, list[float]] = {who: [] for who in calls}
    for who in schedule(calls, rounds):
        samples[who].append(time_turn(machine, calls[who], counts[who])[0])
    slower = ratio(samples["saved"], samples["plan"])
    starts_soon = seconds["saved"] <= min(seconds["bare"] + EXTRA_SECONDS[xp], seconds.get("jit", np.inf) / SOONER)
    return {
        "name": name,
        "seconds": seconds,
        "microseconds": {who: summary(times) for who, times in samples.items()},
        "slower": slower,
        "starts_soon": bool(starts_soon),
        "met": bool(starts_soon and slower["median"] <= SLOWER),
    }


def installed(machine: Machine) -> dict[str, Any]:
    packages = ["jaxbridge", "ml_dtypes", *["cuda.bindings"] * machine.is_gpu]
    folders = [importlib.util.find_spec(name).submodule_search_locations[0] for name in packages]
    files = [Path(root, name) for top in folders for root, _, names in os.walk(top, followlinks=True) for name in names]
    megabytes = sum(file.stat().st_size for file in files if file.suffix not in (".pyc", ".c")) / 1e6
    return {"name": ", ".join(packages), "megabytes": megabytes, "met": megabytes < MEGABYTES}


def run(machine: Machine, rounds: int) -> list[dict[str, Any]]:
    has_peers = not machine.is_gpu and any(map(importlib.util.find_spec, ["jax2onnx", "iree"]))
    with tempfile.TemporaryDirectory() as top:
        folders = [Path(top, name) for name in NAMES + ["forward_pass"] * has_peers]
        for folder in folders:
            folder.mkdir()
        # These fill JAX's cache and convert the programs. jax2onnx patches JAX, so it has a process of its own.
        others = [
            start(machine, f, "-c", JIT.format(name=f.name)) for f in folders[: len(NAMES) * (not machine.is_gpu)]
        ]
        others += [start(machine, Path(top), Path(__file__).resolve(), peer) for peer in PEERS if has_peers]
        programs = [flattened(folder.name) for folder in folders]
        with ThreadPoolExecutor(len(programs)) as pool:
            plans = list(pool.map(lambda each: jaxbridge.wrap(each[0], device=machine.device).plan(*each[1]), programs))
        calls = [save(machine, *each, leaves) for *each, (_, leaves) in zip(folders, plans, programs, strict=True)]
        for process in others:
            process.wait()
        # Starting CuPy is slow, so that is timed once for all the programs.
        bare = seconds_of(machine, Path(top), BARE["cupy"]) if machine.is_gpu else 0
        return [
            *(measure(machine, *each, rounds, bare) for each in zip(folders, calls, strict=True)),
            installed(machine),
        ]


def table(rows: list[dict[str, Any]]) -> Iterator[str]:
    *programs, size = rows
    yield "| program | first result, s | the library alone, s | `jax.jit`, s | call, µs | times the plan's | peers |"
    yield "|---|--:|--:|--:|--:|--:|---|"
    for row in programs:
        seconds, calls = row["seconds"], row["microseconds"]
        cells = [
            f"{seconds['saved']:.2f}{'' if row['starts_soon'] else ' MISSED'}",
            *(f"{seconds[who]:.2f}" if who in seconds else "" for who in ("bare", "jit")),
            cell(calls["saved"], 1),
            cell(row["slower"], 2) + " MISSED" * (row["slower"]["median"] > SLOWER),
            "; ".join(f"{who}: {seconds[who]:.2f} s, {calls[who]['median']:,.1f} µs" for who in PEERS if who in calls),
        ]
        yield f"| {' | '.join([row['name'], *cells])} |"
    yield ""
    yield f"Installed ({size['name']}): {size['megabytes']:.1f} MB, target {MEGABYTES}{' MISSED' * (not size['met'])}"


if __name__ == "__main__":
    logging.disable()
    for each in list(Path.cwd().iterdir()):
        os.chdir(each)
        try:
            convert(sys.argv[1], *flattened(each.name))
        except Exception as error:
            print(f"{sys.argv[1]} cannot take {each.name}: {str(error).splitlines()[0][:120]}", file=sys.stderr)
