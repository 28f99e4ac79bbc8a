"""Compiling one signature. Libraries, layouts and addresses play no part, so they share a program.

It is compiled ahead of time: jax.jit would compile committed and uncommitted inputs apart, and a Compiled takes both.
"""

import functools
import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from jaxbridge import _core
from jaxbridge._base.backend import HOST
from jaxbridge._base.errors import BridgeCaptureError, BridgeRuntimeError, BridgeTypeError
from jaxbridge._base.leaf_types import Role
from jaxbridge._core import FULL_ALIGNMENT
from jaxbridge._cuda import gpus
from jaxbridge._jax import command_buffers, devices, internals
from jaxbridge._jax.devices import Device
from jaxbridge._program import trees
from jaxbridge._program.arguments import Call, CallStructure
from jaxbridge._program.lowering import lower, on_device, spec_of, specs_of
from jaxbridge._program.precision import Precision
from jaxbridge._program.recompilation import Recompilations
from jaxbridge._program.small_linalg import has_blocked_product, has_loop, is_small, is_small_on_cpu
from jaxbridge._program.source import Source
from jaxbridge._xla import schema

_DISABLED_PASSES, _MIN_GRAPH_SIZE = "xla_disable_hlo_passes", "xla_gpu_graph_min_graph_size"
_PTX_FLAGS = "xla_gpu_ptx_compiler_extra_flags"
_FUSION_AUTOTUNER = "xla_gpu_experimental_enable_fusion_autotuner"
_YNN_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"
WITHOUT_YNNPACK: dict[str, object] = {_YNN_FUSIONS: "", "xla_cpu_prefer_vector_width": 512}
"""With AVX-512, which XLA otherwise avoids, a plain product of medium size keeps up with YNNPACK's."""
_XLA_MIN_GRAPH_SIZE = 5
_SMALL_BYTES = 1 << 20


class HiddenInputsError(Exception):
    """The program has inputs besides its arguments, as it does when it closes over a mutable reference."""


@dataclass(frozen=True, eq=False)
class Program:
    compiled: jax.stages.Compiled
    call: internals.FlatCall
    precision: Precision
    in_formats: list[Any]
    donated: list[bool]
    out_types: list[ShapedArray | jax.ShapeDtypeStruct]
    trace_ref: Callable[[], object] | None
    """A weak reference to JAX's cached trace, which jax.clear_caches() and fn.clear_cache() drop."""
    compiler_options: dict[str, Any]
    x64: bool | None
    """The setting that `call` is made under, if that matters."""
    original: "Program | None" = None
    """The program with XLA's command buffers that this one replaces. Keeping it saves compiling it again."""
    is_launcher: bool = False
    """Whether `call` launches a recording instead of running `compiled`."""
    module: object = None
    """For the CPU, the MLIR that finds its entry in JAX's persistent cache, if that is on."""

    @functools.cached_property
    def kept(self) -> list[int]:
        """The arguments that it reads: its parameters."""
        return [index for index, structure in enumerate(self.in_formats) if structure.sharding is not None]

    @property
    def out_specs(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(out_type.shape, out_type.dtype) for out_type in self.out_types]

    @property
    def result_specs(self) -> Any:
        """`out_specs`, in the structure of the results."""
        tree: PyTreeDef = self.compiled.out_tree
        return tree.unflatten(self.out_specs)

    @property
    def may_have_command_buffers(self) -> bool:
        return not command_buffers.OFF.items() <= self.compiler_options.items()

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
    def alignment(self) -> int:
        """What its GPU parameters need. cuDNN refuses the least that XLA allows."""
        return FULL_ALIGNMENT if "__cudnn$" in (self.text or "") else _core.GPU_ALIGNMENT_BYTES

    @functools.cached_property
    def may_have_effects(self) -> bool:
        return self.text is None or "side_effect=true" in self.text

    @functools.cached_property
    def may_fail_on_cpu(self) -> bool:
        """Once it has been enqueued. XLA's own code cannot, unless it runs out of memory."""
        nbytes = self.scratch_bytes + sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self.out_specs)
        return nbytes > _SMALL_BYTES or self.may_have_effects or "custom-call" in (self.text or "")


class Variant(NamedTuple):
    """This is another way to lower a program, with the options that XLA is given besides."""

    lower: Callable[[jax.stages.Traced], jax.stages.Lowered]
    options: Mapping[str, object]


class Programs:
    """A function's programs. Each lives as long as some route uses it."""

    def __init__(self, source: Source) -> None:
        self._source, self._recompilations = source, Recompilations(source.name)
        self._programs: weakref.WeakValueDictionary[frozenset[object], Program] = weakref.WeakValueDictionary()

    def get(
        self,
        call: Call,
        device: Device,
        forced: bool,
        precision: Precision,
        config_id: int,
        original: Program | None = None,
    ) -> Program:
        """`forced` says that arrays sharded over several devices are to be gathered on `device`.

        Given the `original` that this has returned, it returns the same without XLA's command buffers.
        """
        source = self._source
        if source.compiled is not None:
            return adopt_compiled(source, call, precision)
        specs = specs_of(call, device, forced, precision)
        types = tuple((type(spec), spec) for spec in specs)
        # A frozenset remembers its hash, which JAX cannot work out for a program that goes as Python exits.
        key = frozenset([(call.structure, types, device, precision, config_id, original is None)])
        program = self._programs.get(key)
        if program is None or (program.trace_ref is not None and program.trace_ref() is None):
            _refuse_during_capture(source, call)
            program = self._programs[key] = compile_program(source, call, specs, device, precision, original)
            _core.counters.compiles += 1
            if not source.expects_many_signatures:
                self._recompilations.note(call, source)
        return program


def _refuse_during_capture(source: Source, call: Call) -> None:
    for backend, location in dict.fromkeys((argument.backend, argument.location) for argument in call.arguments):
        if location is not None and location != HOST and (objection := gpus.capture_objection(backend, location)):
            raise BridgeCaptureError(f"{source.name} has not been compiled for these arguments. {objection}")


def compile_program(
    source: Source,
    call: Call,
    specs: Sequence[object],
    device: Device,
    precision: Precision,
    original: Program | None,
    variant: Variant | None = None,
) -> Program:
    traced, lowered, precision = lower(source, call, specs, device, precision, lowering=variant and variant.lower)
    scoped, own = _scope_callbacks(source, lowered, precision), internals.compiler_options(lowered)
    added = {} if devices.location_of(device) in (HOST, None) else _gpu_options(own, traced.jaxpr.jaxpr, source.is_part)
    added |= _cpu_options(own, traced.jaxpr.jaxpr) if device.platform == "cpu" else {}
    added |= variant.options if variant else {}
    added |= {} if original is None else command_buffers.OFF
    with precision.scope(), on_device(device), trees.keep_flat():
        compiled = scoped.compile(added or None)
    program = _finish(compiled, call, precision, list(traced.jaxpr.out_avals), weakref.ref(traced.jaxpr), own | added)
    is_cached = device.platform == "cpu" and jax.config.jax_compilation_cache_dir
    return replace(program, original=original, module=scoped.compiler_ir() if is_cached else None)


def _xla_flags() -> Any:
    options = schema.message("CompileOptionsProto", internals.executables.default_compile_options())
    return options.executable_build_options.debug_options


def _without_pass(own: Mapping[str, Any], name: str) -> dict[str, object]:
    passes = [*_xla_flags().xla_disable_hlo_passes, own.get(_DISABLED_PASSES), name]
    return {_DISABLED_PASSES: ",".join(filter(None, passes))}


def _cpu_options(own: dict[str, Any], jaxpr: Jaxpr) -> dict[str, object]:
    if not is_small_on_cpu(jaxpr):
        return {}
    # YNNPACK's fusions hold no machine code, so they cannot be replayed. They are faster only on large arrays.
    is_blocked, environment = has_blocked_product(jaxpr), os.environ.get("XLA_FLAGS", "")
    wanted = WITHOUT_YNNPACK if is_blocked else {_YNN_FUSIONS: ""}
    options = {name: value for name, value in wanted.items() if name not in own and name not in environment}
    # A step of a blocked product is too short to share among threads.
    return options | _without_pass(own, "cpu-parallel-task-assigner") if is_blocked else options


def _gpu_options(own: dict[str, Any], jaxpr: Jaxpr, is_part: bool = False) -> dict[str, object]:
    # With this pass the host computes the addresses of slices from a loop's counter, which no recording can do.
    flags, options = _xla_flags(), _without_pass(own, "dynamic-slice-annotator")
    # Without that pass a loop's body has fewer thunks, and below XLA's own minimum it gets no command buffer.
    if _MIN_GRAPH_SIZE not in own and flags.xla_gpu_graph_min_graph_size == _XLA_MIN_GRAPH_SIZE and has_loop(jaxpr):
        options[_MIN_GRAPH_SIZE] = 3
    # The autotuner may give even a tiny reduction to Triton with TMA, which would keep its whole loop from fusing.
    is_tuned = flags.xla_gpu_experimental_enable_fusion_autotuner and _FUSION_AUTOTUNER not in own
    if is_tuned and has_loop(jaxpr) and (is_part or is_small(jaxpr)):
        options[_FUSION_AUTOTUNER] = False
    # With this each cubin also holds its PTX, which fused kernels are made of. The machine code stays the same.
    if _PTX_FLAGS not in own and not flags.xla_gpu_ptx_compiler_extra_flags:
        options[_PTX_FLAGS] = "-lineinfo"
    # To time kernels XLA waits until no program runs on the GPU, which inside a callback would be for ever.
    return options | {"xla_gpu_autotune_level": 0} if _core.in_callback() else options


def _scope_callbacks(source: Source, lowered: jax.stages.Lowered, precision: Precision) -> jax.stages.Lowered:
    """x64 is set per thread, and JAX narrows what passes through a callback where it is off."""
    is_wide = not precision.is_narrow
    if is_wide == internals.global_x64():
        return lowered
    scoped = internals.scope_callbacks(lowered, functools.partial(jax.enable_x64, is_wide))
    if scoped is None:
        _refuse_unscoped_callbacks(source, lowered, precision)
    return lowered if scoped is None else scoped


def _refuse_unscoped_callbacks(
    source: Source, stage: jax.stages.Lowered | jax.stages.Compiled, precision: Precision
) -> None:
    if precision.is_narrow or internals.global_x64():
        return
    text = stage.as_text() or ""
    on_other_thread = "python_cpu_callback" in text and internals.callbacks_may_change_thread()
    if on_other_thread or (precision is Precision.WIDE_INTEGERS and "pu_callback" in text):
        raise BridgeRuntimeError(
            f"{source.name} holds a host callback that would see its 64-bit values narrowed. Wrap the "
            "function before it is compiled, or call jax.config.update('jax_enable_x64', True)."
        )


def adopt_compiled(source: Source, call: Call, precision: Precision) -> Program:
    """Check a call against a Compiled."""
    compiled = source.compiled
    args, kwargs = call.structure.fill(call.leaves, for_jit=True)
    given: PyTreeDef = jax.tree.structure((tuple(args), kwargs))
    expected: PyTreeDef = jax.tree.structure(compiled.args_info)
    if given != expected or len(call.leaves) != expected.num_leaves:
        raise BridgeTypeError(
            f"{source.name} was compiled for arguments shaped {expected} and got {given}. "
            "Pass the same structure, without the static arguments."
        )
    for argument, leaf, want in zip(call.arguments, call.leaves, jax.tree.leaves(compiled.args_info), strict=True):
        got = spec_of(argument, leaf, devices.default_device(), True, precision)
        if argument.role is Role.SCALAR:
            with precision.scope():
                got = jax.typeof(got)
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise BridgeTypeError(
                f"{argument.subject}: the function was compiled for {want.dtype}{list(want.shape)} and got "
                f"{got.dtype}{list(got.shape)}. Convert the argument, or wrap the function before compiling it."
            )
    _refuse_unscoped_callbacks(source, compiled, precision)
    out_types, options = jax.tree.leaves(compiled.out_info), internals.compiler_options(compiled)
    return _finish(compiled, call, precision, out_types, None, options)


def _finish(
    compiled: jax.stages.Compiled,
    call: Call,
    precision: Precision,
    out_types: list[ShapedArray | jax.ShapeDtypeStruct],
    trace_ref: Callable[[], object] | None,
    options: dict[str, Any],
) -> Program:
    try:
        with trees.keep_flat():
            in_formats = jax.tree.leaves(compiled.input_formats)
    except ValueError as error:
        raise HiddenInputsError from error
    donated = [info.donated for info in jax.tree.leaves(compiled.args_info)]
    flat = internals.callers().flat_call(compiled)
    # Only Python numbers, JAX's callbacks and its Python call path depend on the setting at the time of the call.
    has_numbers = any(argument.role is Role.SCALAR for argument in call.arguments)
    needs_scope = has_numbers or flat is None or internals.has_host_callbacks(compiled)
    flat = flat or functools.partial(_call_with_trees, compiled, call.structure.without_statics())
    is_wide = precision is Precision.WIDE
    x64 = is_wide if needs_scope else None
    return Program(compiled, with_x64(x64, flat), precision, in_formats, donated, out_types, trace_ref, options, x64)


def with_x64(enabled: bool | None, call: internals.FlatCall) -> internals.FlatCall:
    return call if enabled is None else functools.partial(_call_with_x64, enabled, call)


def _call_with_trees(compiled: jax.stages.Compiled, structure: CallStructure, *leaves: object) -> Sequence[jax.Array]:
    args, kwargs = structure.fill(leaves, for_jit=True)
    with trees.keep_flat():
        return jax.tree.leaves(internals.call_compiled(compiled, args, kwargs))


def _call_with_x64(enabled: bool, call: internals.FlatCall, *leaves: object) -> Sequence[jax.Array]:
    if jax.config.jax_enable_x64 == enabled:
        return call(*leaves)
    with jax.enable_x64(enabled):
        return call(*leaves)
