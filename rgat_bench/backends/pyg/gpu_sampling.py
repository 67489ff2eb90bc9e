"""Samples with the GPU sampler of `fused`, and lists the edges for PyG on the GPU."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rgat_bench.backends.base import Workload
from rgat_bench.backends.fused.backend import gpu_fanout_obstacle
from rgat_bench.backends.fused.cuda.buffers import Buffers, Capacity
from rgat_bench.backends.fused.cuda.graphs import graph_bytes, place_graph
from rgat_bench.backends.fused.cuda.sampler import GpuSampler, SampledEdges
from rgat_bench.backends.placement import memory_budget
from rgat_bench.backends.pyg.model import PygBatch
from rgat_bench.backends.streams import Pool
from rgat_bench.errors import InputError
from rgat_bench.sampling.kernels import ID_MASK


class GpuSamplers(Pool[Callable[[np.ndarray], PygBatch]]):
    def __init__(self, workload: Workload, count: int) -> None:
        """The samplers and the graph may take half of the GPU's memory."""
        sampler = workload.sampler
        device = workload.device
        batch = workload.max_batchsize
        if obstacle := gpu_fanout_obstacle(sampler.fanouts):  # a checkpoint may have them
            raise InputError(f"{obstacle}; leave out --sampler gpu")
        capacity = Capacity.of(sampler, batch)
        counter = Buffers("meta")
        GpuSampler(sampler, {}, capacity, counter)
        if (room := memory_budget(workload) // 2 - count * counter.bytes) < 0:
            raise InputError(
                f"sampling a batch of {batch:,} does not fit in GPU memory; lower --max-batchsize"
            )
        graph = place_graph(sampler.graph, device, graph_bytes(sampler.graph) <= room)
        samplers = (GpuSampler(sampler, graph, capacity, Buffers(device)) for _ in range(count))
        super().__init__(partial(_sample, each) for each in samplers)


def _sample(sampler: GpuSampler, seeds: np.ndarray) -> PygBatch:
    """Waits for the GPU twice, since PyG needs the numbers of nodes and of edges on the host."""
    sampler.set_seeds(seeds)
    sampler.sample()
    reached = sampler.all_reached()
    within = {r: reached[r.target][:-1] for r in sampler.edges}
    offsets = {
        r: pad(e.degrees[: within[r][-1]].cumsum(0), (1, 0)) for r, e in sampler.edges.items()
    }
    ends = torch.stack([offsets[r][targets] for r in within for targets in within[r]])
    counts = dict(zip(within, ends.view(len(within), -1).tolist(), strict=True))
    return PygBatch(
        seeds,
        {name: nodes.keys[: reached[name][-1]] & ID_MASK for name, nodes in sampler.nodes.items()},
        reached,
        {r: _edge_index(edges, offsets[r], counts[r][-1]) for r, edges in sampler.edges.items()},
        counts,
    )


def _edge_index(edges: SampledEdges, offsets: Tensor, count: int) -> Tensor:
    numbers = torch.arange(count, device=offsets.device)
    targets = torch.searchsorted(offsets, numbers, right=True) - 1
    places = edges.places[targets, numbers - offsets[targets]]
    return torch.stack([edges.senders[places].long(), targets])
