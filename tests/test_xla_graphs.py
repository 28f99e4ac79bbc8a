"""XLA's own CUDA graphs cannot follow a copied argument from one allocator to another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from programs import DEVICE_CONTROL_FLOW, PROGRAMS, Program

import jaxbridge as jb
from jaxbridge import _failures, _xla_graphs

pytestmark = pytest.mark.route("dispatch")

VECTOR, MATRIX = (4096,), (64, 64)


def chain(x):
    """Enough kernels for a graph."""
    for _ in range(6):
        x = lax.optimization_barrier(x + 1)
    return x


def loop(x):
    return lax.while_loop(lambda at: at[0] < x[0] + 3, lambda at: (at[0] + 1, chain(at[1])), (0.0, x))


COPYING = {
    "returned": Program(lambda x: (x, chain(x)), [VECTOR]),
    "reshaped": Program(lambda x: (x.reshape(4, -1), chain(x)), [VECTOR]),
    "sliced": Program(lambda x: (x[8:16], chain(x)), [MATRIX]),
    "updated": Program(lambda x, y: (x.at[3].set(y), chain(x)), [MATRIX, (64,)]),
    "updated in place": Program(lambda x, y: (x.at[3].set(y), chain(y)), [MATRIX, (64,)], donated=(0,)),
    "swapped in place": Program(lambda x, y: (y, x, chain(x)), [VECTOR] * 2, donated=(0, 1)),
    "scattered": Program(lambda x, at: (x.at[at].max(1), chain(x)), [VECTOR, ((64,), np.int32)]),
    "sorted": Program(lambda x, y: (lax.sort((x, y), num_keys=2), chain(x)), [(512,)] * 2),
    "scanned": Program(
        lambda x: lax.scan(lambda c, row: (chain(c + lax.optimization_barrier(row)), row), x[0], x), [MATRIX]
    ),
}
OTHERS = {
    "looped": Program(loop, [VECTOR]),
    "branched": Program(lambda x: lax.cond(x[0] > 0, lambda: (x, chain(x)), lambda: (chain(x), x)), [VECTOR]),
}
RETURNED = COPYING["returned"]


def module(*lines, header="HloModule m", before=""):
    body = "\n".join(f"  %v{index} = {line}" for index, line in enumerate(["f32[8]{0} parameter(0)", *lines]))
    return f"{header}\n\n{before}\nENTRY %main (x: f32[8]) -> f32[8] {{\n{body}\n}}\n"


def computation(name, *lines):
    return f"%{name} (p: f32[8]) -> f32[8] {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def fused(name, root):
    return computation(
        name, "%p = f32[8]{0} parameter(0)", "%n = f32[8]{0} negate(%p)", f"ROOT %r = f32[8]{{0}} {root}"
    )


FUSIONS = fused("negated", "slice(%n)") + fused("sliced", "slice(%p)") + fused("put", "dynamic-update-slice(%n, %p)")
KERNEL, COPY = "f32[8]{0} fusion(%v0), kind=kLoop, calls=%negated", "f32[8]{0} copy(%v0)"


def unsafe(*lines, options=None, before="", **more):
    return _xla_graphs.are_unsafe(module(*lines, before=FUSIONS + before, **more), options or {})


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (KERNEL, False),
        (COPY, True),
        ("f32[8]{0} copy(%v1)", False),
        ("f32[8]{0} fusion(%v0), kind=kLoop, calls=%sliced", True),
        ("f32[8]{0} fusion(%v1), kind=kLoop, calls=%sliced", False),
        ("f32[8]{0} fusion-start(%v0), kind=kLoop, calls=%put", True),
        ('f32[8]{0} custom-call(%v0), custom_call_target="__cublas$gemm"', False),
        ('f32[8]{0} custom-call(%v0), custom_call_target="mine"', True),
        ("f32[8]{0} never-heard-of(%v0)", True),
        ("f32[8]{0} copy(%missing)", True),
        ("f32[8]{0} copy(v0)", True),
        ("gibberish", True),
    ],
)
def test_what_may_copy_an_argument(last, expected):
    assert unsafe(*[KERNEL] * 4, last) == expected


def test_options_and_donation(monkeypatch):
    assert not unsafe(KERNEL, KERNEL, KERNEL, COPY)
    assert unsafe(COPY, options=DEVICE_CONTROL_FLOW) and not unsafe(KERNEL, options=DEVICE_CONTROL_FLOW)
    assert not unsafe(*[COPY] * 5, options=_xla_graphs.OFF)
    assert unsafe(*[KERNEL] * 4, "f32[8]{0} copy(%v1)", header="HloModule m, input_output_alias={ {}: (0, {}) }")
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_graph_min_graph_size=1")
    assert unsafe(COPY)


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize(
    "use",
    [
        "while(%v2), condition=%idle, body=%inner",
        "conditional(%v1, %v2, %v2), true_computation=%idle, false_computation=%inner",
        "conditional(%v1, %v1, %v2), branch_computations={%idle, %inner}",
    ],
)
def test_an_argument_is_followed_into_loops_and_branches(use, index):
    lines = ["%p = (f32[8]{0}, f32[8]{0}) parameter(0)", f"%e = f32[8]{{0}} get-tuple-element(%p), index={index}"]
    inner = computation("inner", *lines, *(f"%c{at} = f32[8]{{0}} copy(%e)" for at in range(5)))
    outer = [COPY, "(f32[8]{0}, f32[8]{0}) tuple(%v1, %v0)", f"f32[8]{{0}} {use}"]
    idle = computation("idle", "%p = f32[8]{0} parameter(0)")
    assert unsafe(*outer, before=inner + idle) == (index == 1)


@pytest.fixture(autouse=True)
def trusting(monkeypatch):
    monkeypatch.setattr(_xla_graphs, "has_failed", False)


@pytest.fixture
def copying(gpu_lib):
    if gpu_lib.name == "simulated":
        gpu_lib.simulation.copies_in_graphs = True


def test_such_a_program_is_compiled_again(gpu_lib, copying, caplog):
    caplog.set_level("INFO", "jaxbridge")
    (values,), f = RETURNED.values(0), jb.wrap(RETURNED.jitted())
    gpu_lib.check(f(gpu_lib.array(values))[0], values)
    assert "is compiled again without XLA's CUDA graphs" in caplog.text
    assert f.explain(gpu_lib.array(values)).arguments[0].mode == "shared"


def test_a_compiled_says_why_its_argument_is_copied(gpu_lib, copying):
    (values,) = RETURNED.values(0)
    f = jb.wrap(RETURNED.jitted().lower(values).compile())
    gpu_lib.check(f(gpu_lib.array(values))[0], values)
    np.testing.assert_array_equal(f(values)[0], values)
    (argument,) = f.explain(gpu_lib.array(values)).arguments
    assert (argument.mode, argument.reason) == ("copied", _xla_graphs.REASON)


def test_after_a_failure_no_graph_is_trusted(gpu_lib, counted, caplog):
    caplog.set_level("INFO", "jaxbridge")
    values, jitted = np.ones(4, np.float32), jax.jit(lambda x: x + 1)
    x, f, compiled = gpu_lib.array(values), jb.wrap(jitted), jb.wrap(jitted.lower(values).compile())
    f(x), compiled(x)
    assert "compiled again" not in caplog.text
    with pytest.raises(jb.BridgeError, match="Call again"):
        _failures.should_retry("f", jax.errors.JaxRuntimeError("Failed to set memcpy D2D node params: bad"), True)
    gpu_lib.check(f(x), values + 1)
    assert counted("compiles") == 2 and "compiled again" in caplog.text
    with pytest.raises(jb.BridgeError, match="Wrap the jitted function"):
        compiled(x)


def from_each_allocator(cp, program):
    """Arguments with new values each time, and twice at each address. All are kept, as a stale graph needs."""

    def using(allocator):
        def make(values):
            with cp.cuda.using_allocator(allocator):
                return cp.asarray(values)

        return make

    def in_xlas_pool(values):
        return jb.asarray(jnp.asarray(values), to="cupy")

    makers, kept = [cp.asarray, in_xlas_pool, using(cp.cuda.malloc_managed), using(cp.cuda.malloc_async)], []
    for seed, make in enumerate([*makers, np.array, cp.asarray, jnp.asarray]):
        values = program.values(seed)
        for repeat in range(3):
            if not repeat or program.donated:
                kept.append(list(map(make, values)))
            yield kept[-1], values


def outcomes(cp, program, f):
    reference = jax.jit(program.fn, compiler_options=_xla_graphs.OFF)
    for arrays, values in from_each_allocator(cp, program):
        wanted = list(map(np.asarray, jax.tree.leaves(reference(*values))))
        try:
            got = [np.asarray(y.get() if hasattr(y, "get") else y) for y in jax.tree.leaves(f(*arrays))]
        except jb.BridgeError as error:
            yield str(error)
        else:
            yield "right" if all(map(np.array_equal, got, wanted)) else "wrong"


@pytest.mark.gpu
@pytest.mark.parametrize("name", COPYING | OTHERS)
def test_an_argument_may_change_allocator(cp, name):
    program = (COPYING | OTHERS)[name]
    assert set(outcomes(cp, program, jb.wrap(program.jitted()))) == {"right"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["returned", "swapped in place"])
def test_a_compiled_gets_copies(cp, name):
    program = COPYING[name]
    compiled = program.jitted().lower(*program.values(0)).compile()
    assert set(outcomes(cp, program, jb.wrap(compiled))) == {"right"}
    with pytest.raises(jb.BridgeError, match="inside a CUDA graph"):
        jb.wrap(compiled, copy=False)(*map(cp.asarray, program.values(0)))


@pytest.mark.gpu
def test_options_do_not_bring_the_fault_back(cp):
    program = OTHERS["looped"]
    assert set(outcomes(cp, program, jb.wrap(jax.jit(loop, compiler_options=DEVICE_CONTROL_FLOW)))) == {"right"}


@pytest.mark.gpu
def test_a_missed_copy_fails_once_and_is_never_wrong(cp, monkeypatch):
    monkeypatch.setattr(_xla_graphs._Search, "finds", lambda *args: False)
    (failure,) = [each for each in outcomes(cp, RETURNED, jb.wrap(lambda x: (x, chain(x)))) if each != "right"]
    assert "Call again" in failure


@pytest.mark.gpu
def test_without_either_safeguard_values_are_wrong(cp, monkeypatch):
    monkeypatch.setattr(_xla_graphs, "are_unsafe", lambda *args: False)
    monkeypatch.setattr(_xla_graphs, "notice", lambda error: False)
    assert "wrong" in outcomes(cp, RETURNED, jb.wrap(lambda x: (x, chain(x))))


@pytest.mark.gpu
def test_programs_that_copy_no_argument_keep_their_graphs():
    for program in (OTHERS["looped"], Program(chain, [VECTOR]), PROGRAMS["mlp gradient"]):
        assert not _xla_graphs.are_unsafe(program.jitted().lower(*program.values(0)).compile().as_text(), {})
