"""The array library under test, and what it runs on."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from types import ModuleType
from typing import Any

import jax
import numpy as np


@dataclass(frozen=True)
class Machine:
    xp: ModuleType
    device: Any

    @property
    def is_gpu(self) -> bool:
        return self.xp is not np

    def array(self, values: np.ndarray) -> Any:
        """In C order, as jax.device_put leaves the peers' arguments."""
        return self.xp.array(values, order="C")

    def to_host(self, array: Any) -> np.ndarray:
        return array.get() if hasattr(array, "get") else np.asarray(array)

    def drain(self, last_result: Any = None) -> None:
        jax.block_until_ready(last_result)
        if self.is_gpu:
            self.xp.cuda.runtime.deviceSynchronize()

    def describe(self) -> dict[str, Any]:
        return {
            "jaxbridge": version("jaxbridge"),
            "device": self.device.device_kind,
            "cpu": f"{_cpu_name()}, {os.cpu_count()} cores",
            "python": platform.python_version(),
            "jax": jax.__version__,
            self.xp.__name__: self.xp.__version__,
        }


def _cpu_name() -> str:
    try:
        with open("/proc/cpuinfo") as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.machine()


def find(name: str) -> Machine | None:
    if name == "cpu":
        return Machine(np, jax.devices("cpu")[0])
    try:
        import cupy

        return Machine(cupy, jax.devices("cuda")[0])
    except (ImportError, RuntimeError):
        return None


def rows_of(script: str, name: str, rounds: int) -> list[dict[str, Any]]:
    """From a process of its own, since JAX's CPU client takes its dispatch mode as it starts."""
    rows: list[dict[str, Any]] = json.loads(subprocess.check_output([sys.executable, script, name, str(rounds)]))
    return rows


def without_async_dispatch(name: str) -> Machine:
    """Sets such a process up."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return as_default(name)


def as_default(name: str) -> Machine:
    """Makes its device JAX's default for the whole process."""
    machine = find(name)
    assert machine is not None
    jax.config.update("jax_default_device", None if machine.device == jax.devices()[0] else machine.device)
    return machine
