"""Finds the parts of torch that make a call quicker. Any surprise raises, and the public interface is used."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from jaxbridge.backends import _torch_calls

_WORD = ctypes.sizeof(ctypes.c_uint64)
# No less than a TensorImpl's size.
_SEARCH_BYTES = 256


def use_dispatch_keys() -> None:
    """One word of a tensor's C++ struct answers four questions that are slow to ask.

    It is found by searching a sample for its known value.
    """
    with torch._C._DisableFuncTorch(), torch.utils._python_dispatch._disable_current_modes():
        plain = torch.ones(2, dtype=torch.complex64, device="cpu")
        odd = [
            plain.conj(),
            torch._neg_view(plain),
            torch._efficientzerotensor(2, device="cpu"),
            torch._subclasses.FakeTensorMode().from_tensor(plain),
        ]
    impl = _find(id(plain), torch.Tensor.__basicsize__, plain._cdata)
    keys = _find(plain._cdata, _SEARCH_BYTES, _keys_of(plain))
    names = "Conjugate", "Negative", "ZeroTensor", "Python"
    unusual = sum(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr() for name in names)
    for sample in (plain, *odd):
        found = _word_at(_word_at(id(sample) + impl) + keys)
        if found != _keys_of(sample) or bool(found & unusual) == (sample is plain):
            raise ValueError("the field disagrees with the tensor's dispatch keys")
    _torch_calls.read_keys_at(impl, keys, unusual)


def use_inductors_allocation() -> None:
    """It skips the dispatcher, which is half the time of torch.empty."""
    guards = torch._C._dynamo.guards
    sample = guards._empty_strided_cpu((2, 3), (1, 2), torch.int16)
    if (sample.shape, sample.stride(), sample.dtype) != ((2, 3), (1, 2), torch.int16):
        raise ValueError("it made another tensor than was asked for")
    find_current_gpu = torch._C._cuda_getDevice if torch.cuda.device_count() > 1 else None
    _torch_calls.allocate_with(guards._empty_strided_cpu, guards._empty_strided_cuda, find_current_gpu)


def raw_stream() -> Callable[[int], Any] | None:
    """The current stream's handle, without a Stream object."""
    return None if torch.version.cuda is None else torch._C._cuda_getCurrentRawStream


def _keys_of(tensor: Any) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def _word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _find(start: int, size: int, value: int) -> int:
    return next(offset for offset in range(0, size, _WORD) if _word_at(start + offset) == value)
