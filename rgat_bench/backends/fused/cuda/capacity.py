"""What is settled before the first batch: buffer sizes, and each relation's order of work."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rgat_bench.graph.topology import Relation
from rgat_bench.sampling.bounds import most_for
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

# Operations that the tensor cores do while memory moves one byte, by the size of a value.
_OPERATIONS_A_BYTE = {2: 200, 4: 35}


@dataclass(frozen=True)
class Capacity:
    """The most that a batch can reach, so that no kernel can overrun a buffer."""

    nodes: dict[str, list[int]]
    """`nodes[type][h]`: within `h` hops."""
    senders: dict[Relation, list[int]]
    """`senders[relation][h]`: distinct sources of the edges into targets within `h` hops."""
    degrees: dict[Relation, int]
    """The graph's largest."""

    @classmethod
    def of(cls, sampler: NeighbourSampler, batch: int) -> "Capacity":
        graph, most, hops = sampler.graph, most_for(sampler, batch), len(sampler.fanouts)
        copies = batch if sampler.disjoint else 1
        nodes = {name: [most[name, h] for h in range(hops + 1)] for name in graph.node_counts}
        senders = {
            r: [min(most[r, h], copies * graph.node_counts[r.source]) for h in range(hops)]
            for r in graph.adjacency
        }
        return cls(nodes, senders, graph.largest_degrees)


class Sizes(NamedTuple):
    """One layer's, padded."""

    inputs: int
    heads: int
    hidden: int
    row_bytes: int
    value_bytes: int


def trial_subgraph(sampler: NeighbourSampler, batch: int) -> Subgraph:
    """A typical batch, of which only the counts are used."""
    count = sampler.graph.node_counts[sampler.seed_type]
    return sampler.sample(np.random.default_rng(0).integers(count, size=batch))


def projects_first(trial: Subgraph, relation: Relation, hops: int, sizes: Sizes) -> bool:
    """Compares the orders in bytes moved, since a GPU has far more arithmetic than bandwidth."""
    offsets, sources = trial.edges_within(relation, hops)
    senders, edges, targets = np.count_nonzero(np.bincount(sources)), len(sources), len(offsets) - 1
    product = 2 * sizes.inputs * sizes.hidden / _OPERATIONS_A_BYTE[sizes.value_bytes]
    projected = sizes.hidden * sizes.value_bytes
    sums = sizes.heads * sizes.inputs * sizes.value_bytes
    project_first = senders * max(product, sizes.row_bytes + projected) + edges * projected
    aggregate_first = edges * sizes.row_bytes + targets * (
        sums + max(product, sums + 8 * sizes.hidden)
    )
    return bool(project_first <= aggregate_first)
