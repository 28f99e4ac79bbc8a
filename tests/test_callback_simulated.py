"""A callback's GPU paths against the simulated driver, whose streams run only when they are waited for."""

import contextlib
import ctypes
import struct

import jax
import numpy as np
import pytest
from callbacks import ramp, same
from deferred import bytes_at
from libraries import FAST_PATHS
from simulated import OWN, XLA

import jaxbridge as jb
from jaxbridge import _watch
from jaxbridge._callback import primitive, site
from jaxbridge._watch import FIRST_RUNS

pytestmark = pytest.mark.route("dispatch")


@pytest.fixture
def on_gpu(simulation, monkeypatch):
    """Programs on the first simulated GPU give their callbacks its stream, and run that before they go on."""
    driver, ran = simulation.driver, []

    class Station(site.Station):
        def visit(self, inputs, outputs):
            try:
                return super().visit(inputs, outputs)
            finally:
                driver.streams[XLA].run()

    def launch(width, *launch):
        stream, parameters = launch[-3:-1]
        addresses = struct.unpack("4P", ctypes.string_at(parameters, 32))
        to, saved, count, alarm = (ctypes.c_uint64.from_address(address).value for address in addresses)

        def restore():
            now, before = (bytes_at(address, count * width) for address in (to, saved))
            ran.append((now != before).any())
            now[:], bytes_at(alarm, 1)[0] = before, bytes_at(alarm, 1)[0] | ran[-1]

        driver.enqueue(stream, restore)

    def fill(address, value, nbytes, stream):
        driver.enqueue(stream, lambda: ctypes.memset(address, value, nbytes))

    def free(address, stream):
        driver.enqueue(stream, lambda: driver.memory.pop(address))

    monkeypatch.setattr(site.Site, "open", lambda self, device, stream: Station(self, 0, XLA))
    monkeypatch.setattr(primitive, "_check_platform", lambda *args: None)
    monkeypatch.setattr(_watch, "_restore_kernels", lambda gpu: {1: 1, 4: 4})
    monkeypatch.setattr(driver, "_cuLaunchKernel", launch)
    monkeypatch.setattr(driver, "_cuMemsetD8Async", fill)
    monkeypatch.setattr(driver, "_cuMemFreeAsync", free)
    return ran


def scoped(simulation, register):
    @contextlib.contextmanager
    def scope(device, stream):
        previous, simulation.stream = simulation.stream, stream
        try:
            yield
        finally:
            simulation.stream = previous

    register("simulated", replace=True, callback_scope=scope)


def kernel(simulation, work):
    simulation.driver.streams[simulation.stream].add(work)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("has_scope", [True, False])
def test_it_is_ordered_with_both_streams(simulation, on_gpu, register, has_scope, inplace):
    if has_scope:
        scoped(simulation, register)
    weights, streams = simulation.array(np.float32([2, 3])), []

    def fn(x, out=None):
        streams.append(simulation.stream)
        out = out or simulation.backend.allocate(x.data.shape, x.data.dtype, 0)
        kernel(simulation, lambda x=x.data, out=out.data: np.multiply(x, weights.data, out=out))
        return out

    cb = jb.callback(fn, lambda x: x, library="simulated", inplace=inplace)
    same(jax.jit(lambda x: cb(x) + 1)(ramp(2)), np.float32([3, 7]))
    assert streams == [XLA if has_scope else OWN]


@pytest.mark.parametrize("writes", [False, True])
def test_watching_thins_out_unless_it_finds_a_write(simulation, on_gpu, register, writes):
    scoped(simulation, register)

    def fn(x, out):
        x, out = x.data, out.data
        kernel(simulation, lambda: (np.copyto(out, x), writes and x.fill(0)))

    cb, x, runs = jb.callback(fn, lambda x: x, library="simulated", inplace=True), ramp(3), 5 * FIRST_RUNS
    for _ in range(runs):
        same(cb(x), ramp(3))
    assert on_gpu == [writes] * (runs if writes else FIRST_RUNS + 3)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_host_library_is_staged(simulation, on_gpu, counted, inplace):
    def fn(x, out=None):
        assert simulation.driver._find(x.ctypes.data)[0] == 1, "it is not pinned"
        return np.negative(x, out=out)

    same(jb.callback(fn, lambda x: x, library="numpy", inplace=inplace)(ramp(5)), -ramp(5))
    assert counted("staged_bytes") == 40


@pytest.mark.skipif(not FAST_PATHS, reason="replay needs JAX's internals")
def test_a_wrapped_function_with_a_callback_is_not_replayed(simulation, on_gpu, monkeypatch):
    monkeypatch.setenv("JAXBRIDGE_REPLAY", "1")
    f = jb.wrap(lambda x: jb.callback(np.negative, x, library="numpy")(x))
    report = f.explain(simulation.array(np.float32([1])))
    assert (report.route, "callback without pure=True" in report.reason) == ("dispatch", True)
