"""Runs a described model on a subgraph in torch. The stock backends share this layer loop."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import dropout, leaky_relu, linear

from rgat_bench.graph.topology import Relation
from rgat_bench.models.edges import edges_for
from rgat_bench.models.layers import (
    NO_ACTIVATION,
    Aggregator,
    Network,
    Update,
    relation_terms,
)
from rgat_bench.models.stages import Reading, Stage, Table
from rgat_bench.sampling.subgraph import Subgraph
from rgat_bench.timeline import span

RowsByType = dict[str, Tensor]
PassMessages = Callable[[int, int, RowsByType], RowsByType]
"""Takes a layer's number, hops and input, and returns each type's sum of its relations' terms."""


def run_layers(
    network: Network,
    reached: dict[str, list[int]],
    features: RowsByType,
    seed_type: str,
    pass_messages: PassMessages,
    dropout_rate: float = 0.0,
) -> Tensor:
    """Returns the seeds' logits. Each layer computes only the nodes that the next one reads."""
    h = features
    for number, (hops, layer) in enumerate(network.with_hops()):
        if number and dropout_rate:
            h = {name: dropout(rows, dropout_rate) for name, rows in h.items()}
        with span(f"layer {number}", "layer"):
            messages = pass_messages(number, hops, h)
            h = {
                name: _finish(update, h[name][: reached[name][hops]], messages.get(name))
                for name, update in layer.items()
            }
    return _finish(network.classifier, h[seed_type], None) if network.classifier else h[seed_type]


def run_stages(stages: list[Stage], subgraph: Subgraph, features: RowsByType) -> Tensor:
    """Returns the seeds' logits, computed in plain torch."""
    tables: dict[Table, Tensor] = {name: features[name] for name in features}
    for number, stage in enumerate(stages):
        rows = stage.bias.expand(subgraph.reached[stage.node_type][stage.hops], -1)
        for reading in stage.readings:
            ends = tables[reading.source], tables[reading.target]
            rows = rows + _plain_term(reading, subgraph, stage.hops, *ends)[: len(rows)]
        for operation in stage.operations:
            rows = operation(rows)
        tables[number] = rows
    return rows


def plain_messages(network: Network, subgraph: Subgraph) -> PassMessages:
    """Passes messages in plain torch, through which gradients flow."""

    def pass_messages(number: int, hops: int, h: RowsByType) -> RowsByType:
        sums: RowsByType = {}
        for relation, term in relation_terms(network.layers[number]).items():
            reading = Reading(term, relation.source, relation.target)
            with span(str(relation), "relation"):
                out = _plain_term(reading, subgraph, hops, h[relation.source], h[relation.target])
            sums[relation.target] = sums.get(relation.target, 0) + out
        return sums

    return pass_messages


def normalised_weights(subgraph: Subgraph, relation: Relation, hops: int) -> Tensor:
    """Returns the weight of each edge under `Aggregator.NORMALISED`."""
    weights = edges_for(subgraph, relation, self_loops=False, is_normalised=True).weights
    return torch.from_numpy(weights)[: len(subgraph.edges_within(relation, hops).sources)]


def softmax_by_target(scores: Tensor, v: Tensor, target_count: int) -> Tensor:
    zeros = scores.new_zeros(target_count, scores.shape[1])
    index = v[:, None].expand_as(scores)
    largest = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    powers = (scores - largest[v]).exp()
    return powers / zeros.index_add(0, v, powers)[v]


def _finish(update: Update, own: Tensor, messages: Tensor | None) -> Tensor:
    out = update.bias.expand(len(own), -1) if messages is None else messages + update.bias
    for term in update.terms:
        if term.aggregator == Aggregator.OWN:
            out = out + linear(own, term.weights)
    return out if update.slope == NO_ACTIVATION else leaky_relu(out, update.slope)


def _plain_term(
    reading: Reading, subgraph: Subgraph, hops: int, source_rows: Tensor, target_rows: Tensor
) -> Tensor:
    term = reading.term
    z_u = linear(source_rows, term.weights)
    if not (relation := term.relation):
        return z_u
    is_normalised = term.aggregator == Aggregator.NORMALISED
    edges, degree_weights = edges_for(subgraph, relation, reading.self_loops, is_normalised)
    targets = subgraph.reached[relation.target][hops]
    u, v = torch.from_numpy(edges.first(targets).edge_index()).to(z_u.device)
    if attention := term.attention:
        source_vectors, target_vectors = term.score_vectors()
        scores = linear(source_rows, source_vectors)[u]
        scores = scores + linear(target_rows[:targets], target_vectors)[v]
        weights = softmax_by_target(leaky_relu(scores, attention.slope), v, targets)
    elif is_normalised:
        weights = torch.from_numpy(degree_weights)[: len(u), None].to(z_u)
    elif term.aggregator == Aggregator.MEAN:
        weights = (1 / v.bincount(minlength=targets)[v]).to(z_u)[:, None]
    else:
        weights = z_u.new_ones(len(u), 1)
    by_head = z_u.index_select(0, u).unflatten(1, (weights.shape[1], -1))
    messages = (weights[..., None] * by_head).flatten(1)
    return z_u.new_zeros(targets, z_u.shape[1]).index_add(0, v, messages)
