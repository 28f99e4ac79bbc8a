"""What one of torch's operations changes: the tensors that it writes, and the generators that it draws from."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from jaxbridge._backends.torch import internals
from jaxbridge._backends.torch.internals import TorchDispatchMode, tree_leaves

RandomState = list[Any]


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def storage_of(tensor: Tensor) -> int:
    return internals.address_of(tensor.untyped_storage() if tensor.layout is torch.strided else tensor)


@functools.cache
def _written_arguments(operation: Any) -> list[tuple[int, str]]:
    # The schemas of batch norm do not admit that it changes its statistics.
    return [
        (at, argument.name)
        for at, argument in enumerate(internals.schema_of(operation).arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in ("running_mean", "running_var")
    ]


def written(operation: Any, args: Sequence[object], kwargs: dict[str, object]) -> Iterator[Tensor]:
    for at, name in _written_arguments(operation):
        yield from tensors_in(args[at] if at < len(args) else kwargs.get(name))


@functools.cache
def allocates(operation: Any) -> bool:
    """Whether its results are new. `torch.tensor` passes its new tensor through `lift_fresh`."""
    is_view = any(result.alias_info for result in internals.schema_of(operation).returns)
    return not is_view or operation is torch.ops.aten.lift_fresh.default


def may_draw(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.tags


def generators(device: torch.device) -> list[torch.Generator]:
    # A GPU's generator refuses to be read during a capture, and then to be used.
    is_readable = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if is_readable else [])]


def random_state(device: torch.device) -> RandomState:
    return [generator.get_state() for generator in generators(device)]


def set_random_state(device: torch.device, state: RandomState) -> None:
    for generator, each in zip(generators(device), state, strict=False):
        generator.set_state(each)


def has_drawn(device: torch.device, before: RandomState) -> bool:
    """Whether any thread has."""
    with internals.no_torch_dispatch():
        return not all(map(torch.equal, before, random_state(device)))


class Draws(TorchDispatchMode):  # type: ignore[misc]
    """Notes each operation of this thread that moves a default generator."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.names = device, list[str]()

    def __torch_dispatch__(
        self,
        operation: Any,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        before = random_state(self.device) if may_draw(operation) else None
        result = operation(*args, **(kwargs or {}))
        if before is not None and has_drawn(self.device, before):
            self.names.append(str(operation))
        return result
