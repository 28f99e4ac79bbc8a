"""Random calls from many threads, each result checked. Exits with 1 on a wrong value, a hang or a leak."""

import argparse
import ctypes
import faulthandler
import gc
import os
import random
import sys
import threading
import time
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import jax
import machine as machines
import memory
import soak_calls
from soak_calls import Function, Outcome, World

import jaxbridge
from jaxbridge._selfcheck.packages import gpu_processes

THREADS, FUNCTIONS, STAGES, IN_FLIGHT = 8, 12, 10, 6
CALLS_PER_FUNCTION, CALLS_PER_COLLECTION = 1000, 2000
# Between the middle of the run and its end. The live functions differ, and each holds a few MiB of code.
GROWTH_LIMIT_MIB = 48


class Soak:
    def __init__(self, world: World, seed: int, patience: float) -> None:
        self.world, self.patience = world, patience
        self.rngs = [random.Random(f"{seed} {thread}") for thread in range(THREADS)]
        self.functions: list[Function] = [soak_calls.new_function(world, self.rngs[0]) for _ in range(FUNCTIONS)]
        self.faults: list[str] = []
        self.discarded: list[tuple[str, weakref.ref[object]]] = []
        self.checked, self.made, self._lock = 0, FUNCTIONS, threading.Lock()

    def replace(self, index: int, new: Function) -> None:
        with self._lock:
            old, self.functions[index] = self.functions[index], new
            self.discarded.append((old.kind, weakref.ref(old.wrapped)))
            self.made += 1

    def work(self, rng: random.Random, calls: int) -> None:
        waiting: list[Outcome] = []
        for left in reversed(range(calls)):
            index = rng.randrange(FUNCTIONS)
            if rng.randrange(CALLS_PER_FUNCTION) == 0:
                self.replace(index, soak_calls.new_function(self.world, rng))
            if rng.randrange(CALLS_PER_COLLECTION) == 0:
                gc.collect()
            try:
                waiting.append(soak_calls.call(self.world, self.functions[index], rng))
                while len(waiting) > (rng.randrange(IN_FLIGHT) if left else 0):
                    self.faults += list(waiting.pop(rng.randrange(len(waiting))).faults(self.world))
                    with self._lock:
                        self.checked += 1
            except Exception:
                self.faults.append(traceback.format_exc())

    def stage(self, threads: ThreadPoolExecutor, calls: int) -> dict[str, float]:
        """Returns the memory in use afterwards."""
        # It needs no GIL, prints every thread's stack, and ends the process.
        faulthandler.dump_traceback_later(self.patience, exit=True)
        list(threads.map(self.work, self.rngs, [len(range(thread, calls, THREADS)) for thread in range(THREADS)]))
        jaxbridge.synchronize()
        gc.collect()
        self.faults += [f"a discarded {kind} function is still alive" for kind, alive in self.discarded if alive()]
        with suppress(AttributeError):
            # Each thread's arena keeps what it has freed.
            ctypes.CDLL(None).malloc_trim(0)
        used = memory.usage(self.world.machine)
        # Where the driver tells processes apart, others on the card do not count.
        if own := [process["bytes"] for process in gpu_processes() if process["pid"] == os.getpid()]:
            used["card"] = sum(own) / memory.MIB
        if self.world.machine.is_gpu and self.world.torch is not None:
            used["torch's pool"] = self.world.torch.cuda.memory_allocated() / memory.MIB
        return used


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", choices=["gpu", "cpu"], help="default: a GPU if there is one")
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=300, help="seconds that a tenth of the run may take")
    parser.add_argument("--values-only", action="store_true", help="ignore memory, which a short run has yet to fill")
    options = parser.parse_args()
    if options.calls < STAGES or options.calls % STAGES or options.patience <= 0:
        parser.error(f"--calls must be a positive multiple of {STAGES}, and --patience positive")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    warnings.filterwarnings("ignore", "Some donated buffers were not usable")
    machine = machines.find(options.on) if options.on else machines.find("gpu") or machines.find("cpu")
    if machine is None:
        parser.error("there is no GPU that both JAX and CuPy can use")
    jax.config.update("jax_default_device", None if machine.device == jax.devices()[0] else machine.device)
    soak = Soak(World(machine, random.Random(options.seed)), options.seed, options.patience)
    print("; ".join(f"{key} {value}" for key, value in machine.describe().items()))

    history, start = [], time.perf_counter()
    with ThreadPoolExecutor(THREADS) as threads:
        while len(history) < STAGES and not soak.faults:
            history.append(soak.stage(threads, options.calls // STAGES))
            used = ", ".join(f"{where} {mib:,.0f}" for where, mib in history[-1].items())
            print(f"{soak.checked:>9,} checked  {time.perf_counter() - start:5.0f} s  MiB: {used}", flush=True)
    print(*soak.faults[:5], sep="\n", end="\n" * bool(soak.faults))
    grown = {where: mib - history[(len(history) - 1) // 2][where] for where, mib in history[-1].items()}
    is_flat = options.values_only or max(grown.values()) <= GROWTH_LIMIT_MIB
    print(f"{soak.made} functions;", ", ".join(f"{name} {count:,}" for name, count in jaxbridge.stats().items()))
    print("MiB grown in the second half:", ", ".join(f"{where} {mib:.1f}" for where, mib in grown.items()))
    passed = is_flat and not soak.faults and soak.checked == options.calls
    print(f"soak: {'passed' if passed else 'FAILED'}, with {len(soak.faults)} faults in {soak.checked:,} calls")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
