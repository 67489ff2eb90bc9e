"""What a sampler draws for one batch."""

from dataclasses import dataclass

import numpy as np

from rgat_bench.datasets.graph import Adjacency, Relation


@dataclass(frozen=True)
class Subgraph:
    """Nodes are numbered within their type in the order reached, so the seeds come first.

    A layer that computes the nodes within `h` hops therefore works on a prefix of each array.
    """

    nodes: dict[str, np.ndarray]
    """The graph's id of each node."""
    reached: dict[str, list[int]]
    """`reached[type][h]` nodes lie within `h` hops of a seed."""
    edges: dict[Relation, Adjacency]
    """The edges drawn by every node short of the last hop, in the subgraph's numbering."""

    def edges_within(self, relation: Relation, hops: int) -> Adjacency:
        """The edges into the targets that lie within `hops` hops."""
        offsets, sources = self.edges[relation]
        targets = self.reached[relation.target][hops]
        return Adjacency(offsets[: targets + 1], sources[: offsets[targets]])

    def edge_index(self, relation: Relation, hops: int) -> np.ndarray:
        """The same edges as a row of sources over a row of targets."""
        offsets, sources = self.edges_within(relation, hops)
        return np.stack([sources, np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))])
