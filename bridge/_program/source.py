"""The wrapped function, whichever of its forms it came in."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax

from jaxbridge._base.errors import BridgeTypeError, BridgeValueError, error_context, type_name
from jaxbridge._jax import internals
from jaxbridge._jax.jax_ops import JITTED
from jaxbridge._program import packing, prefix, trees, updates

Statics = tuple[tuple[int, ...], tuple[str, ...]]


def is_jitted(fn: object) -> bool:
    # A bound method forwards `trace` and `lower` to its function, without `self`.
    if not isinstance(fn, jax.stages.Wrapped) or inspect.ismethod(fn):
        return False
    # One that JAX has unpickled has lost its attributes, and can only be called.
    return not isinstance(fn, JITTED) or bool(vars(fn))


def _is_filter_jitted(fn: object) -> bool:
    """Tell whether this comes from Equinox's filter_jit. A method of that kind is a Partial of such a function."""
    # https://github.com/patrick-kidger/equinox/blob/main/equinox/_jit.py
    module = type(fn).__module__
    return module == "equinox._jit" or (module.startswith("equinox.") and _is_filter_jitted(getattr(fn, "func", None)))


def without_iterators(jit_options: Mapping[str, object]) -> dict[str, Any]:
    """Turn iterators among the options into tuples, which can be read again and pickled."""
    return {
        name: tuple(value) if isinstance(value, Iterator | KeysView) else value for name, value in jit_options.items()
    }


def name_of(fn: object) -> str:
    return str(getattr(fn, "__name__", None) or getattr(fn, "fun_name", type(fn).__name__))


def positional_names(fn: Callable[..., object], count: int) -> list[str]:
    parameters: list[inspect.Parameter] = []
    with suppress(TypeError, ValueError):
        parameters = list(inspect.signature(fn).parameters.values())
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
    if rest is None:
        return names + [f"args[{index}]" for index in range(len(names), count)]
    return names + [f"{rest}[{index}]" for index in range(count - len(names))]


def _refusing_lost_updates(name: str, fn: Callable[..., object], originals: object = ()) -> Callable[..., object]:
    names = functools.partial(positional_names, fn)
    return lambda *args, **kwargs: updates.call_refusing_lost_updates(name, fn, args, kwargs, names, originals)


def copy_signature(wrapper: object, fn: Callable[..., object]) -> None:
    """Give a wrapper the signature of `fn`, since inspect.getfullargspec does not follow `__wrapped__`."""
    with suppress(TypeError, ValueError):
        vars(wrapper)["__signature__"] = inspect.signature(fn)


def jit_checked(subject: str, fn: Callable[..., object], options: dict[str, Any]) -> jax.stages.Wrapped:
    try:
        return jax.jit(fn, **options)
    except (TypeError, ValueError) as error:
        kind = BridgeTypeError if isinstance(error, TypeError) else BridgeValueError
        raise kind(f"{subject}: jax.jit rejects {options}: {error}") from error


class Source:
    """A function to be wrapped, as either `jitted` or `compiled`. Its results are packed where `to` says so."""

    def __init__(self, fn: Any, jit_options: dict[str, Any], to: object = None) -> None:
        self.given, self.jit_options = fn, jit_options
        self.is_static: trees.IsStatic = getattr(fn, "__jaxbridge_static__", None)
        if _is_filter_jitted(fn):
            self.is_static = trees.is_not_array
        self._packs = to if prefix.PACKED in prefix.names_in(to) else None
        self.expects_many_signatures = False
        self.is_part = False
        """Whether it is a part of a batch, which becomes one fused kernel."""
        self.jitted: Any = None
        self.compiled: Any = None
        self.expected_types: list[jax.core.ShapedArray | jax.stages.ArgInfo] | None = None
        self.name = name_of(fn)
        self.may_have_statics = is_jitted(fn) or any(name.startswith("static") for name in jit_options)
        if jit_options and (is_jitted(fn) or isinstance(fn, jax.stages.Compiled)):
            raise BridgeValueError(
                f"{self.name} has been through jax.jit and keeps its own options. "
                f"Give {', '.join(jit_options)} to jax.jit, or wrap the plain function."
            )
        if isinstance(fn, jax.export.Exported):
            self.expected_types = list(fn.in_avals)
            fn = fn.call
        if isinstance(fn, jax.stages.Compiled):
            if self._packs is not None:
                raise BridgeValueError(
                    f"{self.name} is compiled already, so it cannot pack its results. Wrap its jax.jit."
                )
            self.compiled = fn
            self.expected_types = jax.tree.leaves(fn.args_info)
        elif is_jitted(fn):
            self.jitted = fn.__jaxbridge_jitted__() if hasattr(type(fn), "__jaxbridge_jitted__") else fn
            if self._packs is not None:
                self.jitted = self._jit(*internals.jit_recipe(self.jitted))
        elif callable(fn):
            self.jitted = self._jit(fn, jit_options)
        else:
            raise BridgeTypeError(
                f"wrap got a {type_name(type(fn))}. Pass a function, a jax.jit function, a Compiled or an Exported."
            )
        self.fn: Callable[..., Any] = fn

    def _jit(self, fn: Callable[..., object], options: dict[str, Any]) -> jax.stages.Wrapped:
        name, packs, is_static = self.name, self._packs, self.is_static
        # A function that has been through jax.jit changes no module when it is called directly either.
        call = fn if is_jitted(self.given) else _refusing_lost_updates(name, fn)

        @functools.wraps(fn, updated=())
        def traced(*args: object, **kwargs: object) -> object:
            result = call(*args, **kwargs)
            result = result if packs is None else prefix.packed(name, packs, result)
            with error_context(f"{name}: the result"):
                return trees.hide_statics(result, is_static)

        return jit_checked(self.name, traced, options)

    def rewrapped(self) -> Any:
        """Return the function that another `wrap` of this one starts from."""
        if self._packs is None and self.is_static is None:
            return self.compiled or self.jitted
        return Source(self.given, self.jit_options).jitted if self.jit_options else self.given

    def call_unjitted(self, args: Sequence[object], kwargs: Mapping[str, object], originals: object = ()) -> object:
        """Call the function under a JAX transformation, or with jit disabled. `originals` are the caller's trees."""
        result = _refusing_lost_updates(self.name, self.fn, originals)(
            *map(packing.unpack_traced, args), **{name: packing.unpack_traced(value) for name, value in kwargs.items()}
        )
        return result if self._packs is None else prefix.packed(self.name, self._packs, result)

    def positional_names(self, count: int) -> list[str]:
        return positional_names(self.fn, count)

    def statics(self, count: int, keywords: tuple[str, ...]) -> Statics:
        """Find the arguments of such a call that jax.jit holds static.

        JAX has no public way to ask, but it flattens every other argument before it traces.
        """
        if not self.may_have_statics:
            return (), ()
        args = [_Spy() for _ in range(count)]
        kwargs = {name: _Spy() for name in sorted(keywords)}
        # This one is never static, so its invalid leaf stops JAX before it runs the function.
        last = _Spy()
        try:
            self.jitted.trace(*args, **kwargs, _jaxbridge_spy=last)
        except (TypeError, ValueError) as error:
            if not last.flattened:
                raise BridgeTypeError(f"{self.name}: jax.jit rejects a call of this form: {error}") from error
        return (
            tuple(index for index, spy in enumerate(args) if not spy.flattened),
            tuple(name for name, spy in kwargs.items() if not spy.flattened),
        )


@jax.tree_util.register_pytree_node_class
class _Spy:
    flattened = False

    def tree_flatten(self) -> tuple[tuple[object], None]:
        self.flattened = True
        return (object(),), None

    @classmethod
    def tree_unflatten(cls, aux: None, leaves: Iterable[object]) -> "_Spy":
        return cls()
