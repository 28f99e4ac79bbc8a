"""The containers that torch's pytree knows, such as Hugging Face's outputs and TensorDict, as JAX pytrees."""

import dataclasses
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax
import torch
from torch.nn import Parameter, ParameterDict

from jaxbridge._backends.torch.internals import SUPPORTED_NODES

_LEFT_ALONE = "builtins", "collections", "torch"
_PLACEHOLDER = object()

_seen: set[object] = set()


@dataclasses.dataclass(frozen=True)
class _Layout:
    """A container without its children. Torch's context need not be hashable."""

    kind: type
    keys: tuple[Hashable, ...]
    context: object = dataclasses.field(hash=False)


class StandIn:
    """JAX's side of a container that can hold only tensors. Its entries are read by key or as attributes."""

    __slots__ = ("_children", "_layout")

    def __init__(self, layout: _Layout, children: Sequence[object]) -> None:
        self._layout, self._children = layout, children

    def keys(self) -> tuple[Hashable, ...]:
        return self._layout.keys

    def values(self) -> tuple[Any, ...]:
        return tuple(self._children)

    def items(self) -> tuple[tuple[Hashable, Any], ...]:
        return tuple(zip(self._layout.keys, self._children, strict=True))

    def __len__(self) -> int:
        return len(self._children)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._layout.keys)

    def __getitem__(self, key: Hashable) -> Any:
        return dict(zip(self._layout.keys, self._children, strict=True))[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._layout.keys:
            raise AttributeError(name)
        return self[name]

    def __repr__(self) -> str:
        return f"<{self._layout.kind.__name__} of {dict(self)}>"


def _flatten(container: Any) -> tuple[Sequence[object], _Layout]:
    if type(container) is StandIn:
        return container._children, container._layout  # noqa: SLF001
    if type(container) is ParameterDict:
        return list(container.values()), _Layout(ParameterDict, tuple(container.keys()), None)
    node = SUPPORTED_NODES[type(container)]
    children, context = node.flatten_fn(container)
    return children, _Layout(type(container), _keys(container, len(children)), context)


def _keys(container: object, count: int) -> tuple[Hashable, ...]:
    names = list(container.keys()) if isinstance(container, Mapping) else []
    if not names and dataclasses.is_dataclass(container):
        names = [each.name for each in dataclasses.fields(container) if getattr(container, each.name, None) is not None]
    return tuple(names if len(names) == count else range(count))


def _flatten_with_keys(container: object) -> tuple[Iterable[tuple[jax.tree_util.DictKey, object]], _Layout]:
    children, layout = _flatten(container)
    return list(zip(map(jax.tree_util.DictKey, layout.keys), children, strict=True)), layout


def _unflatten(layout: _Layout, children: Iterable[object]) -> object:
    children = list(children)
    if layout.kind is ParameterDict:
        # It would make a new Parameter of any other tensor, and so cut that off from its gradient.
        is_cut = any(isinstance(child, torch.Tensor) and not isinstance(child, Parameter) for child in children)
        return StandIn(layout, children) if is_cut else ParameterDict(zip(layout.keys, children, strict=True))
    node = SUPPORTED_NODES[layout.kind]
    leaves = jax.tree.leaves(children)
    if leaves and all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        return node.unflatten_fn(children, layout.context)
    if _holds_only_tensors(layout.kind):
        return StandIn(layout, children)
    # A constructor may look into what it is given, as Hugging Face's does into a lone first field.
    with suppress(Exception):
        if issubclass(layout.kind, dict) and dataclasses.is_dataclass(layout.kind):
            container = node.unflatten_fn([_PLACEHOLDER] * len(children), layout.context)
            for key, child in zip(layout.keys, children, strict=True):
                container[key] = child
        else:
            container = node.unflatten_fn(children, layout.context)
        if list(map(id, node.flatten_fn(container)[0])) == list(map(id, children)):
            return container
    return StandIn(layout, children)


def _holds_only_tensors(kind: type) -> bool:
    """TensorDict takes JAX's arrays without a word, and fails when it is used."""
    return "tensordict" in sys.modules and bool(sys.modules["tensordict"].is_tensor_collection(kind))


def register_containers() -> None:
    if len(_seen) == len(SUPPORTED_NODES):
        return
    with suppress(ValueError):
        _register(ParameterDict)
    for kind in list(SUPPORTED_NODES):
        if kind not in _seen and isinstance(kind, type) and kind.__module__.partition(".")[0] not in _LEFT_ALONE:
            # JAX refuses a type that it knows.
            with suppress(ValueError):
                _register(kind)
        _seen.add(kind)


def _register(kind: type) -> None:
    jax.tree_util.register_pytree_with_keys(kind, _flatten_with_keys, _unflatten, _flatten)


_register(StandIn)
