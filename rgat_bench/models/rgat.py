"""R-GAT, written to read like its equations. It defines what the backends compute."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, leaky_relu

from rgat_bench.models.defaults import DEFAULTS
from rgat_bench.sampling.subgraph import Subgraph

ATTENTION_SLOPE = 0.2
ACTIVATION_SLOPE = 0.01
DROPOUT = 0.2
_OFFICIAL = DEFAULTS["rgat"]


class Shape(NamedTuple):
    features: int
    classes: int
    hidden: int = _OFFICIAL.hidden
    heads: int = _OFFICIAL.heads
    layers: int = len(_OFFICIAL.fanouts)


class Attention(nn.Module):
    """One relation in one layer. The parameters have the official checkpoint's names."""

    def __init__(self, inputs: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.fc = nn.Linear(inputs, hidden, bias=False)
        self.attn_l = nn.Parameter(torch.empty(1, heads, hidden // heads))
        self.attn_r = nn.Parameter(torch.empty(1, heads, hidden // heads))
        self.bias = nn.Parameter(torch.zeros(hidden))
        for weight in (self.fc.weight, self.attn_l, self.attn_r):
            nn.init.xavier_normal_(weight)

    def forward(self, sources: Tensor, targets: Tensor, edge_index: Tensor) -> Tensor:
        u, v = edge_index
        z_u = self.fc(sources).unflatten(1, (self.heads, -1))
        z_v = self.fc(targets).unflatten(1, (self.heads, -1))
        scores = (z_u * self.attn_l).sum(-1)[u] + (z_v * self.attn_r).sum(-1)[v]
        weights = _softmax_by_target(leaky_relu(scores, ATTENTION_SLOPE), v, len(targets))
        messages = weights[..., None] * z_u.index_select(0, u)
        return torch.zeros_like(z_v).index_add(0, v, messages).flatten(1) + self.bias

    def folded(self) -> tuple[Tensor, Tensor]:
        """Source and target vectors, [heads, inputs], that score a row without projecting it."""
        by_head = self.fc.weight.detach().unflatten(0, (self.heads, -1))
        left, right = (
            torch.einsum("hd,hdi->hi", vector.detach()[0], by_head)
            for vector in (self.attn_l, self.attn_r)
        )
        return left, right


class RGAT(nn.Module):
    def __init__(self, relation_names: Sequence[str], shape: Shape) -> None:
        super().__init__()
        self.relation_names = tuple(relation_names)
        self.shape = shape
        widths = [shape.features] + [shape.hidden] * (shape.layers - 1)
        self.layers = nn.ModuleList(_Layer(relation_names, width, shape) for width in widths)
        self.linear = nn.Linear(shape.hidden, shape.classes)

    def attention(self, layer: int, relation_name: str) -> Attention:
        module = self.get_submodule(f"layers.{layer}.mods.{relation_name}")
        assert isinstance(module, Attention)
        return module

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        """The seeds' logits, from the features of `subgraph.nodes`."""
        h = features
        for layer, hops in enumerate(reversed(range(self.shape.layers))):
            out = {
                node_type: rows.new_zeros(subgraph.reached[node_type][hops], self.shape.hidden)
                for node_type, rows in h.items()
            }
            for relation in subgraph.edges:
                source, name, target = relation
                edge_index = torch.from_numpy(subgraph.edge_index(relation, hops))
                out[target] = out[target] + self.attention(layer, name)(
                    h[source], h[target][: len(out[target])], edge_index.to(h[source].device)
                )
            h = {
                node_type: self._activate(rows) if hops else rows for node_type, rows in out.items()
            }
        return self.linear(h[seed_type])

    def _activate(self, rows: Tensor) -> Tensor:
        return dropout(leaky_relu(rows, ACTIVATION_SLOPE), DROPOUT, self.training)


class _Layer(nn.Module):
    def __init__(self, relation_names: Sequence[str], inputs: int, shape: Shape) -> None:
        super().__init__()
        self.mods = nn.ModuleDict(
            {name: Attention(inputs, shape.hidden, shape.heads) for name in relation_names}
        )


def _softmax_by_target(scores: Tensor, v: Tensor, target_count: int) -> Tensor:
    zeros = scores.new_zeros(target_count, scores.shape[1])
    index = v[:, None].expand_as(scores)
    largest = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    powers = (scores - largest[v]).exp()
    return powers / zeros.index_add(0, v, powers)[v]
