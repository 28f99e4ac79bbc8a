"""A signature's program before it is compiled, for a backend that intercepts calls."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.tree_util import PyTreeDef

from jaxbridge._jax import internals
from jaxbridge._jax.devices import Device
from jaxbridge._program.arguments import Call
from jaxbridge._program.compilation import adopt_compiled
from jaxbridge._program.lowering import lower, on_device, specs_of
from jaxbridge._program.precision import Precision
from jaxbridge._program.source import Source

# Printing, references that are made and dropped within the program, and callbacks, whose results are saved.
_HARMLESS_EFFECTS = ("DebugEffect", "OrderedDebugEffect", "InternalMutableArrayEffect", "CallbackEffect")


class Trace(NamedTuple):
    """A trace is a program before it is compiled. That of a Compiled has no `jaxpr`."""

    jaxpr: Any
    out_types: list[ShapedArray | jax.ShapeDtypeStruct]
    out_tree: PyTreeDef
    precision: Precision
    donates: bool
    is_pure: bool
    compiler_options: dict[str, Any]
    trace_ref: Callable[[], object] | None
    lojax: Any
    """The jaxpr that is lowered, in which no primitive hides a program."""


def out_shapes(
    source: Source, call: Call, example: Call, device: Device, forced: bool, precision: Precision
) -> list[tuple[Any, ...]] | None:
    """Return the results' shapes for a call with symbolic shapes, or None if it does not trace as `example` does."""

    def trace_only(call: Call) -> Any:
        args, kwargs = call.structure.fill(specs_of(call, device, forced, precision), for_jit=True)
        return source.jitted.trace(*args, **kwargs)

    with suppress(Exception), jax.disable_jit(False), precision.tracing(), on_device(device):
        general, known = trace_only(call), trace_only(example)
        if general.out_tree == known.out_tree and all(
            a.dtype == b.dtype for a, b in zip(general.jaxpr.out_avals, known.jaxpr.out_avals, strict=True)
        ):
            return [aval.shape for aval in general.jaxpr.out_avals]
    return None


def trace(source: Source, call: Call, device: Device, forced: bool, precision: Precision, anew: bool = False) -> Trace:
    if source.compiled is not None:
        program = adopt_compiled(source, call, precision)
        donates, is_pure = any(program.donated), not program.may_have_effects
        return Trace(None, program.out_types, program.compiled.out_tree, precision, donates, is_pure, {}, None, None)
    # With jit disabled each call runs the Python again, so its derivative needs a trace of its own.
    version = object() if anew or jax.config.jax_disable_jit else None
    with jax.disable_jit(False):
        specs = specs_of(call, device, forced, precision)
        traced, lowered, precision = lower(source, call, specs, device, precision, version)
    donates = any(info.donated for info in jax.tree.leaves(lowered.args_info))
    # Keeping JAX's own object would keep every weak reference to it alive.
    jaxpr, trace_ref = traced.jaxpr.replace(), (lambda: None) if version else weakref.ref(traced.jaxpr)
    options = internals.compiler_options(lowered)
    is_pure = all(type(effect).__name__ in _HARMLESS_EFFECTS for effect in jaxpr.effects)
    out_types, lojax = list(jaxpr.out_avals), traced.lojax.jaxpr.replace()
    return Trace(jaxpr, out_types, lowered.out_tree, precision, donates, is_pure, options, trace_ref, lojax)
