"""Defines the subgraph that a sampler draws for one batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rgat_bench.graph.clock import LATEST
from rgat_bench.graph.topology import Adjacency, Attribute, Graph, Relation, compress
from rgat_bench.sampling.kernels import ID_BITS


@dataclass(frozen=True)
class Subgraph:
    """Nodes are numbered within their type in the order reached, so the seeds come first.

    A layer that computes the nodes within `h` hops therefore works on a prefix of each array.
    """

    graph: Graph
    """The subgraph was drawn from this graph."""
    nodes: dict[str, np.ndarray]
    """These are the nodes' ids in `graph`."""
    reached: dict[str, list[int]]
    """`reached[type][h]` nodes lie within `h` hops of a seed."""
    edges: dict[Relation, Adjacency]
    """These are the edges drawn by the nodes before the last hop, in the subgraph's numbering."""
    places: dict[Relation, np.ndarray] = field(default_factory=dict)
    """Gives each edge's place in `graph`, for the relations that have data."""
    groups: dict[str, np.ndarray] = field(default_factory=dict)
    """If the seeds have times or are of several calls, this gives each node's group of seeds."""
    moments: np.ndarray | None = None
    """Each group sees the graph as it stood at its moment."""

    @classmethod
    def from_edge_index(
        cls,
        graph: Graph,
        nodes: dict[str, np.ndarray],
        reached: dict[str, list[int]],
        edge_index: dict[Relation, np.ndarray],
    ) -> "Subgraph":
        edges = {r: compress([(u, v)], reached[r.target][-2]) for r, (u, v) in edge_index.items()}
        return cls(graph, nodes, reached, edges)

    @classmethod
    def of_whole(cls, graph: Graph, hops: int) -> "Subgraph":
        """Has every node of the graph as a seed."""
        nodes = {name: np.arange(count) for name, count in graph.node_counts.items()}
        reached = {name: [count] * (hops + 1) for name, count in graph.node_counts.items()}
        places = {r: np.arange(len(graph.adjacency[r].sources)) for r in graph.relations_with_data}
        return cls(graph, nodes, reached, graph.adjacency, places)

    def seeds(self, seed_type: str) -> np.ndarray:
        return self.nodes[seed_type][: self.reached[seed_type][0]]

    def moments_of(self, node_type: str) -> np.ndarray:
        """Returns the moment at which each node is seen."""
        if self.moments is None:
            return np.full(len(self.nodes[node_type]), LATEST)
        return self.moments[self.groups[node_type]]

    def keys_of(self, node_type: str) -> np.ndarray:
        """Two rows have the same key only if they are one node at one time."""
        ids = self.nodes[node_type]
        return ids | self.groups[node_type] << ID_BITS if self.groups else ids

    def read(self, attribute: Attribute) -> np.ndarray:
        """Returns the attribute's rows for the subgraph's nodes or edges."""
        owner = attribute.owner
        places = self.places[owner] if isinstance(owner, Relation) else self.nodes[owner]
        return self.graph.read(attribute, places)

    def with_every_target(self) -> "Subgraph":
        """Gives the furthest nodes, which drew no edges, their empty lists of them."""
        counts = {name: len(ids) for name, ids in self.nodes.items()}
        return replace(self, edges=self._edges_for(counts))

    def as_graph(self) -> Graph:
        """Treats the rows as the nodes of a graph. A type without any gets one."""
        counts = {name: max(1, len(ids)) for name, ids in self.nodes.items()}
        attributes = {each: self.read(each) for each in self.graph.attributes}
        for attribute, rows in attributes.items():
            if not (len(rows) or attribute.is_of_edges):
                attributes[attribute] = self.graph.attributes[attribute][:1]
        return Graph(counts, self._edges_for(counts), attributes=attributes)

    def edges_within(self, relation: tuple[str, str, str], hops: int) -> Adjacency:
        """Returns the edges into the targets that lie within `hops` hops."""
        relation = Relation(*relation)
        return self.edges[relation].first(self.reached[relation.target][hops])

    def edge_index(self, relation: Relation, hops: int) -> np.ndarray:
        return self.edges_within(relation, hops).edge_index()

    def _edges_for(self, counts: dict[str, int]) -> dict[Relation, Adjacency]:
        return {
            r: Adjacency(np.pad(offsets, (0, counts[r.target] + 1 - len(offsets)), "edge"), sources)
            for r, (offsets, sources) in self.edges.items()
        }


def join(parts: Sequence[Subgraph]) -> Subgraph:
    """Returns the disjoint union of the subgraphs, with their seeds in order."""
    if len(parts) == 1:
        return parts[0]
    nodes = {}
    reached = {}
    places = {}
    for name in parts[0].nodes:
        counts = np.array([part.reached[name] for part in parts])
        hops = np.concatenate([row.searchsorted(np.arange(row[-1]), "right") for row in counts])
        order = np.argsort(hops, kind="stable")
        nodes[name] = np.concatenate([part.nodes[name] for part in parts])[order]
        reached[name] = counts.sum(0).tolist()
        places[name] = np.split(np.argsort(order), counts[:-1, -1].cumsum())
    edge_index = {}
    for relation in parts[0].edges:
        pieces = (part.edges[relation].edge_index() for part in parts)
        ends = zip(pieces, places[relation.source], places[relation.target], strict=True)
        edge_index[relation] = np.hstack([(left[u], right[v]) for (u, v), left, right in ends])
    return Subgraph.from_edge_index(parts[0].graph, nodes, reached, edge_index)
