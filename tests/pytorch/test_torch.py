"""PyTorch tensors as arrays: what DLPack leaves out, what has no memory, and writes that autograd must hear of."""

import gc
import pathlib
import re
import weakref

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from libraries import floats, run_python
from tensors import close, gradients, needs_torch, torch

import jaxbridge as jb
from jaxbridge.testing import check_backend

pytestmark = needs_torch

X = floats(1, 2, 3, 4)
identity = jb.wrap(lambda x: x)


def test_the_backend_uses_only_the_public_interface():
    imported = set()
    for path in pathlib.Path(__file__).parents[2].glob("backends/torch/**/*.py"):
        for module, names in re.findall(r"^from (jaxbridge\S*) c?import (.*)", path.read_text(), re.MULTILINE):
            imported |= {f"{module}.{name}" for name in names.split(", ")}
    foreign = {name for name in imported if not name.startswith("jaxbridge._backends.")}
    # That one only reads JAXBRIDGE_FAST_PATHS, and logs.
    assert foreign - {f"jaxbridge.{name}" for name in jb.__all__} == {"jaxbridge._base.probes.fast_path"}


def test_one_line_checks_it(device):
    assert {"values", "views", "ownership", "allocate"} <= set(check_backend("torch", device=device))


def test_no_hook_is_missing(device):
    report = jb.wrap(jnp.negative).explain(torch.ones(8, device=device)[::2])
    assert (report.missing_hooks, report.result_library, report.arguments[0].mode) == ((), "torch", "copied")


@given(st.data())
def test_any_view(device, data):
    shape = data.draw(st.lists(st.integers(0, 3), max_size=5))
    strides, offset = [data.draw(st.integers(0, 9)) for _ in shape], data.draw(st.sampled_from([0, 1, 2, 4, 16]))
    dtype = data.draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex64]))
    block = torch.arange(120, device=device).to(dtype)
    view = block.as_strided(shape, strides, offset)
    close(identity(view), view)
    close(block, torch.arange(120, device=device).to(dtype))


def test_a_plain_tensor_is_shared(device, counted, route):
    x = torch.arange(1024.0, device=device)
    close(jb.wrap(lambda x: x + 1, copy=False)(x), x + 1)
    results_are_copied = device == "cuda" and route == "dispatch"
    assert (counted("copied_bytes"), counted("staged_bytes")) == (4096 * results_are_copied, 0)


LAZY = {
    "conjugate": lambda z: z.conj(),
    "negative": lambda z: z.conj().imag,
    "both": lambda z: torch._neg_view(z.conj()),
    "adjoint": lambda z: z.expand(2, 2).mH,
}


@pytest.mark.parametrize("kind", LAZY)
def test_lazy_conjugation_and_negation(device, kind):
    z = torch.tensor([1 + 2j, 3 - 4j], device=device)
    x = LAZY[kind](z)
    expected = x.resolve_conj().resolve_neg().clone()
    # The plain tensor goes first, so that its route is there to be taken by mistake.
    for tensor in (expected, x, x):
        close(identity(tensor), expected)
    assert jb.asarray(x, to="numpy").tolist() == jb.asarray(x, to="jax").tolist() == expected.tolist()
    jb.copyto(out := torch.zeros_like(expected), x)
    close(out, expected)
    close(jb.wrap(lambda x: x + 1, donate_argnums=0)(x), expected + 1)
    assert identity.explain(x).arguments[0].mode == "copied"
    for refused in (
        lambda: jb.wrap(lambda x: x, copy=False)(x),
        lambda: jb.asarray(x, to="jax", copy=False),
        lambda: jb.copyto(x, expected),
        lambda: identity.plan(expected).compute(expected, out=x),
    ):
        with pytest.raises(jb.BridgeError, match="its memory does not hold its values"):
            refused()
    assert z.tolist() == [1 + 2j, 3 - 4j]


def test_zeros_without_memory(device):
    close(identity(torch._efficientzerotensor(4, device=device)[1:]), torch.zeros(3, device=device))


def test_the_shortcuts_work_with_this_torch():
    code = """
        import logging, sys, torch, jaxbridge as jb
        logging.basicConfig(stream=sys.stdout)
        with torch.inference_mode(), torch.device("meta"), torch._subclasses.FakeTensorMode():
            print(torch.vmap(jb.wrap(abs))(torch.ones(2, 3, device="cpu")).shape)
    """
    assert run_python(code) == "torch.Size([2, 3])"


def test_a_call_does_not_import_torchs_compiler():
    code = """
        import sys, torch, jaxbridge as jb
        jb.wrap(lambda x: x * x)(torch.ones(1, requires_grad=True)).backward()
        print("torch._dynamo" in sys.modules)
    """
    assert run_python(code) == "False"


def test_a_parameter(device):
    parameter = torch.nn.Parameter(torch.ones(3, device=device))
    assert identity(parameter).grad_fn is not None
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = identity(parameter)
        assert (type(y), y.requires_grad, y.tolist()) == (torch.Tensor, False, [1, 1, 1])


def test_negative_strides_are_copied_first(shared):
    x, device = shared.array(X)[::-1], "cuda" if shared.name == "cupy" else "cpu"
    close(jb.asarray(x, to="torch"), torch.tensor([4.0, 3, 2, 1], device=device))
    with pytest.raises(BufferError, match="strides"):
        jb.asarray(x, to="torch", copy=False)
    with pytest.raises(BufferError, match="strides"):
        jb.from_pointer(shared.pointer(x), (4,), "f4", device=device, owner=x, to="torch", strides=(-4,))


def test_asarray_shares_both_ways(shared):
    x = shared.array(X)
    tensor = jb.asarray(x, to="torch", copy=False)
    assert tensor.data_ptr() == shared.pointer(x) == shared.pointer(jb.asarray(tensor, to=shared.name, copy=False))


def test_a_subclass_with_storage_is_a_plain_tensor():
    class Tagged(torch.Tensor):
        pass

    close(y := identity(torch.ones(3).as_subclass(Tagged)), torch.ones(3))
    assert type(y) is torch.Tensor


def test_a_subclass_without_storage():
    from torch.testing._internal.two_tensor import TwoTensor

    masked = torch.masked.MaskedTensor
    with pytest.warns(UserWarning, match="prototype"):
        tensors = [TwoTensor(torch.ones(3), torch.ones(3))[1:], masked(torch.ones(3), torch.ones(3) > 0)]
    for x in [*tensors, torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)]:
        for call in (identity, lambda x: jb.asarray(x, to="numpy")):
            with pytest.raises(TypeError, match=r"argument x: .* cannot be passed: .*to_local\(\)"):
                call(x)


def test_a_dtensor():
    code = """
        import torch, jaxbridge as jb
        from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
        x, f = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,)), [Replicate()]), jb.wrap(lambda x: -x)
        try:
            f(x)
        except jb.BridgeError as error:
            print("to_local()" in str(error), f(x.to_local()).tolist())
    """
    assert run_python(code) == "True [-1.0, -1.0]"


UNREADABLE = {
    "sparse": lambda x: x.to_sparse(),
    "meta": lambda x: x.to("meta"),
    "mkldnn": lambda x: x.to_mkldnn(),
    "complex32": lambda x: x.to(torch.complex32),
    "fake": lambda x: torch._subclasses.FakeTensorMode().from_tensor(x)[1:],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_tensor_that_jax_cannot_read(kind, requires_grad):
    x = UNREADABLE[kind](torch.ones(4, requires_grad=requires_grad))
    with pytest.raises(jb.BridgeError, match=r"^<lambda>: argument x: .*\.$"):
        identity(x)


def test_a_result_dtype_that_torch_lacks():
    for requires_grad in (False, True):
        with pytest.raises(TypeError, match="result 0: torch has no dtype int4"):
            jb.wrap(lambda x: x.astype(jnp.int4))(torch.ones(2, requires_grad=requires_grad))


def test_torchs_defaults_play_no_part(device):
    x = torch.ones(4, device=device)
    with torch.device("meta"):
        y = identity(x[::2])
    close(y, x[::2])


WRITES = {
    "copyto": lambda x: jb.copyto(x, X),
    "out": lambda x: jb.wrap(jnp.negative).plan(x).compute(torch.ones_like(x), out=x),
    "donation": lambda x: jb.wrap(jnp.negative, donate_argnums=0)(x),
}


@pytest.mark.parametrize("write", WRITES)
def test_autograd_hears_of_a_write(device, write):
    weight, x = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
    y = weight * x
    WRITES[write](x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(y, weight)


@pytest.mark.parametrize("write", ["copyto", "out"])
def test_a_write_that_autograd_cannot_follow_is_refused(device, write):
    weight = torch.zeros(4, device=device, requires_grad=True)
    with pytest.raises(ValueError, match=r"(argument dst|out): autograd could not follow"):
        WRITES[write](weight)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(jb.BridgeError, match="follow"):
        WRITES[write](torch.autograd.forward_ad.make_dual(weight.detach(), torch.ones_like(weight)))
    assert not weight.any()
    with torch.no_grad():
        WRITES[write](weight)
    assert weight.all()


def test_mixed_libraries(shared):
    device = "cuda" if shared.name == "cupy" else "cpu"
    f, tensor = jb.wrap(lambda *xs: sum(xs)), torch.tensor(X, device=device)
    close(f(jnp.asarray(X), tensor, shared.array(X), X), tensor * 4)
    shared.check(f(shared.array(X), tensor, X), X * 3)


def test_nothing_keeps_a_tensor_alive(device):
    f, x = jb.wrap(lambda x: x * x), torch.ones(4, device=device, requires_grad=True)
    y = f(x)
    references = list(map(weakref.ref, [x, y, *gradients(y, x), f(x.detach())]))
    del x, y
    # Autograd's thread lets go of a gradient only as it turns to its next task.
    torch.ones(1, device=device, requires_grad=True).exp().backward()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.gpu
def test_results_are_from_torchs_allocator():
    f, x = jb.wrap(lambda x: (x + 1, x[:0], x.sum())), torch.ones(1 << 18, device="cuda")
    for mode in (False, True):
        gc.collect()
        before = torch.cuda.memory_allocated()
        with jax.disable_jit(mode):
            results = f(x)
        assert torch.cuda.memory_allocated() - before >= 1 << 20
        assert all(y.untyped_storage().resizable() for y in results)
        close(results, (x + 1, x[:0], x.sum()))
        del results


@pytest.mark.gpu
def test_a_donated_tensor_is_updated_in_place(counted):
    x = torch.ones(4, device="cuda")
    assert jb.wrap(lambda x: x + 1, donate_argnums=0, copy=False)(x) is x
    assert (x.tolist(), counted("copied_bytes")) == ([2] * 4, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [4, 1 << 20])
def test_pinned_tensors(size):
    f, values = jb.wrap(lambda a, b: a + b), torch.arange(float(size))
    for x in (values.pin_memory(), jb.empty(size, "f4", to="torch", memory="pinned").copy_(values)):
        assert x.is_pinned()
        close(f(x, values.cuda()), 2 * values.cuda())
        close(jb.wrap(jnp.negative, device="cpu")(x), -values)
        y = f(x, x)
        x.zero_()
        close(y, 2 * values)
        # A non-blocking copy reads pinned memory after it has returned.
        assert not y.is_pinned() and not jb.asarray(values.cuda(), to="torch", device="cpu").is_pinned()


@pytest.mark.gpu
def test_running_out_of_torchs_memory():
    with pytest.raises(MemoryError, match=r"(?s)out of memory.*Held by: .*torch"):
        jb.empty(1 << 40, "u1", to="torch", memory="device")


@pytest.mark.gpu
@pytest.mark.route("default")
def test_results_in_torch_before_torch_has_used_the_gpu():
    code = """
        import cupy, jaxbridge as jb
        print([(jb.wrap(lambda x: x + 1, to="torch", replay=r)(cupy.ones(2)) * 2).tolist() for r in (True, False)])
    """
    assert run_python(code, gpu=True) == "[[4.0, 4.0], [4.0, 4.0]]"
