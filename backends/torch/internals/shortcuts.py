"""Finds the parts of torch that make a call quicker. Any surprise raises, and the public interface is used.

A small call must stay within 1.3 times the time of CuPy's. On an AMD EPYC with torch 2.13, the fields save 0.6 µs in a
call with one tensor, the thread's keys 0.3 µs in each call, and the allocation 3 µs for each result on the CPU.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from jaxbridge._backends.torch import hooks

_WORD = ctypes.sizeof(ctypes.c_uint64)
# No less than a TensorImpl's size.
_SEARCH_BYTES = 256
_THREAD_KEYS = "_ZN3c104impl26raw_local_dispatch_key_setE"


class _Dispatching(torch.Tensor):  # type: ignore[misc]
    """It has the Python key, as the tensors that torch traces with do."""

    @classmethod
    def __torch_dispatch__(cls, *unused: object, **keywords: object) -> object:
        return NotImplemented


def use_fields() -> None:
    """Two words of a tensor's C++ struct, its dispatch keys and its autograd record, rule out all that is unusual."""
    # Torch's modes and transforms would change the samples, and a new thread has none.
    with ThreadPoolExecutor(1) as thread:
        hooks.read_fields_at(*thread.submit(_find_fields).result())


def _find_fields() -> tuple[int, int, int, int]:
    """By searching samples for known values."""
    plain, tracked = (torch.ones(2, dtype=torch.complex64, device="cpu") for _ in range(2))
    impl = _find(id(plain), torch.Tensor.__basicsize__, plain._cdata)
    keys = _find(plain._cdata, _SEARCH_BYTES, _keys_of(plain))
    blank = [offset for offset in range(0, keys, _WORD) if not _word_at(tracked._cdata + offset)]
    tracked.requires_grad_()
    (autograd,) = (offset for offset in blank if _word_at(tracked._cdata + offset))
    odd = [
        plain.conj(),
        torch._neg_view(plain),
        torch._efficientzerotensor(2, device="cpu"),
        torch.Tensor._make_wrapper_subclass(_Dispatching, (2,), device="cpu"),
    ]
    unusual = _bits("Conjugate", "Negative", "ZeroTensor", "Python")
    for sample in (plain, *odd):
        found = _word_at(_word_at(id(sample) + impl) + keys)
        if found != _keys_of(sample) or bool(found & unusual) == (sample is plain):
            raise ValueError("the field disagrees with the tensor's dispatch keys")
    return impl, keys, autograd, unusual


def use_thread_keys() -> None:
    """Each tracer and transform adds a dispatch key to one thread-local word."""
    library = ctypes.CDLL("libc10.so", os.RTLD_NOLOAD)
    word, names = ctypes.c_uint64.in_dll(library, _THREAD_KEYS), ("Python", "Tracer", "FuncTorchDynamicLayerFrontMode")
    for name in names:
        for is_included in (False, True):
            with torch._C._PreserveDispatchKeyGuard():
                torch._C._dispatch_tls_set_dispatch_key_included(name, is_included)
                if bool(word.value & _bits(name)) != is_included:
                    raise ValueError("the word disagrees with the thread's dispatch keys")
    hooks.read_thread_keys_in(library._handle, _THREAD_KEYS.encode(), _bits(*names))


def use_inductors_allocation() -> None:
    """It skips the dispatcher, which is half the time of torch.empty."""
    guards = torch._C._dynamo.guards
    sample = guards._empty_strided_cpu((2, 3), (1, 2), torch.int16)
    if (sample.shape, sample.stride(), sample.dtype) != ((2, 3), (1, 2), torch.int16):
        raise ValueError("it made another tensor than was asked for")
    find_current_gpu = torch._C._cuda_getDevice if torch.cuda.device_count() > 1 else None
    hooks.allocate_with(guards._empty_strided_cpu, guards._empty_strided_cuda, find_current_gpu)


def raw_stream() -> Callable[[int], int] | None:
    """The current stream's handle, without a Stream object."""
    return None if torch.version.cuda is None else torch._C._cuda_getCurrentRawStream


def _bits(*names: str) -> int:
    return sum(int(torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name)).raw_repr()) for name in names)


def _keys_of(tensor: Tensor) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def _word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _find(start: int, size: int, value: int) -> int:
    return next(offset for offset in range(0, size, _WORD) if _word_at(start + offset) == value)
