"""What lowering rules and lowered programs do not offer in public."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core

from jaxbridge._jax.internals.config import Scope


def is_partitioned_by_xla(context: Any) -> bool:
    """From a lowering rule: whether the operation spans devices that no shard_map has taken apart."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return bool(axes.manual_axes != frozenset(axes.mesh.axis_names))
    return bool(getattr(axes, "num_devices", 1) > 1)


def jit_recipe(jitted: Any) -> tuple[Callable[..., object], dict[str, object]]:
    """A function and the options with which jax.jit makes the same as `jitted` of it."""
    info = jitted._jit_info
    options = {name: getattr(info, name) for name in ("static_argnums", "static_argnames", "keep_unused")}
    options |= {name: getattr(info, name) or None for name in ("donate_argnums", "donate_argnames")}
    places = *info.in_shardings_leaves, *info.out_shardings_leaves, *info.in_layouts_leaves, *info.out_layouts_leaves
    # Shardings and layouts are given for the results as they are, so they stay with the inner function.
    is_placed = (
        info.device or info.backend or any(type(x).__name__ not in ("NoneType", "UnspecifiedValue") for x in places)
    )
    return jitted if is_placed else jitted._fun, options | {"compiler_options": dict(info.compiler_options_kvs) or None}


def compiler_options(stage: jax.stages.Lowered | jax.stages.Compiled) -> dict[str, object]:
    """Those of a Lowered or a Compiled, where JAX has kept them. JAXBRIDGE_FAST_PATHS does not turn this off."""
    try:
        return _options_of(stage)
    except AttributeError:
        return {}


def _options_of(stage: Any) -> dict[str, object]:
    if isinstance(stage, jax.stages.Lowered):
        return dict(stage._lowering._compiler_options_kvs)  # type: ignore[attr-defined]
    return dict(stage._executable._unloaded_executable.compiler_options_kvs or ())


def scope_callbacks(lowered: Any, scope: Scope) -> Any | None:
    """`lowered` with its host callbacks run inside `scope` on whichever thread; None if that cannot be done.

    This corrects values rather than saving time, so JAXBRIDGE_FAST_PATHS does not turn it off.
    """

    def scoped(callback: Callable[..., object], *args: object) -> object:
        with scope():
            return callback(*args)

    try:
        callbacks = lowered._lowering.compile_args["host_callbacks"]
        if not callbacks:
            return lowered
        # JAX caches the lowering, so change a copy.
        lowered = copy.copy(lowered)
        lowering = lowered._lowering = copy.copy(lowered._lowering)
        scoped_callbacks = tuple(functools.partial(scoped, callback) for callback in callbacks)
        lowering.compile_args = {**lowering.compile_args, "host_callbacks": scoped_callbacks}
        lowering._executable = None
    except (AttributeError, KeyError):
        return None
    return lowered
