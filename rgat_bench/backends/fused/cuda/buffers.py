"""Allocates a pipeline's GPU buffers, and sizes its kernel launches."""

import math

import torch
from torch import Tensor

from rgat_bench.devices import is_gpu


class Buffers:
    """Allocates tensors and counts their bytes. On the meta device it only counts."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.bytes = 0
        on_gpu = is_gpu(device)
        self._processors = (
            torch.cuda.get_device_properties(0).multi_processor_count if on_gpu else 1
        )

    def new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        shape = tuple(max(1, size) for size in shape)  # an empty tensor has no address
        self.bytes += math.prod(shape) * dtype.itemsize
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def grid(
        self, max_items: int, items_per_program: int, programs_per_processor: int
    ) -> tuple[int]:
        """Returns enough programs to fill the GPU. Each loops over its share of the items."""
        wanted = math.ceil(max_items / items_per_program)
        return (max(1, min(wanted, programs_per_processor * self._processors)),)
