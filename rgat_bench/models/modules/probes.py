"""Makes small graphs of a dataset's types and widths, on which a module shows what it does."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.graph.topology import Graph, Relation, Schema, compress
from rgat_bench.models.modules.calling import Caller
from rgat_bench.sampling.subgraph import Subgraph

_EDGES_PER_NODE = 3
_CHAIN_HOPS = 32


class Probe(NamedTuple):
    x: dict[str, Tensor]
    edge_index: dict[Relation, Tensor]
    """Is sorted by target, as a sampled subgraph's is."""

    @classmethod
    def random(cls, schema: Schema, nodes: int, is_signed: bool = False) -> "Probe":
        """Has hubs, nodes without edges, repeated edges and self-loops."""
        rng = np.random.default_rng(nodes)
        counts = {name: nodes + place for place, name in enumerate(schema.widths)}
        draw = rng.standard_normal if is_signed else rng.random
        x = {
            n: torch.tensor(draw((counts[n], width))).float() for n, width in schema.widths.items()
        }
        edge_index = {}
        for relation in schema.relations:
            u = rng.integers(counts[relation.source], size=_EDGES_PER_NODE * nodes)
            v = (counts[relation.target] * rng.random(len(u)) ** 3).astype(int)
            u[:3] = v[:3] = 1, 1, 2
            edge_index[relation] = torch.tensor(compress([(u, v)], v.max() + 1).edge_index())
        return cls(x, edge_index)

    def given_to(self, caller: Caller) -> Tensor:
        """Passes copies, since a module may change its arguments in place."""
        return caller(*self.copied())

    def copied(self) -> "Probe":
        x = {name: rows.clone() for name, rows in self.x.items()}
        return Probe(x, {relation: edges.clone() for relation, edges in self.edge_index.items()})

    def backwards(self) -> "Probe":
        """Numbers each type's nodes from the other end."""
        edge_index = {}
        for relation, (u, v) in self.edge_index.items():
            u, v = len(self.x[relation.source]) - 1 - u, len(self.x[relation.target]) - 1 - v
            edge_index[relation] = torch.stack([u, v])[:, v.argsort(stable=True)]
        return Probe({name: rows.flip(0) for name, rows in self.x.items()}, edge_index)

    def as_subgraph(self, hops: int) -> Subgraph:
        """Returns the whole graph, with every node as a seed."""
        counts = {name: len(rows) for name, rows in self.x.items()}
        edges = {
            relation: compress([(u.numpy(), v.numpy())], counts[relation.target])
            for relation, (u, v) in self.edge_index.items()
        }
        nodes = {name: np.arange(count) for name, count in counts.items()}
        reached = {name: [count] * (hops + 1) for name, count in counts.items()}
        return Subgraph(Graph(counts, edges), nodes, reached, edges)


class Reach(NamedTuple):
    """Says how much of the graph a node's output depends on."""

    hops: int | None
    """Is None if that could not be found out."""
    is_local: bool = True
    """Is false if the output depends on nodes that no path of edges leads from."""
    counts_degrees: bool = False
    """Is true if it depends on the edges into the furthest nodes, as GCN's does."""


def measure_reach(caller: Caller, schema: Schema) -> Reach:
    """Puts NaN in the middle of a chain of nodes, and sees how far along the chain it spreads."""
    length = 2 * _CHAIN_HOPS + 1
    x = {name: rows[:length] for name, rows in Probe.random(schema, length).x.items()}

    def chain(hops: int) -> Probe:
        edges = torch.stack([torch.arange(1, hops + 1), torch.arange(hops)])
        return Probe(x, dict.fromkeys(schema.relations, edges))

    whole, marked = chain(length - 1).given_to(caller), chain(length - 1).copied()
    for rows in marked.x.values():
        rows[_CHAIN_HOPS] = torch.nan
    try:
        is_reached = marked.given_to(caller).isnan().any(1)
    except Exception:  # a module may refuse NaN
        return Reach(None)
    if whole.isnan().any() or not is_reached.any():
        return Reach(None)
    first, last = is_reached.nonzero()[[0, -1], 0].tolist()
    if last > _CHAIN_HOPS:
        return Reach(None, is_local=False)
    hops = _CHAIN_HOPS - first
    return Reach(hops, counts_degrees=not agree(chain(hops).given_to(caller)[0], whole[0]))


def agree(found: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Compares relative to the largest value, since a sum that cancels keeps its terms' error."""
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    bound = tolerance * largest
    return torch.allclose(found.double(), expected.double(), rtol=0, atol=bound, equal_nan=True)
