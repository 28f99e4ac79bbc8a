"""Finding a function's result shapes with fake tensors, and leaving nothing of that run behind."""

import gc
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from jaxbridge._backends.torch import operations
from jaxbridge._backends.torch.hooks import CallbackScope
from jaxbridge._backends.torch.internals import (
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    no_dispatch_modes,
    tree_map_only,
    unset_fake_temporarily,
)
from jaxbridge._backends.torch.snapshot import Snapshot
from jaxbridge._backends.torch.tensors import HOST, NUMPY_DTYPES, TORCH_DTYPES

Spec = tuple[tuple[int, ...], np.dtype[Any]]
Flat = Callable[..., Sequence[Any]]


class _PartlyFake(TorchDispatchMode):  # type: ignore[misc]
    """Computes for real what needs no argument, draws nothing and changes no older tensor.

    A table that the function caches is then right, wherever it is kept.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._new: set[int] = set()
        # Fake tensors, and the storage of new real ones that have missed a write.
        self._invalid: weakref.WeakValueDictionary[int, Tensor | torch.UntypedStorage] = weakref.WeakValueDictionary()

    def argument(self, spec: Spec, device: str) -> Tensor:
        tensor = torch.empty(spec[0], dtype=TORCH_DTYPES[spec[1]], device=device)
        return self._invalid.setdefault(id(tensor), tensor)

    def has_survivors(self) -> bool:
        if self._invalid:
            gc.collect()
        return bool(self._invalid)

    def has_lasting_survivors(self) -> bool:
        """Autograd's thread for a GPU holds the gradients for a moment after it has handed them over."""
        for seconds in (0, 0.001, 0.01, 0.1, 0.4):
            time.sleep(seconds)
            if not self.has_survivors():
                return False
        return True

    def is_invalid(self, tensor: Tensor) -> bool:
        return isinstance(tensor, FakeTensor) or operations.storage_of(tensor) in self._invalid

    def _fake(self, tensor: Tensor) -> FakeTensor:
        return tensor if isinstance(tensor, FakeTensor) else self.fake_mode.from_tensor(tensor, static_shapes=True)

    def __torch_dispatch__(
        self,
        operation: Any,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        written = [x for x in operations.written(operation, args, kwargs) if not isinstance(x, FakeTensor)]
        is_harmless = not operations.may_draw(operation) and self._new.issuperset(map(operations.storage_of, written))
        if is_harmless and not any(map(self.is_invalid, operations.tensors_in((args, kwargs)))):
            with unset_fake_temporarily():
                result = operation(*args, **kwargs)
            if operations.allocates(operation):
                self._new.update(map(operations.storage_of, operations.tensors_in(result)))
            return result
        for tensor in written:
            if operations.storage_of(tensor) in self._new:
                self._invalid[operations.storage_of(tensor)] = tensor.untyped_storage()
        args, kwargs = tree_map_only(torch.Tensor, self._fake, (args, kwargs))
        result = operation(*args, **kwargs)
        self._invalid.update((id(tensor), tensor) for tensor in operations.tensors_in(result))
        return result


def infer_specs(fn: Flat, specs: Sequence[Spec]) -> list[Spec]:
    """Fake tensors claim a real device, so that they mix with a module's parameters."""
    snapshot = Snapshot(fn)
    for module in snapshot.modules:
        if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
            raise ValueError(f"its {type(module).__name__} has no parameters yet. Run it once in torch first")
    devices = ["cuda", "cpu"] if jax.default_backend() == "gpu" and torch.cuda.is_available() else ["cpu"]
    if getattr(default := jax.config.jax_default_device, "platform", default) == "cpu":
        devices.reverse()
    failures = []
    for device in devices:
        mode = _PartlyFake()
        try:
            found = _run(fn, specs, device, mode)
        except Exception as error:
            failures.append(error)
            continue
        finally:
            snapshot.restore_modules()
            if mode.has_survivors():
                snapshot.restore_holders_of(mode.is_invalid)
        if mode.has_lasting_survivors():
            raise ValueError("it keeps a tensor without values where that cannot be undone. Clear that cache")
        return found
    raise failures[0]


def _run(fn: Flat, specs: Sequence[Spec], device: str, mode: _PartlyFake) -> list[Spec]:
    # The caller may be in the middle of a trace of torch's own.
    with no_dispatch_modes(), CallbackScope(HOST, None), mode.fake_mode:
        arguments = [mode.argument(spec, device) for spec in specs]
        with mode:
            results = fn(*arguments)
    for result in results:
        if not isinstance(result, torch.Tensor):
            raise TypeError(f"it returns a {type(result).__name__}, which is neither a tensor nor a known container")
    return [(tuple(map(int, y.shape)), NUMPY_DTYPES[y.dtype]) for y in results]
