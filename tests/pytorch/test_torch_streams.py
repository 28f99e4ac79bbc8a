"""Promise 4 on torch's streams, and torch's CUDA graphs."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from libraries import FAST_PATHS, run_python
from stall import stalled, xla_stream
from tensors import close, gradients, needs_torch, torch

import jaxbridge as jb

pytestmark = [needs_torch, pytest.mark.gpu]
needs_replay = pytest.mark.skipif(not FAST_PATHS, reason="replay needs JAX's internals")

SIZE = 1 << 19
double = jb.wrap(lambda x: x * 2)


def full(value):
    return torch.full((SIZE,), float(value), device="cuda")


def stall(stream, is_real):
    import cupy

    handle = stream.cuda_stream
    foreign = cupy.cuda.Stream.from_external(stream) if handle else cupy.cuda.Stream.null
    return stalled(foreign, 0.15 * is_real)


# Each race returns a tensor that is all twos if the order held. Nothing is stalled while it warms up.


def slow_producer(stream, is_real, call=double):
    x = full(0)
    with stall(stream, is_real):
        x.fill_(1)
        y = call(x)
        time.sleep(0.03)
    return y


def slow_producer_of_a_lazy_view(stream, is_real):
    return -slow_producer(stream, is_real, lambda x: double(torch._neg_view(x)))


def slow_producer_of_a_cotangent(stream, is_real):
    y = double(x := full(5).requires_grad_())
    return slow_producer(stream, is_real, lambda cotangent: torch.autograd.grad(y, x, cotangent)[0])


def slow_producer_for_cupy_on_another_stream(stream, is_real):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        zeros = cupy.zeros(SIZE, np.float32)
        return torch.from_dlpack(slow_producer(stream, is_real, lambda x: add_twice(zeros, x)))


add_twice = jb.wrap(lambda a, b: a + 2 * b)


def input_overwritten_and_result_read(stream, is_real):
    x = full(1)
    with stalled(xla_stream(), 0.15 * is_real):
        y = double(x).clone()
        x.fill_(7)
        del x
        reused = [full(7) for _ in range(8)]
        time.sleep(0.03)
    del reused
    return y


def result_dropped_after_record_stream(stream, is_real):
    x, seven, z, reader = full(1), full(7), full(0), torch.cuda.Stream()
    y = double(x)
    with stall(reader, is_real):
        with torch.cuda.stream(reader):
            z.copy_(y)
        y.record_stream(reader)
        del y
        reused = [double(seven) for _ in range(8)]
        time.sleep(0.03)
    del reused
    return z


RACES = [
    slow_producer,
    slow_producer_of_a_lazy_view,
    slow_producer_of_a_cotangent,
    slow_producer_for_cupy_on_another_stream,
    input_overwritten_and_result_read,
    result_dropped_after_record_stream,
]


def holds(race, stream):
    with torch.cuda.stream(stream):
        race(stream, False).fill_(0)
        return bool((race(stream, True) == 2).all())


@pytest.mark.parametrize("race", RACES)
@pytest.mark.parametrize("stream", ["default", "side"])
def test_a_call_is_a_kernel_on_torchs_current_stream(race, stream):
    assert holds(race, torch.cuda.default_stream() if stream == "default" else torch.cuda.Stream())


def test_the_race_is_lost_on_the_wrong_stream(register):
    decoy = torch.cuda.Stream()
    register("torch", replace=True, current_stream=lambda device: decoy.cuda_stream)
    assert not holds(slow_producer, torch.cuda.Stream())


@pytest.mark.route("dispatch")
def test_record_stream_would_not_protect_xlas_memory(register):
    register("torch", replace=True, own_results=False)
    assert not holds(result_dropped_after_record_stream, torch.cuda.Stream())


def test_the_host_does_not_wait():
    x, stream = full(1).requires_grad_(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for is_real in (0, 0, 100):
            with stall(stream, is_real):
                gradients(double(x), x)
                assert not is_real or not stream.query()


def layer(x, weight, table, scale):
    return jnp.tanh(jnp.dot(x, weight, precision="highest") + table) * scale


def warm_up(step):
    """As torch's manual asks."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)


@needs_replay
@pytest.mark.route("default")
@pytest.mark.parametrize("preparation", ["side stream", "replay=True"])
def test_a_training_step_as_one_graph(preparation, counted):
    torch.manual_seed(0)
    f, table = jb.wrap(layer, replay=preparation == "replay=True" or None), jnp.arange(4.0).block_until_ready() / 4
    x, weight = torch.randn(16, 8, device="cuda"), torch.randn(8, 4, device="cuda", requires_grad=True)
    twin, torch_table = weight.detach().clone().requires_grad_(), torch.arange(4.0, device="cuda") / 4

    def step(weight=weight, layer=lambda x, weight: f(x, weight, table, 0.5)):
        weight.grad = None
        loss = layer(x * 2, weight).sum() ** 2
        loss.backward()
        return loss.detach()

    warm_up(step) if preparation == "side stream" else step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
        with torch.no_grad():
            weight -= 1e-3 * weight.grad
    calls = counted("calls")
    for _ in range(5):
        x.normal_()
        graph.replay()
        expected = step(twin, lambda x, weight: torch.tanh(x @ weight + torch_table) * 0.5)
        with torch.no_grad():
            twin -= 1e-3 * twin.grad
        torch.testing.assert_close((loss, weight), (expected, twin), rtol=1e-3, atol=1e-3)
    assert (counted("calls"), counted("recordings")) == (calls, 2)


@needs_replay
@pytest.mark.route("default")
def test_a_loop_joins_a_graph():
    f = jb.wrap(lambda x: jax.lax.while_loop(lambda x: x[0] < 100, lambda x: jnp.sort(x) * 2, x))
    x = torch.ones(4, device="cuda")
    warm_up(lambda: f(x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = f(x + 1) + 1
    for start, expected in [(2, 193), (0, 129), (200, 202)]:
        x.fill_(start)
        graph.replay()
        assert y.tolist() == [expected] * 4


@needs_replay
@pytest.mark.route("default")
def test_make_graphed_callables():
    f, sample = jb.wrap(lambda x: jnp.sort(x).cumsum()), torch.zeros(8, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(lambda x: f(x), (sample,))
    for _ in range(3):
        x = torch.randn(8, device="cuda", requires_grad=True)
        y, expected = graphed(x), x.sort().values.cumsum(0)
        close((y, gradients(y, x)), (expected, gradients(expected, x)))


@needs_replay
@pytest.mark.route("default")
def test_a_call_that_is_not_ready_is_refused_and_spoils_nothing():
    code = """
        import jax, jaxbridge as jb, torch

        x = torch.ones(4, device="cuda")
        ready, new, compiled = jb.wrap(lambda x: x + 1, replay=True), jb.wrap(lambda x: x * 3), jb.wrap(lambda x: -x)
        looping = jb.wrap(lambda x: jax.lax.while_loop(lambda x: x[0] < 9, lambda x: x * 2, x))
        ready(x), compiled(x), looping(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for f in (new, compiled, looping):
                try:
                    f(x)
                except jb.BridgeError as error:
                    print("capturing a CUDA graph" in str(error), "Run the same step" in str(error))
            y = ready(x)
        graph.replay()
        print(y.tolist(), new(x).tolist(), compiled(x).tolist())
    """
    assert run_python(code, gpu=True).splitlines() == [
        "True True",
        "True True",
        "True True",
        f"{[2.0] * 4} {[3.0] * 4} {[-1.0] * 4}",
    ]


@pytest.mark.gpu
@pytest.mark.route("default")
def test_a_capture_outlasts_xlas_check_of_its_streams():
    """XLA makes that every five seconds."""
    code = """
        import time, torch, jaxbridge as jb
        f, x = jb.wrap(lambda x: x + 1, replay=True), torch.zeros(2, device="cuda")
        f(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = f(x)
            time.sleep(5.5)
        graph.replay()
        print(y.tolist(), jb.wrap(lambda x: x - 1, replay=False)(y).tolist())
    """
    assert run_python(code, gpu=True) == "[1.0, 1.0] [0.0, 0.0]"


@pytest.mark.gpu
@pytest.mark.route("default")
def test_a_capture_outlasts_functions_that_xla_frees_after_their_last_run():
    code = """
        import gc, time, jax, jax.numpy as jnp, numpy as np, torch, jaxbridge as jb
        table = np.arange(64 * 64, dtype="f4").reshape(64, 64)
        programs = [
            lambda x: x * 3 + table,
            lambda x: jnp.tanh(x @ x) @ x,
            lambda x: abs(jnp.fft.fft2(x)),
            lambda x: jax.lax.fori_loop(0, 3, lambda i, x: jnp.sort(x).cumsum(0), x),
        ]
        x, side = torch.zeros(64, 64, device="cuda"), torch.cuda.Stream()
        for program in programs:
            f = jb.wrap(lambda x: program(x), replay=False)
            results = [f(x), x + 1]
            gc.collect()
            torch.cuda.synchronize()
            torch.cuda._sleep(1 << 31)
            results.append(f(x))
            del f
            gc.collect()
            with torch.cuda.stream(side):
                (graph := torch.cuda.CUDAGraph()).capture_begin()
                y = x + 1
                time.sleep(2)
                graph.capture_end()
            graph.replay()
            print(y.sum().item(), torch.equal(results[0], results[2]))
    """
    assert run_python(code, gpu=True).splitlines() == ["4096.0 True"] * 4
