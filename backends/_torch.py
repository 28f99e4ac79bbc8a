"""PyTorch tensors, on the CPU and on NVIDIA GPUs."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from jaxbridge import Backend
from jaxbridge._compat import fast_path
from jaxbridge.backends._torch_autograd import apply, intercept
from jaxbridge.backends._torch_types import HOST, TORCH_DTYPES, torch_device

Shape = tuple[int, ...]
Allocator = Callable[[Shape, np.dtype[Any], int | None], Any]

# Torch traces with these, and `intercept` takes their calls.
_TRACERS = frozenset([FakeTensor, FunctionalTensor])


def _refuse(cls: Any) -> str | None:
    if cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ or cls in _TRACERS:
        return None
    return "its values are not in a storage of its own. Pass a plain tensor, such as a DTensor's to_local()."


def _resolve(tensor: Any) -> Any:
    if type(tensor) in _TRACERS:
        raise TypeError("a traced tensor has no values, and can only be passed to a function that returns tensors")
    # DLPack drops both of these flags.
    return _make_contiguous(tensor) if tensor.is_neg() or tensor.is_conj() else tensor


def _make_contiguous(tensor: Any) -> Any:
    # Under torch.func, even a new tensor would be a wrapper with no memory.
    with torch._C._DisableFuncTorch():
        return tensor.detach().clone(memory_format=torch.contiguous_format)


def _before_write(tensor: Any) -> str | None:
    is_dual = forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
    if is_dual or (tensor.requires_grad and torch.is_grad_enabled()):
        return "autograd could not follow a write to it. Use torch.no_grad(), or pass its detach()."
    # A backward pass that has saved its old value must raise.
    torch._C._increment_version((tensor,))
    return None


def _from_dlpack(producer: Any) -> Any:
    # The streams are ordered already. Given a bare capsule, torch does not ask about them.
    return torch.from_dlpack(producer.__dlpack__(max_version=(1, 0)))


def _allocate(shape: Shape, dtype: np.dtype[Any], device: int | None) -> Any:
    try:
        with torch._C._DisableFuncTorch():
            return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=torch_device(device))
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from error


@functools.lru_cache(1024)
def _strides(shape: Shape) -> Shape:
    steps = itertools.accumulate((max(length, 1) for length in shape[:0:-1]), operator.mul, initial=1)
    return tuple(steps)[::-1] if shape else ()


def _quick_allocate() -> Allocator:
    """As Inductor's generated code allocates, without the dispatcher. That takes a third of the time."""
    guards = torch._C._dynamo.guards
    on_current_gpu, sample = guards._empty_strided_cuda, guards._empty_strided_cpu((2, 3), (3, 1), torch.int16)
    if (sample.shape, sample.stride(), sample.dtype) != ((2, 3), _strides((2, 3)), torch.int16):
        raise ValueError("it made another tensor than was asked for")
    current_gpu = torch._C._cuda_getDevice

    def allocate(shape: Shape, dtype: np.dtype[Any], device: int | None) -> Any:
        if device == HOST or device != current_gpu():
            return _allocate(shape, dtype, device)
        try:
            return on_current_gpu(shape, _strides(shape), TORCH_DTYPES[dtype])
        except RuntimeError:
            # This way does not tell a lack of memory from other errors.
            return _allocate(shape, dtype, device)

    return allocate


def _current_stream(device: int) -> Any:
    return torch.cuda.current_stream(device).cuda_stream


def _pool_bytes(device: int) -> int:
    return int(torch.cuda.memory_reserved(device))


_has_cuda = torch.version.cuda is not None

BACKEND = Backend(
    name="torch",
    array_types=(torch.Tensor,),
    platforms=("cpu", "cuda") if _has_cuda else ("cpu",),
    exchange_api=torch.Tensor.__dlpack_c_exchange_api__,
    from_dlpack=_from_dlpack,
    current_stream=(_has_cuda and fast_path("torch stream", lambda: torch._C._cuda_getCurrentRawStream))
    or _current_stream,
    allocate=(_has_cuda and fast_path("torch allocation", _quick_allocate)) or _allocate,
    make_contiguous=_make_contiguous,
    pool_bytes=_pool_bytes,
    supports_dtype=TORCH_DTYPES.__contains__,
    refuse=_refuse,
    resolve=_resolve,
    before_write=_before_write,
    intercept=intercept,
    apply=apply,
    # Tensor.record_stream and non-blocking copies protect only memory that torch has allocated.
    own_results=True,
    strict_capture=True,
)
