"""Allocates a pipeline's GPU buffers, and sizes its kernel launches."""

import math

import torch
from torch import Tensor
from triton import next_power_of_2

from rgat_bench.devices import is_gpu

BLOCK = 256
"""A program that works on nodes or edges takes this many at a time."""
_PROGRAMS_PER_PROCESSOR = 16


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
        self,
        max_items: int,
        items_per_program: int,
        programs_per_processor: int = _PROGRAMS_PER_PROCESSOR,
    ) -> tuple[int]:
        """Returns enough programs to fill the GPU. Each loops over its share of the items."""
        wanted = math.ceil(max_items / items_per_program)
        return (max(1, min(wanted, programs_per_processor * self._processors)),)

    def edge_grid(self, max_targets: int, fanout: int) -> tuple[tuple[int], tuple[int, int]]:
        """Also returns the shape of a program's block: its targets, and the lanes of each."""
        lanes = next_power_of_2(fanout)
        targets = max(1, BLOCK // lanes)
        return self.grid(max_targets, targets), (targets, lanes)
