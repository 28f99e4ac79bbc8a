"""The array libraries that the contract is checked on, behind one small interface."""

import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
import textwrap

import jax
import numpy as np
from deferred import Deferred

import jaxbridge as jb

FAST_PATHS = os.environ.get("JAXBRIDGE_FAST_PATHS") != "0"


@functools.cache
def no_gpu():
    try:
        import cupy

        jax.devices("cuda")
        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        return f"needs a GPU: {error}"
    return None


def aligned(values, offset=0):
    """A copy that starts `offset` bytes after a multiple of 64."""
    values = np.asarray(values)
    block = np.empty(values.nbytes + 128, np.uint8)
    copy = np.ndarray(values.shape, values.dtype, block, -block.ctypes.data % 64 + offset)
    copy[...] = values
    return copy


class NumPy:
    name, type = "numpy", np.ndarray
    xp = np

    def array(self, values):
        return aligned(values)

    def read(self, array):
        return np.array(array)

    def view(self, array, index):
        return array[index]

    def pointer(self, array):
        return array.ctypes.data

    def has(self, dtype):
        return True

    def check(self, array, expected):
        """The same library, dtype, shape and bytes."""
        assert isinstance(array, self.type), type(array)
        got, expected = self.read(array), np.asarray(expected)
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tobytes() == expected.tobytes(), f"{got} is not {expected}"


class Jax(NumPy):
    name, type = "jax", jax.Array

    def array(self, values):
        with jax.enable_x64(True):
            return jax.device_put(np.array(values))

    def view(self, array, index):
        return self.array(np.asarray(array)[index])


class CuPy(NumPy):
    name = "cupy"

    def __init__(self):
        import cupy

        self.xp, self.type = cupy, cupy.ndarray

    def array(self, values):
        return self.xp.asarray(np.array(values, order="C"))

    def read(self, array):
        return array.get()

    def pointer(self, array):
        return array.data.ptr

    def has(self, dtype):
        return np.dtype(dtype).isbuiltin == 1 or np.dtype(dtype).name == "bfloat16"


class Boxed:
    """An array type with nothing but the DLPack methods."""

    def __init__(self, data):
        self.data = data

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


PLUGIN_BACKEND = jb.Backend(name="plugin", array_types=(Boxed,), from_dlpack=lambda x: Boxed(np.from_dlpack(x)))


@contextlib.contextmanager
def second_gpu_library(cupy):
    """Register Boxed as a GPU library with a stream of its own, and yield that stream."""
    own = cupy.cuda.Stream(non_blocking=True)

    def from_dlpack(producer):
        with own:
            return Boxed(cupy.from_dlpack(producer))

    hooks = {"platforms": ("cuda",), "from_dlpack": from_dlpack, "current_stream": lambda device: own}
    unregister = jb.register_backend(dataclasses.replace(PLUGIN_BACKEND, **hooks))
    try:
        yield own
    finally:
        unregister()


class Plugin(NumPy):
    name, type = "plugin", Boxed

    def array(self, values):
        return Boxed(aligned(values))

    def read(self, array):
        return np.array(array.data)

    def view(self, array, index):
        return Boxed(array.data[index])

    def has(self, dtype):
        return np.dtype(dtype).isbuiltin == 1


class Staged(NumPy):
    name, type = "deferred", Deferred

    def array(self, values):
        return Deferred.of(values)

    def read(self, array):
        return array.read()

    def view(self, array, index):
        return Deferred.of(array.read()[index])


class Simulated(NumPy):
    name = "simulated"

    def __init__(self, simulation):
        self.type, self.array, self.read = simulation.backend.array_types[0], simulation.array, simulation.read

    def pointer(self, array):
        return array.data.ctypes.data


LIBRARIES = {
    "numpy": NumPy,
    "jax": Jax,
    "plugin": Plugin,
    "deferred": Staged,
    "deferred-gpu": Staged,
    "cupy": CuPy,
    "jax-gpu": Jax,
    "numpy-staged": NumPy,
}
ON_GPU = {"cupy", "jax-gpu", "numpy-staged", "deferred-gpu"}


def floats(*values):
    return np.array(values, np.float32)


def run_python(code, *, gpu=False, pristine=False, timeout=300, **variables):
    """Run a script in a new process and return what it printed. `pristine` drops JAX's memory variables."""
    env = {name: value for name, value in os.environ.items() if not (pristine and name.startswith("XLA_"))}
    env.update({} if gpu else {"JAX_PLATFORMS": "cpu"}, **variables)
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=env,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
