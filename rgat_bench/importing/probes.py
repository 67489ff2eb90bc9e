"""Makes small graphs of a dataset's types, on which a module shows what it does."""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rgat_bench.graph.source import GraphSource, evenly_spaced
from rgat_bench.graph.topology import Attribute, Graph, Relation, compress, edge_keys

FITTING_NODES = 19
"""A probe of this size is used to find how a module is called."""
_EDGES_PER_NODE, _SELF_LOOPS = 3, 5


class Probe(NamedTuple):
    x: dict[str, Tensor]
    edge_index: dict[Relation, Tensor]
    """Is sorted by target, as a sampled subgraph's is."""
    attributes: dict[Attribute, Tensor] = {}  # noqa: RUF012
    matrices: dict[Relation, Any] = {}  # noqa: RUF012
    """`Caller.typed` makes these, for a module that takes the edges as sparse matrices."""

    @classmethod
    def with_rows_of(
        cls,
        dataset: GraphSource,
        nodes: int,
        attributes: Mapping[Attribute, np.ndarray],
        widths: Collection[int],
    ) -> "Probe":
        """Has the user's own rows, since a module may take them as categories or times.

        Each type has at least `nodes`. So that a count shows which axis has the rows, all are
        different primes, and none is a width of the features or one of the other `widths`.
        """
        schema = dataset.schema
        rng = np.random.default_rng(nodes)
        taken = {*widths, *schema.widths.values()}
        counts: dict[Any, int] = dict(zip(schema.widths, _primes_from(nodes, taken), strict=False))
        edge_counts = _primes_from(_EDGES_PER_NODE * max(counts.values()), taken)
        counts |= zip(schema.relations, edge_counts, strict=False)
        x = {name: dataset.example_rows(name, counts[name]) for name in schema.widths}
        edge_index = {
            r: _random_edges(rng, counts[r.source], counts[r.target], counts[r])
            for r in schema.relations
        }
        rows = {key: spread_rows(values, counts[key.owner]) for key, values in attributes.items()}
        return cls(x, edge_index, rows)

    @property
    def counts(self) -> dict[str | Relation, int]:
        """Gives the number of each type's nodes, and of each relation's edges."""
        edges = ((relation, each.shape[1]) for relation, each in self.edge_index.items())
        return dict([*((name, len(rows)) for name, rows in self.x.items()), *edges])

    def without(self, parts: Collection[str | Relation]) -> "Probe":
        """Empties these types and relations. The relations of such a type must be among them."""
        return Probe(
            {name: rows[:0] if name in parts else rows for name, rows in self.x.items()},
            {r: edges[:, :0] if r in parts else edges for r, edges in self.edge_index.items()},
            {key: r[:0] if key.owner in parts else r for key, r in self.attributes.items()},
        )

    def randomised(
        self, categories: Mapping[tuple[Attribute, int], int], kept_types: Collection[str]
    ) -> "Probe":
        """Has other values, since the user's own may hide a difference, as weights of one would.

        `categories` gives the number of those that a column of an attribute, or of `x`, may have.
        """
        rng = np.random.default_rng(len(self.x))

        def like(key: Attribute, given: Tensor) -> Tensor:
            shape = len(given), math.prod(given.shape[1:])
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

        x = {
            name: rows if name in kept_types else like(Attribute(name, "x"), rows)
            for name, rows in self.x.items()
        }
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
            edges[1, -1:] -= 1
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


def agree(
    found: Tensor, expected: Tensor, tolerance: float = 1e-4, largest: float | None = None
) -> bool:
    """Compares relative to the largest value, since a sum that cancels keeps its terms' error."""
    bound = tolerance * (largest or float(expected.nan_to_num(0, 0, 0).abs().max()))
    wider = torch.promote_types(torch.promote_types(found.dtype, expected.dtype), torch.float32)
    return found.shape == expected.shape and torch.allclose(
        found.to(wider), expected.to(wider), rtol=0, atol=bound, equal_nan=True
    )


def spread_rows(values: np.ndarray, count: int) -> Tensor:
    """Copies this many evenly spaced rows, with repeats if need be, or zeros if there are none."""
    some = values if len(values) else np.zeros((1, *values.shape[1:]), values.dtype)
    return torch.from_numpy(some[np.resize(evenly_spaced(len(some), count), count)])


def _random_edges(rng: np.random.Generator, sources: int, targets: int, count: int) -> Tensor:
    """Has hubs, repeated edges, self-loops and nodes without edges. The last target has one."""
    u = rng.integers(sources - 1, size=count)
    v = ((targets - 1) * rng.random(count) ** 3).astype(int)
    u[u == v] = (u[u == v] + 1) % (sources - 1)
    u[:_SELF_LOOPS] = v[:_SELF_LOOPS] = range(_SELF_LOOPS)
    u[-2:] = (u[-3], 0)
    v[-2:] = (v[-3], targets - 1)
    return torch.tensor(compress([(u, v)], targets).edge_index())


def _primes_from(first: int, taken: Collection[int]) -> Iterator[int]:
    free = (n for n in count(first) if n not in taken)
    return (n for n in free if all(n % d for d in range(2, math.isqrt(n) + 1)))
