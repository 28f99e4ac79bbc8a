"""An array that a function closes over is read once for each signature, at that signature's precision."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from libraries import NumPy, floats

import jaxbridge as jb

check = NumPy().check
USES = {
    "operand": lambda a, x: x * a,
    "converted": lambda a, x: x * jnp.asarray(a),
    "cast": lambda a, x: x * jnp.array(a, x.dtype),
    "argument": lambda a, x: jax.jit(jnp.multiply)(x, a),
    "in a loop": lambda a, x: jax.lax.fori_loop(0, 1, lambda i, y: y * a, x),
}
MODES = {"compiled": contextlib.nullcontext, "disable_jit": jax.disable_jit, "debug_nans": jax.debug_nans}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("order", [("f4", "f8", "f4"), ("f8", "f4", "f8")], ids=["narrow first", "wide first"])
def test_each_signature_has_its_own_precision(use, order):
    a = np.full(2, 0.1)
    f = jb.wrap(lambda x: USES[use](a, x))
    for mode in MODES.values():
        for dtype in order:
            with mode():
                check(f(np.ones(2, dtype)), a.astype(dtype))


def test_plain_jax_neither_affects_a_call_nor_is_affected():
    a, b = np.full(2, 0.1), np.full(2, 0.1)
    times_a, times_b = jax.jit(lambda x: x * a), jax.jit(lambda x: x * b)
    f, g = jb.wrap(times_a), jb.wrap(times_b)
    check(f(np.ones(2)), a)
    assert jnp.asarray(a).dtype == times_a(floats(1, 1)).dtype == np.float32
    times_b(floats(1, 1))
    check(g(np.ones(2)), b)


def test_an_integer_table_after_a_32_bit_call():
    table = np.array([2**40, 1])
    f = jb.wrap(lambda i: jnp.asarray(table)[i])
    with pytest.raises(jb.BridgeError, match="1099511627776 would be cut"):
        f(np.array([1], np.int32))
    check(f(np.array([0])), table[:1])


BIG = np.array([1, 2**40 + 5])
INTEGER_USES = {
    "asarray": lambda i: jnp.asarray(BIG)[i],
    "array": lambda i: jnp.array(BIG, ndmin=1)[i],
    "list": lambda i: jnp.array([BIG])[0, i],
    "take": lambda i: jnp.take(BIG, i),
    "operand": lambda i: (BIG * i)[1:],
    "scalar": lambda i: i * BIG[1],
    "full": lambda i: jnp.full(1, 2**40 + 5) * i,
    "device_put": lambda i: jax.device_put(BIG)[i],
    "concatenate": lambda i: jnp.concatenate([BIG, i])[i],
    "result": lambda i: BIG[1:],
    "scan": lambda i: jax.lax.scan(lambda c, x: (c, x), i, BIG)[1][1:],
    "seed": lambda i: jax.random.key_data(jax.random.key(2**40 + 5))[1:].astype(int),
}


@pytest.mark.parametrize("use", INTEGER_USES)
def test_an_integer_constant_is_cut_only_on_request(use):
    fn, index = INTEGER_USES[use], np.ones(1, np.int32)
    for mode in MODES.values():
        with mode():
            check(jb.wrap(fn, x64=False)(index), np.array([5], np.int32))
            with pytest.raises(jb.BridgeError, match=r"constant 1099511627781 would be cut.*x64=False.*x64=True"):
                jb.wrap(fn)(index)


def test_integer_constants_that_lose_nothing_are_taken():
    def fn(x):
        return x + jnp.asarray(BIG, jnp.float32) + jnp.asarray(BIG % 7), jax.random.key_data(jax.random.key(2**32 - 1))

    jax.tree.map(check, jb.wrap(fn)(floats(0, 0)), (floats(2, 2**40), np.array([0, 2**32 - 1], np.uint32)))


def test_scipys_probe_does_not_narrow_an_operator():
    linalg, a = pytest.importorskip("scipy.sparse.linalg"), np.eye(2) * 0.1
    check(linalg.LinearOperator((2, 2), matvec=jb.wrap(lambda v: a @ v)) @ np.ones(2), np.full(2, 0.1))


@pytest.mark.parametrize(("size", "dtype"), [(2, "f4"), (1 << 19, "f4"), (1 << 19, "f8")])
def test_an_array_that_the_function_refills_is_read_at_each_use(size, dtype):
    def fn(x):
        scratch = np.empty(size, dtype)
        for value in (1, 2, 3):
            scratch[:] = value
            x = x + scratch
        return x

    check(jb.wrap(fn)(np.zeros(size, "f4")), np.full(size, 6, "f4"))


def test_views_of_one_array_are_told_apart():
    a = np.arange(4.0).reshape(2, 2)
    views = [a, a.T, a[::-1], np.broadcast_to(a[0], (2, 2)), a.view(np.int64) * 0, a[0, 0, ...], a[:0].sum(0)]
    jax.tree.map(check, jb.wrap(lambda x: [x + view for view in views])(a), [a + view for view in views])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("use", [*USES.values(), lambda a, x: jax.nn.relu(x * a)], ids=[*USES, "a rule of JAX's"])
@pytest.mark.parametrize(("shape", "dtype"), [((1,), "f4"), ((), "f8")])
@pytest.mark.parametrize("has_default", [False, True], ids=["", "default device set"])
def test_a_value_and_its_gradient_come_from_one_trace(mode, use, shape, dtype, has_default):
    torch, w = pytest.importorskip("torch"), np.ones(shape, dtype)
    jitted = jax.jit(lambda x: use(w, x))
    f = jb.wrap(jitted)
    with MODES[mode](), jax.default_device(jax.devices("cpu")[0]) if has_default else contextlib.nullcontext():
        jitted(floats(1)), f(torch.ones(1))
        for value in (2, 3):
            w.fill(value)
            y = f(x := torch.ones(1, requires_grad=True))
            w.fill(value + 5)
            y.backward()
            assert y.item() == x.grad.item()
