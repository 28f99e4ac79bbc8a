"""Measure jaxbridge's speed and memory; print tables and write JSON. Exits with 1 if a target is missed."""

import argparse
import json
import os
import pathlib
import sys
from typing import Any

import foreign_code
import jax
import machine as machines
import memory
import pytorch
import replays
import speed
import transfers

PARTS = ["replay", "programs", "few-calls", "speed", "memory", "staging", "torch", "callbacks"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", nargs="+", choices=["gpu", "cpu"], help="default: the CPU, and a GPU if there is one")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all that apply")
    parser.add_argument("--rounds", type=int, default=41, help="turns that each contender takes")
    parser.add_argument("--calls", type=int, default=1_000_000, help="calls in the memory run")
    parser.add_argument("--json", type=pathlib.Path, default=pathlib.Path("benchmark.json"))
    options = parser.parse_args()
    if options.rounds < 2 or options.calls < 1:
        parser.error("--rounds must be at least 2, and --calls at least 1")
    # The baselines start JAX before jaxbridge can.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    report: dict[str, Any] = {}
    for name in options.on or ["gpu", "cpu"]:
        machine = machines.find(name)
        if machine is None:
            if options.on:
                parser.error("there is no GPU that both JAX and CuPy can use")
            continue
        result = report[name] = {"machine": machine.describe(), **{part: [] for part in PARTS}}
        print(f"\n{name.upper()}: {'; '.join(f'{key} {value}' for key, value in result['machine'].items())}\n")
        with jax.default_device(None if machine.device == jax.devices()[0] else machine.device):
            if "replay" in options.parts and machine.is_gpu:
                result["replay"] = replays.run_calls(machine, options.rounds)
                print(*replays.calls_table(result["replay"]), "", sep="\n", flush=True)
            if "programs" in options.parts and machine.is_gpu:
                result["programs"] = replays.run_programs(machine, options.rounds)
                print(*replays.programs_table(result["programs"]), "", sep="\n", flush=True)
            if "few-calls" in options.parts and machine.is_gpu:
                result["few-calls"] = replays.run_few_calls()
                print(*replays.few_calls_table(result["few-calls"]), "", sep="\n", flush=True)
            if "speed" in options.parts:
                result["speed"] = speed.run(machine, options.rounds)
                print(*speed.table(machine, result["speed"]), sep="\n", flush=True)
            if "memory" in options.parts:
                result["memory"] = memory.run(machine, options.calls)
                print("", *memory.table(result["memory"]), sep="\n", flush=True)
            if "staging" in options.parts and machine.is_gpu:
                result["staging"] = transfers.run(machine, options.rounds)
                print("", *transfers.table(result["staging"]), sep="\n", flush=True)
        if "torch" in options.parts and (rows := pytorch.run(name, options.rounds)):
            result["torch"] = rows
            print("", *pytorch.table(rows), sep="\n", flush=True)
        if "callbacks" in options.parts:
            result["callbacks"] = machines.rows_of(foreign_code.__file__, name, options.rounds)
            print("", *foreign_code.table(result["callbacks"]), sep="\n", flush=True)
    options.json.write_text(json.dumps(report, indent=1) + "\n")
    return 0 if all(row["met"] for result in report.values() for part in PARTS for row in result[part]) else 1


if __name__ == "__main__":
    sys.exit(main())
