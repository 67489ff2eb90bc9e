"""A model as data that tells the kernels how each layer aggregates, projects and activates."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from rgat_bench.graph.topology import Graph, Relation
from rgat_bench.models.rgat import ACTIVATION_SLOPE, ATTENTION_SLOPE, RGAT

NO_ACTIVATION = 1.0


class Aggregator(IntEnum):
    OWN = 0
    """The node's own row, as in GraphSAGE's root weight or a linear layer."""
    SUM = 1
    MEAN = 2
    ATTENTION = 3


class Attention(NamedTuple):
    """Vectors that score raw rows, [heads, inputs], and the slope of the scores' leaky ReLU."""

    source_vectors: Tensor
    target_vectors: Tensor
    slope: float


class Term(NamedTuple):
    """Aggregates rows and projects them with `weights`, which are [outputs, inputs]."""

    aggregator: Aggregator
    weights: Tensor
    relation: Relation | None = None
    attention: Attention | None = None


class Update(NamedTuple):
    """One node type's output in one layer: a leaky ReLU of its terms' sum and its bias."""

    terms: list[Term]
    bias: Tensor
    slope: float = NO_ACTIVATION
    heads: int = 1
    """The outputs fall into this many equal parts, each with its own attention weights."""


class Network(NamedTuple):
    layers: list[dict[str, Update]]
    """One layer for each hop of the sampler, with an update for each node type."""
    classifier: Update
    """Turns the seeds' last rows into logits. It is always computed in fp32."""


@torch.no_grad()
def describe_rgat(model: RGAT, graph: Graph) -> Network:
    shape, layers = model.shape, []
    for layer in range(shape.layers):
        slope = ACTIVATION_SLOPE if layer < shape.layers - 1 else NO_ACTIVATION
        updates = {
            node_type: Update([], torch.zeros(shape.hidden), slope, shape.heads)
            for node_type in graph.node_counts
        }
        for relation in graph.adjacency:
            module, update = model.attention(layer, relation.name), updates[relation.target]
            attention = Attention(*module.folded(), ATTENTION_SLOPE)
            weights = module.fc.weight.detach()
            update.terms.append(Term(Aggregator.ATTENTION, weights, relation, attention))
            update.bias.add_(module.bias)
        layers.append(updates)
    linear = Term(Aggregator.OWN, model.linear.weight.detach())
    return Network(layers, Update([linear], model.linear.bias.detach()))
