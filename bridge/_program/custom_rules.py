"""Whether a program's custom derivative rules still belong to it.

JAX traces such a rule only when it differentiates the program, so the rule reads what it closes over later than the
function did. The two agree if tracing the function at that moment gives the same program.
"""

import enum
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxbridge._program.small_linalg import equations

_WITH_RULES = "custom_jvp_call", "custom_vjp_call", "linear_call", "call_hi_primitive"
# The rules of JAX's functions and of ours, such as `relu` and `unpack`, close over nothing of the user's.
_FOLDERS = tuple(f" at {folder}{os.sep}" for folder in (*jax.__path__, os.path.dirname(os.path.dirname(__file__))))
_RELUS = ["relu"], ["relu6"]


def has_custom_rule(jaxpr: Jaxpr) -> bool:
    return any(each.primitive.name in _WITH_RULES and not _is_built_in(each) for each in equations(jaxpr.jaxpr))


def _is_built_in(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "custom_jvp_call":
        return type(equation.params.get("_prim")).__module__.startswith("jax._src.numpy.")
    body = equation.params["call_jaxpr"].jaxpr
    function, rule = (each.debug_info.func_src_info or "" for each in (body, equation.params["jvp_jaxpr_fun"]))
    if not all(any(folder in place for folder in _FOLDERS) for place in (function, rule)):
        return False
    # `defjvps` hides whose rules it was given, and a user may give some to a partial of one of JAX's functions.
    return "custom_derivatives.py" not in rule or [each.params.get("name") for each in body.eqns] in _RELUS


def has_changed(old: Jaxpr, trace_anew: Callable[[], Jaxpr]) -> bool:
    """Return whether the function now has other operations or constants. Python objects in them count by type."""
    new = trace_anew()
    # A value that is new in every trace, such as the code of a checkify error, is no change.
    return _differs(old, new, new) and _differs(old, new, trace_anew())


def _differs(*traces: Jaxpr) -> bool:
    seen, waiting = set[tuple[Any, ...]](), list[tuple[Any, ...]]([traces])
    while waiting:
        old, new, again = parts = waiting.pop()
        if old is new:
            continue
        if not type(old) is type(new) is type(again):
            return True
        if hasattr(old, "eqns"):
            waiting += [] if parts in seen else [tuple(map(_parts, parts))]
            seen.add(parts)
        elif isinstance(old, tuple | list):
            if not len(old) == len(new) == len(again):
                return True
            waiting += zip(*parts, strict=True)
        elif _value(old) != _value(new) == _value(again):
            return True
    return False


def _parts(program: Any) -> list[object]:
    jaxpr = getattr(program, "jaxpr", program)
    variables = [*jaxpr.constvars, *jaxpr.invars, *(each for equation in jaxpr.eqns for each in equation.outvars)]
    numbers = {variable: number for number, variable in enumerate(variables)}

    def operands(atoms: list[Any]) -> list[object]:
        return [[atom.val] if isinstance(atom, Literal) else numbers[atom] for atom in atoms]

    steps = [(each.primitive.name, operands(each.invars), sorted(each.params.items())) for each in jaxpr.eqns]
    return [getattr(program, "consts", ()), [str(each.aval) for each in variables], steps, operands(jaxpr.outvars)]


def _value(leaf: Any) -> object:
    # Equinox leaves tracers in some parameters.
    if isinstance(leaf, jax.core.Tracer):
        return None
    if isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            leaf = jax.random.key_data(leaf)
    if isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex):
        return np.asarray(leaf).tobytes()
    return leaf if isinstance(leaf, int | str | bytes | enum.Enum | np.dtype) else None
