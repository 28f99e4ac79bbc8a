"""Programs of every kind, recorded on the CPU, against XLA's own run of the same executable."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from libraries import FAST_PATHS, aligned
from nested_programs import nested_program
from programs import PROGRAMS, Program, positive
from real_programs import PROGRAMS as REAL_PROGRAMS

import jaxbridge as jb

pytestmark = [pytest.mark.route("default"), pytest.mark.skipif(not FAST_PATHS, reason="replay is off")]

CALLS = 4


def bits(tree):
    return [(y.shape, y.dtype, y.tobytes()) for y in map(np.asarray, jax.tree.leaves(tree))]


def compare(program, counted):
    """Later calls have other values and alignments than the one that the product itself compares with XLA."""
    f, reference = (jb.wrap(program.jitted(), replay=replay) for replay in (True, False))
    for seed in range(CALLS):
        values = program.values(seed)
        arrays = [aligned(value, offset=seed * value.itemsize % 64) for value in values]
        assert bits(f(*arrays)) == bits(reference(*map(np.copy, values)))
        assert all(at in program.donated or bits(x) == bits(values[at]) for at, x in enumerate(arrays))
    assert counted("replays") == CALLS


@pytest.mark.parametrize("name", [name for name in PROGRAMS if "cuDNN" not in name])
def test_the_same_bits_as_dispatch(counted, name):
    try:
        compare(PROGRAMS[name], counted)
    except jb.BridgeError as refusal:
        assert "only XLA's runtime can compute" in str(refusal)


@pytest.mark.parametrize("seed", range(8))
def test_nested_loops_and_branches(counted, seed):
    compare(nested_program(seed), counted)


FUNCTIONS = ["sin", "cos", "tan", "exp", "expm1", "log", "log1p", "tanh", "sqrt", "arcsin", "arctan", "arccosh", "abs"]


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_libm_gives_the_same_bits_for_any_bits(counted, dtype):
    """XLA binds old versions of some functions, and wraps others. Only NaNs and subnormals show that."""

    def fn(x, y):
        results = [getattr(jnp, name)(x) for name in FUNCTIONS] + [x**y, x / y]
        return results if "c" in dtype else [*results, jnp.arctan2(x, y), jnp.fmod(x, y), jnp.cbrt(x), lax.erf(x)]

    f, reference = (jb.wrap(fn, replay=replay) for replay in (True, False))
    f(*np.ones((2, 1 << 13), dtype))
    x, y = np.random.default_rng(0).integers(0, 256, (2, np.dtype(dtype).itemsize << 13), np.uint8).view(dtype)
    assert bits(f(x, y)) == bits(reference(x, y)) and counted("replays") == 2


def with_ties(x):
    return jnp.where(x > 0.1, jnp.nan, jnp.round(x * 10))


NIBBLES = (np.arange(4099) % 15 - 7).astype(jnp.int4)
WIDE = ((40, 40), np.float64)
OWN_KERNELS = {
    "sorts along each axis": Program(lambda x: [jnp.argsort(with_ties(x), axis) for axis in range(3)], [(5, 33, 3)]),
    "a sort of several types": Program(
        lambda *xs: lax.sort((xs[0] % 3, *xs[1:]), num_keys=2),
        [((70,), np.int8), ((70,), np.float64), ((70,), np.float16)],
    ),
    "a descending sort": Program(lambda x: jnp.argsort(with_ties(x), descending=True), [(100,)]),
    "quantiles": Program(lambda x: (jnp.median(x, 0), jnp.nanquantile(with_ties(x), 0.3, 1)), [(27, 9)]),
    "transposes": Program(lambda x, y: (x.transpose(2, 0, 1), y.T), [(3, 4, 5), ((7, 2), np.complex64)]),
    "Cholesky": Program(lambda a: jnp.linalg.cholesky(a + 9 * jnp.eye(40)), [WIDE]),
    "a solve": Program(jnp.linalg.solve, [WIDE, WIDE]),
    "QR": Program(jnp.linalg.qr, [(50, 40)]),
    "batched eigh": Program(lambda a: jnp.linalg.eigh(positive(a)), [(6, 5, 5)]),
    "eig": Program(jnp.linalg.eig, [(5, 5)]),
    "svd": Program(jnp.linalg.svd, [((9, 4), np.complex64)]),
    "special functions": Program(lambda x: (lax.lgamma(x), lax.digamma(x), lax.erf(x), jnp.tan(x)), [WIDE]),
    "narrow floats": Program(lambda x: [x.astype(t) * 3 for t in (jnp.bfloat16, jnp.float16)], [(33,)]),
    "an int4 table": Program(lambda at: jnp.asarray(NIBBLES)[at % 4099].astype("f4"), [((99,), np.int32)]),
    "several workgroups": Program(lambda x: jnp.tanh(x) * x[::-1], [(1 << 19,)]),
}


@pytest.mark.parametrize("name", OWN_KERNELS)
def test_what_xla_leaves_to_its_runtime_or_to_a_library(counted, name):
    compare(OWN_KERNELS[name], counted)


@pytest.mark.parametrize(
    ("shape", "axis", "k"), [((250,), 0, 250), ((250,), 0, 7), ((6, 40), 1, 33), ((9, 4, 5), 0, 1)]
)
def test_top_k_breaks_ties_and_orders_nans_as_xla_does(counted, shape, axis, k):
    def fn(x):
        return lax.top_k(x, k, axis=axis)

    f, rng = jb.wrap(fn, replay=True), np.random.default_rng(0)
    odd = np.array([0, 1e-42, 1, 2.5, np.inf, np.nan], np.float32)
    for _ in range(20):
        x = rng.choice(np.concatenate([odd, -odd]), shape)
        assert bits(f(x)) == bits(jax.jit(fn)(x))
    assert counted("replays") == 20


@pytest.mark.parametrize("name", ["diffrax_adaptive", "numpyro_hmc_step", "kalman_filter", "optimistix_newton"])
def test_programs_written_with_other_libraries(counted, name):
    fn, args = REAL_PROGRAMS[name]()
    f, reference = (jb.wrap(fn, replay=replay) for replay in (True, False))
    for scale in (1, 0.99):
        arrays = jax.tree.map(lambda x, scale=scale: x * x.dtype.type(scale) if x.dtype.kind == "f" else x, args)
        assert bits(f(*arrays)) == bits(reference(*arrays))
    assert counted("replays") == 2
