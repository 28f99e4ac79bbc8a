"""callback, and the function that it returns."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxbridge import _registry, _runtime
from jaxbridge._backend import Backend, as_target, is_jax
from jaxbridge._callback.definition import Definition, Function
from jaxbridge._callback.site import Manner
from jaxbridge._errors import BridgeError, BridgeTypeError, BridgeValueError, naming, type_name
from jaxbridge._kinds import is_foreign
from jaxbridge._options import Options
from jaxbridge._source import jit_checked, name_of, without_iterators


class Callback:
    """A function of another library, as a jitted JAX function. Made by `callback`."""

    def __init__(self, definition: Definition, jit_options: dict[str, Any], again: Callable[[], Any]) -> None:
        @functools.wraps(definition.fn, updated=())
        def traced(*args: Any, **kwargs: Any) -> Any:
            return definition(*args, **kwargs)

        traced.__name__ = traced.__qualname__ = definition.manner.name
        functools.update_wrapper(self, traced, updated=())
        if definition.manner.inplace or isinstance(definition.fn, np.ufunc):
            # JAX's decorators bind a function's signature, and `out` is not the caller's to give.
            with suppress(TypeError, ValueError):
                parameters = inspect.signature(traced).parameters.values()
                self.__signature__ = inspect.Signature([each for each in parameters if each.name != "out"])
        self._definition, self._jitted = definition, jit_checked(definition.manner.subject, traced, jit_options)
        self.trace, self.lower = self._jitted.trace, self._jitted.lower
        self._again = again

    def __reduce__(self) -> tuple[Any, ...]:
        return self._again, ()

    def __repr__(self) -> str:
        return f"<jaxbridge.{self._definition.manner.subject}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        _runtime.start()
        try:
            if not jax.config.jax_disable_jit:
                return self._jitted(*args, **kwargs)
            # Only a compiled program can lend its buffers.
            with jax.disable_jit(False):
                return self._jitted(*args, **kwargs)
        except TypeError as error:
            leaves = [] if isinstance(error, BridgeError) else jax.tree.leaves((args, kwargs))
            for leaf in leaves:
                if is_foreign(leaf) and not isinstance(leaf, np.ndarray | np.generic | bytes):
                    raise BridgeTypeError(
                        f"{self._definition.manner.subject} takes JAX arrays, and got a {type_name(type(leaf))}. "
                        "Call the function itself, or call this inside a function given to wrap."
                    ) from error
            raise


def callback(
    fn: Function,
    result_specs: Any = None,
    *,
    library: str,
    inplace: bool = False,
    pure: bool = False,
    copy: bool | None = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    vmap: str | Function = "sequential",
    jvp: Function | None = None,
    vjp: Function | None = None,
) -> Callable[..., Any]:
    """Make a function of another array library into one that JAX can jit, scan, vmap and differentiate.

    Args:
        fn: Takes arrays of `library`, in any pytrees and keywords, and returns arrays. It runs on XLA's stream.
            It must neither change nor keep its arguments, unless `copy=True`.
        result_specs: A pytree of objects with a shape and a dtype, such as `jax.ShapeDtypeStruct`; or a function
            that returns one, given `fn`'s arguments with such a struct for each array. Torch needs none.
        library: A backend's name.
        inplace: `fn` takes the keyword `out`, which is XLA's own uninitialised result, and fills it.
        pure: `fn`, and any rule below, does nothing but launch the same GPU work each time. A wrapped function
            may then record that work, and replay it without calling `fn`.
        copy: True gives `fn` its own copies of the arguments, and False never does. By default they are copied
            only if `inplace` is off and a write to them could not be noticed, as with CuPy.
        static_argnums, static_argnames: As for `jax.jit`. `fn` gets these arguments as they are.
        vmap: "sequential" calls `fn` in a loop. "batched" calls it once, with one more leading axis on every array.
            A function is called in that way instead of `fn`.
        jvp: `(args, tangents, **kwargs)` to the results' tangents, in arrays of `library`.
        vjp: `(args, cotangents, **kwargs)` to a tuple with each positional argument's cotangent, or None for zero.
            Either rule may itself be a callback. With neither, torch's autograd is used.
    """
    if not callable(fn):
        raise BridgeTypeError(f"callback got a {type_name(type(fn))}. Pass a function.")
    with naming(f"callback {name_of(fn)}"):
        Options(copy=copy)
        manner = Manner(name_of(fn), as_target(_registry.by_name(library)), inplace, pure, copy)
        _check(manner, manner.backend, vmap, {"jvp": jvp, "vjp": vjp})
    batched = vmap if callable(vmap) else fn if vmap == "batched" else None
    rules = [rule._definition if isinstance(rule, Callback) else rule for rule in (jvp, vjp)]
    statics = without_iterators({"static_argnums": static_argnums, "static_argnames": static_argnames})
    if not (result_specs is None or callable(result_specs)):
        result_specs = jax.tree.map(_without_data, result_specs)
    again = functools.partial(
        callback,
        fn,
        result_specs,
        library=library,
        inplace=inplace,
        pure=pure,
        copy=copy,
        vmap=vmap,
        jvp=jvp,
        vjp=vjp,
        **statics,
    )
    return Callback(Definition(fn, manner, result_specs, batched, *rules), statics, again)


def _without_data(like: Any) -> Any:
    """An array may stand for a spec, and is not to be kept for that."""
    is_array = isinstance(like, jax.Array | np.ndarray)
    return jax.ShapeDtypeStruct(like.shape, like.dtype) if is_array else like


def _check(manner: Manner, backend: Backend, vmap: object, rules: dict[str, object]) -> None:
    if is_jax(backend):
        raise BridgeValueError("JAX code needs no callback. Call it directly.")
    for name in ("inplace", "pure"):
        if not isinstance(getattr(manner, name), bool):
            raise BridgeTypeError(f"{name} is {getattr(manner, name)!r}. Pass True or False.")
    if not (callable(vmap) or (isinstance(vmap, str) and vmap in ("sequential", "batched"))):
        raise BridgeValueError(f"vmap is {vmap!r}. Pass 'sequential', 'batched' or a function.")
    for name, rule in rules.items():
        if not (rule is None or callable(rule)):
            raise BridgeTypeError(f"{name} is {rule!r}. Pass a function.")
    missing = [hook for hook in ("callback_scope", "private_pool", "allocate") if getattr(backend, hook) is None]
    if manner.pure and missing:
        cause = f"its backend has no {missing[0]} hook" if "cuda" in backend.platforms else "it works on the host"
        raise BridgeValueError(f"{backend.name} code cannot be recorded, because {cause}. Leave pure=True out.")
