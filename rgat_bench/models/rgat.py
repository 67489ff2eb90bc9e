"""R-GAT, written to read like its equations. It defines what the backends compute."""

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, leaky_relu

from rgat_bench.graph.topology import Relation, Schema
from rgat_bench.models.base import Model, Recipe, Shape
from rgat_bench.network.description import (
    NO_ACTIVATION,
    Aggregator,
    Attention,
    Network,
    Term,
    Update,
)
from rgat_bench.network.interpreter import RowsByType, softmax_by_target
from rgat_bench.options.settings import OFFICIAL_FANOUTS
from rgat_bench.records.timeline import span
from rgat_bench.sampling.subgraph import Subgraph

ATTENTION_SLOPE = 0.2
ACTIVATION_SLOPE = 0.01


class GraphAttention(nn.Module):
    """One relation in one layer. The parameters have the official checkpoint's names."""

    def __init__(self, source_width: int, target_width: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.fc = nn.Linear(source_width, hidden, bias=False)
        self.attn_l = nn.Parameter(torch.empty(1, heads, hidden // heads))
        self.attn_r = nn.Parameter(torch.empty(1, heads, hidden // heads))
        self.bias = nn.Parameter(torch.zeros(hidden))
        for weight in (self.fc.weight, self.attn_l, self.attn_r):
            nn.init.xavier_normal_(weight)
        self.fc_target = None  # both ends share `fc`, unless their widths differ
        if target_width != source_width:
            self.fc_target = nn.Linear(target_width, hidden, bias=False)
            nn.init.xavier_normal_(self.fc_target.weight)

    def forward(self, sources: Tensor, targets: Tensor, edge_index: Tensor) -> Tensor:
        u, v = edge_index
        z_u = self.fc(sources).unflatten(1, (self.heads, -1))
        z_v = (self.fc_target or self.fc)(targets).unflatten(1, (self.heads, -1))
        scores = (z_u * self.attn_l).sum(-1)[u] + (z_v * self.attn_r).sum(-1)[v]
        weights = softmax_by_target(leaky_relu(scores, ATTENTION_SLOPE), v, len(targets))
        messages = weights[..., None] * z_u.index_select(0, u)
        return torch.zeros_like(z_v).index_add(0, v, messages).flatten(1) + self.bias

    def as_term(self, relation: Relation) -> Term:
        target_weights = self.fc_target.weight if self.fc_target else None
        attention = Attention(self.attn_l[0], self.attn_r[0], ATTENTION_SLOPE, target_weights)
        return Term(Aggregator.ATTENTION, self.fc.weight, relation, attention)


class RGAT(Model):
    recipe = Recipe(
        hidden=512, heads=4, fanouts=OFFICIAL_FANOUTS, epochs=10, batch_size=256, learning_rate=1e-3
    )
    dropout = 0.2
    needs_self_loops = True

    def __init__(self, schema: Schema, shape: Shape) -> None:
        super().__init__(schema, shape)
        self.layers = nn.ModuleList(self._new_layer(layer) for layer in range(shape.layers))
        self.linear = nn.Linear(shape.hidden, shape.classes)

    def attention(self, layer: int, relation_name: str) -> GraphAttention:
        module = self.get_submodule(f"layers.{layer}.mods.{relation_name}")
        assert isinstance(module, GraphAttention)
        return module

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        h = features
        for layer, hops in enumerate(reversed(range(self.shape.layers))):
            with span(f"layer {layer}", "layer"):
                h = self._layer(layer, hops, subgraph, h)
        return self.linear(h[seed_type])

    def as_network(self) -> Network:
        layers = [
            {node_type: self._update(layer, node_type) for node_type in self.schema.widths}
            for layer in range(self.shape.layers)
        ]
        return Network(layers, Update([Term(Aggregator.OWN, self.linear.weight)], self.linear.bias))

    def saved_state(self) -> dict[str, Tensor]:
        """The official checkpoint holds its layers under two names."""
        own = self.state_dict()
        layers = {key: tensor for key, tensor in own.items() if key.startswith("layers.")}
        return {f"model.{key}": tensor for key, tensor in own.items()} | layers

    def _layer(self, layer: int, hops: int, subgraph: Subgraph, h: RowsByType) -> RowsByType:
        out = {
            node_type: rows.new_zeros(subgraph.reached[node_type][hops], self.shape.hidden)
            for node_type, rows in h.items()
        }
        for relation, key in self.relation_keys.items():
            source, _, target = relation
            edge_index = torch.from_numpy(subgraph.edge_index(relation, hops))
            with span(str(relation), "relation"):
                out[target] = out[target] + self.attention(layer, key)(
                    h[source], h[target][: len(out[target])], edge_index.to(h[source].device)
                )
        return {
            node_type: self._activate(rows) if hops else rows for node_type, rows in out.items()
        }

    def _activate(self, rows: Tensor) -> Tensor:
        return dropout(leaky_relu(rows, ACTIVATION_SLOPE), self.dropout, self.training)

    def _new_layer(self, layer: int) -> nn.Module:
        widths = self.input_widths(layer)
        sizes = (self.shape.hidden, self.shape.heads)
        modules = {
            key: GraphAttention(widths[relation.source], widths[relation.target], *sizes)
            for relation, key in self.relation_keys.items()
        }
        return nn.ModuleDict({"mods": nn.ModuleDict(modules)})

    def _update(self, layer: int, node_type: str) -> Update:
        terms = []
        bias = self.linear.bias.new_zeros(self.shape.hidden)
        for relation, key in self.relation_keys.items():
            if relation.target == node_type:
                module = self.attention(layer, key)
                terms.append(module.as_term(relation))
                bias = bias + module.bias
        slope = ACTIVATION_SLOPE if layer < self.shape.layers - 1 else NO_ACTIVATION
        return Update(terms, bias, slope, self.shape.heads)
