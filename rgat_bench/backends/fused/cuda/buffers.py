"""Sizes a pipeline's buffers before the first batch, allocates them, and sizes its launches."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from rgat_bench.graph.topology import Relation
from rgat_bench.host.devices import is_gpu
from rgat_bench.sampling.bounds import max_subgraph_size
from rgat_bench.sampling.sampler import NeighbourSampler

BLOCK = 256
"""A program that works on nodes or edges takes this many at a time."""
_PROGRAMS_PER_PROCESSOR = 16


@dataclass(frozen=True)
class Capacity:
    """Holds a batch's maximum sizes, so that no kernel can overrun a buffer."""

    nodes: dict[str, list[int]]
    """`nodes[type][h]` bounds the nodes within `h` hops."""
    senders: dict[Relation, list[int]]
    """`senders[relation][h]` bounds the distinct sources of edges into targets within `h` hops."""
    degrees: dict[Relation, int]
    """The maximum degree of each relation in the whole graph."""

    @classmethod
    def of(cls, sampler: NeighbourSampler, batch: int) -> "Capacity":
        graph = sampler.graph
        bounds = max_subgraph_size(sampler, batch)
        hops = len(sampler.fanouts)
        copies = batch if sampler.disjoint else 1
        nodes = {name: [bounds[name, h] for h in range(hops + 1)] for name in graph.node_counts}
        senders = {
            r: [min(bounds[r, h], copies * graph.node_counts[r.source]) for h in range(hops)]
            for r in graph.adjacency
        }
        return cls(nodes, senders, graph.largest_degrees)


def trial_seeds(sampler: NeighbourSampler, batch: int) -> np.ndarray:
    """Returns a typical batch, which is drawn from all nodes and not from the run's samples."""
    return np.random.default_rng(0).integers(
        sampler.graph.node_counts[sampler.seed_type], size=batch
    )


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
