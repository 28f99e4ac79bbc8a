"""Finds the fields of CuPy's array struct, so that the core can read and copy them.

Nothing is assumed of a CuPy release: each field is found by searching a sample for its known value, and
the result is compared with the public interface. Any surprise raises, and the public interface is used.
A replay must stay within 6 µs. On an AMD EPYC with CuPy 14, this saves 0.9 µs an argument and 1.7 µs a result.
"""

import ctypes
import struct
import sys
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from jaxbridge._core import FieldAllocator, FieldCloner, FieldReader

Describe = Callable[[Any], Any]
Maker = Callable[..., Any]

_WORD = struct.calcsize("P")
# The samples are descriptions only: no memory or device is touched.
_POINTER, _DEVICE = 0x7A5B_0000_1000, 0x1234
_SHAPE, _STRIDES = (2, 3, 4, 5, 6, 7, 8), (4, -8, 24, 96, 480, 2880, 0)
_SAMPLES = [
    (_SHAPE, _STRIDES, "f4"),
    ((), None, "c16"),
    ((0, 3), None, "?"),
    ((5, 3), None, "i2"),
    ((5, 3), (8, 40), "f8"),
    ((1 << 31,), None, "u1"),
]


def find_hooks(describe: Describe, wrap_pointer: Maker, empty: Maker) -> tuple[Describe, Maker, Maker]:
    """Quicker equivalents of three hooks."""
    _expect(sys.platform == "linux", "the C++ runtime is unknown")
    samples = [
        wrap_pointer(_POINTER, shape, strides, np.dtype(code), _DEVICE, b"") for shape, strides, code in _SAMPLES
    ]
    sample = samples[0]
    vectors = {"shape": _find_vector(sample, _SHAPE), "strides": _find_vector(sample, _STRIDES)}
    memory = _find(sample, "P", id(sample.data))
    reader = FieldReader(
        describe,
        cupy.ndarray,
        cupy.cuda.MemoryPointer,
        **vectors,
        dtype=_find(sample, "P", id(sample.dtype)),
        memory=memory,
        pointer=_find(sample.data, "P", _POINTER),
        device=_find(sample.data, "i", _DEVICE),
    )

    allocate = cupy.ndarray.__base__.__new__
    blank = _fields(allocate(cupy.ndarray), "P")
    in_vectors = {start + word * _WORD for start in vectors.values() for word in range(3)}
    objects = {offset for offset, word in blank.items() if word == id(None)}
    # What is not zero in a blank array, such as its type and method table, is the same in every array.
    plain = {offset for offset, word in blank.items() if word == 0} - in_vectors
    words = _fields(sample, "P")
    _expect(memory in objects and not any(blank[offset] for offset in in_vectors), "a blank array is not blank")
    _expect(all(max(divmod(words[offset], 1 << 32)) < 1 << 16 for offset in plain), "a field holds an address")
    cloner = FieldCloner(
        wrap_pointer, reader, allocate, cupy.cuda.UnownedMemory, plain=tuple(plain), objects=tuple(objects - {memory})
    )

    for array in samples:
        pointer, shape, strides, dtype, device = describe(array)
        expected = (pointer, shape, None if array.flags.c_contiguous else strides, dtype, device)
        _expect(reader(array) == expected, "the fields disagree with the attributes")
        _expect(_state(cloner.clone(array, pointer, 0, device, None)) == _state(array), "a copy differs")
    return reader, cloner, FieldAllocator(empty, cloner, cupy.cuda.alloc)


def _expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _state(array: cupy.ndarray) -> tuple[object, ...]:
    described = array.shape, array.strides, array.dtype, array.size, array.base, repr(array.flags)
    return type(array), array.data.ptr, array.data.device_id, described


def _fields(instance: object, code: str) -> dict[int, int]:
    """An object's C struct as values of one type, by offset."""
    raw, size = ctypes.string_at(id(instance), type(instance).__basicsize__), struct.calcsize(code)
    offsets = range(object.__basicsize__, len(raw) - size + 1, size)
    return {offset: struct.unpack_from(code, raw, offset)[0] for offset in offsets}


def _find(instance: object, code: str, value: int) -> int:
    (offset,) = (offset for offset, field in _fields(instance, code).items() if field == value)
    return offset


def _find_vector(instance: object, values: tuple[int, ...]) -> int:
    words, packed = _fields(instance, "P"), struct.pack(f"{len(values)}q", *values)
    (offset,) = (
        offset
        for offset, begin in words.items()
        # A vector's capacity follows its end, which keeps neighbouring fields from passing for one.
        if begin > 1 << 16 and words.get(offset + _WORD) == begin + len(packed) <= words.get(offset + 2 * _WORD, 0)
        if ctypes.string_at(begin, len(packed)) == packed
    )
    return offset
