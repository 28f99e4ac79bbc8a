"""Autograd for callbacks: a gradient from the graph of one run, or from running the function again."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import GradientEdge

from jaxbridge._backends.torch import internals, operations
from jaxbridge._backends.torch.hooks import scope_depth
from jaxbridge._backends.torch.tensors import torch_device

Flat = Callable[..., Sequence[Any]]
Context = Callable[[], AbstractContextManager[Any]]


class _State(threading.local):
    """The first two are the depth that they apply at, since a function may start a program with callbacks."""

    in_pull_back: int | None = None
    repeating: int | None = None
    contexts: list[Context] | None = None


_state = _State()


@contextmanager
def _set(name: str, value: object) -> Iterator[Any]:
    previous = getattr(_state, name)
    setattr(_state, name, value)
    try:
        yield value
    finally:
        setattr(_state, name, previous)


def during_backward(context: Context) -> None:
    """For a function that is being differentiated. Activation checkpointing runs parts of it in the backward pass."""
    if _state.contexts is not None:
        _state.contexts.append(context)


class _Track(torch.autograd.Function):  # type: ignore[misc]
    """Puts tensors on a graph in place. Unlike leaves, they may then be written to."""

    @staticmethod
    def forward(ctx: FunctionCtx, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.mark_dirty(*tensors)
        ctx.set_materialize_grads(False)
        return *tensors, anchor.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, *cotangents: Tensor | None) -> tuple[None, ...]:
        return (None,) * len(cotangents)


class Tape:
    def __init__(self, fn: Flat, primals: Sequence[Tensor]) -> None:
        device = primals[0].device
        before = operations.random_state(device)
        # The last result keeps the node alive, whatever is written to the others.
        *primals, self._anchor = _Track.apply(torch.zeros((), device="cpu", requires_grad=True), *primals)
        with _set("contexts", []) as self._contexts, _own_saved_tensors():
            self.results = list(fn(*primals))
        self.random_state = before if operations.has_drawn(device, before) else None

    def pull(
        self, inputs: Sequence[int], outputs: Sequence[int], cotangents: Sequence[Tensor], keep: bool
    ) -> Sequence[Tensor | None]:
        node = self._anchor.grad_fn
        edges, results = [GradientEdge(node, at) for at in inputs], [self.results[at] for at in outputs]
        return _gradients(results, edges, cotangents, self._contexts, keep)


def _own_saved_tensors() -> AbstractContextManager[object]:
    """The caller's hooks, such as those of its checkpoint, are not for this graph."""
    if not internals.has_saved_tensor_hooks():
        return nullcontext()
    hooks: AbstractContextManager[object] = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
    return hooks


class Tapes:
    def record(self, fn: Flat, primals: Sequence[Tensor]) -> tuple[Sequence[object], Tape]:
        tape = Tape(fn, primals)
        return [y.detach() if isinstance(y, torch.Tensor) else y for y in tape.results], tape

    @contextmanager
    def repeating(self, random_state: Any, device: int) -> Iterator[None]:
        place = torch_device(device)
        before, mode = operations.random_state(place), _Repetition(place)
        try:
            operations.set_random_state(place, random_state or [])
            with _set("repeating", scope_depth()), mode:
                yield
            if random_state is None and mode.names and operations.has_drawn(place, before):
                raise _cannot_repeat(mode.names[0], "whose earlier state is no longer known")
        finally:
            if random_state is not None:
                operations.set_random_state(place, before)
            mode.undo()

    def agree(self, result: object, earlier: Tensor) -> bool:
        if not earlier.numel():
            return True
        wide = torch.promote_types(earlier.dtype if earlier.element_size() > 1 else torch.float32, torch.float32)
        with torch.no_grad():
            old = earlier.to(wide)
            new = torch.as_tensor(result).to(earlier.device, earlier.dtype).to(wide)
            # Some GPU kernels add in an order that varies.
            rounding = torch.finfo(earlier.dtype).eps * (32 if earlier.element_size() > 2 else 2)
            scale = float(old.abs().nan_to_num(0, 0).max())
            return bool(torch.allclose(new, old, rtol=0, atol=rounding * scale, equal_nan=True))


def _cannot_repeat(operation: str, which: str) -> ValueError:
    return ValueError(
        f"it had to run again for a further derivative, and {operation} draws from a generator {which}. "
        "Pass the noise as an argument, or take one derivative of each run."
    )


class _Repetition(operations.Draws):
    """Keeps the values of each older tensor that is written."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._new: set[int] = set()
        self._old: dict[tuple[int, torch.Size, tuple[int, ...], torch.dtype], tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(
        self,
        operation: Any,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if operations.may_draw(operation):
            defaults = [internals.address_of(generator) for generator in operations.generators(self.device)]
            if any(
                isinstance(x, torch.Generator) and internals.address_of(x) not in defaults
                for x in (*args, *kwargs.values())
            ):
                raise _cannot_repeat(str(operation), "of its own")
        for tensor in operations.written(operation, args, kwargs):
            if tensor.layout is torch.strided and operations.storage_of(tensor) not in self._new:
                key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
                if key not in self._old and torch.Tag.inplace_view not in operation.tags:
                    self._old[key] = tensor.data, tensor.detach().clone()
        result = super().__torch_dispatch__(operation, types, args, kwargs)
        if operations.allocates(operation):
            results = [result] if type(result) is torch.Tensor else operations.tensors_in(result)
            self._new.update(map(operations.storage_of, results))
        return result

    def undo(self) -> None:
        for tensor, values in reversed(self._old.values()):
            tensor.copy_(values)


def pull_back(fn: Flat, primals: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Sequence[Tensor | None]:
    primals, depth = list(map(_tracked, primals)), scope_depth()
    # An outer pull_back goes through this function's graph too.
    contexts = _state.contexts if _state.in_pull_back == depth else []
    with _set("in_pull_back", depth), _set("contexts", contexts), _own_saved_tensors():
        # A leaf must not be written to.
        results = _run_repeatably(lambda: fn(*(x.clone() for x in primals)), primals[0].device)
    return _gradients(results, primals, cotangents, contexts or [], keep=False)


def _gradients(
    results: Sequence[object],
    inputs: Sequence[Tensor | GradientEdge],
    cotangents: Sequence[Tensor],
    contexts: list[Context],
    keep: bool,
) -> Sequence[Tensor | None]:
    pairs = [(y, ct) for y, ct in zip(results, cotangents, strict=True) if getattr(y, "requires_grad", False)]
    if not pairs:
        return [None] * len(inputs)
    outputs, weights = zip(*pairs, strict=True)
    is_nested = _state.in_pull_back == scope_depth()
    with ExitStack() as stack:
        if is_nested:
            weights = tuple(map(_tracked, weights))
            _insist_on_second_derivatives(outputs, stack)
        for context in contexts:
            stack.enter_context(context())
        gradients: Sequence[Tensor | None] = torch.autograd.grad(
            outputs, inputs, weights, retain_graph=keep or is_nested, create_graph=is_nested, allow_unused=True
        )
    return gradients


def _tracked(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def _run_repeatably(run: Callable[[], Sequence[object]], device: torch.device) -> Sequence[object]:
    """Without a tape or its random state, a function that draws numbers would give another function's gradient."""
    if _state.repeating == scope_depth():
        return run()
    before = operations.random_state(device)
    results = run()
    # Another thread may have moved the generator.
    if operations.has_drawn(device, before):
        with operations.Draws(device) as draws:
            run()
        if draws.names:
            raise ValueError(
                f"it draws random numbers ({draws.names[0]}), so its gradient would not match its value. "
                "Leave pure=True out, or pass the noise as an argument."
            )
    return results


def _insist_on_second_derivatives(outputs: Sequence[Tensor], cleanup: ExitStack) -> None:
    """Torch takes a custom backward pass that it cannot differentiate for a constant."""
    waiting, seen = [y.grad_fn for y in outputs], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                cleanup.enter_context(node.register_hook(functools.partial(_check_backward, node.name())))


def _check_backward(name: str, gradients: Sequence[Tensor | None], cotangents: Sequence[Tensor | None]) -> None:
    made = [gradient for gradient in gradients if gradient is not None]
    followed = [g for g in made if g.requires_grad and (g.grad_fn is None or not g.grad_fn.name().endswith("::Error"))]
    if made and not followed and any(y is not None and y.requires_grad for y in cotangents):
        raise ValueError(f"{name} cannot be differentiated, as forward mode and higher orders need. Give jvp= or vjp=.")
