"""A torch module as a pure JAX function of its parameters and buffers."""

import functools
import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import ArrayLike
from torch import Tensor

import jaxbridge
from jaxbridge._backends.torch import containers, internals, operations, tapes
from jaxbridge._backends.torch.hooks import CallbackScope
from jaxbridge._backends.torch.internals import FakeTensor, tree_map, tree_map_only
from jaxbridge._backends.torch.tensors import HOST, NUMPY_DTYPES, TORCH_DTYPES

Arrays = dict[str, Any]

# A run borrows its module and torch's default generators, either of which other runs may share.
_lock = threading.RLock()


class ModelTypeError(jaxbridge.BridgeError, TypeError):
    """A module, an argument or a result of a kind that cannot be used."""


class ModelValueError(jaxbridge.BridgeError, ValueError):
    """State that does not fit its module."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """An argument that is no array. Its type tells 1 from True."""

    kind: type
    value: Hashable


class Apply:
    """`apply(params, buffers, *args, key=None, **kwargs)` gives the module's result and its new buffers."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._model = model = _Model(module)
        self.__name__ = model.name

        def forward(*args: Any) -> object:
            return model.run(*args)

        forward.__name__ = model.name
        self._call = jaxbridge.callback(forward, library="torch")
        self._call_sampled = jaxbridge.callback(forward, model.specs_from_zeros, library="torch")

    def __repr__(self) -> str:
        return f"<jaxbridge.torch.functional of {self.__name__}>"

    def initial_state(self) -> tuple[Arrays, Arrays]:
        model = self._model
        arrays = {name: _to_jax(f"{model.name}: {name}", tensor) for name, tensor in model.tensors().items()}
        return {name: arrays[name] for name in model.params}, {name: arrays[name] for name in model.buffers}

    def __call__(
        self,
        params: Mapping[str, ArrayLike],
        buffers: Mapping[str, jax.Array],
        /,
        *args: object,
        key: ArrayLike | None = None,
        **kwargs: object,
    ) -> tuple[Any, Arrays]:
        model = self._model
        model.check("params", params, model.params)
        model.check("buffers", buffers, model.buffers)
        containers.register_containers()
        seed = None if key is None else _seed(model.name, key)
        # The order of these keys means nothing, and JAX's own needs no work on each call.
        state = dict(sorted({**params, **jax.lax.stop_gradient(dict(buffers))}.items()))
        widens = _Static(bool, not jax.config.jax_enable_x64)
        arguments = state, seed, widens, *tree_map(_as_argument, (args, kwargs))
        result, changed = self._run(arguments)
        changed = {name: value.astype(buffers[name].dtype) for name, value in jax.lax.stop_gradient(changed).items()}
        return result, {**buffers, **changed}

    def _run(self, arguments: tuple[object, ...]) -> Any:
        try:
            return self._call(*arguments)
        except TypeError as error:
            if not isinstance(error, jaxbridge.BridgeError) or self._call is self._call_sampled:
                raise
        # Fake tensors stop a module that branches on its data. A run leaves no trace, so one on zeros can stand in.
        results = self._call_sampled(*arguments)
        self._call = self._call_sampled
        return results


def _seed(name: str, key: ArrayLike) -> jax.Array:
    try:
        return jax.random.bits(key, (2,), jnp.uint32)
    except (TypeError, ValueError) as error:
        raise ModelTypeError(f"{name}: key is not one PRNG key ({error}). Pass jax.random.key(0).") from error


def _as_argument(leaf: object) -> object:
    is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype")
    if is_array or not jax.tree_util.all_leaves([leaf]):
        return leaf
    try:
        hash(leaf)
    except TypeError:
        raise ModelTypeError(f"a {type(leaf).__name__} is neither an array nor hashable. Pass one that is.") from None
    return _Static(type(leaf), leaf)


def _to_jax(subject: str, tensor: Tensor) -> Any:
    if tensor.dtype not in NUMPY_DTYPES:
        raise ModelTypeError(f"{subject} has dtype {tensor.dtype}, which JAX lacks. Convert the module first.")
    narrow = tensor.detach().to(TORCH_DTYPES[np.dtype(jax.dtypes.canonicalize_dtype(NUMPY_DTYPES[tensor.dtype]))])
    if not (tensor.is_floating_point() or tensor.is_complex() or torch.equal(narrow.to(tensor.dtype), tensor)):
        raise ModelValueError(f"{subject} does not fit {narrow.dtype}. Turn x64 on.")
    return jaxbridge.asarray(narrow, to="jax", copy=True)


class _Model:
    """A module as it was when this was made: where its tensors lie, and the mode of each part."""

    def __init__(self, module: torch.nn.Module) -> None:
        if not isinstance(module, torch.nn.Module):
            raise ModelTypeError(f"functional got a {type(module).__name__}. Pass a torch.nn.Module.")
        if isinstance(module, torch.jit.ScriptModule):
            raise ModelTypeError("functional cannot replace the tensors of a ScriptModule. Pass the original module.")
        self.name, self._module = type(module).__name__, module
        self._modes = [(part, part.training) for part in module.modules()]
        # A tied tensor has several places, and the name of the first.
        self._places: dict[str, list[tuple[dict[str, Tensor | None], str]]] = {}
        names: dict[int, str] = {}
        saved: set[str] = set()
        for prefix, part in module.named_modules():
            for table in internals.own_tensors(part):
                for key, tensor in table.items():
                    if tensor is not None:
                        name = names.setdefault(id(tensor), f"{prefix}.{key}".removeprefix("."))
                        self._places.setdefault(name, []).append((table, key))
                        saved.update([name] if internals.is_persistent(part, key) else [])
        tensors = self.tensors()
        for name, tensor in tensors.items():
            if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ModelValueError(f"{self.name}: {name} has no values yet. Load them, or run the module once.")
        is_parameter = {name: isinstance(tensor, torch.nn.Parameter) for name, tensor in tensors.items()}
        self._types = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        self._device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
        self._unsaved = {name: tensor.detach().clone() for name, tensor in tensors.items() if name not in saved}
        self.params = [name for name in tensors if is_parameter[name] and tensors[name].requires_grad]
        self.buffers = [name for name in tensors if name in saved and name not in self.params]
        # Frozen parameters do not change, so they need not be copied out.
        self._changing = [name for name in self.buffers if not is_parameter[name]]

    def tensors(self) -> dict[str, Tensor]:
        return {name: table[key] for name, ((table, key), *_) in self._places.items()}

    def check(self, label: str, given: object, names: list[str]) -> None:
        if not isinstance(given, Mapping):
            raise ModelTypeError(f"{self.name}: {label} is a {type(given).__name__}. Pass the dict from functional.")
        for name in sorted(given.keys() ^ set(names), key=str):
            fault = "has the unknown entry" if name in given else "lacks"
            raise ModelValueError(f"{self.name}: {label} {fault} {name!r}. Pass the keys that functional gave.")
        for name in names:
            if (shape := getattr(given[name], "shape", None)) != self._types[name][0]:
                raise ModelValueError(
                    f"{self.name}: {label}[{name!r}] has shape {shape}. Pass an array of shape {self._types[name][0]}."
                )

    def specs_from_zeros(self, state: dict[str, Any], seed: jax.ShapeDtypeStruct | None, *specs: object) -> object:
        def zeros(spec: jax.ShapeDtypeStruct) -> Tensor:
            return torch.zeros(spec.shape, dtype=TORCH_DTYPES[spec.dtype], device=self._device)

        def spec_of(tensor: Tensor) -> jax.ShapeDtypeStruct:
            if not isinstance(tensor, torch.Tensor):
                raise ModelTypeError(
                    f"it returns a {type(tensor).__name__}, which is neither a tensor nor a known container. "
                    "Have the module leave it out, as use_cache=False does for a Hugging Face model."
                )
            return jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(NUMPY_DTYPES[tensor.dtype]))

        with _lock, CallbackScope(HOST, None):
            own = self.tensors()
            state = {name: zeros(spec).copy_(own[name].detach()) for name, spec in state.items()}
            # Torch's map keeps the order of dicts, and JAX's knows the other nodes.
            arguments = tree_map(lambda node: jax.tree.map(zeros, node), specs)
            results = self.run(state, torch.zeros(2, dtype=torch.int64), *arguments)
        containers.register_containers()
        return jax.tree.map(spec_of, jax.tree.map(lambda y: tuple(y) if isinstance(y, tuple) else y, results))

    def run(
        self,
        state: dict[str, Tensor],
        seed: Tensor | None,
        widens: _Static,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> tuple[object, dict[str, Tensor]]:
        # Any one argument tells where the run is, and whether it is only for shapes.
        first = next(iter(state.values() or jax.tree.leaves((seed, args, kwargs))), None)
        device = self._device if first is None else first.device
        args, kwargs = tree_map_only(_Static, lambda static: static.value, (args, kwargs))
        if widens.value:
            # JAX has narrowed them, and torch wants 64 bits for labels and indices.
            args, kwargs = tree_map_only(
                torch.Tensor, lambda x: x.long() if x.dtype is torch.int32 else x, (args, kwargs)
            )
        state = {name: x.to(self._types[name][1]) if x.dtype is torch.int32 else x for name, x in state.items()}
        state |= {name: tensor.to(device, copy=True) for name, tensor in self._unsaved.items()}
        tapes.during_backward(functools.partial(self._holding, state))
        with self._holding(state):
            if isinstance(first, FakeTensor):
                result = self._module(*args, **kwargs)
            else:
                result = self._call_seeded(seed, device, args, kwargs)
            after = self.tensors() if self._changing else {}
        return result, {name: after[name].detach() for name in self._changing}

    def _call_seeded(
        self, seed: Tensor | None, device: torch.device, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        before = operations.random_state(device)
        if seed is not None:
            low, high = seed.tolist()
            try:
                for generator in operations.generators(device):
                    generator.manual_seed(high << 32 | low)
                return self._module(*args, **kwargs)
            finally:
                operations.set_random_state(device, before)
        result = self._module(*args, **kwargs)
        # Another thread may have moved the generator.
        if operations.has_drawn(device, before):
            copies = {name: tensor.detach().clone() for name, tensor in self.tensors().items()}
            with self._holding(copies), operations.Draws(device) as draws:
                self._module(*args, **kwargs)
            if draws.names:
                operations.set_random_state(device, before)
                raise ModelValueError(
                    f"it draws random numbers ({draws.names[0]}). Pass key=, or call eval() before functional."
                )
        return result

    @contextmanager
    def _holding(self, state: dict[str, Tensor]) -> Iterator[None]:
        """The module with these tensors and its recorded modes. Afterwards its attributes are as they were."""
        with _lock:
            tables = [table for part, _ in self._modes for table in (vars(part), *internals.own_tensors(part))]
            earlier = list(map(dict, tables))
            try:
                for part, is_training in self._modes:
                    vars(part)["training"] = is_training
                for name, places in self._places.items():
                    for table, key in places:
                        table[key] = state[name]
                yield
            finally:
                for table, contents in zip(tables, earlier, strict=True):
                    table.update(contents)
                    for key in list(table.keys() - contents.keys()) if len(table) != len(contents) else ():
                        del table[key]
