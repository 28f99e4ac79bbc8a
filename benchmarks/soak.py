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
# Between the middle of the run and its end. The heap fragments, and the live functions differ.
GROWTH_LIMIT_MIB = 48
# A pool keeps the most that each stream ever had in flight, which is a matter of chance. What is in use counts.
RESERVED = "reserved by pools"
M_ARENA_MAX = -8


class Soak:
    def __init__(self, world: World, seed: int, patience: float) -> None:
        self.world, self.seed, self.patience = world, seed, patience
        self.rngs = [random.Random(f"{seed} {thread}") for thread in range(THREADS)]
        self.schedules: list[random.Random] = []
        self.functions: dict[int, Function] = {}
        self.faults: list[str] = []
        self.discarded: list[tuple[str, weakref.ref[object]]] = []
        self.checked, self.made, self._lock = 0, 0, threading.Lock()

    def begin_half(self) -> None:
        """Both halves make functions of the same kinds, so that what a library loads once is loaded in the first."""
        self.schedules = [random.Random(f"{self.seed} schedule {thread}") for thread in range(THREADS)]
        for index in range(FUNCTIONS):
            self.replace(index, self.schedules[0], self.rngs[0])

    def replace(self, index: int, schedule: random.Random, rng: random.Random) -> None:
        # The constant keeps the second half from repeating programs, whose leaks a cache could hide.
        new = soak_calls.new_function(self.world, schedule, constant=rng.randint(-99, 99))
        with self._lock:
            if old := self.functions.get(index):
                self.discarded.append((old.kind, weakref.ref(old.wrapped)))
            self.functions[index] = new
            self.made += 1

    def work(self, schedule: random.Random, rng: random.Random, calls: int) -> None:
        waiting: list[Outcome] = []
        for left in reversed(range(calls)):
            index = rng.randrange(FUNCTIONS)
            if schedule.randrange(CALLS_PER_FUNCTION) == 0:
                self.replace(schedule.randrange(FUNCTIONS), schedule, rng)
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
        shares = [len(range(thread, calls, THREADS)) for thread in range(THREADS)]
        list(threads.map(self.work, self.schedules, self.rngs, shares))
        jaxbridge.synchronize()
        gc.collect()
        self.faults += [f"a discarded {kind} function is still alive" for kind, alive in self.discarded if alive()]
        with suppress(AttributeError):
            # The heap keeps what has been freed.
            ctypes.CDLL(None).malloc_trim(0)
        used = memory.usage(self.world.machine)
        return used | self.on_the_card(used["card"]) if self.world.machine.is_gpu else used

    def on_the_card(self, total: float) -> dict[str, float]:
        machine, torch = self.world.machine, self.world.torch
        # Where the driver tells processes apart, others on the card do not count.
        if own := [process["bytes"] for process in gpu_processes() if process["pid"] == os.getpid()]:
            total = sum(own) / memory.MIB
        reserved = machine.device.memory_stats()["pool_bytes"] + machine.xp.get_default_memory_pool().total_bytes()
        reserved = (reserved + (torch.cuda.memory_reserved() if torch else 0)) / memory.MIB
        used = {"card": total - reserved, RESERVED: reserved}
        return used | ({"torch's pool": torch.cuda.memory_allocated() / memory.MIB} if torch else {})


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
    if "MALLOC_ARENA_MAX" not in os.environ:
        # With a heap for each of XLA's threads, their gaps grow by more than a leak that should be noticed.
        with suppress(AttributeError):
            ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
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
            if len(history) % (STAGES // 2) == 0:
                soak.begin_half()
            history.append(soak.stage(threads, options.calls // STAGES))
            used = ", ".join(f"{where} {mib:,.0f}" for where, mib in history[-1].items())
            print(f"{soak.checked:>9,} checked  {time.perf_counter() - start:5.0f} s  MiB: {used}", flush=True)
    # One of each kind, so that a flood of errors cannot hide a wrong value.
    for fault in list({fault[:40]: fault for fault in soak.faults}.values())[:10]:
        print(fault)
    grown = {where: mib - history[(len(history) - 1) // 2][where] for where, mib in history[-1].items()}
    is_flat = options.values_only or all(grown[where] <= GROWTH_LIMIT_MIB for where in grown.keys() - {RESERVED})
    print(f"{soak.made} functions;", ", ".join(f"{name} {count:,}" for name, count in jaxbridge.stats().items()))
    print("MiB grown in the second half:", ", ".join(f"{where} {mib:.1f}" for where, mib in grown.items()))
    passed = is_flat and not soak.faults and soak.checked == options.calls
    print(f"soak: {'passed' if passed else 'FAILED'}, with {len(soak.faults)} faults in {soak.checked:,} calls")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
