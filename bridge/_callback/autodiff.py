"""Derivatives from a library's own differentiation. Each is a routine of that library, so every order works."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from jaxbridge import _making
from jaxbridge._call import read_foreign
from jaxbridge._callback.primitive import Positions, Routine
from jaxbridge._callback.site import Site, Spec
from jaxbridge._derivatives import conjugated
from jaxbridge._errors import BridgeTypeError, BridgeValueError


def inexact(specs: Sequence[Spec]) -> Positions:
    return tuple(at for at, spec in enumerate(specs) if jnp.issubdtype(spec.dtype, jnp.inexact))


def missing_rule(subject: str, rule: str) -> BridgeTypeError:
    mode = "forward" if rule == "jvp" else "reverse"
    return BridgeTypeError(f"{subject} has no derivative in {mode} mode. Give it {rule}=, or use stop_gradient.")


@dataclass(frozen=True)
class LibraryRules:
    routine: Routine

    def push(self, primals: Sequence[Any], inputs: Positions, tangents: Sequence[Any]) -> Sequence[Any]:
        # The adjoint is linear in its cotangents, and its own adjoint there is the map itself.
        specs, count = self.routine.site.outputs, len(primals)
        outputs = inexact(specs)
        once = _adjoint(self.routine, inputs, outputs, "jvp")
        twice = _adjoint(once, tuple(range(count, count + len(outputs))), tuple(range(len(inputs))), "jvp")
        return twice([*primals, *(jnp.zeros(specs[at].shape, specs[at].dtype) for at in outputs), *tangents])

    def pull(self, primals: Sequence[Any], inputs: Positions, cotangents: dict[int, Any]) -> Sequence[Any]:
        # JAX wants the plain transpose.
        adjoint = _adjoint(self.routine, inputs, tuple(cotangents), "vjp")
        return conjugated(adjoint([*primals, *conjugated(list(cotangents.values()))]))


def _adjoint(routine: Routine, inputs: Positions, outputs: Positions, rule: str) -> Routine:
    """From a routine's arguments and some cotangents to some gradients, by the conjugate transpose."""
    site, manner, count = routine.site, routine.site.manner, len(routine.site.inputs)
    function, specs, pull_back, for_batch = site.function, site.outputs, manner.backend.pull_back, routine.for_batch
    if pull_back is None:
        raise missing_rule(manner.subject, rule)
    varied_labels = " or ".join(site.inputs[at].label for at in inputs)

    def backward(arguments: list[Any], unused: object) -> Sequence[Any]:
        def restricted(*varied: Any) -> list[Any]:
            # What a library differentiates by must not change, so a function that may write gets a product.
            given = dict(zip(inputs, [x * 1 for x in varied] if manner.copy else varied, strict=True))
            outs = None
            if manner.inplace:
                location = read_foreign(varied[0]).buffer.device
                outs = [_making.allocate(manner.backend, spec.shape, spec.dtype, location)[0] for spec in specs]
            results = function([given.get(at, arguments[at]) for at in range(count)], outs)
            return [results[at] for at in outputs]

        gradients = pull_back(restricted, [arguments[at] for at in inputs], arguments[count:])
        # A derivative may well be constant. The function itself has more likely left the library's sight.
        if not manner.none_is_zero and all(gradient is None for gradient in gradients):
            raise BridgeValueError(
                f"{manner.backend.name} finds no path from {varied_labels} to its results. "
                f"Give it {rule}=, or use stop_gradient if the derivative is zero."
            )
        return gradients

    cotangents = [specs[at]._replace(label=f"the cotangent of {specs[at].label}") for at in outputs]
    gradients = [site.inputs[at]._replace(label=f"the gradient of {site.inputs[at].label}") for at in inputs]
    derived = replace(manner, name=f"{manner.name}'s derivative", inplace=False, none_is_zero=True)
    return Routine(
        Site(derived, backward, [*site.inputs, *cotangents], gradients),
        None,
        for_batch and (lambda size: _adjoint(for_batch(size), inputs, outputs, rule)),
        routine.batch_size,
    )
