"""Runs a network in plain torch. This defines what every backend must compute."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

from torch import Tensor
from torch.nn.functional import dropout, leaky_relu, linear

from rgat_bench.errors import InputError
from rgat_bench.network.description import (
    FEATURES,
    NO_ACTIVATION,
    Aggregator,
    Network,
    Table,
    Term,
    Update,
)
from rgat_bench.network.edges import TermEdges, term_edges
from rgat_bench.network.planning import planned_updates
from rgat_bench.sampling.subgraph import Subgraph
from rgat_bench.timeline import span

RowsByType = dict[str, Tensor]
EdgesOf = Callable[[Term, int], TermEdges]
"""Returns a term's edges into the targets within some hops."""
Convolve = Callable[[Term, TermEdges, Tensor, Tensor], Tensor]
"""Computes a term that has a relation, from its edges, the sources' rows and the targets'."""


def plain_term(term: Term, edges: TermEdges, sources: Tensor, targets: Tensor) -> Tensor:
    """Defines each aggregator. Edge `e` runs from source `u[e]` to target `v[e]`."""
    (u, v), count = edges.ends, len(targets)
    messages = linear(sources, term.weights).index_select(0, u)
    match term.aggregator:
        case Aggregator.SUM:
            return _sum_by_target(messages, v, count)
        case Aggregator.MEAN:
            degrees = v.bincount(minlength=count).clamp_min(1)
            return _sum_by_target(messages, v, count) / degrees[:, None]
        case Aggregator.NORMALISED if edges.weights is not None:
            return _sum_by_target(messages * edges.weights.to(messages)[:, None], v, count)
        case Aggregator.ATTENTION if term.attention:
            source_vectors, target_vectors = term.score_vectors()
            scores = linear(sources, source_vectors)[u] + linear(targets, target_vectors)[v]
            weights = softmax_by_target(leaky_relu(scores, term.attention.slope), v, count)
            by_head = messages.unflatten(1, (weights.shape[1], -1))
            return _sum_by_target((weights[..., None] * by_head).flatten(1), v, count)
    raise InputError(f"the interpreter does not define the aggregator {term.aggregator.name}")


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
    return run_network(network, reached, edges_of, features, seed_type, convolve, dropout_rate)


def run_network(
    network: Network,
    reached: dict[str, list[int]],
    edges_of: EdgesOf,
    features: RowsByType,
    seed_type: str,
    convolve: Convolve = plain_term,
    dropout_rate: float = 0.0,
) -> Tensor:
    """Each update computes only the nodes that later ones read. Dropout is between layers."""
    tables = {Table(FEATURES, node_type): rows for node_type, rows in features.items()}

    def rows_of(output: Table, hops: int, update: Update) -> Tensor:
        count = reached[output.node_type][hops]
        rows = update.bias.expand(count, -1)
        if not count:
            return rows
        for term in update.terms:
            sources, targets = (tables[table] for table in term.tables(output))
            if not term.relation:
                rows = rows + linear(sources[:count], term.weights)
                continue
            if not term.attention:  # such a term needs only the number of targets
                targets = sources.new_empty(count, 0)
            with span(str(term.relation), "relation"):
                rows = rows + convolve(term, edges_of(term, hops), sources, targets[:count])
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
            tables |= {each.output: rows_of(*each) for each in updates}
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
