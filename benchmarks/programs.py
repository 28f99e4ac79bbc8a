"""The differential set: programs of every kind, which the tests and the benchmark run both ways."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import ml_dtypes
import numpy as np
from jax import lax

Array = Any
BF16 = ml_dtypes.bfloat16
# With these XLA decides branches and loops on the GPU.
DEVICE_CONTROL_FLOW = {"xla_gpu_enable_command_buffer": "FUSION,CONDITIONAL,WHILE", "xla_gpu_graph_min_graph_size": 1}


@dataclass(frozen=True)
class Program:
    """`inputs` are shapes of float32, or (shape, dtype). `exact` is off where the order of a sum is not fixed."""

    fn: Callable[..., Any]
    inputs: list[Any]
    exact: bool = True
    donated: tuple[int, ...] = ()

    def jitted(self) -> Any:
        return jax.jit(self.fn, donate_argnums=self.donated)

    @property
    def is_wide(self) -> bool:
        return any(np.dtype(dtype) in (np.float64, np.int64) for _, dtype in self._specs())

    def _specs(self) -> list[tuple[tuple[int, ...], Any]]:
        return [spec if spec and isinstance(spec[0], tuple) else (spec, np.float32) for spec in self.inputs]

    def values(self, seed: int) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        return [_random(rng, shape, np.dtype(dtype)) for shape, dtype in self._specs()]


def _random(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    if dtype.kind in "iu":
        return np.asarray(rng.integers(0, 64, shape), dtype)
    values = rng.standard_normal(shape, np.float32) * 0.1
    return np.asarray(values + 1j * values[::-1] if dtype.kind == "c" else values, dtype)


def log_density(w: Array, x: Array, t: Array) -> Array:
    return -jnp.sum(jnp.logaddexp(0, -jnp.sign(t) * (x @ w))) - 0.5 * w @ w


def hvp(w: Array, v: Array, x: Array, t: Array) -> Array:
    return jax.jvp(lambda w: jax.grad(log_density)(w, x, t), (w,), (v,))[1]


def leapfrog(w: Array, p: Array, x: Array, t: Array) -> Array:
    def step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        p = state[1] + 0.01 * jax.grad(log_density)(state[0], x, t)
        return state[0] + 0.01 * p, p

    return lax.fori_loop(0, 10, step, (w, p))


def mlp(x: Array, a: Array, b: Array) -> Array:
    return jnp.tanh(x @ a) @ b


def mlp_loss(weights: tuple[Array, Array], x: Array) -> Array:
    return (mlp(x, *weights) ** 2).mean()


def adam(x: Array, a: Array, b: Array, *moments: Array) -> Any:
    grads = jax.grad(mlp_loss)((a, b), x)
    first = [0.9 * m + 0.1 * g for m, g in zip(moments[:2], grads, strict=True)]
    second = [0.99 * v**2 + 0.01 * g * g for v, g in zip(moments[2:], grads, strict=True)]
    return [w - 0.01 * m / (jnp.sqrt(v) + 1e-8) for w, m, v in zip((a, b), first, second, strict=True)], first, second


def rnn(h: Array, xs: Array, w: Array) -> Any:
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, h, xs)


def runge_kutta(y: Array) -> Array:
    def slope(y: Array) -> Array:
        return (jnp.roll(y, -1) - jnp.roll(y, 2)) * jnp.roll(y, 1) - y + 8

    def step(y: Array, _: None) -> tuple[Array, None]:
        return y + 0.01 * slope(y + 0.005 * slope(y)), None

    return lax.scan(step, y, length=20)[0]


def metropolis(seed: Array, w: Array, x: Array, t: Array) -> Any:
    key, move, accept = jax.random.split(jax.random.wrap_key_data(seed), 3)
    proposal = w + 0.01 * jax.random.normal(move, w.shape)
    is_taken = jnp.log(jax.random.uniform(accept)) < log_density(proposal, x, t) - log_density(w, x, t)
    return jax.random.key_data(key), jnp.where(is_taken, proposal, w)


def positive(a: Array) -> Array:
    return a @ a.mT + jnp.eye(a.shape[-1], dtype=a.dtype)


def conv(x: Array, kernel: Array) -> Array:
    return lax.conv(x, kernel, (1, 1), "SAME")


def attention_loss(q: Array, k: Array, v: Array) -> Array:
    return (jax.nn.dot_product_attention(q, k, v, is_causal=True) ** 2).sum()


def with_key(draw: Callable[[Array], Array]) -> Program:
    return Program(lambda seed: draw(jax.random.wrap_key_data(seed)), [SEED])


TABLE = np.linspace(0, 1, 1024, dtype=np.float32)
VECTOR, MATRIX, SQUARE, SEED = (1024,), (256, 512), (64, 64), ((2,), np.uint32)
INDICES = ((4096,), np.int32)
MODEL = [(64,), (2048, 64), (2048,)]
LAYERS = [MATRIX, (512, 512), (512, 64)]
IMAGES = [(8, 32, 32, 32), (32, 32, 3, 3)]
HEADS = (2, 256, 4, 64)

PROGRAMS = {
    "axpy": Program(lambda x: x * 2 + 1, [VECTOR]),
    "transcendentals": Program(lambda x, y: jnp.sin(x) * jnp.exp(y) + lax.erf(x) / jnp.cosh(y), [VECTOR] * 2),
    "constant table": Program(lambda x: x * TABLE, [VECTOR]),
    "integer bits": Program(lambda n: (n << 3) ^ (n // 7) | lax.population_count(n), [INDICES]),
    "comparison": Program(lambda x, y: (x > y, jnp.where(x > 0, x, y)), [(1001,)] * 2),
    "complex": Program(lambda z: jnp.exp(z) * z.conj(), [(VECTOR, np.complex64)]),
    "float64": Program(lambda x: jnp.log1p(x * x).cumsum(), [(VECTOR, np.float64)]),
    "inputs and constants as results": Program(lambda x, unused: (x, x, TABLE, x + 1, x[:0]), [VECTOR] * 2),
    "transpose and pad": Program(lambda x: jnp.pad(x.T, 3)[::-1], [MATRIX]),
    "concatenate": Program(lambda x, y: jnp.concatenate([x, jnp.roll(y, 5), x]), [VECTOR, (77,)]),
    "stencil, 16 MiB": Program(lambda u: u + 0.1 * (jnp.roll(u, 1, 0) + jnp.roll(u, 1, 1) - 2 * u), [(2048, 2048)]),
    "sum": Program(jnp.sum, [(1 << 20,)]),
    "mean and variance": Program(lambda x: (x.mean(0), x.var(1)), [MATRIX]),
    "argmax": Program(lambda x: x.argmax(1), [MATRIX]),
    "softmax": Program(jax.nn.softmax, [MATRIX]),
    "logsumexp": Program(jax.nn.logsumexp, [MATRIX]),
    "layer norm": Program(lambda x, scale: jax.nn.standardize(x) * scale, [MATRIX, (512,)]),
    "cumulative sum": Program(jnp.cumsum, [(1 << 16,)]),
    "max pool": Program(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID"), [MATRIX]),
    "matmul float32": Program(jnp.matmul, [(1024, 1024)] * 2),
    "matmul float32, highest": Program(functools.partial(jnp.matmul, precision="highest"), LAYERS[:2]),
    "matmul float64": Program(jnp.matmul, [((256, 256), np.float64)] * 2),
    "matmul float16": Program(jnp.matmul, [((512, 512), np.float16)] * 2),
    "matmul bfloat16": Program(jnp.matmul, [((2048, 2048), BF16)] * 2),
    "matmul int8": Program(functools.partial(jnp.matmul, preferred_element_type=np.int32), [((256, 256), np.int8)] * 2),
    "matmul complex64": Program(jnp.matmul, [((128, 128), np.complex64)] * 2),
    "batched matmul": Program(jnp.matmul, [(16, 64, 96), (16, 96, 32)]),
    "matrix times vector": Program(jnp.matmul, [(2048, 512), (512,)]),
    "mlp": Program(mlp, LAYERS),
    "conv": Program(conv, IMAGES),
    "conv float16": Program(conv, [(shape, np.float16) for shape in IMAGES]),
    "conv 1-D": Program(jnp.convolve, [(4096,), (33,)]),
    "conv gradient": Program(jax.grad(lambda x, k: (conv(x, k) ** 2).sum(), (0, 1)), IMAGES, exact=False),
    "conv gradient, one channel": Program(
        jax.grad(lambda x, k: (conv(x, k) ** 2).sum(), (0, 1)), [(8, 1, 16, 16), (32, 1, 3, 3)], exact=False
    ),
    "conv 1x1 gradient, bfloat16": Program(
        jax.grad(lambda x, k: (conv(x, k) ** 2).sum()), [((8, 64, 16, 16), BF16), ((32, 64, 1, 1), BF16)]
    ),
    "fft": Program(lambda x: jnp.abs(jnp.fft.fft(x)), [(64, 1000)]),
    "fft 2-D": Program(jnp.fft.fft2, [((128, 128), np.complex64)]),
    "real fft and back": Program(lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * 0.5), [(8, 4096)]),
    "fft of prime length": Program(jnp.fft.fft, [((10007,), np.complex64)]),
    "sort": Program(jnp.sort, [(1 << 18,)]),
    "sort rows": Program(jnp.sort, [MATRIX]),
    "argsort": Program(jnp.argsort, [(1 << 16,)]),
    "top k": Program(lambda x: lax.top_k(x, 8), [(16, 4096)]),
    "median": Program(jnp.median, [VECTOR]),
    "gamma functions": Program(lambda x: (lax.lgamma(x + 2), lax.digamma(x + 2)), [VECTOR]),
    "searchsorted": Program(lambda x: jnp.searchsorted(TABLE, x), [VECTOR]),
    "gather": Program(lambda table, rows: table[rows], [MATRIX, INDICES]),
    "scatter max": Program(lambda x, at: jnp.zeros(64).at[at].max(x), [(4096,), INDICES]),
    "scatter add": Program(lambda x, at: jnp.zeros(64).at[at].add(x), [(4096,), INDICES], exact=False),
    "histogram": Program(lambda at: jnp.bincount(at, length=64), [INDICES]),
    "dynamic slices": Program(lambda x, at: x.at[at].set(lax.dynamic_index_in_dim(x, at + 1)[0]), [MATRIX, ((), "i4")]),
    "scan": Program(rnn, [(32, 64), (16, 32, 64), SQUARE]),
    "scan of an ODE": Program(runge_kutta, [(40,)]),
    "associative scan": Program(lambda x: lax.associative_scan(jnp.maximum, x), [VECTOR]),
    "leapfrog": Program(leapfrog, [(64,), *MODEL]),
    "cond": Program(lambda x: lax.cond(x[0] > 0, jnp.sort, jnp.cumsum, x), [VECTOR]),
    "batched cond": Program(jax.vmap(lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x)), [MATRIX]),
    "while": Program(lambda x: lax.while_loop(lambda v: jnp.abs(v).sum() < 1e4, lambda v: v * 2, x), [VECTOR]),
    "while with a fixed count": Program(
        lambda x: lax.fori_loop(0, 7, lambda i, v: jnp.roll(v, 1) * i + x, x), [VECTOR]
    ),
    "cholesky": Program(lambda a: jnp.linalg.cholesky(positive(a)), [(128, 128)]),
    "batched cholesky": Program(lambda a: jnp.linalg.cholesky(positive(a)), [(16, 8, 8)]),
    "triangular solve": Program(lambda a, b: jax.scipy.linalg.solve_triangular(positive(a), b), [SQUARE] * 2),
    "solve": Program(lambda a, b: jnp.linalg.solve(positive(a), b), [SQUARE, (64,)]),
    "batched inverse": Program(lambda a: jnp.linalg.inv(positive(a)), [(16, 8, 8)]),
    "log determinant": Program(lambda a: tuple(jnp.linalg.slogdet(positive(a))), [SQUARE]),
    "qr": Program(lambda a: tuple(jnp.linalg.qr(a)), [(128, 32)]),
    "eigh": Program(lambda a: jnp.linalg.eigvalsh(positive(a)), [SQUARE]),
    "svd": Program(lambda a: jnp.linalg.svd(a, compute_uv=False), [(48, 32)]),
    "random normal": with_key(lambda key: jax.random.normal(key, (4096,))),
    "random permutation": with_key(lambda key: jax.random.permutation(key, 1000)),
    "random categorical": with_key(lambda key: jax.random.categorical(key, TABLE, shape=(64,))),
    "random gamma": with_key(lambda key: jax.random.gamma(key, 2.0, (64,))),
    "random, no input used": Program(lambda x: jnp.sort(jax.random.normal(jax.random.key(0), (4096,))), [(8,)]),
    "metropolis step": Program(metropolis, [SEED, *MODEL]),
    "value and gradient": Program(jax.value_and_grad(log_density), MODEL),
    "mlp gradient": Program(lambda x, a, b: jax.grad(mlp_loss)((a, b), x), LAYERS),
    "scan gradient": Program(jax.grad(lambda *args: rnn(*args)[1].sum(), 2), [(32, 64), (16, 32, 64), SQUARE]),
    "hvp": Program(hvp, [(64,), *MODEL]),
    "hessian": Program(jax.hessian(log_density), MODEL),
    "attention": Program(jax.nn.dot_product_attention, [HEADS] * 3),
    "attention gradient": Program(jax.grad(attention_loss, (0, 1, 2)), [HEADS] * 3),
    "cuDNN attention": Program(
        functools.partial(jax.nn.dot_product_attention, implementation="cudnn"), [(HEADS, BF16)] * 3
    ),
    "adam step": Program(adam, LAYERS + LAYERS[1:] * 2),
    "update in place": Program(lambda x, v: (x.at[3].add(v), x[5].sum()), [(2048, 1024), VECTOR], donated=(0,)),
    "leapfrog in place": Program(leapfrog, [(64,), *MODEL], donated=(0, 1)),
    "reversal in place": Program(lambda x, y: (y[::-1] + x, x[::-1]), [VECTOR] * 2, donated=(0, 1)),
}
