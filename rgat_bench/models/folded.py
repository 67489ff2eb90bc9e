"""The model rearranged once for the GPU's kernels and for fixed shapes.

Attention is folded into vectors that score raw rows, the biases of the relations that end in a node
type are summed, and the features and every head are padded with zeros to a whole number of vectors.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rgat_bench.graph.topology import Graph, Relation
from rgat_bench.models.rgat import RGAT


class FoldedRelation(NamedTuple):
    weights: Tensor  # [heads, head width, inputs]
    source_vectors: Tensor  # [heads, inputs]
    target_vectors: Tensor
    source_attention: Tensor  # [hidden], which scores a projection


class FoldedLayer(NamedTuple):
    relations: dict[Relation, FoldedRelation]
    biases: dict[str, Tensor]


class FoldedModel(NamedTuple):
    layers: list[FoldedLayer]
    classifier: Tensor  # [classes, hidden]
    classifier_bias: Tensor

    @property
    def hidden(self) -> int:
        return self.classifier.shape[1]


@torch.no_grad()
def fold(model: RGAT, graph: Graph, feature_width: int, head_width: int) -> FoldedModel:
    """The widths are the padded ones."""
    shape = model.shape

    def pad_heads(values: Tensor) -> Tensor:
        return widened(values.unflatten(-1, (shape.heads, -1)), head_width).flatten(-2)

    def pad_inputs(values: Tensor, layer: int) -> Tensor:
        return pad_heads(values) if layer else widened(values, feature_width)

    layers = []
    for layer in range(shape.layers):
        relations = {}
        biases = {name: torch.zeros(shape.heads * head_width) for name in graph.node_counts}
        for relation in graph.adjacency:
            attention = model.attention(layer, relation.name)
            left, right = attention.folded()
            weights = pad_heads(pad_inputs(attention.fc.weight, layer).T).T
            relations[relation] = FoldedRelation(
                weights.unflatten(0, (shape.heads, -1)).contiguous(),
                pad_inputs(left, layer).contiguous(),
                pad_inputs(right, layer).contiguous(),
                pad_heads(attention.attn_l.flatten()),
            )
            biases[relation.target] += pad_heads(attention.bias)
        layers.append(FoldedLayer(relations, biases))
    return FoldedModel(layers, pad_heads(model.linear.weight), model.linear.bias.detach())


def widened(values: Tensor, width: int) -> Tensor:
    """Padded with zeros, and not copied if it is wide enough."""
    missing = width - values.shape[-1]
    return pad(values, (0, missing)) if missing else values.detach()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
