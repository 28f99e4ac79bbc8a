"""The Python state that a function can reach, so that what a trial run changes can be put back."""

import functools
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

_CONTAINERS = dict, list, set, deque
# Their objects may belong to other threads, and hold no cache of the function's.
_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy", "torch"}
_UNSET = object()


class Snapshot:
    """It follows closures, the globals that code names, attributes and containers."""

    def __init__(self, fn: object) -> None:
        self.modules: list[torch.nn.Module] = []
        # Each holder of references, what it held, and whether it is part of a module.
        self._contents: dict[int, tuple[object, list[object], bool]] = {}
        self._walk([fn], in_module=False)
        self._walk(list(self.modules), in_module=True)

    def _walk(self, waiting: list[Any], in_module: bool) -> None:
        seen: dict[int, object] = {}
        while waiting:
            if id(thing := waiting.pop()) in seen:
                continue
            seen[id(thing)] = thing
            if in_module and issubclass(type(thing), types.FunctionType | type):
                continue
            if not in_module and issubclass(type(thing), torch.nn.Module):
                self.modules.append(thing)
            if type(thing) is types.FunctionType and _is_own(thing):
                self._contents.setdefault(id(thing.__globals__), (thing.__globals__, _held(thing.__globals__), False))
            elif issubclass(type(thing), (*_CONTAINERS, types.CellType)) or (
                issubclass(type(thing), type) and _is_own(thing)
            ):
                self._contents[id(thing)] = thing, _held(thing), in_module
            waiting += _referents(thing)

    def restore_modules(self) -> None:
        for holder, held, in_module in self._contents.values():
            if in_module and _has_changed(holder, held):
                _refill(holder, held)

    def restore_holders_of(self, is_unwanted: Callable[[torch.Tensor], bool]) -> None:
        """Whatever has gained such a tensor, and the variables of closures, which may describe it."""
        for holder, held, _ in self._contents.values():
            if _has_changed(holder, held):
                earlier = set(map(id, held))
                gained = [each for each in _held(holder) if id(each) not in earlier]
                if isinstance(holder, types.CellType) or any(map(is_unwanted, self._tensors_in(gained))):
                    _refill(holder, held)

    def _tensors_in(self, waiting: list[object]) -> Iterator[torch.Tensor]:
        seen: dict[int, object] = {}
        while waiting:
            if id(thing := waiting.pop()) not in seen and id(thing) not in self._contents:
                seen[id(thing)] = thing
                if issubclass(type(thing), torch.Tensor):
                    yield thing
                waiting += _referents(thing)


def _has_changed(holder: object, held: list[object]) -> bool:
    now = _held(holder)
    return len(now) != len(held) or any(map(operator.is_not, now, held))


def _is_own(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] not in _LIBRARIES


def _held(holder: Any) -> list[object]:
    """For a mapping, its keys and values in turn."""
    if isinstance(holder, types.CellType):
        with suppress(ValueError):
            return [holder.cell_contents]
        return []
    if isinstance(holder, dict | type):
        # Another thread may add to it. A subclass may keep an order of its own, or copy in its own way.
        mapping = holder.copy() if type(holder) is dict else holder if isinstance(holder, dict) else vars(holder).copy()
        return [part for item in list(mapping.items()) for part in item]
    return list(holder)


def _refill(holder: Any, held: list[Any]) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = held[0] if held else None
    elif isinstance(holder, dict | type):
        earlier = dict(zip(held[::2], held[1::2], strict=True))
        access: Any = (holder, operator.delitem, operator.setitem) if isinstance(holder, dict) else None
        now, remove, put = access or (vars(holder), delattr, setattr)
        for key in now.keys() - earlier.keys():
            remove(holder, key)
        for key, value in earlier.items():
            if now.get(key, _UNSET) is not value:
                put(holder, key, value)
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(held)


def _referents(thing: Any) -> Iterator[object]:
    kind = type(thing)
    if kind is types.FunctionType:
        if _is_own(thing):
            yield from (thing.__globals__.get(name) for name in _names(thing.__code__))
        yield from (*(thing.__closure__ or ()), thing.__defaults__, thing.__kwdefaults__, vars(thing))
    elif kind is types.MethodType:
        yield from (thing.__self__, thing.__func__)
    elif kind is functools.partial:
        yield from (thing.func, thing.args, thing.keywords)
    elif kind is weakref.CallableProxyType:
        # A callback refers to its function by the proxy of a partial.
        with suppress(AttributeError, ReferenceError):
            yield from (thing.func, thing.args, thing.keywords)
    elif issubclass(kind, type):
        if _is_own(thing):
            yield from (*thing.__bases__, *vars(thing).values())
    elif issubclass(kind, (*_CONTAINERS, tuple, types.CellType)):
        yield from _held(thing)
    elif issubclass(kind, torch.nn.Module | types.SimpleNamespace) or _is_own(kind):
        yield kind
        with suppress(AttributeError):
            yield object.__getattribute__(thing, "__dict__")


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)
