"""A custom derivative rule is traced later than its function. The derivative still fits the value, or it raises."""

import contextlib
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from tensors import needs_torch, torch

import jaxbridge as jb

pytestmark = needs_torch
MODES = {"compiled": contextlib.nullcontext, "disable_jit": jax.disable_jit, "debug_nans": jax.debug_nans}
CHANGED = "closes over has changed.*as an argument"


class State(types.SimpleNamespace):
    def __init__(self):
        super().__init__(array=np.empty(1, "f4"), table=np.ones(1 << 12, "f4"))
        self.set(2)

    def set(self, value):
        self.array[0] = self.table[2000] = self.number = value
        self.jax_array, self.key = jnp.full(1, value, "f4"), jax.random.key(value)


READS = {
    "array": lambda s, x: x * s.array,
    "computed by NumPy": lambda s, x: x * (s.array + 0),
    "large array": lambda s, x: (x * s.table)[2000:2001],
    "number": lambda s, x: x * s.number,
    "JAX array": lambda s, x: x * s.jax_array,
    "key": lambda s, x: x * jax.random.key_data(s.key)[1],
    "branch": lambda s, x: x + x if s.number == 2 else x * 7,
    "index": lambda s, x: (x * jnp.arange(9))[s.number : s.number + 1],
    "in a loop": lambda s, x: jax.lax.fori_loop(0, 1, lambda i, y: y * s.array, x),
    "in a wrapped function": lambda s, x: jb.wrap(lambda x: x * s.number, x64=False)(x),
}


def with_vjp(linear):
    fn = jax.custom_vjp(lambda x: linear(x))
    fn.defvjp(lambda x: (fn(x), None), lambda _, g: (linear(g),))
    return fn


def with_jvp(linear):
    fn = jax.custom_jvp(lambda x: linear(x))
    fn.defjvps(lambda t, y, x: linear(t))
    return fn


def with_transpose(linear):
    return lambda x: jax.custom_derivatives.linear_call(lambda _, x: linear(x), lambda _, g: linear(g), (), x)


def one():
    return torch.ones(1, requires_grad=True)


def value_and_gradient(f):
    y = f(x := one())
    return y.item(), torch.autograd.grad(y, x)[0].item()


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("rule", [with_vjp, with_jvp, with_transpose])
def test_a_change_before_the_first_backward_pass_raises(read, rule):
    state = State()
    f = jb.wrap(rule(lambda x: READS[read](state, x)))
    y = f(x := one())
    state.set(7)
    with pytest.raises(jb.BridgeError, match=CHANGED):
        y.backward(retain_graph=True)
    state.set(2)
    y.backward()
    assert y.item() == x.grad.item() == 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("residuals", ["recompute", "save"])
def test_no_order_of_calls_and_changes_gives_a_wrong_gradient(mode, residuals):
    state, outcomes = State(), []
    f = jb.wrap(with_vjp(lambda x: x * state.number), residuals=residuals)
    with MODES[mode]():
        f(torch.ones(1))
        for at_call, *at_backward in [(3, 3), (2, 4), (2, 2, 5), (6, 6)]:
            state.set(at_call)
            with contextlib.suppress(jb.BridgeError):
                y = f(x := one())
                for value in at_backward:
                    state.set(value)
                    outcomes.append((y.item(), torch.autograd.grad(y, x, retain_graph=True)[0].item()))
    assert len(outcomes) >= 3
    assert all(value == gradient for value, gradient in outcomes)


@pytest.mark.parametrize("define", ["defjvp", "defjvps"])
@pytest.mark.parametrize("name", ["kron", "relu"])
def test_a_rule_that_is_given_to_one_of_jaxs_functions_is_the_users(define, name):
    w = np.full(1, 2, "f4")
    fn = jax.custom_jvp(functools.partial(jnp.kron, w) if name == "kron" else jax.nn.relu)
    if define == "defjvp":
        fn.defjvp(lambda primals, tangents: (fn(*primals), tangents[0] * w))
    else:
        fn.defjvps(lambda t, y, x: t * w)
    y = jb.wrap(lambda x: fn(x) * w)(one())
    w.fill(7)
    with pytest.raises(jb.BridgeError, match=CHANGED):
        y.backward()


def test_the_remedy_works():
    state = State()
    f = jb.wrap(with_vjp(lambda x: x * state.number))
    f(torch.ones(1))
    state.set(7)
    with pytest.raises(jb.BridgeError, match="clear_caches"):
        value_and_gradient(f)
    jax.clear_caches()
    assert value_and_gradient(f) == (7, 7)


def test_a_later_kind_of_derivative_is_checked_too():
    state = State()
    scale = with_jvp(lambda x: x * state.number)
    f = jb.wrap(lambda x: scale(x) ** 2)
    (gradient,) = torch.autograd.grad(f(x := one()), x, create_graph=True)
    state.set(7)
    assert value_and_gradient(f) == (4, 8)
    with pytest.raises(jb.BridgeError, match=CHANGED):
        gradient.backward()
    with pytest.raises(jb.BridgeError, match=CHANGED):
        torch.func.jvp(f, (torch.ones(1),), (torch.ones(1),))


def test_a_function_that_no_longer_traces_raises_with_its_cause():
    state = State()
    y = jb.wrap(with_vjp(lambda x: x * state.number))(one())
    del state.number
    with pytest.raises(jb.BridgeError, match=CHANGED) as raised:
        y.backward()
    assert isinstance(raised.value.__cause__, AttributeError)


def test_a_rule_that_jax_keeps_in_a_primitive():
    state = State()

    def fn(x):
        with jax._src.config.custom_vjp3(True):
            return with_vjp(lambda x: x * state.number)(x)

    assert value_and_gradient(jb.wrap(lambda x: fn(x))) == (2, 2)
    y = jb.wrap(fn)(one())
    state.set(7)
    with pytest.raises(jb.BridgeError, match=CHANGED):
        y.backward()


def test_a_rule_may_refill_an_array_that_the_function_uses():
    scratch = np.empty(1, "f4")

    def times(value, x):
        scratch[:] = value
        return x * scratch

    fn = jax.custom_vjp(lambda x: times(2, x * x))
    fn.defvjp(lambda x: (fn(x), x), lambda x, g: (times(4, g * x),))
    assert value_and_gradient(jb.wrap(fn)) == (2, 4)


def test_callbacks_checks_and_nans_do_not_count_as_changes():
    eqx = pytest.importorskip("equinox")
    triple = with_vjp(lambda x: jb.callback(lambda x: 3 * x, lambda x: x, library="numpy")(x))

    def fn(x):
        x = jax.pure_callback(np.abs, x, jax.lax.stop_gradient(x)) * eqx.error_if(x, x < 0, "negative")
        return jnp.where(x > 0, triple(x), np.nan)

    assert value_and_gradient(jb.wrap(fn)) == (3, 3)


def test_a_number_that_is_new_in_every_trace_neither_counts_nor_hides_a_change():
    state = State()
    scale = with_vjp(lambda x: x * state.number)

    def fn(x):
        return scale(checkify.checkify(lambda x: 1 / x, checkify.div_checks)(x)[1])

    assert value_and_gradient(jb.wrap(lambda x: fn(x))) == (2, -2)
    y = jb.wrap(fn)(one())
    state.set(7)
    with pytest.raises(jb.BridgeError, match=CHANGED):
        y.backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_tensors_and_torch_callbacks_do_not_count_as_changes_under_compile(dynamic):
    table, double = torch.full((1,), 3.0), jb.callback(lambda x: 2 * x, library="torch")
    scale = with_jvp(lambda x: x * jb.asarray(table, to="jax"))
    f = jb.wrap(lambda x: double(scale(x)))
    assert value_and_gradient(torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=dynamic)) == (6, 6)
    assert torch.func.grad(lambda x: f(x).sum())(torch.ones(2)).tolist() == [6, 6]


def test_a_solver_with_rules_of_its_own_does_not_count_as_changed():
    diffrax = pytest.importorskip("diffrax")

    def solve(y):
        term, controller = diffrax.ODETerm(lambda t, y, _: -y), diffrax.PIDController(1e-5, 1e-5)
        return diffrax.diffeqsolve(term, diffrax.Kvaerno3(), 0, 1, 0.1, y, stepsize_controller=controller).ys[0]

    assert value_and_gradient(jb.wrap(solve)) == pytest.approx((np.exp(-1), np.exp(-1)), rel=1e-3)


def test_a_function_without_rules_of_its_own_is_traced_once():
    traces = []

    def fn(x):
        traces.append(None)
        return jax.nn.relu(x) + jax.vmap(jax.nn.relu6)(x) + jnp.searchsorted(x, 0.0) + 0 * jax.nn.softplus(x)

    assert value_and_gradient(jb.wrap(fn)) == (2, 2)
    assert len(traces) == 1
