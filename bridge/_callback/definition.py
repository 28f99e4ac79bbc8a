"""From a callback's options and one call of it to a routine, with the derivatives that its user gave."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxbridge import _dtypes, _memory
from jaxbridge._backend import HOST, check_dtype
from jaxbridge._callback import linear  # noqa: F401 (registers the rules for differentiation)
from jaxbridge._callback.autodiff import inexact, missing_rule
from jaxbridge._callback.forms import Form, flat_function, leaves_like
from jaxbridge._callback.primitive import Positions, Routine, Rules
from jaxbridge._callback.site import Manner, Site, Spec
from jaxbridge._errors import BridgeTypeError, BridgeValueError, naming, quoted, type_name
from jaxbridge._source import positional_names

Function = Callable[..., Any]
_SAY_THEM = "Pass result_specs: a jax.ShapeDtypeStruct, a pytree of them, or a function such as `lambda x: x`."


@dataclass(frozen=True)
class Definition:
    fn: Function
    manner: Manner
    result_specs: Any
    batched: Function | None = None
    jvp: "Function | Definition | None" = None
    vjp: "Function | Definition | None" = None

    def __post_init__(self) -> None:
        if self.result_specs is None and (self.manner.inplace or self.manner.backend.infer_specs is None):
            cause = "it works in place" if self.manner.inplace else f"{self.manner.backend.name} would have to run it"
            raise BridgeTypeError(f"{self.manner.subject}: its results cannot be inferred, since {cause}. {_SAY_THEM}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """JAX arrays are the operands, and everything else is static."""
        form, arrays = Form.split(args, kwargs)
        out_tree: Any
        with naming(self.manner.subject):
            if self.manner.inplace and "out" in kwargs:
                raise BridgeTypeError("JAX provides out, since inplace=True. Leave it out, and use the result.")
            inputs = [self._spec(label, x) for label, x in zip(self._labels(form, arrays), arrays, strict=True)]
            declared, out_tree = jax.tree.flatten_with_path(self._declare(form, inputs))
            outputs = [self._spec(f"result{jax.tree_util.keystr(keys)}", like) for keys, like in declared]
            _check_results(inputs, outputs)
        rules = UserRules(self, form, inputs, out_tree, outputs) if self.jvp or self.vjp else None
        site = Site(self.manner, flat_function(form.bound(self.fn), out_tree, self.manner.inplace), inputs, outputs)
        for_batch = None
        if self.batched is not None:
            function = flat_function(form.bound(self.batched), out_tree, self.manner.inplace)
            for_batch = functools.partial(_batched, Site(self.manner, function, inputs, outputs), rules)
        return out_tree.unflatten(Routine(site, rules, for_batch)(arrays))

    def _labels(self, form: Form, arrays: Sequence[Any]) -> list[str]:
        args, kwargs = form.fill(arrays, with_statics=False)
        named = [*zip(positional_names(self.fn, len(args)), args, strict=True), *sorted(kwargs.items())]
        paths = [(name, keys) for name, tree in named for keys, _ in jax.tree.flatten_with_path(tree)[0]]
        return [f"argument {name}{jax.tree_util.keystr(keys)}" for name, keys in paths]

    def _spec(self, label: str, like: Any) -> Spec:
        with naming(label):
            if isinstance(like, type) or not (hasattr(like, "shape") and hasattr(like, "dtype")):
                raise BridgeTypeError(f"a {type_name(type(like))} has no shape and dtype. {_SAY_THEM}")
            is_key = isinstance(like, jax.Array | jax.ShapeDtypeStruct) and not _dtypes.is_numeric(like.dtype)
            dtype = like.dtype if is_key else _dtypes.native(_dtypes.as_dtype(like.dtype))
            if not _dtypes.crosses_dlpack(dtype):
                raise BridgeTypeError(
                    f"no callback can take dtype {dtype}. Cast it, or use a key's jax.random.key_data."
                )
            check_dtype(self.manner.backend, dtype)
            return Spec(label, _memory.dense(1, _dtypes.as_shape(like.shape), dtype, HOST, None).shape, dtype)

    def _declare(self, form: Form, inputs: Sequence[Spec]) -> Any:
        specs = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in inputs]
        if callable(self.result_specs) and not isinstance(self.result_specs, type):
            return form.bound(self.result_specs)(*specs)
        if self.result_specs is not None:
            return self.result_specs
        infer, trees = self.manner.backend.infer_specs, list[Any]()
        assert infer is not None

        def flat(*arrays: Any) -> list[Any]:
            # A tuple of a kind that JAX does not know, as torch.max gives, would be taken for a leaf.
            results = jax.tree.map(lambda y: tuple(y) if isinstance(y, tuple) else y, form.bound(self.fn)(*arrays))
            trees.append(jax.tree.structure(results))
            return jax.tree.leaves(results)

        try:
            found = infer(flat, [(spec.shape, spec.dtype) for spec in inputs])
        except Exception as error:
            raise BridgeTypeError(
                f"its results cannot be inferred without data ({quoted(error)}). {_SAY_THEM}"
            ) from error
        return trees[-1].unflatten([jax.ShapeDtypeStruct(*each) for each in found])


def _check_results(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
    if not outputs:
        raise BridgeValueError("it has no results, so JAX would drop it. For an effect alone, use jax.debug.callback.")
    # A wrapped function may hold 64-bit integers while x64 is off.
    given = {spec.dtype for spec in inputs}
    for spec in outputs:
        if jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype and spec.dtype not in given:
            raise BridgeTypeError(
                f"{spec.label}: it is {spec}, which JAX would narrow. Cast it in the function, or turn x64 on."
            )


def _batched(model: Site, rules: Rules | None, size: int) -> Routine:
    sides = [[spec._replace(shape=(size, *spec.shape)) for spec in side] for side in (model.inputs, model.outputs)]
    for_batch = functools.partial(_batched, model, rules)
    return Routine(Site(model.manner, model.function, *sides), rules and MappedRules(rules), for_batch, size)


@dataclass(frozen=True)
class MappedRules:
    each: Rules

    def push(self, primals: Sequence[Any], inputs: Positions, tangents: Sequence[Any]) -> Sequence[Any]:
        return jax.vmap(lambda xs, tangents: self.each.push(xs, inputs, tangents))(primals, tangents)

    def pull(self, primals: Sequence[Any], inputs: Positions, cotangents: dict[int, Any]) -> Sequence[Any]:
        return jax.vmap(lambda xs, cotangents: self.each.pull(xs, inputs, cotangents))(primals, cotangents)


@dataclass(frozen=True)
class UserRules:
    """`jvp=` and `vjp=`, for one call's form."""

    owner: Definition
    form: Form
    inputs: Sequence[Spec]
    out_tree: Any
    outputs: Sequence[Spec]

    def push(self, primals: Sequence[Any], inputs: Positions, tangents: Sequence[Any]) -> Sequence[Any]:
        self._check_positional(inputs)
        given = self.form.fill(_completed(self.inputs, dict(zip(inputs, tangents, strict=True))), with_statics=False)[0]
        wanted = {at: self.outputs[at] for at in inexact(self.outputs)}
        return self._apply("jvp", primals, given, self.out_tree, wanted, "tangent")

    def pull(self, primals: Sequence[Any], inputs: Positions, cotangents: dict[int, Any]) -> Sequence[Any]:
        self._check_positional(inputs)
        given = self.out_tree.unflatten(_completed(self.outputs, cotangents))
        wanted = {self.form.places[at]: self.inputs[at] for at in inputs}
        return self._apply("vjp", primals, given, self.form.tree.children()[0], wanted, "cotangent")

    def _check_positional(self, inputs: Positions) -> None:
        for at in inputs:
            if self.form.places[at] >= self.form.tree.children()[0].num_leaves:
                raise BridgeTypeError(
                    f"{self.owner.manner.subject}: {self.inputs[at].label}: jvp= and vjp= cover only positional "
                    "arguments. Pass it by position, or use stop_gradient."
                )

    def _apply(
        self, kind: str, primals: Sequence[Any], given: Any, tree: Any, wanted: dict[int, Spec], noun: str
    ) -> list[Any]:
        """The leaves that are `wanted` of a rule's answer, which has the structure `tree`."""
        rule, manner = getattr(self.owner, kind), self.owner.manner
        if rule is None:
            raise missing_rule(manner.subject, kind)
        specs = [spec._replace(label=f"the {noun} of {spec.label}") for spec in wanted.values()]
        is_lone = kind == "vjp" and len(tree.children()) == 1

        def pick(answer: Any) -> list[Any]:
            answer = (answer,) if is_lone and not isinstance(answer, tuple | list) else answer
            leaves = leaves_like(tree, answer, f"its {noun}s")
            return [leaves[at] for at in wanted]

        args, kwargs = self.form.fill(primals)
        derived = replace(manner, name=f"{manner.name}'s {kind}", inplace=False, none_is_zero=True)
        if isinstance(rule, Definition):
            with naming(derived.subject):
                return list(map(_checked, specs, pick(rule(args, given, **kwargs))))
        form, arrays = Form.split((args, given), kwargs)
        labels = Definition(rule, derived, ())._labels(form, arrays)
        inputs = [Spec(label, x.shape, x.dtype) for label, x in zip(labels, arrays, strict=True)]
        call = form.bound(rule)
        return Routine(Site(derived, lambda arguments, _: pick(call(*arguments)), inputs, specs), None, None)(arrays)


def _completed(specs: Sequence[Spec], known: dict[int, Any]) -> list[Any]:
    """Zeros for the others, or None for those that have no derivative."""
    filled = {at: known[at] if at in known else jnp.zeros(specs[at].shape, specs[at].dtype) for at in inexact(specs)}
    return [filled.get(at) for at in range(len(specs))]


def _checked(spec: Spec, array: Any) -> Any:
    if array is None:
        return jnp.zeros(spec.shape, spec.dtype)
    spec.check(array.shape, array.dtype)
    return array
