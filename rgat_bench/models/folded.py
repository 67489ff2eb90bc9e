"""Rearranges an attention network once, for the backends of fixed shape.

Attention is folded into vectors that score raw rows. Features are padded with zeros, so that all
node types have one width.
"""

from typing import NamedTuple

from torch import Tensor

from rgat_bench.graph.topology import Relation
from rgat_bench.models.layers import NO_ACTIVATION, Aggregator, Network, relation_terms
from rgat_bench.models.widths import widened


class FoldedRelation(NamedTuple):
    weights: Tensor  # [heads, head width, inputs]
    source_vectors: Tensor  # [heads, inputs]
    target_vectors: Tensor


class FoldedLayer(NamedTuple):
    relations: dict[Relation, FoldedRelation]
    biases: dict[str, Tensor]
    activation_slope: float
    attention_slope: float


class FoldedModel(NamedTuple):
    layers: list[FoldedLayer]
    heads: int
    classifier: Tensor  # [classes, hidden]
    classifier_bias: Tensor

    @property
    def hidden(self) -> int:
        return self.classifier.shape[1]


def can_fold(network: Network) -> bool:
    """Says whether the network has R-GAT's form: attention of one size, then a linear layer."""
    sizes = {(u.heads, len(u.bias)) for layer in network.layers for u in layer.values()}
    classifier = network.classifier
    return (
        network.aggregators() == {Aggregator.ATTENTION}
        and len(sizes) == 1
        and all(len({u.slope for u in layer.values()}) == 1 for layer in network.layers)
        and len(_attention_slopes(network)) == 1
        and classifier is not None
        and (len(classifier.terms), classifier.slope) == (1, NO_ACTIVATION)
    )


def fold(network: Network, feature_width: int) -> FoldedModel:
    assert network.classifier
    assert can_fold(network)
    heads = next(iter(network.layers[0].values())).heads
    layers, (attention_slope,) = [], _attention_slopes(network)
    for number, layer in enumerate(network.layers):
        relations = {}
        for relation, term in relation_terms(layer).items():
            weights, *vectors = (
                (values if number else widened(values, feature_width)).contiguous()
                for values in (term.weights, *term.score_vectors())
            )
            relations[relation] = FoldedRelation(weights.unflatten(0, (heads, -1)), *vectors)
        biases = {node_type: update.bias for node_type, update in layer.items()}
        slope = next(iter(layer.values())).slope
        layers.append(FoldedLayer(relations, biases, slope, attention_slope))
    (linear,), bias = network.classifier[:2]
    return FoldedModel(layers, heads, linear.weights, bias)


def _attention_slopes(network: Network) -> set[float]:
    terms = (term for layer in network.layers for term in relation_terms(layer).values())
    return {term.attention.slope for term in terms if term.attention}
