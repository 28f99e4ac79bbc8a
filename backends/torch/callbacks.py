"""The hooks for a torch callback's memory: narrowed results, and the pool of one that is recorded."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from jaxbridge._backends.torch.tensors import TORCH_DTYPES


def cast(tensor: Tensor, dtype: np.dtype) -> Tensor:
    return tensor.detach().to(TORCH_DTYPES[dtype])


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
