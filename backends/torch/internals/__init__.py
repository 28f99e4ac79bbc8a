"""Every private name of torch's that the backend needs. `dynamo` has those of torch.compile, which is slow to import.

Torch has no public way to ask whether a transform or a tracer is active, so these have no fallback: run the torch tests
on each new release. Those in `shortcuts` only save time, and have one.
"""

import functools
import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as no_dispatch_modes
from torch.utils._pytree import SUPPORTED_NODES, tree_leaves, tree_map, tree_map_only

__all__ = [
    "SUPPORTED_NODES",
    "FakeTensor",
    "FakeTensorMode",
    "FunctionalTensor",
    "TorchDispatchMode",
    "no_dispatch_modes",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "unset_fake_temporarily",
]

# Transforms and tracers.

under_transform = torch._C._are_functorch_transforms_active
under_jit_trace = torch._C._is_tracing
no_transforms = torch._C._DisableFuncTorch
no_torch_dispatch = torch._C._DisableTorchDispatch
dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")
"""Negative outside forward-mode differentiation."""
is_old_batch = torch._C._functorch.is_legacy_batchedtensor
add_old_batch, remove_old_batch = torch._add_batch_dim, torch._remove_batch_dim
_MODES = torch._C._TorchDispatchModeKey


def is_tracing() -> bool:
    if not torch._C._len_torch_dispatch_stack():
        return False
    return any(torch._C._get_dispatch_mode(key) is not None for key in (_MODES.FAKE, _MODES.PROXY, _MODES.FUNCTIONAL))


# A thread's modes. The public forms are context managers, which cost more than a small callback does.

set_grad_enabled, InferenceMode = torch._C._set_grad_enabled, torch._C._InferenceMode
is_any_autocast = torch._C._is_any_autocast_enabled
is_multithreaded, set_multithreaded = torch._C._is_multithreading_enabled, torch._C._set_multithreading_enabled
is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded
AUTOGRAD_KEYS = torch._C.DispatchKey.AutogradFunctionality, torch._C.DispatchKey.ADInplaceOrView
if torch.version.cuda is not None:
    get_stream, set_stream = torch._C._cuda_getCurrentStream, torch._C._cuda_setStream


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


# Attributes of torch's objects.

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
"""What a Parameter has in place of __torch_function__."""
version_of = operator.attrgetter("_version")
address_of: Callable[[Tensor | torch.UntypedStorage | torch.Generator], int] = operator.attrgetter("_cdata")
"""Of the C++ object behind a tensor, a storage or a generator."""
schema_of = operator.attrgetter("_schema")
context_type_of = operator.attrgetter("_backward_cls")
is_zero_tensor = Tensor._is_zerotensor


def example_of(size: int | torch.SymInt) -> int:
    """The value that a symbolic size has in the call that is being traced. That makes no condition of the trace."""
    return int(size.node.hint if isinstance(size, torch.SymInt) and size.node.hint is not None else size)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Tensor | None], dict[str, Tensor | None]]:
    """The tables that hold its parameters and its buffers."""
    return module._parameters, module._buffers


def is_persistent(module: torch.nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set
