"""Whether a program's custom derivative rules still belong to it.

JAX traces such a rule only when it differentiates the program, so the rule reads what it closes over later than the
function did. The two agree if tracing the function at that moment gives the same program.
"""

import enum
import os
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxbridge._program.small_linalg import equations

_WITH_RULES = "custom_jvp_call", "custom_vjp_call", "linear_call", "call_hi_primitive"
# The rules of JAX's functions and of ours, such as `relu` and `unpack`, close over nothing of the user's.
_FOLDERS = tuple(f" at {folder}{os.sep}" for folder in (*jax.__path__, os.path.dirname(os.path.dirname(__file__))))


def has_custom_rule(jaxpr: Jaxpr) -> bool:
    return any(each.primitive.name in _WITH_RULES and not _is_built_in(each) for each in equations(jaxpr.jaxpr))


def _is_built_in(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "custom_jvp_call":
        return type(equation.params.get("_prim")).__module__.startswith("jax._src.numpy.")
    function = equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info or ""
    return any(folder in function for folder in _FOLDERS)


def is_same(old: Jaxpr, new: Jaxpr) -> bool:
    """Return whether two traces have the same operations and constants. Python objects in them count by type."""
    seen, waiting = set[tuple[Jaxpr, Jaxpr]](), list[tuple[Any, Any]]([(old, new)])
    while waiting:
        a, b = waiting.pop()
        if a is b:
            continue
        if type(a) is not type(b):
            return False
        if hasattr(a, "eqns"):
            waiting += [] if (a, b) in seen else [(_parts(a), _parts(b))]
            seen.add((a, b))
        elif isinstance(a, tuple | list):
            if len(a) != len(b):
                return False
            waiting += zip(a, b, strict=True)
        elif _value(a) != _value(b):
            return False
    return True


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
