"""Lowering one program with rules that take the place of JAX's own. Nothing in JAX changes.

They decide how results round, so JAXBRIDGE_FAST_PATHS does not turn them off.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax._src.interpreters import mlir
from jax._src.lax.linalg import geqrf_p
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.core.primitives import while_p
from jax.stages import Lowered, Traced

from jaxbridge._jax.internals.lowering import is_partitioned_by_xla

__all__ = ["Rule", "Rules", "Usual", "geqrf_p"]


class Usual(enum.Enum):
    """A rule's choice of JAX's own lowering, in another form than `jax.jit` takes."""

    FOR_EXPORT = enum.auto()
    """It avoids jaxlib's newer custom calls: https://docs.jax.dev/en/latest/export/export.html#compatibility-guarantees"""


Rule = Callable[..., Callable[..., object] | Usual | None]
"""A rule takes the platform, the operands' types and the parameters, and gives a function of the operands or None."""


class Rules:
    """Rules for the operations of a program on one device. JAX caches a lowering for each instance."""

    def __init__(self, outside_loops: Mapping[Primitive, Rule], in_loops: Mapping[Primitive, Rule]) -> None:
        self._in_loops = _overrides(in_loops)
        self._outside_loops: Any = (*_overrides(outside_loops), (while_p, self._lower_loop))

    def lower(self, traced: Traced) -> Lowered:
        parameters = mlir.LoweringParameters(override_lowering_rules=self._outside_loops)
        lowered: Lowered = traced.lower(_private_parameters=parameters)
        return lowered

    def _lower_loop(self, context: Any, *operands: object, **params: object) -> object:
        return _lower_as_usual(while_p, context, operands, params, override_lowering_rules=self._in_loops)


def _overrides(rules: Mapping[Primitive, Rule]) -> Any:
    return tuple((primitive, functools.partial(_lower, primitive, rule)) for primitive, rule in rules.items())


def _lower(primitive: Primitive, rule: Rule, context: Any, *operands: object, **params: object) -> object:
    types: list[ShapedArray] = [*context.avals_in, *context.avals_out]
    is_sharded = is_partitioned_by_xla(context) or not all(each.sharding.mesh.empty for each in types)
    function = None if is_sharded else rule(_platform(context), *context.avals_in, **params)
    if function is None:
        return _usual_rule(primitive, context)(context, *operands, **params)
    if function is Usual.FOR_EXPORT:
        return _lower_as_usual(primitive, context, operands, params, for_export=True)
    return mlir.lower_fun(function, multiple_results=primitive.multiple_results)(context, *operands)


def _lower_as_usual(
    primitive: Primitive, context: Any, operands: Sequence[object], params: Mapping[str, object], **changes: Any
) -> object:
    """Apply JAX's own rule, with changes to its `LoweringParameters`."""
    module = context.module_context
    parameters = dataclasses.replace(module.lowering_parameters, **changes)
    # JAX lowers equal operations and functions once in a module, so other parameters need caches of their own.
    operations, functions = module.cached_primitive_lowerings.setdefault(parameters, ({}, {}))
    inner = context.replace(
        module_context=module.replace(
            lowering_parameters=parameters, lowering_cache=operations, cached_primitive_lowerings=functions
        )
    )
    results = _usual_rule(primitive, context)(inner, *operands, **params)
    context.tokens_out = inner.tokens_out
    return results


def _platform(context: Any) -> str:
    platform: str = (context.platforms or context.module_context.platforms)[0]
    return platform


def _usual_rule(primitive: Primitive, context: Any) -> Callable[..., object]:
    entry = mlir._platform_specific_lowerings[_platform(context)].get(primitive) or mlir._lowerings[primitive]
    return entry.rule
