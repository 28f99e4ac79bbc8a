"""Compiling one signature. Libraries, layouts and addresses play no part, so they share a program."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbridge import _compat, _core, _cuda, _devices, _fallbacks, _trees, _xla_graphs
from jaxbridge._backend import HOST
from jaxbridge._call import Argument, Call, Form
from jaxbridge._core import FULL_ALIGNMENT
from jaxbridge._devices import Device
from jaxbridge._errors import BridgeCaptureError, BridgeRuntimeError, BridgeTypeError
from jaxbridge._kinds import Role
from jaxbridge._precision import Precision
from jaxbridge._source import Source

# Printing, and references that are made and dropped within the program.
_HARMLESS_EFFECTS = ("DebugEffect", "OrderedDebugEffect", "InternalMutableArrayEffect")


class HiddenInputsError(Exception):
    """The program has inputs besides its arguments, as it does when it closes over a mutable reference."""


@dataclass(frozen=True, eq=False)
class Program:
    compiled: Any
    call: _compat.FlatCall
    precision: Precision
    in_formats: list[Any]
    donated: list[bool]
    out_types: list[Any]
    lifeline: Callable[[], object] | None
    """A weak reference to JAX's cached trace, which jax.clear_caches() and fn.clear_cache() drop."""
    compiler_options: dict[str, Any]
    blueprint: _compat.Blueprint | None
    """Kept for a program on a GPU, so that it can be recorded."""

    @property
    def devices(self) -> set[Device]:
        """Empty if the program reads no input."""
        return {d for f in self.in_formats if f.sharding is not None for d in f.sharding.device_set}

    @property
    def scratch_bytes(self) -> int:
        analysis = self.compiled.memory_analysis()
        return 0 if analysis is None else int(analysis.temp_size_in_bytes)

    @functools.cached_property
    def text(self) -> str | None:
        text: str | None = self.compiled.as_text()
        return text

    @functools.cached_property
    def needs_own_memory(self) -> bool:
        """Whether it must see no GPU memory but JAX's."""
        is_on_gpu = any(_devices.location_of(device) != HOST for device in self.devices)
        return is_on_gpu and _xla_graphs.are_unsafe(self.text, self.compiler_options)

    @functools.cached_property
    def alignment(self) -> int:
        """What its GPU parameters need. cuDNN refuses the least that XLA allows."""
        return FULL_ALIGNMENT if "__cudnn$" in (self.text or "") else _core.GPU_ALIGNMENT_BYTES

    @functools.cached_property
    def may_have_effects(self) -> bool:
        return self.text is None or "side_effect=true" in self.text


class Trace(NamedTuple):
    """A program before it is compiled. Of a Compiled there is no `jaxpr`."""

    jaxpr: Any
    out_types: list[Any]
    out_tree: Any
    precision: Precision
    donates: bool
    is_pure: bool
    compiler_options: dict[str, Any]
    lifeline: Callable[[], object] | None


def trace(source: Source, call: Call, device: Device, forced: bool, precision: Precision) -> Trace:
    if source.compiled is not None:
        program = _adopt(source, call, precision)
        donates, is_pure = any(program.donated), not program.may_have_effects
        return Trace(None, program.out_types, program.compiled.out_tree, precision, donates, is_pure, {}, None)
    traced, lowered, precision = _lower(source, call, _specs(call, device, forced, precision), device, precision)
    donates = any(info.donated for info in jax.tree.leaves(lowered.args_info))
    # Keeping JAX's own object would keep every lifeline to it alive.
    jaxpr, lifeline = traced.jaxpr.replace(), weakref.ref(traced.jaxpr)
    options = blueprint.options if (blueprint := _compat.blueprint(lowered)) else {}
    is_pure = all(type(effect).__name__ in _HARMLESS_EFFECTS for effect in jaxpr.effects)
    return Trace(jaxpr, list(jaxpr.out_avals), lowered.out_tree, precision, donates, is_pure, options, lifeline)


class Programs:
    """A function's programs. Each lives as long as some route uses it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._programs: weakref.WeakValueDictionary[frozenset[Any], Program] = weakref.WeakValueDictionary()

    def get(self, call: Call, device: Device, forced: bool, precision: Precision, config_id: int) -> Program:
        """`forced` says that arrays sharded over several devices are to be gathered on `device`."""
        source = self._source
        if source.compiled is not None:
            return _adopt(source, call, precision)
        specs = _specs(call, device, forced, precision)
        types = tuple((type(spec), spec) for spec in specs)
        # A frozenset remembers its hash, which JAX cannot work out for a program that goes as Python exits.
        key = frozenset([(call.form, types, device, precision, config_id, _xla_graphs.has_failed)])
        program = self._programs.get(key)
        if program is None or (program.lifeline is not None and program.lifeline() is None):
            _refuse_during_capture(source, call)
            program = self._programs[key] = _compile(source, call, specs, device, precision)
            _core.counters.compiles += 1
        return program


def _refuse_during_capture(source: Source, call: Call) -> None:
    for backend, location in dict.fromkeys((argument.backend, argument.location) for argument in call.arguments):
        if location is not None and location != HOST and (objection := _cuda.capture_objection(backend, location)):
            raise BridgeCaptureError(f"{source.name} has not been compiled for these arguments. {objection}")


def _specs(call: Call, device: Device, forced: bool, precision: Precision) -> list[Any]:
    pairs = zip(call.arguments, call.leaves, strict=True)
    return [_spec(argument, leaf, device, forced, precision) for argument, leaf in pairs]


def _spec(argument: Argument, leaf: Any, device: Device, forced: bool, precision: Precision) -> Any:
    if argument.role is Role.SCALAR:
        # Any value would do, and this one cannot overflow.
        return type(leaf)() if type(leaf) in (bool, int, float, complex) else leaf
    # Uncommitted inputs leave the function free to place itself, as with in_shardings or a mesh.
    sharding = None if device == _devices.default_device() else jax.sharding.make_single_device_sharding(device)
    own = argument.sharding
    if not forced and own is not None and (isinstance(own, jax.NamedSharding) or len(own.device_set) > 1):
        sharding = own
    dtype = precision.dtype_for(argument.dtype)
    return jax.ShapeDtypeStruct(argument.shape, dtype, sharding=sharding, weak_type=argument.is_weak)


def _lower(
    source: Source, call: Call, specs: Sequence[Any], device: Device, precision: Precision
) -> tuple[Any, Any, Precision]:
    """The function traced and lowered, and the precision that this took."""
    try:
        with precision.scope(), _on(device):
            return *_trace_and_lower(source, call, specs, device), precision
    except Exception as error:
        if precision is not Precision.WIDE_INTEGERS:
            _blame_ragged_list(source, call, error)
            raise
        # Parts of JAX, argmax for one, cannot handle int64 unless x64 is fully on.
        widened = _lower(source, call, specs, device, Precision.WIDE)
        _fallbacks.note(f"{source.name} runs with x64 on, because JAX cannot trace it with 64-bit integers alone.")
        return widened


def _trace_and_lower(source: Source, call: Call, specs: Sequence[Any], device: Device) -> tuple[Any, Any]:
    args, kwargs = call.form.fill([_compat.stand_in(spec) for spec in specs], for_jit=True)
    traced = source.jitted.trace(*args, **kwargs)
    try:
        with _trees.sealed():
            return traced, traced.lower()
    except ValueError:
        here = jax.sharding.make_single_device_sharding(device)
        is_committed = [getattr(spec, "sharding", None) == here for spec in specs]
        if not any(is_committed):
            raise
    # A function that places itself, or has a sharded argument, takes no input that is committed to one device.
    loose = [spec.update(sharding=None) if held else spec for spec, held in zip(specs, is_committed, strict=True)]
    return _trace_and_lower(source, call, loose, device)


def _compile(source: Source, call: Call, specs: Sequence[Any], device: Device, precision: Precision) -> Program:
    traced, lowered, precision = _lower(source, call, specs, device, precision)
    scoped, out_types = _scope_callbacks(source, lowered, precision), list(traced.jaxpr.out_avals)
    blueprint = None if _devices.location_of(device) == HOST else _compat.blueprint(lowered)

    def compile_with(added: dict[str, Any]) -> Program:
        with precision.scope(), _on(device), _trees.sealed():
            compiled = scoped.compile(added or None)
        options = _compat.compiler_options(lowered) | added
        return _finish(compiled, call, precision, out_types, weakref.ref(traced.jaxpr), options, blueprint)

    here = compiler_options_here(device.platform)
    program = compile_with(here)
    if not program.needs_own_memory:
        return program
    _fallbacks.note(f"{source.name} is compiled again without XLA's CUDA graphs, which may copy an argument.")
    return compile_with(here | _xla_graphs.OFF)


def compiler_options_here(platform: str) -> dict[str, Any]:
    """To time kernels XLA waits until no program runs on the GPU, which inside a callback would be for ever."""
    return {"xla_gpu_autotune_level": 0} if platform != "cpu" and _core.in_callback() else {}


@contextmanager
def _on(device: Device) -> Iterator[None]:
    """Leaves the settings alone where it can, so that JAX shares the work with direct calls of the function."""
    has_own_client = device.platform == "cpu" and _core.in_callback()
    with (
        jax.default_device(jax.config.jax_default_device if device == _devices.default_device() else device),
        _compat.embedded_constants() if has_own_client else nullcontext(),
    ):
        yield


def _scope_callbacks(source: Source, lowered: Any, precision: Precision) -> Any:
    """x64 is set per thread, and JAX narrows what passes through a callback where it is off."""
    is_wide = precision is not Precision.NARROW
    if is_wide == _compat.global_x64():
        return lowered
    scoped = _compat.scope_callbacks(lowered, functools.partial(jax.enable_x64, is_wide))
    if scoped is None:
        _refuse_unscoped_callbacks(source, lowered, precision)
    return lowered if scoped is None else scoped


def _refuse_unscoped_callbacks(source: Source, stage: Any, precision: Precision) -> None:
    if precision is Precision.NARROW or _compat.global_x64():
        return
    text = stage.as_text() or ""
    on_other_thread = "python_cpu_callback" in text and _compat.callbacks_may_change_thread()
    if on_other_thread or (precision is Precision.WIDE_INTEGERS and "pu_callback" in text):
        raise BridgeRuntimeError(
            f"{source.name} holds a host callback that would see its 64-bit values narrowed. Wrap the "
            "function before it is compiled, or call jax.config.update('jax_enable_x64', True)."
        )


def _adopt(source: Source, call: Call, precision: Precision) -> Program:
    """Check a call against a Compiled."""
    compiled = source.compiled
    args, kwargs = call.form.fill(call.leaves, for_jit=True)
    given: Any = jax.tree.structure((tuple(args), kwargs))
    expected: Any = jax.tree.structure(compiled.args_info)
    if given != expected or len(call.leaves) != expected.num_leaves:
        raise BridgeTypeError(
            f"{source.name} was compiled for arguments shaped {expected} and got {given}. "
            "Pass the same structure, without the static arguments."
        )
    for argument, leaf, want in zip(call.arguments, call.leaves, jax.tree.leaves(compiled.args_info), strict=True):
        got = _spec(argument, leaf, _devices.default_device(), True, precision)
        if argument.role is Role.SCALAR:
            with precision.scope():
                got = jax.typeof(got)
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise BridgeTypeError(
                f"{argument.subject}: the function was compiled for {want.dtype}{list(want.shape)} and got "
                f"{got.dtype}{list(got.shape)}. Convert the argument, or wrap the function before compiling it."
            )
    _refuse_unscoped_callbacks(source, compiled, precision)
    out_types, options = jax.tree.leaves(compiled.out_info), _compat.compiler_options(compiled)
    program = _finish(compiled, call, precision, out_types, None, options, None)
    if _xla_graphs.has_failed and program.needs_own_memory:
        raise BridgeRuntimeError(
            f"{source.name} is a Compiled, and one of XLA's CUDA graphs has failed in this process, after which "
            "it could return old values. Wrap the jitted function instead."
        )
    return program


def _finish(
    compiled: Any,
    call: Call,
    precision: Precision,
    out_types: list[Any],
    lifeline: Callable[[], object] | None,
    options: dict[str, Any],
    blueprint: _compat.Blueprint | None,
) -> Program:
    try:
        with _trees.sealed():
            in_formats = jax.tree.leaves(compiled.input_formats)
    except ValueError as error:
        raise HiddenInputsError from error
    donated = [info.donated for info in jax.tree.leaves(compiled.args_info)]
    flat = _compat.callers().flat_call(compiled)
    # Only Python numbers and JAX's Python call path depend on the setting at the time of the call.
    needs_scope = flat is None or any(a.role is Role.SCALAR for a in call.arguments)
    flat = flat or functools.partial(_call_with_trees, compiled, call.form.without_statics())
    is_wide = precision is Precision.WIDE or (precision is Precision.WIDE_INTEGERS and not _compat.wide_integers())
    if needs_scope:
        flat = functools.partial(_call_with_x64, is_wide, flat)
    return Program(compiled, flat, precision, in_formats, donated, out_types, lifeline, options, blueprint)


def _call_with_trees(compiled: Any, form: Form, *leaves: Any) -> Sequence[Any]:
    args, kwargs = form.fill(leaves, for_jit=True)
    with _trees.sealed():
        return jax.tree.leaves(_compat.call_compiled(compiled, args, kwargs))


def _call_with_x64(enabled: bool, call: _compat.FlatCall, *leaves: Any) -> Sequence[Any]:
    if jax.config.jax_enable_x64 == enabled:
        return call(*leaves)
    with jax.enable_x64(enabled):
        return call(*leaves)


def _blame_ragged_list(source: Source, call: Call, error: Exception) -> None:
    """A ragged list is a valid pytree, so it is an error only where the function took it for an array."""
    if not isinstance(error, TypeError | ValueError | AttributeError):
        return
    for name, tree in call.named_trees:
        for keys, node in jax.tree.flatten_with_path(tree, is_leaf=_is_ragged)[0]:
            if _is_ragged(node):
                raise BridgeTypeError(
                    f"{source.name}: argument {name}{jax.tree_util.keystr(keys)}: a ragged list is not an array, "
                    f"and tracing failed ({error}). Pad its rows to one length and pass an array."
                ) from error


def _is_ragged(node: Any) -> bool:
    if not isinstance(node, list) or not all(isinstance(x, int | float | complex) for x in jax.tree.leaves(node)):
        return False
    try:
        np.shape(node)
    except ValueError:
        return True
    return False
