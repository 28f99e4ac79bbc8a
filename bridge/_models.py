"""JAX models of each kind in one form: named parameters and buffers, and a pure function of them.

Flax and Equinox are reached through `sys.modules`, since whoever has such a model has imported them.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxbridge._base import dtypes
from jaxbridge._base.errors import BridgeTypeError, type_name
from jaxbridge._program import trees
from jaxbridge._program.packing import PicklableTreeDef

Path = tuple[str, ...]
Keywords = dict[str, Any]
Forward = Callable[..., Any] | None

# The names under which models take their mode, and the value that each has in training.
_MODE_NAMES = {"train": True, "training": True, "is_training": True}
_MODE_NAMES |= {"deterministic": False, "inference": False, "use_running_average": False}


class Model:
    """It keeps no array but PRNG keys. `parameters` and `buffers` are the paths of the leaves that are given to it."""

    __name__: str
    takes_key = True

    @staticmethod
    def __jaxbridge_static__(leaf: object) -> bool:
        """A float such as a time or a rate changes from call to call."""
        return not isinstance(leaf, float) and trees.is_not_array(leaf)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_treedef": PicklableTreeDef(self._treedef)}

    def split(self, tree: object, is_parameter: Callable[[Any], bool]) -> tuple[list[Any], list[Any]]:
        """Learn the structure of `tree`, and return its parameters and its buffers."""
        self._treedef: PyTreeDef
        pairs, self._treedef = jax.tree.flatten_with_path(tree)
        self._others = [None if _is_weight(leaf) else leaf for _, leaf in pairs]
        weights = {at: (self.path_of(keys), leaf) for at, (keys, leaf) in enumerate(pairs) if _is_weight(leaf)}
        trained = [
            at for at, (_, x) in weights.items() if jnp.issubdtype(x.dtype, jnp.inexact) and is_parameter(pairs[at][0])
        ]
        self._places = trained, sorted(set(weights) - set(trained))
        self.parameters, self.buffers = ([weights[at][0] for at in places] for places in self._places)
        return [weights[at][1] for at in trained], [weights[at][1] for at in self._places[1]]

    def path_of(self, keys: Iterable[object]) -> Path:
        return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)

    def merge(self, parameters: Sequence[object], buffers: Sequence[object]) -> Any:
        return self._treedef.unflatten(self._leaves(parameters, buffers))

    def _leaves(self, parameters: Sequence[object], buffers: Sequence[object]) -> list[object]:
        leaves = list(self._others)
        for at, leaf in zip([*self._places[0], *self._places[1]], [*parameters, *buffers], strict=True):
            leaves[at] = leaf
        return leaves

    def rebuild(self, tree: object) -> Any:
        """What the user gave, from the tree that was split."""
        return tree

    def run(
        self, tree: object, key: jax.Array | None, training: bool, args: Sequence[object], kwargs: Keywords
    ) -> tuple[Any, Any]:
        """The result, and the tree as the call has left it."""
        raise NotImplementedError

    def __call__(
        self,
        parameters: Sequence[jax.Array],
        buffers: Sequence[jax.Array],
        seed: jax.Array | None,
        training: bool,
        autocast: str | None,
        args: Sequence[object],
        kwargs: Keywords,
    ) -> tuple[Any, dict[int, jax.Array]]:
        """The result, and by position each buffer that has changed."""
        if autocast is not None:
            parameters, args, kwargs = jax.tree.map(lambda x: _cast(x, autocast), (parameters, args, kwargs))
        key = None if seed is None else jax.random.wrap_key_data(seed.astype(np.uint32), impl="threefry2x32")

        def run(leaves: list[object]) -> tuple[Any, list[Any]]:
            result, tree = self.run(self._treedef.unflatten(leaves), key, training, args, kwargs)
            leaves, treedef = trees.flatten(tree)
            if len(leaves) != len(self._others):
                raise BridgeTypeError(
                    f"The model's state was shaped {self._treedef}, and its call made that {treedef}. "
                    "Make all of its variables before giving it to Module."
                )
            return result, leaves

        given = self._leaves(parameters, buffers)
        result, leaves = run(given)
        replaced = {at for at, leaf in enumerate(leaves) if leaf is not given[at]} - set(self._places[1])
        if lost := replaced - _passed_through(run, given, replaced):
            keys = jax.tree.leaves_with_path(self._treedef.unflatten(given))[min(lost)][0]
            raise BridgeTypeError(
                f"The model's call changes {'.'.join(self.path_of(keys))}, but Module keeps changes to buffers alone. "
                "Hold it in an array that is not a parameter, and a PRNG key as its jax.random.key_data."
            )
        pairs = enumerate(zip(buffers, (leaves[at] for at in self._places[1]), strict=True))
        changed = {at: jax.lax.stop_gradient(jnp.asarray(new, old.dtype)) for at, (old, new) in pairs if new is not old}
        for at, new in changed.items():
            if new.shape != buffers[at].shape:
                name = ".".join(self.buffers[at])
                raise BridgeTypeError(f"The model changes the shape of {name} to {new.shape}. Keep it fixed.")
        return result, changed


def _passed_through(
    run: Callable[[list[object]], tuple[object, list[object]]], given: list[object], places: set[int]
) -> set[int]:
    """Those of `places` whose values `run` keeps. nnx.jit and nnx.remat give a new tracer for every variable."""
    if not (arrays := {at: given[at] for at in sorted(places) if isinstance(given[at], jax.Array)}):
        return set()

    def after(arrays: dict[int, object]) -> list[object]:
        leaves = run([arrays.get(at, leaf) for at, leaf in enumerate(given)])[1]
        return [leaves[at] for at in arrays]

    sources = _forwarded_inputs(jax.make_jaxpr(after)(arrays))
    return {at for number, at in enumerate(arrays) if sources[number] == number}


def _forwarded_inputs(jaxpr: Any) -> list[int | None]:
    """For each output, the position of the input that it is, if any."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    sources: dict[int, int | None] = {id(var): at for at, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("jit", "remat2", "checkpoint", "scan"):
            for var, at in zip(eqn.outvars, _forwarded_inputs(eqn.params["jaxpr"]), strict=True):
                if at is not None and var.aval.shape == eqn.invars[at].aval.shape:
                    sources[id(var)] = sources.get(id(eqn.invars[at]))
    return [sources.get(id(var)) for var in jaxpr.outvars]


def _is_weight(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and dtypes.is_numeric(leaf.dtype)


def _cast(x: Any, dtype: str) -> object:
    """As under torch's autocast, float64 stays as it is."""
    is_cast = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype != np.float64
    return x.astype(dtype) if is_cast else x


def _parameters_of(fn: Callable[..., object]) -> list[str]:
    try:
        return list(inspect.signature(fn).parameters)
    except (TypeError, ValueError):
        return []


def _with_defaults(
    fn: Callable[..., object], count: int, kwargs: Keywords, training: bool, **defaults: object
) -> Keywords:
    """The keywords, with the mode and each default that `fn` has a parameter for and its caller has left out."""
    defaults |= {name: training == value for name, value in _MODE_NAMES.items()}
    return {name: defaults[name] for name in _parameters_of(fn)[count:] if name in defaults} | kwargs


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


class _Plain(Model):
    def __init__(self, apply: Callable[..., object]) -> None:
        self._apply, self.takes_key = apply, "key" in _parameters_of(apply)

    def run(
        self, tree: object, key: jax.Array | None, training: bool, args: Sequence[object], kwargs: Keywords
    ) -> tuple[Any, Any]:
        return self._apply(tree, *args, **_with_defaults(self._apply, 1 + len(args), kwargs, training, key=key)), tree


class _Linen(Model):
    def __init__(self, module: Any, forward: Forward) -> None:
        self._module, self._forward = module, forward

    def path_of(self, keys: Iterable[object]) -> Path:
        # A boxed parameter's only field has no place in its name.
        return super().path_of(key for key in keys if not isinstance(key, jax.tree_util.GetAttrKey))

    def run(
        self, tree: Any, key: jax.Array | None, training: bool, args: Sequence[object], kwargs: Keywords
    ) -> tuple[Any, Any]:
        fields = {field.name for field in dataclasses.fields(self._module)}
        module = self._module.clone(
            **{name: training == value for name, value in _MODE_NAMES.items() if name in fields}
        )
        kwargs = _with_defaults(self._forward or type(module).__call__, 1 + len(args), kwargs, training)
        mutable = [name for name in tree if name != "params"]
        # Linen takes the key of any stream that it is not given from that of "params".
        result, changed = module.apply(
            tree, *args, rngs={"params": key}, mutable=mutable, method=self._forward, **kwargs
        )
        return result, {**tree, **changed}


class _Nnx(Model):
    def __init__(self, graph: object, random_state: object, forward: Callable[..., object]) -> None:
        self._graph, self._random_state, self._forward = graph, random_state, forward
        self.takes_key = bool(jax.tree.leaves(random_state) or {"key", "rngs"} & set(_parameters_of(forward)))

    def path_of(self, keys: Iterable[object]) -> Path:
        return super().path_of(keys)[:-1]

    def rebuild(self, tree: object) -> Any:
        return sys.modules["flax.nnx"].merge(self._graph, tree, self._random_state, copy=True)

    def run(self, tree: object, key: Any, training: bool, args: Sequence[object], kwargs: Keywords) -> tuple[Any, Any]:
        nnx = sys.modules["flax.nnx"]
        model = self.rebuild(tree)
        for number, (_, variable) in enumerate(nnx.iter_graph(model)):
            if isinstance(variable, nnx.RngKey):
                old = variable[...]
                seeds = jax.random.bits(jax.random.fold_in(key, number), jax.random.key_data(old).shape, np.uint32)
                variable[...] = jax.random.wrap_key_data(seeds, impl=jax.random.key_impl(old))
        model.train() if training else model.eval()
        forward = self._forward
        defaults = {"key": key, "rngs": nnx.Rngs(key)} if self.takes_key else {}
        result = forward(model, *args, **_with_defaults(forward, 1 + len(args), kwargs, training, **defaults))
        # A variable that the call has added, as by sow, is dropped.
        now = dict(nnx.to_flat_state(nnx.state(model)))
        return result, nnx.from_flat_state([(path, now[path]) for path, _ in nnx.to_flat_state(tree) if path in now])


class _Equinox(Model):
    def __init__(self, forward: Forward, has_state: bool) -> None:
        self._forward, self._has_state = forward, has_state

    def path_of(self, keys: Iterable[object]) -> Path:
        side, *rest = super().path_of(keys)
        return tuple(rest) if side == "0" else ("state", *rest)

    def rebuild(self, tree: Any) -> Any:
        return tree if self._has_state else tree[0]

    def run(
        self, tree: Any, key: jax.Array | None, training: bool, args: Sequence[object], kwargs: Keywords
    ) -> tuple[Any, Any]:
        model, state = sys.modules["equinox"].nn.inference_mode(tree[0], not training), tree[1]
        forward = self._forward or type(model).__call__
        kwargs = _with_defaults(forward, 1 + len(args), kwargs, training, key=key)
        if not self._has_state:
            return forward(model, *args, **kwargs), tree
        result, state = forward(model, *args, state=state, **kwargs)
        return result, (tree[0], state)


def describe(model: Any, state: Any, forward: Forward) -> tuple[Model, list[Any], list[Any]]:
    """The model's form, its parameters and its buffers."""
    form: Model
    if _is_instance(model, "flax.nnx", "Module"):
        _require(state is None, "an NNX model holds its own variables. Pass it alone")
        nnx = sys.modules["flax.nnx"]
        _require(callable(forward or model), "it cannot be called. Say how with forward=")
        # The copy keeps later changes to the model out.
        graph, random_state, state = nnx.split(nnx.clone(model), nnx.RngState, ...)
        form = _Nnx(graph, random_state, forward or type(model).__call__)
        trained = {tuple(map(str, path)) for path, each in nnx.to_flat_state(state) if isinstance(each, nnx.Param)}
        return form, *form.split(state, lambda keys: form.path_of(keys) in trained)
    if _is_instance(model, "flax.linen", "Module"):
        _require(hasattr(state, "keys"), "a Linen model needs its variables. Pass what its init returns")
        form = _Linen(model, forward)
        return form, *form.split(dict(state), lambda keys: keys[0].key == "params")
    if _is_instance(model, "equinox", "Module") and (state is None or _is_instance(state, "equinox.nn", "State")):
        form = _Equinox(forward, state is not None)
        return form, *form.split((model, state), lambda keys: keys[0].idx == 0)
    _require(
        callable(model) and not hasattr(model, "state_dict"),
        f"it is a {type_name(type(model))}. Pass a Flax or Equinox model, or a JAX function",
    )
    _require(
        state is not None and forward is None,
        "a plain function needs its parameters, and no forward=. Pass Module(apply, params)",
    )
    form = _Plain(model)
    return form, *form.split(state, lambda keys: True)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise BridgeTypeError(f"Module: argument model: {otherwise}.")
