"""Makes small graphs of a dataset's types, on which a module shows what it does."""

import math
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.graph.dataset import Dataset, evenly_spaced
from rgat_bench.graph.topology import Graph, Relation, Schema, compress
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

_EDGES_PER_NODE, _SELF_LOOPS = 3, 5
# A part of the user's graph has at most about this many values in its rows, and in its messages.
_PART_VALUES, _MIN_MESSAGE_WIDTH = 20_000_000, 128
_PART_SEEDS, _PART_FANOUT = 32, 4


class Probe(NamedTuple):
    x: dict[str, Tensor]
    edge_index: dict[Relation, Tensor]
    """Is sorted by target, as a sampled subgraph's is."""

    @classmethod
    def random(cls, schema: Schema, nodes: int) -> "Probe":
        """Has hubs, repeated edges, self-loops and nodes without edges. The last node has one.

        Each type has at least `nodes`. All counts are different primes, which widths seldom are.
        """
        rng = np.random.default_rng(nodes)
        counts = dict(zip(schema.widths, _primes_from(nodes), strict=False))
        x = {
            name: torch.from_numpy(rng.standard_normal((counts[name], width), np.float32))
            for name, width in schema.widths.items()
        }
        edge_index, sizes = {}, _primes_from(_EDGES_PER_NODE * max(counts.values()))
        for relation, size in zip(schema.relations, sizes, strict=False):
            u = rng.integers(counts[relation.source] - 1, size=size)
            v = ((counts[relation.target] - 1) * rng.random(size) ** 3).astype(int)
            u[u == v] = (u[u == v] + 1) % (counts[relation.source] - 1)
            u[:_SELF_LOOPS] = v[:_SELF_LOOPS] = range(_SELF_LOOPS)
            u[-2:], v[-2:] = (u[-3], 0), (v[-3], counts[relation.target] - 1)
            edge_index[relation] = torch.tensor(compress([(u, v)], v.max() + 1).edge_index())
        return cls(x, edge_index)

    @classmethod
    def with_rows_of(cls, dataset: Dataset, nodes: int) -> "Probe":
        """Has the user's own rows, since a module may take them as categories or times."""
        x, edge_index = cls.random(dataset.schema, nodes)
        for name, total in dataset.node_counts.items():
            ids = np.resize(evenly_spaced(total, len(x[name])), len(x[name]))
            x[name] = dataset.given_rows(name)(ids)
        return cls(x, edge_index)

    @classmethod
    def part_of(cls, dataset: Dataset, hops: int) -> "Probe":
        """Is the user's whole graph if that is small, and otherwise some neighbourhoods of it."""
        graph, widths = dataset.graph, dataset.schema.widths
        nodes = {name: np.arange(min(n, _PART_VALUES)) for name, n in graph.node_counts.items()}
        if _values_in(graph, widths) > _PART_VALUES:
            graph, nodes = _neighbourhoods(dataset, hops)
        x = {name: dataset.given_rows(name)(ids) for name, ids in nodes.items()}
        return cls(x, {r: torch.from_numpy(a.edge_index()) for r, a in graph.adjacency.items()})

    def with_last_node_isolated(self) -> "Probe":
        """Then the largest id in an edge no longer tells the number of nodes."""
        moved = {r: edges.clone() for r, edges in self.edge_index.items()}
        for edges in moved.values():
            edges[1, -1] -= 1
        return Probe(self.x, moved)

    def copied(self) -> "Probe":
        """A module may change its arguments in place."""
        x = {name: rows.clone() for name, rows in self.x.items()}
        return Probe(x, {relation: edges.clone() for relation, edges in self.edge_index.items()})

    def backwards(self) -> "Probe":
        """Numbers each type's nodes from the other end."""
        edge_index = {}
        for relation, (u, v) in self.edge_index.items():
            u, v = len(self.x[relation.source]) - 1 - u, len(self.x[relation.target]) - 1 - v
            edge_index[relation] = torch.stack([u, v])[:, v.argsort(stable=True)]
        x = {name: torch.from_numpy(rows.numpy()[::-1].copy()) for name, rows in self.x.items()}
        return Probe(x, edge_index)

    def as_graph(self) -> Graph:
        counts = {name: len(rows) for name, rows in self.x.items()}
        edges = {
            relation: compress([(u.numpy(), v.numpy())], counts[relation.target])
            for relation, (u, v) in self.edge_index.items()
        }
        return Graph(counts, edges)

    def as_subgraph(self, hops: int) -> Subgraph:
        """Returns the whole graph, with every node as a seed."""
        graph = self.as_graph()
        nodes = {name: np.arange(count) for name, count in graph.node_counts.items()}
        reached = {name: [count] * (hops + 1) for name, count in graph.node_counts.items()}
        return Subgraph(graph, nodes, reached, graph.adjacency)


def agree(found: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Compares relative to the largest value, since a sum that cancels keeps its terms' error."""
    bound = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max())
    return found.shape == expected.shape and torch.allclose(
        found.double(), expected.double(), rtol=0, atol=bound, equal_nan=True
    )


def _neighbourhoods(dataset: Dataset, hops: int) -> tuple[Graph, dict[str, np.ndarray]]:
    """Samples as many of the hops as stay small. A type that none reaches gets its first node."""
    seeds = evenly_spaced(dataset.node_counts[dataset.seed_type], _PART_SEEDS)
    for depth in range(1, max(1, hops) + 1):
        deeper = NeighbourSampler(dataset.graph, dataset.seed_type, (_PART_FANOUT,) * depth)
        if (
            depth > 1
            and _values_in(deeper.sample(seeds).as_graph(), dataset.schema.widths) > _PART_VALUES
        ):
            break
        part = deeper.sample(seeds)
    nodes = {name: ids if len(ids) else np.arange(1) for name, ids in part.nodes.items()}
    return part.as_graph(), nodes


def _values_in(graph: Graph, widths: dict[str, int]) -> int:
    widths = {name: max(width, _MIN_MESSAGE_WIDTH) for name, width in widths.items()}
    rows = sum(count * widths[name] for name, count in graph.node_counts.items())
    return max(rows, sum(len(a.sources) * widths[r.source] for r, a in graph.adjacency.items()))


def _primes_from(first: int) -> Iterator[int]:
    return (n for n in count(first) if all(n % d for d in range(2, math.isqrt(n) + 1)))
