"""A CuPy RawKernel with a gradient of its own, under jax.grad. It needs a GPU.

The kernel is the Huber loss, with which a line is fitted to data that has outliers. It is pure, so each step of the
fit is replayed as one CUDA graph.
"""

import sys
import time
from typing import Any

import cupy
import jax
import jax.numpy as jnp
import numpy as np

import jaxbridge

Array = Any
THREADS, STEPS = 256, 2000
KERNELS = cupy.RawModule(
    code="""
extern "C" __global__ void huber(const float* r, float* loss, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) loss[i] = fabsf(r[i]) < 1 ? r[i] * r[i] / 2 : fabsf(r[i]) - 0.5f;
}
extern "C" __global__ void slope(const float* r, const float* weight, float* gradient, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) gradient[i] = weight[i] * fminf(fmaxf(r[i], -1), 1);
}
"""
)
HUBER, SLOPE = map(KERNELS.get_function, ("huber", "slope"))


def launch(kernel: cupy.RawKernel, *arrays: Array) -> None:
    size = arrays[0].size
    kernel((-(-size // THREADS),), (THREADS,), (*arrays, np.int32(size)))


def forward(residuals: Array, out: Array) -> None:
    launch(HUBER, residuals, out)


def backward(args: tuple[Array], cotangent: Array) -> tuple[Array]:
    gradient = cupy.empty_like(cotangent)
    launch(SLOPE, args[0], cotangent, gradient)
    return (gradient,)


huber = jaxbridge.callback(forward, lambda r: r, library="cupy", inplace=True, pure=True, vmap="batched", vjp=backward)


def loss(line: Array, x: Array, y: Array, penalty: Any = huber) -> Array:
    return penalty(line[0] * x + line[1] - y).mean()


@jaxbridge.wrap
def descend(line: Array, x: Array, y: Array) -> tuple[Array, Array]:
    value, gradient = jax.value_and_grad(loss)(line, x, y)
    return line - 0.5 * gradient, value


def main() -> int:
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 10_000).astype(np.float32)
    y = (3 * x - 1 + rng.normal(0, 0.1, x.size) + 50 * (rng.random(x.size) < 0.02)).astype(np.float32)

    def in_jax(r: Array) -> Array:
        return jnp.where(abs(r) < 1, r * r / 2, abs(r) - 0.5)

    start = jnp.ones(2)
    error = float(abs(jax.grad(loss)(start, x, y) - jax.grad(loss)(start, x, y, in_jax)).max())
    print(f"the gradient differs from JAX's own by {error:.0e}")

    line, data = cupy.zeros(2, cupy.float32), (cupy.asarray(x), cupy.asarray(y))
    route, began = descend.explain(line, *data).route, time.perf_counter()
    for _ in range(STEPS):
        line, value = descend(line, *data)
    slope, offset = line.tolist()
    print(f"{STEPS} steps by {route}, {1e6 * (time.perf_counter() - began) / STEPS:.0f} µs each")
    print(f"y = {slope:.3f} x {offset:+.3f}, loss {float(value):.3f}")
    has_passed = error < 1e-5 and abs(slope - 3) < 0.05 and abs(offset + 1) < 0.05
    print(f"fit check: {'passed' if has_passed else 'FAILED'}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
