"""Calling a Compiled with less overhead than JAX's own call has."""

import copy
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.extend.core
import numpy as np
from jax.stages import Compiled

from jaxbridge._base.backend import HOST
from jaxbridge._base.probes import expect, fast_path
from jaxbridge._jax import devices
from jaxbridge._jax.internals.arrays import sample_array
from jaxbridge._jax.internals.config import probing

FlatCall = Callable[..., Sequence[Any]]

_callers_lock = threading.Lock()


class Unchecked(NamedTuple):
    """`execute([inputs[i] for i in kept]).consume_with_handlers(handlers)` runs a program on JAX arrays.

    It checks no shape, layout or device. `kept` is None where the program reads every input.
    """

    execute: Callable[[list[jax.Array]], Any]
    kept: list[int] | None
    handlers: Sequence[object]


class Callers(NamedTuple):
    """Apart from the other entry points, because trying them takes a compilation."""

    flat_call: Callable[[Compiled], FlatCall | None]
    """A Compiled as a function from leaves to leaves, or None if it must be called with pytrees."""
    unchecked: Callable[[Compiled], Unchecked | None]
    """A Compiled without JAX's per-call checks, or None if it needs more than its executable."""


def callers() -> Callers:
    with _callers_lock:
        return _callers()


@functools.cache
def _callers() -> Callers:
    with probing(), jax.debug_nans(False), jax.debug_infs(False):
        return Callers(
            fast_path("flat_call", _private_flat_call) or _public_call,
            fast_path("unchecked", _private_unchecked) or _public_call,
        )


@functools.cache
def _sample_program() -> tuple[Compiled, jax.Array]:
    # Compiling for the CPU is the quickest, where there is one.
    with jax.default_device(devices.device_at(HOST) if "cpu" in (jax.config.jax_platforms or "cpu") else None):
        sample = sample_array()
        return jax.jit(lambda tree: {"out": tree["used"]}).lower(
            {"unused": np.empty(0, np.int32), "used": sample}
        ).compile(), sample


def _expect_identity(make_call: Callable[[Compiled], FlatCall | None]) -> None:
    compiled, sample = _sample_program()
    call = make_call(compiled)
    # JAX makes a first call through Python and a second through C++.
    for _ in range(2):
        expect(call is not None and [out.tolist() for out in call(np.empty(0, np.int32), sample)] == [sample.tolist()])


def _private_flat_call() -> Callable[[Compiled], FlatCall | None]:
    trees = import_module("jax._src.tree_util")
    registry = getattr(trees, "tracing_registry", trees.default_registry)

    def flat_call(compiled: Any) -> FlatCall | None:
        params = compiled._params
        if params.is_high:
            return None
        in_tree = registry.flatten(((0,) * params.in_tree.num_leaves, {}))[1]
        out_tree = registry.flatten((0,) * params.out_tree.num_leaves)[1]
        # A Compiled that holds a callback is called through Python, where jax.jit is only if it has an effect.
        executable = compiled._executable
        if has_host_callbacks(compiled) and params.out_tree.num_leaves and not executable.unsafe_call.ordered_effects:
            executable, runner = copy.copy(executable), copy.copy(executable.unsafe_call)
            executable._unsafe_call, runner.has_host_callbacks = runner, False
        call: FlatCall | None = executable.create_cpp_call(params._replace(in_tree=in_tree, out_tree=out_tree))
        return call

    _expect_identity(flat_call)
    return flat_call


def has_host_callbacks(compiled: Any) -> bool:
    """Of JAX's own. It can be asked wherever `flat_call` works."""
    return bool(compiled._executable.unsafe_call.has_host_callbacks)


def _private_unchecked() -> Callable[[Compiled], Unchecked | None]:
    plain_runner = import_module("jax._src.interpreters.pxla").ExecuteReplicated

    def unchecked(compiled: Any) -> Unchecked | None:
        params, runner = compiled._params, compiled._executable.unsafe_call
        if type(runner) is not plain_runner or params.is_high or params.const_args or runner.mut:
            return None
        if runner.ordered_effects or runner.has_unordered_effects or runner.has_host_callbacks:
            return None
        if any(layout is not None for layout in compiled._executable._dispatch_in_layouts):
            return None
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs or runner.pgle_profiler is not None:
            return None
        kept = sorted(runner.kept_var_idx)
        execute = runner.xla_executable.execute_sharded
        return Unchecked(execute, None if len(kept) == params.in_tree.num_leaves else kept, runner.out_handler.handlers)

    def as_call(compiled: Compiled) -> FlatCall:
        parts = unchecked(compiled)
        assert parts is not None and parts.kept is not None
        execute, kept, handlers = parts
        return lambda *inputs: execute([inputs[index] for index in kept or ()]).consume_with_handlers(handlers)

    _expect_identity(as_call)
    return unchecked


def _public_call(compiled: Compiled) -> None:
    return None


def call_compiled(compiled: Compiled, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """JAX has no public way to pass a Compiled the keyword `self`, so JAXBRIDGE_FAST_PATHS does not turn this off."""
    return compiled.call(compiled._params, *args, **kwargs)[0] if "self" in kwargs else compiled(*args, **kwargs)
