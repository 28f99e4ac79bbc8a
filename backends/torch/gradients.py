"""Which tensors autograd follows, and copies that it can follow too."""

from typing import Any

import torch
from torch import Tensor

from jaxbridge._backends.torch import hooks, internals
from jaxbridge._backends.torch.tensors import torch_device


class TorchGradients:
    remedy = "Pass its .detach(), or use torch.no_grad()."
    tracks = staticmethod(hooks.tracks)

    def enabled(self) -> Any:
        return torch.enable_grad()

    def copy(self, tensor: Tensor, device: int) -> Tensor:
        return tensor.to(torch_device(device), copy=True, memory_format=torch.contiguous_format)

    def copy_into(self, dst: Tensor, src: Tensor, offset: int) -> str | None:
        base = internals.base_of(dst)
        if base.is_leaf and base.requires_grad and torch.is_grad_enabled():
            return f"autograd could not follow a write to a leaf. {self.remedy}"
        values = src.reshape(-1)[offset : offset + dst.numel()].reshape(dst.shape)
        # Torch does not copy rightly between tensors that overlap.
        dst.copy_(values.clone() if values.device == dst.device else values)
        return None
