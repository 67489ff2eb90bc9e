"""Runs one of our models in PyG's stock layers."""

import warnings

from torch import Tensor, nn
from torch_geometric.nn import GATConv, GCNConv, HeteroConv, SAGEConv

from rgat_bench.backends.pyg.batch import PygBatch
from rgat_bench.models.forward import RowsByType, normalised_weights, run_layers
from rgat_bench.models.layers import Aggregator, Network, Term, relation_terms
from rgat_bench.timeline import LAYER_NAMES


class PygModel:
    def __init__(self, network: Network, seed_type: str) -> None:
        self._network, self._seed_type = network, seed_type
        self._terms = [relation_terms(layer) for layer in network.layers]
        with warnings.catch_warnings():  # the layer loop updates the types that no edge reaches
            warnings.filterwarnings("ignore", "There exist node types")
            self._convolutions = [
                HeteroConv({tuple(r): _convolution(term) for r, term in terms.items()}).eval()
                for terms in self._terms
            ]
        for layer in self._convolutions:
            LAYER_NAMES.update({conv: " ".join(key) for key, conv in layer.convs.items()})

    def __call__(self, batch: PygBatch, x: RowsByType) -> Tensor:
        def pass_messages(number: int, hops: int, h: RowsByType) -> RowsByType:
            counts = {name: reached[hops] for name, reached in batch.reached.items()}
            live = {r: term for r, term in self._terms[number].items() if counts[r.target]}
            weights = {
                r: normalised_weights(batch.subgraph, r, hops).to(h[r.source])
                for r, term in live.items()
                if batch.subgraph and term.aggregator == Aggregator.NORMALISED
            }
            return self._convolutions[number](
                {r: (h[r.source], h[r.target][: counts[r.target]]) for r in live},
                {r: batch.edge_index[r][:, : batch.edge_counts[r][hops]] for r in live},
                edge_weight_dict=weights,
            )

        return run_layers(self._network, batch.reached, x, self._seed_type, pass_messages)


class _TargetsOnly(nn.Module):
    """`GCNConv` takes one set of nodes, so this keeps the rows of those that are targets."""

    def __init__(self, convolution: GCNConv) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_weight: Tensor) -> Tensor:
        return self.convolution(x[0], edge_index, edge_weight)[: len(x[1])]


def _convolution(term: Term) -> nn.Module:
    """Returns PyG's layer for a term. `run_layers` applies the bias and the root weight."""
    outputs, inputs = term.weights.shape
    if attention := term.attention:
        heads, head_width = attention.source.shape
        state = {"att_src": attention.source[None], "att_dst": attention.target[None]}
        if attention.target_weights is None:
            widths: int | tuple[int, int] = inputs
            state["lin.weight"] = term.weights
        else:
            widths = inputs, attention.target_weights.shape[1]
            state |= {"lin_src.weight": term.weights, "lin_dst.weight": attention.target_weights}
        settings = {"negative_slope": attention.slope, "add_self_loops": False, "bias": False}
        layer = GATConv(widths, head_width, heads, **settings)
    elif term.aggregator == Aggregator.NORMALISED:
        layer = _TargetsOnly(GCNConv(inputs, outputs, normalize=False, bias=False))
        state = {"convolution.lin.weight": term.weights}
    else:
        aggregation = term.aggregator.name.lower()
        layer = SAGEConv(inputs, outputs, aggregation, root_weight=False, bias=False)
        state = {"lin_l.weight": term.weights}
    layer.to(term.weights).load_state_dict(state)
    return layer
