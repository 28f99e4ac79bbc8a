"""JAX's transformations of a traced program, each as a flat function."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

Flat = Callable[..., Sequence[Any]]


def evaluated(jaxpr: Jaxpr) -> Flat:
    def plain(*leaves: ArrayLike) -> Sequence[jax.Array]:
        return _evaluate(jaxpr, leaves)

    return plain


def adjoint(jaxpr: Jaxpr, inputs: Sequence[int], outputs: Sequence[int]) -> Flat:
    def backward(*leaves: ArrayLike) -> Sequence[jax.Array]:
        fn, primals, cotangents = restricted(jaxpr, leaves, inputs, outputs)
        # JAX's vjp is the plain transpose. Conjugating does nothing to real numbers.
        return conjugated(jax.vjp(fn, *primals)[1](conjugated(cotangents)))

    return backward


def linearised(jaxpr: Jaxpr, inputs: Sequence[int], outputs: Sequence[int]) -> Flat:
    def forward(*leaves: ArrayLike) -> Sequence[jax.Array]:
        tangents: Sequence[jax.Array] = jax.jvp(*restricted(jaxpr, leaves, inputs, outputs))[1]
        return tangents

    return forward


def sources(jaxpr: Jaxpr, inputs: Sequence[int], outputs: Sequence[int]) -> list[int]:
    """Those of `inputs` whose tangents reach any of `outputs`."""
    types = [*jaxpr.in_avals, *(jaxpr.in_avals[at] for at in inputs)]
    tangents = jax.make_jaxpr(linearised(jaxpr, inputs, outputs))(*types)
    is_used = partial_eval.dce_jaxpr(tangents.jaxpr, [True] * len(outputs))[1]
    return list(itertools.compress(inputs, is_used[len(is_used) - len(inputs) :]))


def batched(out_axes: list[int | None], jaxpr: Jaxpr, axes: Sequence[int | None], size: int) -> Flat:
    def mapped(*leaves: ArrayLike) -> Sequence[jax.Array]:
        return jax.vmap(lambda *each: _evaluate(jaxpr, each), tuple(axes), out_axes, axis_size=size)(*leaves)

    return mapped


def restricted(
    jaxpr: Jaxpr, leaves: Sequence[Any], inputs: Sequence[int], outputs: Sequence[int]
) -> tuple[Flat, list[Any], list[Any]]:
    """The program from some of its inputs to some of its outputs; those inputs; and the leaves that follow its own."""
    count = len(jaxpr.in_avals)

    def fn(*varied: ArrayLike) -> Sequence[jax.Array]:
        replacements = dict(zip(inputs, varied, strict=True))
        results = _evaluate(jaxpr, [replacements.get(index, leaves[index]) for index in range(count)])
        return [results[index] for index in outputs]

    return fn, [leaves[index] for index in inputs], list(leaves[count:])


def _evaluate(jaxpr: Jaxpr, leaves: Sequence[ArrayLike]) -> list[jax.Array]:
    # In a debugging mode a Python integer arrives as it is, and would be wider than the program takes it.
    pairs = zip(leaves, jaxpr.in_avals, strict=True)
    cast = [x if jax.typeof(x).dtype == wanted.dtype else jnp.asarray(x, wanted.dtype) for x, wanted in pairs]
    return list(jax.extend.core.jaxpr_as_fun(jaxpr)(*cast))


def conjugated(arrays: Sequence[Any]) -> list[jax.Array]:
    return [jnp.conj(x) if jnp.iscomplexobj(x) else x for x in arrays]
