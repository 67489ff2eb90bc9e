"""Makes small graphs of a dataset's types and widths, on which a module shows what it does."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.graph.topology import Graph, Relation, Schema, compress
from rgat_bench.models.modules.calling import Caller
from rgat_bench.sampling.subgraph import Subgraph
from rgat_bench.settings import MAX_HOPS

_EDGES_PER_NODE = 3
_CHAIN_HOPS = MAX_HOPS + 1
_EXACT = 1e-6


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
    extra_hops: int = 0
    """The edges into this many further hops matter too, if a layer counts degrees."""
    reads_outgoing_edges: bool = False


def measure_reach(caller: Caller, schema: Schema) -> Reach:
    """Puts NaN in the middle of a chain of nodes, and sees how far along the chain it spreads."""
    length = 2 * _CHAIN_HOPS + 1
    x = {name: rows[:length] for name, rows in Probe.random(schema, length).x.items()}
    towards_first = torch.stack([torch.arange(1, length), torch.arange(length - 1)])

    def output(*edges: Tensor, hops: int = length, features: dict[str, Tensor] = x) -> Tensor:
        """Keeps the edges that sampling this many hops from the first node would."""
        kept = (joined := torch.cat(edges, 1))[:, joined[1] < hops]
        edge_index = dict.fromkeys(schema.relations, kept[:, kept[1].argsort(stable=True)])
        return Probe(features, edge_index).given_to(caller)

    whole, middle = output(towards_first), torch.tensor([_CHAIN_HOPS])
    marked = {name: rows.index_fill(0, middle, torch.nan) for name, rows in x.items()}
    try:
        is_reached = output(towards_first, features=marked).isnan().any(1)
    except Exception:  # a module may refuse NaN
        return Reach(None)
    if whole.isnan().any() or not is_reached.any():
        return Reach(None)
    first, last = is_reached.nonzero()[[0, -1], 0].tolist()
    if last > _CHAIN_HOPS:
        return Reach(None, is_local=False)
    hops, both_ways = _CHAIN_HOPS - first, (towards_first, towards_first.flip(0))
    expected = output(*both_ways)[0]
    enough = (n for n in range(2) if agree(output(*both_ways, hops=hops + n)[0], expected, _EXACT))
    into_last = torch.stack([torch.arange(hops + 1), torch.full([hops + 1], length - 1)])
    is_unmoved = agree(output(towards_first, into_last)[0], whole[0], _EXACT)
    return Reach(hops, extra_hops=next(enough, 2), reads_outgoing_edges=not is_unmoved)


def agree(found: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Compares relative to the largest value, since a sum that cancels keeps its terms' error."""
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    bound = tolerance * largest
    return torch.allclose(found.double(), expected.double(), rtol=0, atol=bound, equal_nan=True)
