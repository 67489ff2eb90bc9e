"""Describes a sampled batch in the form that PyG's layers take."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from rgat_bench.backends.streams import pinned
from rgat_bench.graph.topology import Relation
from rgat_bench.sampling.subgraph import Subgraph


class PygBatch(NamedTuple):
    seeds: np.ndarray
    nodes: dict[str, Tensor]
    reached: dict[str, list[int]]
    edge_index: dict[Relation, Tensor]
    edge_counts: dict[Relation, list[int]]
    """The first `edge_counts[relation][h]` edges lead to the targets within `h` hops."""
    subgraph: Subgraph | None = None
    """GCN's weights are computed from this. A batch that the GPU sampled has none."""

    @classmethod
    def of(cls, subgraph: Subgraph, seed_type: str, device: str) -> "PygBatch":
        """The tensors are still on the host, and pinned if `device` is a GPU."""
        reached, edges = subgraph.reached, subgraph.edges
        return cls(
            subgraph.seeds(seed_type),
            {name: pinned(ids, device) for name, ids in subgraph.nodes.items()},
            reached,
            {r: pinned(each.edge_index(), device) for r, each in edges.items()},
            {r: each.offsets[reached[r.target][:-1]].tolist() for r, each in edges.items()},
            subgraph,
        )

    def to(self, device: str) -> "PygBatch":
        return self._replace(
            nodes={name: ids.to(device, non_blocking=True) for name, ids in self.nodes.items()},
            edge_index={r: e.to(device, non_blocking=True) for r, e in self.edge_index.items()},
        )
