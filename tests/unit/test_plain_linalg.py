"""The ordinary forms of products, factorisations and solves, on each device, against LAPACK."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxbridge as jb
from jaxbridge._jax import plain_linalg
from jaxbridge._jax.internals.rules import geqrf_p
from jaxbridge._program import small_linalg

DTYPES = ["float32", "float64", "complex64", "complex128"]
# Steps in each turn of the loop: with 8 there is no loop, and 3 leaves a remainder.
FORMS = list(zip(DTYPES, [8, 3, 1, 8], strict=True))


pytestmark = pytest.mark.route("default")


@pytest.fixture(autouse=True, params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def x64_on_each_device():
    with jax.enable_x64(True):
        yield


def random(dtype, *shape, seed=0):
    real, imag = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def positive(a):
    return a @ a.conj().mT + np.eye(a.shape[-1], dtype=a.dtype)


def changed(a, index, value):
    a = a.copy()
    a[index] = value
    return a


def both(plain, usual, *stacks):
    """Run each form on every matrix of a stack.

    JAX's own runs on the CPU, since cuBLAS chooses other pivots than LAPACK in singular and complex matrices, and its
    QR overflows sooner.
    """
    stacks = [np.stack(each) for each in stacks]
    results = jax.jit(jax.vmap(plain))(*stacks)
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, (results, jax.jit(jax.vmap(usual))(*stacks)))


def assert_close(got, want):
    """Each member of the batch is judged against its own largest finite value."""
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        tolerance = 200 * np.finfo(ours.dtype).eps if ours.dtype.kind in "fc" else 0
        for index, (x, y) in enumerate(zip(np.asarray(ours), np.asarray(theirs), strict=True)):
            if x.dtype.kind == "c":
                # Libraries differ in which parts of a complex number are infinite and which NaN.
                x, y = (np.where(np.isfinite(each), each, np.nan) for each in (x, y))
            scale = np.abs(y[np.isfinite(y)]).max(initial=0)
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale, err_msg=f"member {index}")


def assert_spoilt_alike(got, want):
    """Libraries spread NaNs and infinities differently. From JAX 0.12, the CPU's does so as the ordinary forms do."""
    if jax.__version_info__ >= (0, 12) and jnp.zeros(()).device.platform == "cpu":
        assert_close(got, want)
    ours, theirs = (np.isfinite(jax.tree.leaves(each)[0]).all((1, 2)) for each in (got, want))
    assert not (ours & ~theirs).any()


@pytest.mark.parametrize(("dtype", "unroll"), FORMS)
def test_cholesky(dtype, unroll):
    a = positive(random(dtype, 5, 5))
    cases = [a, a * 1e25, a * 1e-25, np.where(np.tri(5, dtype=bool), a, np.nan), -a, 0 * a, np.ones_like(a)]
    cases += [changed(a, (k, k), value) for k in (0, 2, 4) for value in (-1, np.inf, -np.inf)]
    cases += [a + 1j * np.eye(5, dtype=dtype)] if a.dtype.kind == "c" else []
    usual = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
    cases += [changed(a, (4, 4), np.nan), changed(a, (3, 1), np.nan), changed(a, (3, 1), np.inf)]
    got, want = both(lambda a: jnp.tril(plain_linalg.cholesky(a, unroll=unroll)), usual, cases)
    assert_close(got[:-3], want[:-3])
    assert_spoilt_alike(got[-3:], want[-3:])
    assert np.isfinite(got[:4]).all() and np.isnan(got[4:7, 0, 0]).all() and np.isnan(got[-3:, 0, 0]).all()


@pytest.mark.parametrize(("dtype", "unroll"), FORMS)
@pytest.mark.parametrize("shape", [(5, 5), (5, 3), (3, 5)], ids=str)
def test_lu(dtype, unroll, shape):
    a = random(dtype, *shape)
    # With these all arithmetic is exact, so ties stay ties.
    ties = [np.triu(np.ones(shape))[::-1], 2 * np.eye(*shape) - np.tri(*shape), np.eye(*shape)[::-1]]
    singular = [0 * a, np.ones(shape), changed(a, np.s_[:, 0], 0), changed(a, np.s_[:, 1], 0), changed(a, 1, 0)]
    cases = [*random(dtype, 20, *shape, seed=1), a * 1e15, a * 1e-15, changed(a, (0, 0), 1e-20), *ties, *singular]
    cases += [changed(a, np.s_[:2, 0], [5, 3 + 3j])] if a.dtype.kind == "c" else []
    plain = functools.partial(plain_linalg.lu, unroll=unroll)
    assert_close(*both(plain, lax.linalg.lu, [each.astype(dtype) for each in cases]))


@pytest.mark.parametrize("unroll", [8, 1])
def test_lu_of_a_matrix_that_is_not_finite(unroll):
    a = random("float32", 4, 4)
    cases = [changed(a, index, value) for value in (np.inf, -np.inf, np.nan) for index in np.ndindex(4, 4)]
    assert_spoilt_alike(*both(functools.partial(plain_linalg.lu, unroll=unroll), lax.linalg.lu, cases))


def test_pivots_become_a_permutation():
    pivots = np.random.default_rng(0).integers(0, 7, (50, 5), np.int32)
    forms = plain_linalg.lu_pivots_to_permutation, lax.linalg.lu_pivots_to_permutation
    assert_close(*both(*(functools.partial(form, permutation_size=7) for form in forms), pivots))


@pytest.mark.parametrize(("dtype", "unroll"), FORMS[::2])
def test_triangular_solve_reads_only_its_triangle(dtype, unroll):
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    options = [dict(zip(names, flags, strict=True)) for flags in itertools.product([False, True], repeat=4)]

    def solve(form, a, b):
        results = []
        for index, each in enumerate(options):
            is_read = np.tri(4, k=-each["unit_diagonal"], dtype=bool)
            garbled = jnp.where(is_read if each["lower"] else is_read.T, a, np.nan)
            results.append(form(garbled, b if each["left_side"] else b.T, conjugate_a=index % 3 == 0, **each))
        return results

    a, b = random(dtype, 4, 4) + 3 * np.eye(4, dtype=dtype), random(dtype, 4, 2, seed=1)
    matrices = [a, changed(a, (1, 1), 0), changed(a, (2, 2), np.nan), changed(a, (2, 1), np.nan), a, a]
    sides = [b, b, b, b, changed(b, (1, 0), np.inf), changed(b, (2, 1), np.nan)]
    forms = functools.partial(plain_linalg.triangular_solve, unroll=unroll), lax.linalg.triangular_solve
    got, want = both(*(functools.partial(solve, form) for form in forms), matrices, sides)
    for ours, theirs in zip(got, want, strict=True):
        assert np.isfinite(ours[0]).all()
        assert_close(ours[:1], theirs[:1])
        assert_spoilt_alike(ours, theirs)


@pytest.mark.parametrize(("dtype", "shape"), list(zip(DTYPES, [(7, 3), (3, 3), (2, 4), (5, 2)], strict=True)), ids=str)
def test_qr(dtype, shape):
    a = random(dtype, *shape)
    cases = [a, -a, a * 1e25, a * 1e-25, 0 * a, np.triu(a), changed(a, np.s_[:, 0], 0), changed(a, (0, 0), 0)]
    (got, got_taus), (want, taus) = both(functools.partial(plain_linalg.geqrf, unroll=2), geqrf_p.bind, cases)
    assert_close((np.triu(got), np.tril(got, -1), got_taus), (np.triu(want), np.tril(want, -1), taus))

    def apply(forms, a, taus, c, **options):
        sides = itertools.product([False, True], repeat=2)
        products = [
            forms.ormqr(a, taus, c if left else c.T, left=left, transpose=flag, **options) for left, flag in sides
        ]
        return products, forms.householder_product(a[:, : len(a)], taus, **options)

    sides = random(dtype, len(cases), len(a), 2, seed=1)
    assert_close(
        *both(functools.partial(apply, plain_linalg, unroll=2), functools.partial(apply, lax.linalg), want, taus, sides)
    )


def compare_in_a_loop(fn, *args):
    """Return the text of the ordinary lowering, and its results beside jax.jit's."""
    stacks = [np.stack([each, each]) for each in args]
    jitted = jax.jit(lambda *stacks: lax.map(lambda each: fn(*each), stacks))
    with jax.default_matmul_precision("highest"):
        lowered = small_linalg.lower(jitted.trace(*stacks))
        return lowered.as_text(), lowered.compile()(*stacks), jitted(*stacks)


@pytest.mark.parametrize(
    ("spec", "lhs", "rhs", "dtype"),
    [
        ("ij,jk->ik", (3, 32), (32, 2), "float32"),
        ("ji,kj->ik", (33, 3), (2, 33), "float64"),
        ("ij,jk->ik", (3, 130), (130, 2), "complex64"),
        ("ij,jk->ik", (16, 64), (64, 24), "float32"),
        ("ij,jk->ik", (40, 35), (35, 30), "complex64"),
        ("ij,jk->ik", (40, 35), (35, 30), "int32"),
        ("ij,j->i", (3, 4), (4,), "complex128"),
        ("iajbk,kblja->bail", (2, 3, 4, 5, 6), (6, 5, 7, 4, 3), "float32"),
        ("ij,jk->ik", (3, 4), (4, 2), "int32"),
    ],
)
def test_products(spec, lhs, rhs, dtype):
    args = ((1e5 * random(np.result_type(dtype, "f4"), *shape)).astype(dtype) for shape in (lhs, rhs))
    text, got, want = compare_in_a_loop(functools.partial(jnp.einsum, spec), *args)
    assert "stablehlo.dot_general" not in text
    assert_close(got, want)


@pytest.mark.parametrize(
    ("lhs", "rhs", "result"),
    [
        ("bfloat16", "bfloat16", None),
        ("float16", "float16", "float32"),
        ("float32", "float32", "float64"),
        ("int32", "int32", "int64"),
        ("int32", "float32", "float32"),
        ("float32", "complex64", "complex64"),
    ],
)
def test_a_product_is_summed_in_at_least_32_bits_and_in_the_type_of_its_result(lhs, rhs, result):
    # In the operands' type, the sum would lose its small terms or overflow.
    large = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**12, "int32": 2**20}[lhs]
    large = 2**4 if lhs != rhs or result is None else large
    row = np.array([large, *[1] * 300, large])
    a, b = jnp.array([row, row], lhs), jnp.array([row, row], rhs).T
    text, got, want = compare_in_a_loop(functools.partial(lax.dot, preferred_element_type=result), a, b)
    assert "stablehlo.dot_general" not in text and got.dtype == want.dtype
    np.testing.assert_array_equal(got, np.full((2, 2, 2), row @ row).astype(got.dtype))


@pytest.mark.parametrize(
    ("dtype", "result"), [("float32", "int32"), ("bfloat16", "uint32"), ("float64", "int64"), ("complex64", "float64")]
)
def test_a_product_loses_fractions_and_imaginary_parts_only_after_its_sum(dtype, result):
    def product(a):
        return lax.dot(a.astype(dtype), a.astype(dtype), preferred_element_type=result)

    # XLA cannot compile the complex one for a GPU.
    value, expected = (1.5 + 0.5j, 8) if dtype == "complex64" else (1.5, 9)
    np.testing.assert_array_equal(jb.wrap(product, device="cpu")(np.full((4, 4), value)), np.full((4, 4), expected))


@pytest.mark.parametrize(
    ("dtype", "precision"), [("int8", None), ("bool", None), ("float32", lax.DotAlgorithmPreset.F32_F32_F32)], ids=str
)
def test_narrow_products_and_explicit_algorithms_are_left_alone(dtype, precision):
    a = np.ones((2, 3, 3), dtype)
    traced = jax.jit(lambda a: lax.map(lambda a: lax.dot(a, a, precision=precision), a)).trace(a)
    assert "stablehlo.dot_general" in small_linalg.lower(traced).as_text()


def solves(a, b):
    factor = jnp.linalg.cholesky(a @ a.conj().mT + jnp.eye(a.shape[-1], dtype=a.dtype))
    return jnp.linalg.solve(a, b), jax.scipy.linalg.cho_solve((factor, True), b), jnp.linalg.slogdet(a)[1]


@pytest.mark.parametrize(("dtype", "shape"), [("float32", (2, 1, 3, 3)), ("complex128", (2, 2)), ("float64", (1, 1))])
def test_batches_and_gradients(dtype, shape):
    def loss(a, b):
        return sum((abs(each) ** 2).sum() for each in solves(a, b))

    a, b = random(dtype, *shape) + 2 * np.eye(shape[-1], dtype=dtype)[::-1], random(dtype, *shape[:-1], 2, seed=1)
    text, got, want = compare_in_a_loop(jax.value_and_grad(loss, (0, 1)), a, b)
    assert "custom_call" not in text and "stablehlo.triangular_solve" not in text
    assert_close(got, want)


@pytest.mark.parametrize(("a", "b"), [((0, 0), (0, 2)), ((0, 2, 2), (0, 2, 1)), ((2, 2), (2, 0))], ids=str)
def test_empty_matrices(a, b):
    assert_close(*compare_in_a_loop(solves, random("float32", *a), random("float32", *b))[1:])


def test_the_strictest_settings_of_jax_are_met():
    def fn(a):
        return (
            lax.linalg.lu(a),
            lax.linalg.cholesky(a @ a),
            lax.linalg.triangular_solve(a, a),
            plain_linalg.geqrf(a, unroll=2),
        )

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(*compare_in_a_loop(fn, positive(random("complex64", 3, 3)))[1:])
