"""Which programs may be replayed, from their HLO alone."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxbridge as jb
from jaxbridge._replay import callbacks, hlo, twin
from jaxbridge._replay.obstacle import Obstacle

X = np.ones((4, 8), np.float32)
HEADER = "HloModule m, is_scheduled=true, entry_computation_layout={(f32[4,8]{1,0})->f32[4,8]{1,0}}, other={true}"


def analysed(fn, **options):
    return hlo.analyse(jax.jit(fn, **options).lower(X).compile().as_text())


def module(*lines, header=HEADER):
    body = "\n".join(f"  %v{index} = {line}" for index, line in enumerate(["f32[4,8]{1,0} parameter(0)", *lines]))
    return f"{header}\n\nENTRY %main (x: f32[4,8]) -> f32[4,8] {{\n{body}\n}}\n"


def call(target, rest=""):
    return f'(f32[4,8]{{1,0}}, /*index=1*/s8[64]{{0}}) custom-call(%v0), custom_call_target="{target}"{rest}'


def test_loops_of_known_length_are_counted_out():
    def nested(x):
        inner = lambda i, x: jnp.roll(x, 1) * i  # noqa: E731
        return lax.fori_loop(0, 5, lambda i, x: lax.fori_loop(0, 7, inner, x), x)

    analysis = analysed(nested)
    assert analysis.operations < 20 and 35 <= analysis.launches < 35 * 6


def test_a_callback_must_be_pure(register):
    hooks = dict.fromkeys(["callback_scope", "private_pool", "allocate"], print)
    register("numpy", replace=True, **hooks)
    sin, cos = (jb.callback(fn, X, library="numpy", pure=True) for fn in (np.sin, np.cos))
    compiled = jax.jit(lambda x: sin(cos(sin(x)))).lower(X).compile()
    sites = callbacks.sites_of(hlo.analyse(compiled.as_text()).sites)
    assert [site.manner.name for site in sites] == ["sin", "cos"]
    with pytest.raises(Obstacle, match="a callback without pure=True"):
        analysed(lambda x: sin(jb.callback(np.cos, X, library="numpy")(x)))


def test_donation_is_read():
    assert analysed(lambda x: (x.sum(), x + 1), donate_argnums=0).aliases == {1: 0}
    assert analysed(lambda x: x + 1, donate_argnums=0).aliases == {0: 0}
    assert analysed(lambda x: x + 1).aliases == {}


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: (jax.debug.print("{}", x), x)[1], "callback"),
        (lambda x: (jax.debug.print("{}", x, ordered=True), x)[1], "callback"),
        (lambda x: jax.pure_callback(np.sin, X, x), "callback"),
        (lambda x: io_callback(np.sin, X, x), "callback"),
        (lambda x: lax.scan(lambda c, row: (c, jax.pure_callback(np.sin, X[0], row)), 0, x)[1], "callback"),
        (lambda x: lax.while_loop(lambda x: x.sum() < 100, lambda x: x * 2, x), "while loop"),
        (lambda x: lax.cond(x[0, 0] > 0, jnp.sort, lambda x: x.cumsum(0), x), "branch"),
        (lambda x: jnp.linalg.svd(x, compute_uv=False), "custom call lapack"),
    ],
)
def test_real_programs_that_must_not_be_replayed(fn, reason):
    with pytest.raises(Obstacle, match=reason):
        analysed(fn)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (call("my_kernel"), "custom call my_kernel"),
        (call("__cublas$gemm_of_mine"), "not known"),
        (call("cusolver_gesvdj_ffi"), "not known"),
        (call("__cublas$gemm", ", custom_call_has_side_effect=true"), "side effect"),
        (call(twin.MARKER), "not known"),
        ("f32[4,8]{1,0} all-reduce-start(%v0), to_apply=%add", "collective"),
        ("u32[] partition-id()", "collective"),
        ("token[] after-all()", "effect"),
        ("u64[2]{0} rng-get-and-update-state(), delta=1", "operation rng-get"),
        ("f32[4,8]{1,0} next-years-operation(%v0)", "not known"),
        ("f32[4,8]{1,0:S(5)} copy(%v0)", "ordinary memory"),
        ("f32[<=4,8]{1,0} copy(%v0)", "depends on the data"),
        ('f32[4,8]{1,0} fusion(%v0), kind=kCustom, backend_config={"kind":"__custom_fusion"}', "custom fusion"),
        ("f32[4,8]{1,0} while(%v0), condition=%c, body=%b", "while loop"),
        ("what is this", "cannot read"),
    ],
)
def test_anything_unknown_is_refused(line, reason):
    with pytest.raises(Obstacle, match=reason):
        hlo.analyse(module(line))


@pytest.mark.parametrize("target", ["__cublas$lt$matmul", "__cudnn$convForward", "xla.gpu.ext.cub_sort_pairs"])
def test_known_libraries_are_accepted(target):
    assert hlo.analyse(module(call(target))).launches == 1


def test_a_users_names_cannot_pass_for_attributes():
    name = r'metadata={op_name="} \"known_trip_count\":{\"n\":\"3\"} custom_call_target=\"__cublas$gemm\""}'
    for line in (f"f32[4,8]{{1,0}} while(%v0), body=%main, {name}", call("mine").replace("),", f"), {name},")):
        with pytest.raises(Obstacle, match=r"while loop|custom call mine"):
            hlo.analyse(module(line))
    assert hlo.analyse(module('f32[4,8]{1,0} copy(%v0), metadata={op_name="callback __custom_fusion"}')).launches == 1


@pytest.mark.parametrize("text", ["", HEADER, module().removesuffix("}\n"), module(header="HloModule m")])
def test_broken_text_is_refused(text):
    with pytest.raises(Obstacle, match="cannot read"):
        hlo.analyse(text)


@pytest.mark.parametrize("layout", ["{0,1}", "{1,0:E(4)}", "{1,0:S(5)}"])
def test_the_boundary_must_be_in_c_order(layout):
    with pytest.raises(Obstacle, match="C order"):
        hlo.analyse(module(header=HEADER.replace("->f32[4,8]{1,0}", f"->f32[4,8]{layout}")))


def test_nothing_may_run_after_the_marker():
    work, empty, marker = "f32[4,8]{1,0} copy(%v0)", "f32[0]{0} copy(%v0)", call(twin.MARKER)
    assert hlo.analyse(module(work, marker, empty, "f32[32]{0} bitcast(%v1)"), twin.MARKER).launches == 2
    for text in (module(marker, work), module(work), module(marker, header=HEADER.replace("true", "false", 1))):
        with pytest.raises(Obstacle, match="after the end"):
            hlo.analyse(text, twin.MARKER)


def test_the_largest_block_that_can_be_a_constant():
    constants = ["bf16[100]{0} constant({...})", "f8e4m3fn[30,10]{1,0} constant({...})", "pred[7]{0} constant({...})"]
    fft = "c64[4,8]{1,0} fft(%v0)"
    assert hlo.analyse(module(*constants)).constant_bytes == 300
    assert hlo.analyse(module(fft)).constant_bytes == math.inf
    assert hlo.analyse(module(fft, call("cusolver_potrf_ffi"))).constant_bytes == 0
