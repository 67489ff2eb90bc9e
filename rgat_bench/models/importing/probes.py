"""Makes small graphs of a dataset's types, on which a module shows what it does."""

import math
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rgat_bench.graph.dataset import Dataset, evenly_spaced
from rgat_bench.graph.topology import Attribute, Graph, Relation, Schema, compress, edge_keys
from rgat_bench.sampling.sampler import NeighbourSampler

FITTING_NODES = 19
"""A probe of this size is used to find how a module is called."""
_EDGES_PER_NODE, _SELF_LOOPS = 3, 5
# A part of the user's graph has at most about this many values in its rows, and in its messages.
_PART_VALUES, _MIN_MESSAGE_WIDTH = 20_000_000, 128
_PART_SEEDS, _PART_FANOUT = 32, 4


class Probe(NamedTuple):
    x: dict[str, Tensor]
    edge_index: dict[Relation, Tensor]
    """Is sorted by target, as a sampled subgraph's is."""
    attributes: dict[Attribute, Tensor] = {}  # noqa: RUF012
    matrices: dict[Relation, Any] = {}  # noqa: RUF012
    """`Caller.typed` makes these, for a module that takes the edges as sparse matrices."""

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
    def with_rows_of(
        cls, dataset: Dataset, nodes: int, attributes: Mapping[Attribute, np.ndarray]
    ) -> "Probe":
        """Has the user's own rows, since a module may take them as categories or times."""

        def spread(total: int, count: int) -> np.ndarray:
            return np.resize(evenly_spaced(total, count), count)

        probe = cls.random(dataset.schema, nodes)
        counts: dict[str | Relation, int] = {
            **{t: len(r) for t, r in probe.x.items()},
            **{r: e.shape[1] for r, e in probe.edge_index.items()},
        }
        x = {
            t: dataset.given_rows(t)(spread(total, counts[t]))
            for t, total in dataset.node_counts.items()
        }
        rows = {}
        for key, values in attributes.items():
            some = values if len(values) else np.zeros((1, *values.shape[1:]), values.dtype)
            rows[key] = torch.from_numpy(some[spread(len(some), counts[key.owner])])
        return cls(x, probe.edge_index, rows)

    @classmethod
    def part_of(cls, dataset: Dataset, graph: Graph, hops: int) -> "Probe":
        """Is the user's whole graph if that is small, and otherwise some neighbourhoods of it."""
        nodes = {name: np.arange(min(n, _PART_VALUES)) for name, n in graph.node_counts.items()}
        if _values_in(graph, dataset.schema.widths) > _PART_VALUES:
            graph, nodes = _neighbourhoods(dataset, graph, hops)
        return cls(
            {name: dataset.given_rows(name)(ids) for name, ids in nodes.items()},
            {r: torch.from_numpy(each.edge_index()) for r, each in graph.adjacency.items()},
            {key: torch.tensor(values) for key, values in graph.attributes.items()},
        )

    def randomised(self, categories: Mapping[tuple[Attribute, int], int]) -> "Probe":
        """Has other values, since the user's own may hide a difference, as weights of one would.

        `categories` gives the number of those that a column of an attribute, or of `x`, may have.
        """
        rng = np.random.default_rng(len(self.x))

        def like(key: Attribute, given: Tensor) -> Tensor:
            shape = len(given), given[0].numel()
            values = 3 * rng.random(shape) if key.is_of_edges else rng.standard_normal(shape)
            values[::7] *= not key.is_of_edges  # some weights are zero
            for (attribute, column), limit in categories.items():
                if attribute == key:
                    values[:, column] = rng.integers(limit, size=len(given))
            return (
                torch.tensor(values > 0 if given.dtype == torch.bool else values)
                .view(given.shape)
                .to(given)
            )

        x = {name: like(Attribute(name, "x"), rows) for name, rows in self.x.items()}
        return Probe(
            x, self.edge_index, {key: like(key, rows) for key, rows in self.attributes.items()}
        )

    def with_edges(self, kept: Mapping[Relation, Tensor | slice]) -> "Probe":
        """Selects or reorders the edges of some relations, with their attributes."""
        edges = {relation: self.edge_index[relation][:, each] for relation, each in kept.items()}
        rows = {
            key: each[kept[key.owner]]
            for key, each in self.attributes.items()
            if isinstance(key.owner, Relation) and key.owner in kept
        }
        return Probe(self.x, self.edge_index | edges, self.attributes | rows)

    def without_repeats(self) -> "Probe":
        firsts = {
            r: np.unique(edge_keys(*e.numpy()), return_index=True)[1]
            for r, e in self.edge_index.items()
        }
        return self.with_edges(
            {relation: torch.from_numpy(each) for relation, each in firsts.items()}
        )

    def with_last_node_isolated(self) -> "Probe":
        """Then the largest id in an edge no longer tells the number of nodes."""
        moved = {r: edges.clone() for r, edges in self.edge_index.items()}
        for edges in moved.values():
            edges[1, -1] -= 1
        return self._replace(edge_index=moved)

    def copied(self) -> "Probe":
        """A module may change its arguments in place."""
        x, edge_index, attributes = tree_map(Tensor.clone, self[:3])
        return Probe(x, edge_index, attributes)

    def backwards(self) -> "Probe":
        """Returns the same graph, with the nodes of each type numbered from the last."""

        def flipped(rows: Tensor) -> Tensor:
            return torch.from_numpy(rows.numpy()[::-1].copy())

        edges = {
            r: torch.stack([len(self.x[r.source]) - 1 - u, len(self.x[r.target]) - 1 - v])
            for r, (u, v) in self.edge_index.items()
        }
        x = {name: flipped(rows) for name, rows in self.x.items()}
        attributes = {
            key: rows if key.is_of_edges else flipped(rows) for key, rows in self.attributes.items()
        }
        return Probe(x, edges, attributes).with_edges(
            {r: e[1].argsort(stable=True) for r, e in edges.items()}
        )

    def as_graph(self) -> Graph:
        counts = {name: len(rows) for name, rows in self.x.items()}
        keys = {
            relation: torch.from_numpy(edge_keys(*e.numpy()))
            for relation, e in self.edge_index.items()
        }
        ordered = self.with_edges(
            {relation: each.argsort(stable=True) for relation, each in keys.items()}
        )
        edges = {
            r: compress([tuple(e.numpy())], counts[r.target]) for r, e in ordered.edge_index.items()
        }
        return Graph(
            counts,
            edges,
            attributes={key: rows.numpy() for key, rows in ordered.attributes.items()},
        )


def agree(found: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Compares relative to the largest value, since a sum that cancels keeps its terms' error."""
    bound = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max())
    return found.shape == expected.shape and torch.allclose(
        found.double(), expected.double(), rtol=0, atol=bound, equal_nan=True
    )


def _neighbourhoods(
    dataset: Dataset, graph: Graph, hops: int
) -> tuple[Graph, dict[str, np.ndarray]]:
    """Samples as many of the hops as stay small. A type that none reaches gets its first node."""
    seeds = evenly_spaced(dataset.node_counts[dataset.seed_type], _PART_SEEDS)
    for depth in range(1, max(1, hops) + 1):
        deeper = NeighbourSampler(graph, dataset.seed_type, (_PART_FANOUT,) * depth)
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
