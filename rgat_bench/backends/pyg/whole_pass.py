"""Runs a model's own forward pass over the whole graph, where that is less work than batches."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.base import Workload
from rgat_bench.backends.pyg.model import PygBatch
from rgat_bench.graph.source import evenly_spaced
from rgat_bench.graph.topology import Adjacency, Relation
from rgat_bench.host.devices import CPU
from rgat_bench.host.limits import free_memory
from rgat_bench.importing.allocations import Allocations
from rgat_bench.sampling.subgraph import Subgraph

_BYTES_PER_EDGE = 32  # an edge index, and the two rows that it is made from


class WholePass:
    def __init__(self, workload: Workload, forward: Callable[[PygBatch], Tensor]) -> None:
        self._workload = workload
        self._forward = forward
        self._needed_bytes: int | None = None
        """Is known once a pass has been watched to its end."""

    def is_less_work(self, seeds: np.ndarray) -> bool:
        """Counts nodes and edges. One batch of evenly spaced seeds stands for all."""
        sampler = self._workload.sampler
        size = self._workload.max_batchsize
        whole = _size(sampler.graph.node_counts, sampler.graph.adjacency)
        if len(seeds) >= sampler.graph.node_counts[sampler.seed_type]:
            return True
        some = sampler.sample(seeds[evenly_spaced(len(seeds), size)])
        counts = {name: len(ids) for name, ids in some.nodes.items()}
        return _size(counts, some.edges) * len(seeds) > whole * size

    def logits(self, seeds: np.ndarray) -> Tensor:
        """Raises `MemoryError` if the pass does not fit."""
        try:
            return self._every_node()[seeds]
        except torch.cuda.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None

    def _every_node(self) -> Tensor:
        at_first = free_memory()
        needed = 0

        def require(size: int) -> None:
            nonlocal needed
            needed = max(needed, at_first - (free := free_memory()) + size)
            if size > free:
                raise MemoryError

        if self._needed_bytes is not None and 2 * self._needed_bytes < at_first:
            return self._forward(self._batch())
        edges = self._workload.sampler.graph.adjacency.values()
        require(_BYTES_PER_EDGE * sum(len(sources) for _, sources in edges))
        batch = self._batch()
        with Allocations(require if self._workload.device == CPU else lambda _: None):
            output = self._forward(batch)
        self._needed_bytes = needed
        return output

    def _batch(self) -> PygBatch:
        sampler = self._workload.sampler
        sampler.graph.require_sound()
        whole = Subgraph.of_whole(sampler.graph, len(sampler.fanouts))
        return PygBatch.of(whole, sampler.seed_type, self._workload.device)


def _size(node_counts: dict[str, int], edges: dict[Relation, Adjacency]) -> int:
    return sum(node_counts.values()) + sum(len(sources) for _, sources in edges.values())
