"""Samples with PyG's own `NeighborSampler`, which already expands each node once."""

import warnings
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch_geometric.data import HeteroData
from torch_geometric.sampler import NeighborSampler, NodeSamplerInput
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

from rgat_bench.errors import InputError
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph, join

if not (WITH_PYG_LIB or WITH_TORCH_SPARSE):
    raise InputError("--sampler pyg needs pyg-lib or torch-sparse; the built-in one needs neither")


class PygSampler(NeighbourSampler):
    def sample(
        self, seeds: np.ndarray, groups: np.ndarray | None = None, times: np.ndarray | None = None
    ) -> Subgraph:
        """Splits the batch: pyg-lib misnumbers repeated seeds, and torch-sparse lacks disjoint."""
        assert groups is times is None  # only our own sampler takes these
        self.seed_keys(seeds)  # checks their range
        parts = np.split(seeds, len(seeds)) if self.disjoint else _without_repeats(seeds)
        return join([self._sample_distinct(part) for part in parts])

    def _sample_distinct(self, seeds: np.ndarray) -> Subgraph:
        request = NodeSamplerInput(None, torch.tensor(seeds).long(), input_type=self.seed_type)
        out = self._sampler.sample_from_nodes(request)
        nodes = {name: out.node[name].numpy() for name in self.graph.node_counts}
        edges = {r: torch.stack([out.row[r], out.col[r]]).numpy() for r in self.graph.adjacency}
        # torch-sparse does not count each hop's nodes, but numbers them in the order reached.
        reached = {name: [len(seeds) * (name == self.seed_type)] for name in nodes}
        for hop in range(len(self.fanouts)):
            for counts in reached.values():
                counts.append(counts[-1])
            for (source, _, target), (u, v) in edges.items():
                last = int(u[v < reached[target][hop]].max(initial=-1))
                reached[source][-1] = max(reached[source][-1], last + 1)
        return Subgraph.from_edge_index(self.graph, nodes, reached, edges)

    @cached_property
    def _sampler(self) -> NeighborSampler:
        torch.manual_seed(self.seed)
        data = HeteroData()
        for name, count in self.graph.node_counts.items():
            data[name].num_nodes = count
        for relation, adjacency in self.graph.adjacency.items():
            data[tuple(relation)].edge_index = torch.from_numpy(adjacency.edge_index())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*without a 'pyg-lib'")
            return NeighborSampler(data, list(self.fanouts), is_sorted=True)


def _without_repeats(seeds: np.ndarray) -> Iterator[np.ndarray]:
    """Splits the seeds into the longest consecutive slices that have no repeats."""
    start = 0
    seen = set[int]()
    for position, seed in enumerate(seeds.tolist()):
        if seed in seen:
            yield seeds[start:position]
            start = position
            seen = set()
        seen.add(seed)
    yield seeds[start:]
