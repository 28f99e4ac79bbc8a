"""Operation: one signature of a wrapped function, in the flat form that a library's differentiation wants."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbridge import _core
from jaxbridge._arrays.asarray import asarray
from jaxbridge._base import dtypes
from jaxbridge._base.backend import Backend, Shape
from jaxbridge._base.errors import BridgeBufferError, BridgeRuntimeError, BridgeTypeError
from jaxbridge._base.leaf_types import NOBODY, Role
from jaxbridge._callback import tapes
from jaxbridge._function.caller import Caller
from jaxbridge._function.linearization import Linearization
from jaxbridge._jax import internals
from jaxbridge._jax.callback_effect import EFFECT
from jaxbridge._program import custom_rules, derivatives, tracing
from jaxbridge._program.arguments import Argument, Call, examine, flat_call
from jaxbridge._program.packing import Packed
from jaxbridge._program.placement import choose_target
from jaxbridge._program.source import Source
from jaxbridge._program.trees import result_spec
from jaxbridge._routes.router import ExecutionConfig, Router

_DERIVED_LIMIT = 64


class _Origin(NamedTuple):
    """An operation's first call, its trace, and the derivations since. Each is a method's name and its arguments."""

    router: Router
    call: Call
    config: ExecutionConfig
    trace: tracing.Trace
    derivations: tuple[tuple[Any, ...], ...]

    def call_with(self, shapes: Sequence[Shape]) -> Call:
        pairs = zip(self.call.arguments, shapes, strict=False)
        return replace(self.call, arguments=[replace(argument, shape=tuple(shape)) for argument, shape in pairs])

    def checked(self, derivative: derivatives.Flat) -> derivatives.Flat:
        """Have a derivative raise while it is traced, if its custom rules may read other values than the call did."""

        def if_unchanged(*leaves: object) -> Sequence[Any]:
            if custom_rules.has_changed(self.trace.lojax, self._trace_anew):
                raise self._changed()
            return derivative(*leaves)

        return if_unchanged if custom_rules.has_custom_rule(self.trace.jaxpr) else derivative

    def _trace_anew(self) -> Any:
        (placement, precision), is_forced = self.config, self.router.options.device is not None
        try:
            trace = tracing.trace(self.router.source, self.call, placement.device, is_forced, precision, anew=True)
        except Exception as error:
            raise self._changed() from error
        return trace.lojax

    def _changed(self) -> BridgeRuntimeError:
        return BridgeRuntimeError(
            f"{self.router.source.name}: something that it closes over has changed since it was traced, so its custom "
            "derivative rules may not match its results. Pass what changes as an argument, or call "
            "jax.clear_caches() after the change and call the function again."
        )


class Operation:
    """A wrapped function at one signature, from flat arguments to flat results. A backend's `apply` is given one.

    It changes no argument, is compiled when it is first called, and keeps JAX's settings as they were when the
    call was made. Its arguments are the backend's arrays, JAX arrays and numbers. Derived operations are cached.

    Attributes:
        name: The function's name, for errors.
        in_shapes: The shape of each argument.
        out_specs: A `jax.ShapeDtypeStruct` for each result. PRNG keys stay JAX arrays.
        device: Where the results are made: a CUDA ordinal, or -1 for the host.
        is_pure: Whether running it twice or not at all changes nothing but what it prints. Derivatives need that.
        has_callbacks: Whether it holds a callback without `pure=True`. Its derivatives should then come from `saving`.
        saves_residuals: Whether its user has asked for its `vjp` to come from `saving`.
        saved_count: How many of its last results are saved values, which is 0 unless it came from `saving`.
    """

    def __init__(
        self, backend: Backend, router: Router, call: Call, config: ExecutionConfig, settings: internals.Scope
    ) -> None:
        source, options, device = router.source, router.options, config.placement.device
        self.in_shapes = tuple(argument.shape for argument in call.arguments)
        first_call = call.without_arrays()
        self._numbers = first_call.leaves
        with settings():
            self._trace = tracing.trace(source, call, device, options.device is not None, config.precision)
            checks_values = (jax.config.jax_debug_nans or jax.config.jax_debug_infs) and not jax.config.jax_disable_jit
        self._origin = _Origin(router, first_call, config, self._trace, ())
        if self._trace.donates:
            if options.copy is False:
                raise BridgeBufferError(
                    f"{source.name}: {backend.name} may need its donated arguments again, so they must be copied, "
                    "but copy=False. Donate nothing, or allow the copy with copy=None."
                )
            router = router.with_options(replace(options, copy=True))
        self.name, self.is_pure = source.name, self._trace.is_pure
        self.has_callbacks = self._trace.jaxpr is not None and EFFECT in self._trace.jaxpr.effects
        self.saves_residuals = options.residuals == "save" and self._trace.jaxpr is not None
        self.saved_count, self._handles = 0, list[int]()
        self._rules: Any = derivatives
        self.out_specs = tuple(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in self._trace.out_types)
        self.device = choose_target(call.arguments, options.library, device).location
        self._backend, self._router, self._settings = backend, router, settings
        self._config = ExecutionConfig(config.placement, self._trace.precision)
        self._arguments = call.arguments
        self._has_one_result = self._trace.out_tree.num_nodes == self._trace.out_tree.num_leaves
        if checks_values and self._trace.jaxpr is not None:
            # JAX would call the function from another trace than the one that the derivatives come from.
            router = self._router_for(derivatives.evaluated(self._trace.jaxpr), self.name)
            call, self._has_one_result = flat_call(call.arguments, call.leaves), False
        self._run = _Runner(router, call, config, settings)._call_flat
        if self.has_callbacks:
            self._handles = [index for index, spec in enumerate(self.out_specs) if tapes.is_handle(spec)]
        self._derived: dict[tuple[Hashable, ...], Operation] = {}

    def __repr__(self) -> str:
        return f"<jaxbridge.Operation of {self.name}>"

    def __call__(self, /, *arguments: object) -> list[Any]:
        """Compute the results. The backend is not asked to intercept."""
        results = self._run(arguments)
        leaves = [results] if self._has_one_result else _core.flatten(results)[0]
        if len(leaves) != len(self.out_specs):
            leaves = result_spec(results)[1]
        for index in self._handles:
            # A tape lives while a JAX array holds its handle, and now also while the backend's array does.
            weakref.finalize(leaves[index], id, asarray(leaves[index], to="jax", copy=True)).atexit = False
        return leaves

    def saving(self, inputs: Sequence[int]) -> "Operation":
        """Return the same operation with more results: values that are saved for its derivatives.

        Its `vjp` and `jvp` take those values between the arguments and the seeds. A `vjp` by `inputs` then runs no
        callback again. Any other derivative does, and raises if the values change.
        """
        key = "saving", tuple(inputs)
        if (known := self._derived.get(key)) is not None:
            return known
        rules = Linearization(self._trace.jaxpr, inputs, is_repeatable=not self.has_callbacks)
        derived = self._make(key, rules.forward, list(self._arguments))
        derived.name, derived._rules = self.name, rules
        derived.saved_count = len(derived.out_specs) - len(self.out_specs)
        return self._cache(key, derived)

    def vjp(self, inputs: Sequence[int], outputs: Sequence[int]) -> "Operation":
        """Derive a map from the arguments and a cotangent for each of `outputs` to a gradient for each of `inputs`.

        Both are lists of positions. Complex numbers get the conjugate transpose, unlike in `jax.vjp`.
        """
        key = "vjp", tuple(inputs), tuple(outputs)
        return self._derived.get(key) or self._derive(
            key,
            self._rule(self._rules.adjoint),
            [*self._with_saved(), *(self._like_result(at, "cotangent") for at in outputs)],
        )

    def jvp(self, inputs: Sequence[int], outputs: Sequence[int]) -> "Operation":
        """Derive a map from the arguments and a tangent for each of `inputs` to a tangent for each of `outputs`."""
        key = "jvp", tuple(inputs), tuple(outputs)
        return self._derived.get(key) or self._derive(
            key,
            self._rule(self._rules.linearised),
            [*self._with_saved(), *(self._arguments[index] for index in inputs)],
        )

    def vmap(self, axes: Sequence[int | None], size: int) -> "Operation":
        """Map over a new axis of each argument that has one in `axes`. Results get it first, except PRNG keys."""
        key = "vmap", tuple(axes), size
        if (known := self._derived.get(key)) is not None:
            return known
        out_axes = [0 if dtypes.is_numeric(spec.dtype) else None for spec in self.out_specs]
        arguments = [
            a if axis is None else replace(a, shape=(*a.shape[:axis], size, *a.shape[axis:]))
            for a, axis in zip(self._arguments, axes, strict=True)
        ]
        return self._derive(key, functools.partial(derivatives.batched, out_axes), arguments)

    def resized(self, shapes: Sequence[Shape]) -> "Operation":
        """Trace the same function anew for arguments of these shapes. An operation from `vmap` cannot be resized."""
        origin = self._origin
        if any(key[0] == "vmap" for key in origin.derivations):
            raise BridgeTypeError(f"{self.name} was traced for one size of its batch. Trace the call again.")
        operation = Operation(self._backend, origin.router, origin.call_with(shapes), origin.config, self._settings)
        if operation._trace.out_tree != origin.trace.out_tree:
            raise BridgeTypeError(
                f"{self.name}: for arguments shaped {tuple(shapes)} its results have another structure or other "
                "static values than it was traced for. Trace each size apart, as torch.compile does with dynamic=False."
            )
        for method, *arguments in origin.derivations:
            operation = getattr(operation, method)(*arguments)
        return operation

    def out_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]] | None:
        """Infer the results' shapes from those of `jax.export.symbolic_shape`, or None if sizes must be known."""
        origin = self._origin
        if any(key[0] not in ("vjp", "jvp") for key in origin.derivations):
            return None
        router, device = origin.router, origin.config.placement.device
        with self._settings():
            call, is_forced = origin.call_with([tuple(shape) for shape in shapes]), router.options.device is not None
            results = tracing.out_shapes(router.source, call, origin.call, device, is_forced, origin.config.precision)
        for method, inputs, outputs in origin.derivations:
            results = results and (
                [tuple(shapes[at]) for at in inputs] if method == "vjp" else [results[at] for at in outputs]
            )
        return results

    def retain(self, value: object) -> None:
        """Keep `value` alive for as long as the wrapped function lives, as a compiled graph may need."""
        self._router.retained.append(value)

    def _sources_of(self, outputs: Sequence[int]) -> list[int]:
        """Find the arguments by which any of these results may have a derivative."""
        inputs = [at for at, a in enumerate(self._arguments) if a.dtype and jnp.issubdtype(a.dtype, jnp.inexact)]
        # Without a derivative of JAX's to read, any of them may.
        with suppress(Exception), self._settings(), self._config.precision.tracing():
            return derivatives.sources(self._trace.jaxpr, inputs, outputs)
        return inputs

    def _rule(self, rule: Callable[..., derivatives.Flat]) -> Callable[..., derivatives.Flat]:
        # Only its text shows all of a treedef's nodes, including those that a FlatTree hides.
        structures = self._origin.call.structure.without_statics(), self._origin.trace.out_tree
        return functools.partial(rule, is_packed=f"CustomNode({Packed.__name__}[" in str(structures))

    def _with_saved(self) -> list[Argument]:
        saved = range(len(self.out_specs) - self.saved_count, len(self.out_specs))
        return [*self._arguments, *(self._like_result(index, "saved value") for index in saved)]

    def _like_result(self, index: int, noun: str) -> Argument:
        spec, path = self.out_specs[index], f"{noun} {index}"
        return Argument(
            path, f"{self.name}: {path}", Role.FOREIGN, self._backend, spec.shape, spec.dtype, location=self.device
        )

    def _derive(
        self, key: tuple[Hashable, ...], transform: Callable[..., derivatives.Flat], arguments: list[Argument]
    ) -> "Operation":
        return self._cache(key, self._make(key, transform, arguments))

    def _cache(self, key: tuple[Hashable, ...], derived: "Operation") -> "Operation":
        if len(self._derived) >= _DERIVED_LIMIT:
            self._derived.clear()
        return self._derived.setdefault(key, derived)

    def _make(
        self, key: tuple[Hashable, ...], transform: Callable[..., derivatives.Flat], arguments: list[Argument]
    ) -> "Operation":
        jaxpr = self._trace.jaxpr
        if jaxpr is None:
            raise BridgeTypeError(
                f"{self.name} was compiled before it was wrapped, so JAX cannot take its {key[0]}. "
                "Wrap the function or its jax.jit."
            )
        if key[0] != "vmap" and not self.is_pure:
            raise BridgeTypeError(
                f"{self.name} has a side effect, which its {key[0]} would repeat. "
                "Move that out of the function, and pass its values as arguments."
            )
        fn = transform(jaxpr, *key[1:])
        router = self._router_for(fn if key[0] == "vmap" else self._origin.checked(fn), f"{key[0]}({self.name})")
        call = flat_call(arguments, self._numbers + [None] * (len(arguments) - len(self._numbers)))
        derived = Operation(self._backend, router, call, self._config, self._settings)
        derived._origin = self._origin._replace(derivations=(*self._origin.derivations, key))
        return derived

    def _router_for(self, fn: derivatives.Flat, name: str) -> Router:
        fn.__name__ = name
        source = Source(jax.jit(fn, compiler_options=self._trace.compiler_options or None), {})
        # The function's own compilations tell of a changing argument.
        source.expects_many_signatures = True
        source.may_have_statics = False
        # The caller has no say in how a cotangent is laid out.
        router = Router(source, replace(self._router.options, copy=None, residuals="recompute"))
        router.retained = self._router.retained
        return router


class _Runner(Caller, _core.Computation):
    """Routes an operation's calls, whose layouts and devices may vary."""

    def __init__(self, router: Router, call: Call, config: ExecutionConfig, settings: internals.Scope) -> None:
        super().__init__(router)
        self._has_no_statics, self._interceptor = True, NOBODY
        self._structure, self._arguments, self._config, self._settings = (
            call.structure,
            call.arguments,
            config,
            settings,
        )

    def _examine(self, leaves: tuple[object, ...]) -> Call:
        source = self._router.source
        if len(leaves) != len(self._arguments):
            raise BridgeTypeError(f"{source.name} got {len(leaves)} arguments. Pass {len(self._arguments)}.")
        args, kwargs = self._structure.fill(leaves, for_jit=False)
        call = examine(source, tuple(args), kwargs)
        for given, wanted in zip(call.arguments, self._arguments, strict=True):
            if (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
                raise BridgeTypeError(
                    f"{given.subject}: it was traced as {wanted.dtype}{list(wanted.shape)}, and is "
                    f"{given.dtype}{list(given.shape)}. Trace the call again."
                )
        return call

    # The compiled core calls the rest.

    def _diagnose(self, args: tuple[object, ...], *unused: object) -> None:
        self._examine(args)

    def _build_route(self, args: tuple[object, ...], *unused: object) -> _core.Route:
        with self._settings():
            route = self._router.route_call(self._examine(args), _core.current_config(), self._config)
        route.trace_ref = None
        return route

    def _call_transformed(self, *unused: object) -> None:
        raise BridgeRuntimeError(f"{self._router.source.name} cannot run under a JAX transformation. Call it outside.")
