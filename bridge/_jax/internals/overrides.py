"""Replacing functions of JAX's while jaxbridge traces, for the thread that does so.

JAX has no setting for what `constants` and `integers` need. Their replacements are in place only while some trace of
ours runs, and pass every other thread's calls straight on. They correct values rather than saving time, so
JAXBRIDGE_FAST_PATHS does not turn them off.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import jax.extend.source_info_util

T = TypeVar("T")

_lock = threading.Lock()


@dataclass(frozen=True)
class Mode:
    """Marks a trace as ours. It takes the place of JAX's setting for explicit 64-bit dtypes, which it keeps.

    That setting is per thread and part of the key of JAX's caches, so plain JAX shares no trace with us. A key of our
    own, from jax.make_user_context, would make JAX compile again all that it has compiled so far.
    """

    explicit_dtypes: object
    has_wide_integers: bool
    version: object = None


class Override(NamedTuple):
    """`replacement` is given the original first. Each of `setters` changes one place where JAX looks that up."""

    original: Callable[..., object]
    replacement: Callable[..., object]
    setters: Sequence[Callable[[Callable[..., object]], object]]


@functools.cache
def _setting() -> Any:
    return import_module("jax._src.config").explicit_x64_dtypes


def current_mode() -> Mode | None:
    value = _setting().value
    return value if type(value) is Mode else None


def unmarked(value: object) -> object:
    """The value of one of JAX's settings, as the user left it."""
    return value.explicit_dtypes if type(value) is Mode else value


@contextmanager
def _set_to(value: object) -> Iterator[None]:
    previous = _setting().swap_local(value)
    try:
        yield
    finally:
        _setting().set_local(previous)


@contextmanager
def marked(has_wide_integers: bool, version: object) -> Iterator[None]:
    with _set_to(Mode(unmarked(_setting().value), has_wide_integers, version)):
        yield


@contextmanager
def suspended() -> Iterator[None]:
    """JAX as it is, on this thread."""
    with _set_to(unmarked(_setting().value)):
        yield


def of_function(module: ModuleType, name: str, replacement: Callable[..., object]) -> Override:
    """For a function of a module, also where JAX has imported it by name or keeps it in one of that module's tables."""
    original = getattr(module, name)
    # Another thread may be importing. Unlike listing a dict's items, copying it cannot be interrupted.
    others = [vars(other) for path, other in sys.modules.copy().items() if path.startswith("jax._src.") and other]
    places = [(names, name) for names in others if names.get(name) is original]
    tables = [table for table in vars(module).copy().values() if type(table) is dict]
    places += [(table, key) for table in tables for key, value in table.copy().items() if value is original]
    return Override(original, replacement, [functools.partial(table.__setitem__, key) for table, key in places])


def of_method(cls: type, name: str, replacement: Callable[..., object]) -> Override:
    return Override(getattr(cls, name), replacement, [functools.partial(setattr, cls, name)])


def of_public(function: Any, replacement: Callable[..., object]) -> Override:
    """For a function that users import by name. What changes is the function that JAX's decorator has wrapped."""
    (cell,) = (cell for cell in function.__closure__ if cell.cell_contents is function.__wrapped__)
    return Override(cell.cell_contents, replacement, [functools.partial(setattr, cell, "cell_contents")])


class Overrides:
    """A context in which they are in place. They act on a thread while `applies()` holds there."""

    def __init__(self, applies: Callable[[], object], overrides: Sequence[Override]) -> None:
        self._changes = [(each, _switch(applies, each.original, each.replacement)) for each in overrides]
        self._users = 0
        # Errors and profiles go on naming the user's lines.
        for file in {function.__code__.co_filename for function in (_switch, *(o.replacement for o in overrides))}:
            jax.extend.source_info_util.register_exclusion(file)

    def __enter__(self) -> None:
        with _lock:
            self._users += 1
            if self._users == 1:
                for override, switch in self._changes:
                    for set_to in override.setters:
                        set_to(switch)

    def __exit__(self, *unused: object) -> None:
        with _lock:
            self._users -= 1
            if self._users == 0:
                for override, _ in self._changes:
                    for set_to in override.setters:
                        set_to(override.original)


def _switch(
    applies: Callable[[], object], original: Callable[..., object], replacement: Callable[..., object]
) -> Callable[..., object]:
    @functools.wraps(original, updated=())
    def switch(*args: object, **kwargs: object) -> object:
        return replacement(original, *args, **kwargs) if applies() else original(*args, **kwargs)

    return switch


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Decorator. A second thread must not look for the originals while the first has replaced them."""
    cached, lock = functools.cache(make), threading.Lock()

    def get() -> T:
        with lock:
            return cached()

    return get
