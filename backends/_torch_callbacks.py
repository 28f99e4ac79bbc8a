"""The hooks that let torch code run inside a JAX program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from jaxbridge.backends._torch_tensors import NUMPY_DTYPES, TORCH_DTYPES

Spec = tuple[tuple[int, ...], np.dtype[Any]]
Flat = Callable[..., Sequence[Any]]


@functools.lru_cache(64)
def _external(stream: int, device: int) -> Any:
    return torch.cuda.ExternalStream(stream, device)


class Scope:
    """No gradients, whatever mode the thread that runs the program is in; and on a GPU, XLA's stream."""

    __slots__ = ("_had_grad", "_inference", "_own", "_stream")

    def __init__(self, device: int, stream: int | None) -> None:
        self._stream = None if stream is None else _external(stream, device)

    def __enter__(self) -> None:
        # Tensors made in inference mode can neither be differentiated nor tell that they have been written.
        self._inference = torch.inference_mode(False) if torch.is_inference_mode_enabled() else None
        if self._inference is not None:
            self._inference.__enter__()
        self._had_grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        if self._stream is not None:
            self._own = torch.cuda.current_stream(self._stream.device_index)
            torch.cuda.set_stream(self._stream)

    def __exit__(self, *failure: Any) -> None:
        if self._stream is not None:
            torch.cuda.set_stream(self._own)
        torch._C._set_grad_enabled(self._had_grad)
        if self._inference is not None:
            self._inference.__exit__(*failure)


class _AllFake(TorchDispatchMode):  # type: ignore[misc]
    """Torch computes for real on real tensors and numbers alone, which would change a module's counters."""

    def __init__(self, mode: Any) -> None:
        super().__init__()
        self._fake = lambda x: x if isinstance(x, FakeTensor) else mode.from_tensor(x, static_shapes=True)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation._schema.is_mutable:
            args, kwargs = tree_map_only(torch.Tensor, self._fake, (args, kwargs))
        return operation(*args, **(kwargs or {}))


def infer_specs(fn: Flat, specs: Sequence[Spec]) -> list[Spec]:
    """With fake tensors: meta tensors that claim a real device, so that they mix with a module's parameters."""
    devices = ["cuda", "cpu"] if jax.default_backend() == "gpu" and torch.cuda.is_available() else ["cpu"]
    failures = []
    for device in devices:
        try:
            with Scope(-1, None), FakeTensorMode(allow_non_fake_inputs=True) as mode, _AllFake(mode):
                results = fn(*(torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=device) for shape, dtype in specs))
                return [(tuple(map(int, y.shape)), NUMPY_DTYPES[y.dtype]) for y in results]
        except Exception as error:
            failures.append(error)
    raise failures[0]


def pull_back(fn: Flat, primals: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
    # A scope has gradients off, so they are on only within another pull_back.
    is_nested = torch.is_grad_enabled()
    # The thread that autograd would use may be the one that waits for this program.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        primals = list(map(_tracked, primals))
        results = _run_repeatably(fn, primals)
        pairs = [(y, ct) for y, ct in zip(results, cotangents, strict=True) if getattr(y, "requires_grad", False)]
        if not pairs:
            return [None] * len(primals)
        outputs, weights = zip(*pairs, strict=True)
        if is_nested:
            weights = tuple(map(_tracked, weights))
            _insist_on_second_derivatives(outputs)
        gradients: Sequence[Any] = torch.autograd.grad(
            outputs, primals, weights, create_graph=is_nested, allow_unused=True
        )
        return gradients


def _tracked(tensor: Any) -> Any:
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def _random_state(device: Any) -> tuple[bytes, int]:
    # A GPU's generator refuses to be read during a capture, and then to be used.
    is_readable = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    offset = torch.cuda.default_generators[device.index].get_offset() if is_readable else 0
    return torch.default_generator.get_state().numpy().tobytes(), offset


class _Draws(TorchDispatchMode):  # type: ignore[misc]
    """Notes each operation of this thread that moves a generator."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.device, self.names = device, list[str]()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = _random_state(self.device)
        result = operation(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in operation.tags and _random_state(self.device) != before:
            self.names.append(str(operation))
        return result


def _run_repeatably(fn: Flat, primals: Sequence[Any]) -> Sequence[Any]:
    """The function runs again for its gradient, which would be another function's if it drew other numbers."""
    device = primals[0].device
    before = _random_state(device)
    results = fn(*primals)
    # Another thread may have moved the generator.
    if _random_state(device) != before:
        with _Draws(device) as draws:
            fn(*primals)
        if draws.names:
            raise ValueError(
                f"it draws random numbers ({draws.names[0]}), so its gradient would not match its value. "
                "Put the module in eval mode, or pass the noise as an argument."
            )
    return results


def _insist_on_second_derivatives(outputs: Sequence[Any]) -> None:
    """Torch takes a custom backward pass that it cannot differentiate for a constant."""
    waiting, seen = [y.grad_fn for y in outputs], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                node.register_hook(functools.partial(_check_backward, node.name()))


def _check_backward(name: str, gradients: Sequence[Any], cotangents: Sequence[Any]) -> None:
    made = [gradient for gradient in gradients if gradient is not None]
    followed = [g for g in made if g.requires_grad and (g.grad_fn is None or not g.grad_fn.name().endswith("::Error"))]
    if made and not followed and any(y is not None and y.requires_grad for y in cotangents):
        raise ValueError(f"{name} cannot be differentiated, as forward mode and higher orders need. Give jvp= or vjp=.")


class PrivatePool:
    def __init__(self, device: int) -> None:
        self._pool, self._device = torch.cuda.MemPool(), device

    def use(self) -> Any:
        return torch.cuda.use_mem_pool(self._pool, self._device)

    def blocks(self) -> list[tuple[int, int]]:
        # The pool's own snapshot() drops a reference to its id, which corrupts Python's heap once that passes 256.
        every, own = torch.cuda.memory_snapshot(include_traces=False), self._pool.id
        segments = [(each["address"], each["total_size"]) for each in every if each["segment_pool_id"] == own]
        return sorted(segments, key=lambda segment: segment[1])
