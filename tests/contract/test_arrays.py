"""Promises 2, 5 and 7: any ordinary array goes in unchanged, and results are the caller's own."""

import gc

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from libraries import aligned, floats

import jaxbridge as jb

X = floats(1, 2, 3)
MATRIX = np.arange(24, dtype=np.float32).reshape(4, 6)
NUMPY_DTYPES = [np.dtype(code) for code in "?bBhHiIlLqQefdFD"]
SMALL_DTYPES = [
    np.dtype(getattr(ml_dtypes, name))
    for name in (
        *("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3", "float8_e3m4", "float8_e8m0fnu"),
        *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz", "float4_e2m1fn", "int4", "uint4"),
    )
]

identity = jb.wrap(lambda x: x)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES + SMALL_DTYPES, ids=lambda d: d.char if d.isbuiltin == 1 else d.name)
def test_every_dtype(lib, dtype):
    values = np.array([[1, 2, 4], [2, 4, 1]]).astype(dtype)
    if dtype.kind == "c":
        values = values + np.array(1j, dtype)
    f = jb.wrap(lambda x: x.T)
    if lib.has(dtype):
        # A second call takes a shorter path.
        for _ in range(2):
            lib.check(f(lib.array(values)), values.T)
        lib.check(f(lib.view(lib.array(values), np.s_[::-1, ::2])), values[::-1, ::2].T)
    elif lib.name == "cupy":
        with pytest.raises(jb.BridgeError, match=f"result 0: cupy has no dtype {dtype}"):
            jb.wrap(lambda x: x.astype(dtype))(lib.array(X))
    else:
        lib.check(
            jb.wrap(lambda x, like: x.T.astype(np.float32), to=lib.name)(values, X),
            values.T.astype(np.float32),
        )


@pytest.mark.parametrize(
    "name", [name for name in ("int2", "float6_e2m3fn", "float6_e3m2fn", "float8_e5m3fnu") if hasattr(ml_dtypes, name)]
)
def test_dtypes_that_only_some_releases_of_jax_compute_with(name):
    wide = np.array([0, 1, 1, 0, 1], np.float32)
    narrow = wide.astype(getattr(ml_dtypes, name))
    # JAX 0.11.2 casts to float6, but not from it.
    for values, expected in (wide, narrow), (narrow, wide):

        def cast(x, dtype=expected.dtype):
            return x.astype(dtype)

        try:
            jax.jit(cast)(values).block_until_ready()
        except (TypeError, RuntimeError):
            with pytest.raises((TypeError, RuntimeError)):
                jb.wrap(cast)(values)
        else:
            np.testing.assert_array_equal(jb.wrap(cast)(values), expected, strict=True)


@st.composite
def views(draw):
    """Values in a flat block, and a recipe for an arbitrary view of them."""
    dtype = draw(st.sampled_from([np.dtype(code) for code in "?bHilefdF"]))
    shape = draw(st.lists(st.integers(0, 4), max_size=5).map(tuple))
    offset = draw(st.sampled_from([0, 0, 1, 2, 3, 4, 16]))
    raw = np.random.default_rng(draw(st.integers(0, 9))).integers(0, 100, offset + int(np.prod(shape)))
    index = (
        *(slice(draw(st.sampled_from([None, 1])), None, draw(st.sampled_from([1, 1, -1, 2, -2]))) for _ in shape),
        ...,
    )
    axes = draw(st.permutations(range(len(shape))))
    repeats = draw(st.sampled_from([(), (), (2,)]))

    def recipe(xp, block):
        view = block[offset:].reshape(shape)[index].transpose(axes)
        return xp.broadcast_to(view, repeats + view.shape) if repeats else view

    return (raw % 2 if dtype.kind == "b" else raw).astype(dtype), recipe


@given(views())
def test_any_view(numpy_like, case):
    values, recipe = case
    block, expected = numpy_like.array(values), recipe(np, values)
    numpy_like.check(identity(recipe(numpy_like.xp, block)), expected)
    numpy_like.check(block, values)


@given(views(), st.sampled_from(["numpy", "jax"]), st.sampled_from([None, True]))
def test_any_view_through_asarray(shared, case, to, copy):
    values, recipe = case
    result, expected = (
        np.asarray(jb.asarray(recipe(shared.xp, shared.array(values)), to=to, copy=copy)),
        recipe(np, values),
    )
    np.testing.assert_array_equal(result, expected, strict=True)


AWKWARD = {
    "column": lambda xp, m: m[:, 0],
    "reversed": lambda xp, m: m[::-1],
    "every other": lambda xp, m: m[:, ::2],
    "broadcast": lambda xp, m: xp.broadcast_to(m[0], (3, 6)),
    "transposed": lambda xp, m: m.T,
    "misaligned": lambda xp, m: m.ravel()[1:],
}


@pytest.mark.parametrize("view", AWKWARD)
def test_an_awkward_view_is_copied_once_on_its_device(shared, counted, view):
    x, expected = AWKWARD[view](shared.xp, shared.array(MATRIX)), AWKWARD[view](np, MATRIX)
    shared.check(jb.wrap(lambda x: x * 2)(x), expected * 2)
    assert (counted("copied_bytes"), counted("staged_bytes")) == (expected.nbytes, 0)
    with pytest.raises(BufferError, match=r"argument x: it must be copied because .*copy=False"):
        jb.wrap(lambda x: x * 2, copy=False)(x)


@pytest.mark.parametrize("size", [3, 1 << 20])
def test_an_aligned_array_is_shared(shared, counted, size):
    values = np.arange(size, dtype=np.float32)
    f, x = jb.wrap(lambda x: x + 1, copy=False), shared.array(values)
    shared.check(f(x), values + 1)
    x += 1
    shared.check(f(x), values + 2)
    assert (counted("copied_bytes"), counted("staged_bytes")) == (0, 0) and counted("views_created") <= 1


def test_copy_true_copies(shared, counted):
    shared.check(jb.wrap(lambda x: x + 1, copy=True)(shared.array(X)), X + 1)
    assert counted("copied_bytes") == X.nbytes


@pytest.mark.parametrize("size", [3, 1 << 18])
@pytest.mark.parametrize("offset", [1, 4, 16, 32])
def test_misaligned_host_memory(size, offset):
    values = np.arange(size, dtype=np.float32)
    np.testing.assert_array_equal(identity(aligned(values, offset)), values)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3b11fnuz])
def test_cupy_as_a_container_for_float8(cp, dtype):
    raw = cp.asarray(X.astype(dtype).view(np.uint8))
    x = cp.ndarray((2,), dtype, raw.data, (2,))
    assert jb.wrap(lambda x: x.astype(np.float32))(x).tolist() == [1, 3]


def test_field_of_a_record_array():
    records = np.array([(1, 1.5), (2, 2.5)], "u1,f4")
    assert identity(records["f1"]).tolist() == [1.5, 2.5]


def test_one_address_under_several_types(shared):
    x = shared.array(MATRIX)
    for view in (
        lambda m: m,
        lambda m: m.reshape(6, 4),
        lambda m: m.view(np.int32),
        lambda m: m[0],
        lambda m: m,
    ):
        shared.check(identity(view(x)), view(MATRIX))


@pytest.mark.parametrize("compiled", [False, True])
def test_layouts_and_libraries_share_one_compilation(shared, counted, compiled):
    fn = jax.jit(lambda m: m[0] * 2)
    f = jb.wrap(fn.lower(MATRIX).compile() if compiled else fn)
    fortran = shared.array(MATRIX.T).T
    inputs = [shared.array(MATRIX), fortran, jnp.asarray(MATRIX), jax.device_put(MATRIX, jnp.zeros(1).device)]
    # JAX keeps the layout of what it imports.
    inputs.append(jax.dlpack.from_dlpack(fortran))
    for x in inputs * 2:
        assert f(x).tolist() == (MATRIX[0] * 2).tolist()
    assert [f.explain(x).arguments[0].mode for x in inputs] == ["shared", "copied", "shared", "shared", "copied"]
    assert counted("compiles") == (0 if compiled else 1)


def test_jax_arrays_are_still_checked_once_calls_have_become_routine(shared):
    f = jb.wrap(lambda m, row: m - row)
    plain, fortran = (jax.dlpack.from_dlpack(x) for x in (shared.array(MATRIX), shared.array(MATRIX.T).T))
    row = plain[0]
    for x in (fortran, plain, plain, plain, fortran, plain):
        assert f(x, row).tolist() == (MATRIX - MATRIX[0]).tolist()
    for index in range(2):
        args = [plain + 0, row + 0]
        args[index].delete()
        with pytest.raises(jb.BridgeError, match=f"{['m', 'row'][index]}.*deleted"):
            f(*args)


def test_a_function_with_its_own_layouts(shared, default_device):
    from jax.experimental.layout import Format, Layout

    columns = Format(Layout((1, 0)), jax.sharding.make_single_device_sharding(default_device))
    f = jb.wrap(jax.jit(lambda m: m * 2, in_shardings=columns, out_shardings=columns))
    for _ in range(2):
        shared.check(f(shared.array(MATRIX)), MATRIX * 2)


def test_read_only_input():
    x = aligned(X)
    x.flags.writeable = False
    assert jb.wrap(lambda x: x + 1, copy=False)(x).tolist() == [2, 3, 4]
    assert identity(np.asarray(jnp.asarray(X))).tolist() == [1, 2, 3]


def test_a_result_is_the_next_input(lib):
    f, x = jb.wrap(lambda x: x + 1), lib.array(X)
    for _ in range(300):
        x = f(x)
    lib.check(x, X + 300)


@pytest.mark.parametrize("code", ["i2", "i4", "i8", "u4", "f2", "f4", "f8", "c8"])
def test_byte_order(code):
    native = np.array([1, 2], code)
    for x in (native, aligned(native.astype(native.dtype.newbyteorder()))):
        np.testing.assert_array_equal(identity(x), native, strict=True)
        np.testing.assert_array_equal(jb.asarray(x, to="jax"), native)


def test_plain_subclasses(tmp_path):
    mapped = np.memmap(tmp_path / "x", np.float32, "w+", shape=3)
    mapped[:] = X
    assert type(identity(mapped)) is np.ndarray
    assert identity(mapped).tolist() == [1, 2, 3]


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0, 2), (1, 1), (1,) * 9])
def test_degenerate_shapes(lib, shape):
    values = np.full(shape, 3, np.float32)
    f = jb.wrap(lambda x: x * 2, copy=None if values.size else False)
    for _ in range(2):
        lib.check(f(lib.array(values)), values * 2)


@pytest.mark.parametrize("scalar", [np.float32(3), np.float64(1e300), np.int64(2**40), np.True_, ml_dtypes.bfloat16(3)])
def test_numpy_scalars(scalar):
    np.testing.assert_array_equal(jb.wrap(lambda x: x, copy=False)(scalar), np.asarray(scalar), strict=True)


def test_results_are_fresh_and_writable(mutable):
    constant = jnp.asarray(X)
    f, x = jb.wrap(lambda x: (x, x, x.reshape(1, 3), constant, constant)), mutable.array(X)
    for _ in range(3):
        results = f(x)
        for step, result in enumerate(results, 1):
            result += step
        for step, result in enumerate(results, 1):
            mutable.check(result.ravel(), X + step)
    mutable.check(x, X)
    assert constant.tolist() == [1, 2, 3]


def test_a_result_does_not_alias_a_jax_input(mutable):
    x = jnp.asarray(X)
    y = jb.wrap(lambda x: x, to=mutable.name)(x)
    y += 1
    assert np.array(x).tolist() == [1, 2, 3]


def test_results_outlive_the_function_and_later_calls(lib):
    f = jb.wrap(lambda x: x + 1)
    results = [f(lib.array(X + i)) for i in range(20)]
    del f
    gc.collect()
    for i in range(20):
        jnp.full(3, np.nan).block_until_ready()
        lib.check(results[i], X + i + 1)


def test_a_jax_result_has_the_value_at_the_time_of_the_call(mutable):
    f = jb.wrap(lambda x, m: (x, (m @ m @ m).sum() * 0 + x), to="jax")
    slow = jnp.zeros((256, 256))
    for _ in range(20):
        x = mutable.array(np.ones(1 << 16, np.float32))
        results = f(x, slow)
        x[:] = -1
        assert [np.asarray(y).min() for y in results] == [1, 1]
