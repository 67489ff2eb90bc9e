"""Runs a network in plain torch. This defines what every backend must compute."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import dropout, embedding, leaky_relu

from rgat_bench.errors import InputError
from rgat_bench.network.copies import linear
from rgat_bench.network.description import (
    FEATURES,
    NO_ACTIVATION,
    Aggregator,
    Network,
    Table,
    Term,
    Update,
)
from rgat_bench.network.edges import TermEdges, as_rows, term_edges
from rgat_bench.network.planning import attribute_tables, planned_updates
from rgat_bench.records.timeline import span
from rgat_bench.sampling.subgraph import Subgraph

RowsByType = dict[str, Tensor]
EdgesOf = Callable[[Term, int], TermEdges]
"""Returns a term's edges into the targets within some hops."""
Convolve = Callable[[Term, TermEdges, Tensor, Tensor], Tensor]
"""Computes a term that has a relation, from its edges, the sources' rows and the targets'."""


def plain_term(term: Term, edges: TermEdges, sources: Tensor, targets: Tensor) -> Tensor:
    """Defines each aggregator. Edge `e` runs from source `u[e]` to target `v[e]`."""
    u, v = edges.ends
    count = len(targets)
    if term.aggregator == Aggregator.MAX:
        index = v[:, None].expand(-1, sources.shape[1])
        zeros = sources.new_zeros(count, sources.shape[1])
        return linear(
            zeros.scatter_reduce(0, index, sources[u], "amax", include_self=False), term.weights
        )
    messages = linear(sources, term.weights).index_select(0, u)
    if edges.weights is not None:
        messages = messages * edges.weights.to(messages)[:, None]
    match term.aggregator:
        case Aggregator.SUM | Aggregator.NORMALISED:
            return _sum_by_target(messages, v, count)
        case Aggregator.MEAN:
            degrees = v.bincount(minlength=count).clamp_min(1)
            return _sum_by_target(messages, v, count) / degrees[:, None]
        case Aggregator.ATTENTION if term.attention:
            source_vectors, target_vectors = term.score_vectors()
            scores = linear(sources, source_vectors)[u] + linear(targets, target_vectors)[v]
            scores = leaky_relu(scores + _of_edge_features(term, edges), term.attention.slope)
            return _attended(scores, messages, v, count)
        case Aggregator.MATCHING:
            return _attended(*_matched(term, edges, sources, targets), count)
    raise InputError(f"the interpreter does not define the aggregator {term.aggregator.name}")


def _of_edge_features(term: Term, edges: TermEdges) -> Tensor | float:
    if not (features := term.edges.features) or edges.features is None:
        return 0.0
    return linear(edges.features.to(features.weights), features.weights)


def _matched(
    term: Term, edges: TermEdges, sources: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each edge's scores, its message and its target."""
    assert term.matching
    u, v = edges.ends
    heads, vectors, slope, _, bias = term.matching
    added = _of_edge_features(term, edges)
    messages = linear(sources, term.weights, bias)[u]
    keys = sources.repeat(1, heads) if term.has_folded_keys else sources[:, : len(term.weights)]
    keys = keys[u] + added
    queries = targets[v]
    if term.edges.features and term.edges.features.joins_messages:
        messages = messages + added
    parts = (
        queries * keys if vectors is None else leaky_relu(queries + keys, slope) * vectors.flatten()
    )
    return parts.unflatten(1, (heads, -1)).sum(2), messages, v


def _attended(scores: Tensor, messages: Tensor, v: Tensor, count: int) -> Tensor:
    by_head = messages.unflatten(1, (scores.shape[1], -1))
    return _sum_by_target(
        (softmax_by_target(scores, v, count)[..., None] * by_head).flatten(1), v, count
    )


def _with_own_rows(total: Tensor, term: Term, rows: Tensor) -> Tensor:
    match term.aggregator:
        case Aggregator.LOOKUP:
            return total + embedding(rows[:, term.column].long(), term.weights.T)
        case Aggregator.TIMES:
            return total * linear(rows, term.weights)
        case Aggregator.AT_LEAST:
            return total.maximum(linear(rows, term.weights))
    return total + linear(rows, term.weights)


def input_tables(
    network: Network, subgraph: Subgraph | None, features: RowsByType, seed_type: str
) -> dict[Table, Tensor]:
    """Names the features, and reads the nodes' attributes that the network takes beside them."""
    tables = {Table(FEATURES, node_type): rows for node_type, rows in features.items()}
    if subgraph and network.inputs:
        for table, attribute in attribute_tables(network, seed_type).items():
            tables[table] = torch.from_numpy(as_rows(subgraph.read(attribute))).to(
                features[seed_type]
            )
    return tables


def run_on_subgraph(
    network: Network,
    subgraph: Subgraph,
    features: RowsByType,
    seed_type: str,
    convolve: Convolve = plain_term,
    dropout_rate: float = 0.0,
) -> Tensor:
    """Returns the seeds' logits, from the features of `subgraph.nodes`."""
    edges_of = partial(term_edges, subgraph, features[seed_type].device)
    reached = subgraph.reached
    tables = input_tables(network, subgraph, features, seed_type)
    return run_network(network, reached, edges_of, tables, seed_type, convolve, dropout_rate)


def run_network(
    network: Network,
    reached: dict[str, list[int]],
    edges_of: EdgesOf,
    tables: dict[Table, Tensor],
    seed_type: str,
    convolve: Convolve = plain_term,
    dropout_rate: float = 0.0,
) -> Tensor:
    """Each update computes only the nodes that later ones read. Dropout is between layers."""

    def rows_of(output: Table, hops: int, update: Update) -> Tensor:
        count = reached[output.node_type][hops]
        rows = update.bias.new_zeros(1).expand(count, len(update.bias))
        matched = []
        if not count:
            return rows
        for term in update.terms:
            sources, targets = (tables[table] for table in term.tables(output))
            if not term.relation:
                rows = _with_own_rows(rows, term, sources[:count])
                continue
            if term.matching and term.matching.shares_softmax:
                matched.append(_matched(term, edges_of(term, hops), sources, targets))
                continue
            if not term.reads_targets:  # such a term needs only the number of targets
                targets = sources.new_empty(count, 0)
            with span(str(term.relation), "relation"):
                rows = rows + convolve(term, edges_of(term, hops), sources, targets[:count])
        if matched:
            scores, messages, v = map(torch.cat, zip(*matched, strict=True))
            rows = rows + _attended(scores, messages, v, count)
        rows = rows + update.bias
        for operation in update.operations:
            rows = operation(rows)
        if update.slope != NO_ACTIVATION:
            rows = leaky_relu(rows, update.slope)
        is_hidden = output.layer < len(network.layers) - 1
        return dropout(rows, dropout_rate) if is_hidden and dropout_rate else rows

    planned = planned_updates(network, seed_type)
    last_readers = {table: each.output.layer for each in planned for table in each.inputs()}
    for layer, updates in groupby(planned, lambda each: each.output.layer):
        with span(f"layer {layer}" if layer < len(network.layers) else "classifier", "layer"):
            tables = tables | {each.output: rows_of(*each) for each in updates}
        tables = {name: rows for name, rows in tables.items() if last_readers.get(name) != layer}
    return tables[network.logits(seed_type)]


def softmax_by_target(scores: Tensor, v: Tensor, target_count: int) -> Tensor:
    zeros = scores.new_zeros(target_count, scores.shape[1])
    index = v[:, None].expand_as(scores)
    largest = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    powers = (scores - largest[v]).exp()
    return powers / zeros.index_add(0, v, powers)[v]


def _sum_by_target(messages: Tensor, v: Tensor, count: int) -> Tensor:
    return messages.new_zeros(count, messages.shape[1]).index_add(0, v, messages)
