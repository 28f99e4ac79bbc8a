"""This module checks the arrays that a call writes to, and tells their backends."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Protocol, TypeVar

import numpy as np

from jaxbridge import _core
from jaxbridge._base import dtypes
from jaxbridge._base.backend import Backend, Shape, announce_write
from jaxbridge._base.errors import UNRESOLVED, BridgeError, BridgeTypeError, BridgeValueError, error_context
from jaxbridge._core import Buffer


class NamedArray(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def subject(self) -> str: ...
    @property
    def backend(self) -> Backend | None: ...


class _Result(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...


_Array = TypeVar("_Array", bound=NamedArray)


def examine(
    function: str,
    extras: Sequence[object],
    paths: Sequence[str],
    results: Sequence[_Result],
    storage_bytes: int,
    read: Callable[[object, str, str], tuple[_Array, Buffer]],
    arguments: Iterable[tuple[NamedArray, Buffer]],
) -> list[_Array | None]:
    """Raise unless they can be written. `extras` is the storage and then each `out`; any may be None.

    `read` is given each of them with its path and its subject.
    """
    arrays, memories = list[_Array | None](), list[tuple[NamedArray, Buffer]]()
    for path, extra, wanted in zip(["temp_storage", *paths], extras, [None, *results], strict=False):
        if extra is None:
            arrays.append(None)
            continue
        with error_context(subject := f"{function}: {path}"):
            array, memory = read(extra, path, subject)
            check_writable(extra, memory)
            if wanted is None:
                _check_storage(memory, storage_bytes)
            else:
                _check_out(memory, wanted.shape, wanted.dtype)
        arrays.append(array)
        memories.append((array, memory))
    _check_apart(memories)
    for argument in () if extras[0] is None else arguments:
        _check_apart([argument, memories[0]])
    return arrays


def check_writable(array: object, memory: Buffer) -> None:
    if memory.is_resolved:
        raise BridgeValueError(f"{UNRESOLVED}. Pass a plain array.")
    if memory.readonly or dtypes.is_numpy_scalar(array):
        raise BridgeValueError("it is read-only. Pass a writable array.")
    if memory.is_broadcast():
        raise BridgeValueError("it is broadcast, so its elements share memory. Pass an array of its own.")


def _check_storage(memory: Buffer, needed: int) -> None:
    if not memory.c_contiguous:
        raise BridgeValueError("it is not contiguous. Pass an array without gaps.")
    if memory.nbytes < needed:
        raise BridgeValueError(
            f"it has {memory.nbytes:,} bytes. Pass at least temp_storage_bytes, which is {needed:,}."
        )


def _check_out(memory: Buffer, shape: Shape, dtype: np.dtype) -> None:
    if not dtypes.is_numeric(dtype):
        raise BridgeTypeError(f"this result is a {dtype}, which stays in JAX. Pass None in its place.")
    if memory.dtype != dtype or memory.shape != shape:
        kind = BridgeTypeError if memory.dtype != dtype else BridgeValueError
        raise kind(
            f"it is {memory.dtype}{list(memory.shape)}, and the result is {dtype}{list(shape)}. Make it from out_specs."
        )


def _check_apart(memories: Sequence[tuple[NamedArray, Buffer]]) -> None:
    suspects = [memories[index] for index in sorted(_core.overlapping([memory for _, memory in memories]) or ())]
    for (first, a), (second, b) in itertools.combinations(suspects, 2):
        if np.shares_memory(_phantom(a), _phantom(b)):
            raise BridgeValueError(f"{second.subject}: it overlaps {first.path}. Pass memory of its own.")


def _phantom(memory: Buffer) -> np.ndarray:
    """NumPy's description of any memory. It must never be read."""
    layout = {"shape": memory.shape, "strides": memory.strides, "typestr": f"|V{memory.dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (memory.pointer, True), **layout}))


def announcer(arrays: Iterable[tuple[int, NamedArray]]) -> Callable[[list[object]], None] | None:
    """Return what a route calls before it changes the leaves at these positions, if a backend wants to know."""
    written = [
        (at, array.backend, array.subject) for at, array in arrays if array.backend and array.backend.before_write
    ]

    def announce(leaves: list[object]) -> None:
        for index, backend, subject in written:
            try:
                announce_write(backend, leaves[index])
            except BridgeError:
                # Entered only now, since that takes longer than the hook does.
                with error_context(subject):
                    raise

    return announce if written else None
