"""A function from `nnx.jit`, which updates the modules that it is given.

Flax splits those modules, calls a plain jitted function and merges the results back. Only that call is replaced, so the
rules for what is static and what is updated stay Flax's own.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from jaxbridge import _pickling
from jaxbridge._base import registry
from jaxbridge._base.errors import BridgeTypeError
from jaxbridge._function.report import Report
from jaxbridge._program.source import name_of


def is_nnx_jitted(fn: object) -> bool:
    return type(fn).__module__.startswith("flax.nnx.") and hasattr(fn, "jitted_fn")


def prefix_for(fn: object, to: object) -> tuple[object, ...]:
    """The modules' new state stays in JAX. Flax returns it before the results, or in its newer form after them."""
    prefixes = {"JitWrapped": ("jax", "jax", to), "SimpleJitWrapped": (to, "jax")}
    if type(fn).__name__ not in prefixes:
        raise BridgeTypeError(f"wrap does not know Flax's {type(fn).__name__}. Pass a function from nnx.jit.")
    return prefixes[type(fn).__name__]


class _Arguments:
    """Opaque to a bytecode compiler, which would freeze the modules' arrays into its graph."""

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.args, self.kwargs = args, kwargs


class _Explained(Exception):
    pass


def _with_call(fn: object, call: Callable[..., object]) -> Any:
    # Flax files the state of a call under the function, so the copy must pass for the original.
    members = {"__hash__": lambda _: hash(fn), "__eq__": lambda self, other: other is self or other is fn}
    duplicate: Any = object.__new__(type(type(fn).__name__, (type(fn),), members))
    vars(duplicate).update(vars(fn), jitted_fn=call)
    return duplicate


class _Runner:
    def __init__(self, fn: Callable[..., object]) -> None:
        self._fn = fn

    def __call__(self, arguments: _Arguments) -> object:
        return self._fn(*arguments.args, **arguments.kwargs)


def _load(version: int, payload: bytes) -> object:
    """Stored pickles name this function, so it cannot move."""
    return _pickling.load(version, payload)()


class NnxFunction:
    """What `wrap` makes of a function from `nnx.jit`. `wrapped` stands for its inner function."""

    def __init__(self, fn: Callable[..., object], wrapped: Any, again: Callable[[], object]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._wrapped, self._again = fn, wrapped, again
        self._run = _Runner(_with_call(fn, wrapped))

    def __repr__(self) -> str:
        return f"<jaxbridge.wrap of {name_of(self._fn)}>"

    def __reduce__(self) -> tuple[object, ...]:
        return _load, _pickling.reduce(self._again)[1]

    def __get__(self, instance: object, owner: type | None = None) -> "NnxFunction | functools.partial[Any]":
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        arguments = _Arguments(args, kwargs)
        for trace in registry.tracers:
            if (results := trace(self._run, (arguments,), {})) is not NotImplemented:
                return results
        return self._run(arguments)

    def explain(self, /, *args: object, **kwargs: object) -> Report:
        def explain(*args: object, **kwargs: object) -> NoReturn:
            raise _Explained(self._wrapped.explain(*args, **kwargs))

        try:
            _with_call(self._fn, explain)(*args, **kwargs)
        except _Explained as explained:
            report: Report = explained.args[0]
        return report

    def plan(self, /, *args: object, **kwargs: object) -> NoReturn:
        raise BridgeTypeError(
            f"{name_of(self._fn)} updates Flax modules, which a plan cannot do. Plan a function of nnx.split's state."
        )
