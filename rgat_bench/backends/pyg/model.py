"""Holds a batch in the form that PyG takes, and runs a network in PyG's stock layers."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

from rgat_bench.backends.streams import pinned
from rgat_bench.errors import InputError
from rgat_bench.graph.topology import Relation
from rgat_bench.network.copies import Copy
from rgat_bench.network.description import Aggregator, Network, Term
from rgat_bench.network.edges import TermEdges, term_edges
from rgat_bench.network.interpreter import RowsByType, input_tables, plain_term, run_network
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
    times: np.ndarray | None = None
    """A batch for the whole graph has its seeds' moments here."""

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

    def edges_of(self, term: Term, hops: int) -> TermEdges:
        assert term.relation
        drawn = self.edge_index[term.relation]
        if not (
            term.self_loops or term.aggregator == Aggregator.NORMALISED or term.edges.operations()
        ):
            return TermEdges(drawn[:, : self.edge_counts[term.relation][hops]])
        if not self.subgraph:
            raise InputError("--sampler gpu cannot add self-loops to a built-in model's edges")
        return term_edges(self.subgraph, drawn.device, term, hops)

    def to(self, device: str) -> "PygBatch":
        return self._replace(
            nodes={name: ids.to(device, non_blocking=True) for name, ids in self.nodes.items()},
            edge_index={r: e.to(device, non_blocking=True) for r, e in self.edge_index.items()},
        )


class PygModel:
    """A term for which PyG has no layer here is computed by the plain interpreter."""

    def __init__(self, network: Network, seed_type: str) -> None:
        self._network = network
        self._seed_type = seed_type
        terms = (term for update in network.updates(seed_type).values() for term in update.terms)
        self._layers = {id(term): _stock_layer(term) for term in terms}

    def __call__(self, batch: PygBatch, x: RowsByType) -> Tensor:
        tables = input_tables(self._network, batch.subgraph, x, self._seed_type)
        return run_network(
            self._network, batch.reached, batch.edges_of, tables, self._seed_type, self._convolve
        )

    def _convolve(self, term: Term, edges: TermEdges, sources: Tensor, targets: Tensor) -> Tensor:
        if not (layer := self._layers[id(term)]):
            return plain_term(term, edges, sources, targets)
        if edges.weights is not None:  # `GCNConv` takes one set of nodes, whose first are targets
            return layer(sources, edges.ends, edges.weights.to(sources))[: len(targets)]
        return layer((sources, targets), edges.ends)


def _stock_layer(term: Term) -> nn.Module | None:
    """The interpreter applies the bias and the root weight."""
    outputs, inputs = term.weights.shape
    if term.edges.operations() or isinstance(term.weights, Copy):
        return None
    match term.aggregator:
        case Aggregator.ATTENTION if attention := term.attention:
            heads, head_width = attention.source.shape
            state = {"att_src": attention.source[None], "att_dst": attention.target[None]}
            if attention.target_weights is None:
                widths: int | tuple[int, int] = inputs
                state["lin.weight"] = term.weights
            else:
                widths = inputs, attention.target_weights.shape[1]
                state |= {"lin_src.weight": term.weights, "lin_dst.weight": term.target_weights}
            settings = {"negative_slope": attention.slope, "add_self_loops": False, "bias": False}
            layer = GATConv(widths, head_width, heads, **settings)
        case Aggregator.NORMALISED:
            layer = GCNConv(inputs, outputs, normalize=False, bias=False)
            state = {"lin.weight": term.weights}
        case Aggregator.SUM | Aggregator.MEAN:
            aggregation = term.aggregator.name.lower()
            layer = SAGEConv(inputs, outputs, aggregation, root_weight=False, bias=False)
            state = {"lin_l.weight": term.weights}
        case _:
            return None
    layer.to(term.weights).load_state_dict(state)
    return layer.eval()
