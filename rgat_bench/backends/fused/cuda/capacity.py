"""Sizes the GPU's buffers before the first batch."""

from dataclasses import dataclass

import numpy as np

from rgat_bench.graph.topology import Relation
from rgat_bench.sampling.bounds import max_subgraph_size
from rgat_bench.sampling.sampler import NeighbourSampler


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
        graph, bounds, hops = sampler.graph, max_subgraph_size(sampler, batch), len(sampler.fanouts)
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
