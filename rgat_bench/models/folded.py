"""Rearranges an attention network once, for the GPU's kernels and for fixed shapes.

Attention is folded into vectors that score raw rows. Features and heads are padded with zeros, so
that all node types have one width and every head fills whole vectors.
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
    source_attention: Tensor  # [hidden], which scores a projection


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
        and len(slopes := _attention_slopes(network)) == 1
        and 0 < min(slopes) <= 1  # the kernels take the larger of a score and its multiple
        and classifier is not None
        and (len(classifier.terms), classifier.slope) == (1, NO_ACTIVATION)
    )


def head_width_of(network: Network) -> int:
    update = next(iter(network.layers[0].values()))
    return len(update.bias) // update.heads


def fold(network: Network, feature_width: int, head_width: int) -> FoldedModel:
    """Folds the network, padding its features to `feature_width` and each head to `head_width`."""
    assert network.classifier
    assert can_fold(network)
    heads = next(iter(network.layers[0].values())).heads

    def pad_heads(values: Tensor) -> Tensor:
        return widened(values.unflatten(-1, (heads, -1)), head_width).flatten(-2)

    def pad_inputs(values: Tensor, number: int) -> Tensor:
        return pad_heads(values) if number else widened(values, feature_width)

    layers, (attention_slope,) = [], _attention_slopes(network)
    for number, layer in enumerate(network.layers):
        relations = {}
        for relation, term in relation_terms(layer).items():
            assert term.attention
            source_vectors, target_vectors = term.score_vectors()
            weights = pad_heads(pad_inputs(term.weights, number).T).T
            relations[relation] = FoldedRelation(
                weights.unflatten(0, (heads, -1)).contiguous(),
                pad_inputs(source_vectors, number).contiguous(),
                pad_inputs(target_vectors, number).contiguous(),
                pad_heads(term.attention.source.flatten()),
            )
        biases = {node_type: pad_heads(update.bias) for node_type, update in layer.items()}
        slope = next(iter(layer.values())).slope
        layers.append(FoldedLayer(relations, biases, slope, attention_slope))
    (linear,), bias = network.classifier[:2]
    return FoldedModel(layers, heads, pad_heads(linear.weights), bias)


def _attention_slopes(network: Network) -> set[float]:
    terms = (term for layer in network.layers for term in relation_terms(layer).values())
    return {term.attention.slope for term in terms if term.attention}
