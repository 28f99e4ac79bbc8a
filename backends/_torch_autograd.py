"""A wrapped function as a differentiable PyTorch operation.

Each rule applies another operation in the same way, which gives every order and every nesting of transforms.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from jaxbridge import Operation
from jaxbridge.backends import _torch_graphs
from jaxbridge.backends._torch_types import sketch

_under_transform = torch._C._are_functorch_transforms_active
_count_modes = torch._C._len_torch_dispatch_stack
_under_jit_trace = torch._C._is_tracing
_is_grad_enabled = torch.is_grad_enabled
_is_old_batch = torch._C._functorch.is_legacy_batchedtensor
_OLD_BATCH_LEVELS = 64


def intercept(tensors: list[Any]) -> list[Any] | None:
    """This runs in every call, so it asks as little as it can."""
    if _is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return list(map(sketch, tensors))
    if (
        _under_transform()
        or _under_jit_trace()
        or (_count_modes() and _torch_graphs.is_tracing())
        or (forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors))
    ):
        return list(map(sketch, tensors))
    return None


def apply(operation: Operation, arguments: Sequence[Any]) -> Sequence[Any]:
    results: Sequence[Any] = (_Transformable if _under_transform() else _JaxFunction).apply(operation, *arguments)
    return results


def _compute(operation: Operation, *arguments: Any) -> tuple[Any, ...]:
    if _count_modes() and _torch_graphs.is_tracing():
        return _torch_graphs.add_node(operation, arguments)
    # Autograd makes zeros that have no memory.
    return tuple(operation(*[x.clone() if isinstance(x, Tensor) and x._is_zerotensor() else x for x in arguments]))


def _remember(ctx: Any, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    ctx.operation, *arguments = inputs
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    ctx.others = [None if isinstance(x, Tensor) else x for x in arguments]
    ctx.save_for_backward(*tensors)
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(*tensors)
    ctx.is_smooth = [isinstance(y, Tensor) and (y.is_floating_point() or y.is_complex()) for y in results]
    if not all(ctx.is_smooth):
        pairs = zip(results, ctx.is_smooth, strict=True)
        ctx.mark_non_differentiable(*[y for y, is_smooth in pairs if isinstance(y, Tensor) and not is_smooth])
    # Zeros for an unused result would turn its infinities into NaNs.
    ctx.set_materialize_grads(False)


def _arguments(ctx: Any) -> list[Any]:
    tensors = iter(ctx.saved_tensors)
    return [next(tensors) if other is None else other for other in ctx.others]


def _backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    inputs = [index for index, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
    outputs = [index for index, x in enumerate(cotangents) if x is not None and ctx.is_smooth[index]]
    gradients: list[Any] = [None] * len(ctx.others)
    if inputs and outputs:
        arguments = _arguments(ctx)
        results = _apply_to_seeds(ctx.operation.vjp(inputs, outputs), arguments, [cotangents[at] for at in outputs])
        for index, gradient in zip(inputs, results, strict=True):
            device = arguments[index].device
            gradients[index] = gradient if gradient.device == device else gradient.to(device)
    return None, *gradients


def _jvp(ctx: Any, unused: None, *tangents: Any) -> tuple[Any, ...]:
    arguments = _arguments(ctx)
    inputs = [index for index, x in enumerate(tangents) if x is not None and (x.is_floating_point() or x.is_complex())]
    outputs = [index for index, is_smooth in enumerate(ctx.is_smooth) if is_smooth]
    results = iter(_apply_to_seeds(ctx.operation.jvp(inputs, outputs), arguments, [tangents[at] for at in inputs]))
    return tuple(next(results) if is_smooth else None for is_smooth in ctx.is_smooth)


def _apply_to_seeds(operation: Operation, arguments: list[Any], seeds: list[Any]) -> Sequence[Any]:
    """`is_grads_batched` and `vectorize` batch the seeds by an older vmap, which knows no custom rules."""
    for seed in seeds:
        if _is_old_batch(seed):
            level, size = _old_batch(seed)
            seeds = [torch._remove_batch_dim(x, level, size, 0) for x in seeds]
            mapped = operation.vmap([None] * len(arguments) + [0] * len(seeds), size)
            return [torch._add_batch_dim(y, 0, level) for y in _apply_to_seeds(mapped, arguments, seeds)]
    return apply(operation, arguments + seeds)


def _old_batch(tensor: Any) -> tuple[int, int]:
    """The level and size of its innermost batch. At a level that it lacks, it is expanded to the size given."""
    sizes = ((level, len(torch._remove_batch_dim(tensor, level, 0, 0))) for level in range(_OLD_BATCH_LEVELS)[::-1])
    return next(((level, size) for level, size in sizes if size), (1, 0))


class _JaxFunction(torch.autograd.Function):  # type: ignore[misc]
    """The older form of a Function. The newer one binds a signature in each call, which doubles its cost."""

    backward, jvp = staticmethod(_backward), staticmethod(_jvp)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
        results = _compute(*inputs)
        _remember(ctx, inputs, results)
        return results


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """The form that torch.func needs."""

    forward, setup_context = staticmethod(_compute), staticmethod(_remember)
    backward, jvp = staticmethod(_backward), staticmethod(_jvp)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], operation: Operation, *arguments: Any) -> tuple[Any, Any]:
        results = tuple(apply(operation.vmap(axes[1:], int(info.batch_size)), arguments))
        return results, tuple(0 if isinstance(y, Tensor) else None for y in results)
