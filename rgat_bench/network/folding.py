"""Rewrites attention by dot products so that it projects only the targets' rows.

For each head, `q . (K x + b)` is `(K^T q) . x` plus a constant of the target, which the softmax
cancels. The weights of a target's edges sum to one, so the values can be projected after the sum.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from rgat_bench.network.copies import as_matrix
from rgat_bench.network.description import NO_ACTIVATION, Aggregator, Network, Table, Term, Update
from rgat_bench.network.planning import PlannedUpdate, planned_updates
from rgat_bench.sampling.subgraph import Subgraph


class _Fold(NamedTuple):
    """Holds a term that can be folded, and the linear layers that only this term reads."""

    output: Table
    number: int
    term: Term
    sources: PlannedUpdate
    queries: PlannedUpdate

    def saving(self, trial: Subgraph, edge_cost: float) -> float:
        assert self.term.relation
        sources = self.sources
        queries = self.queries
        senders, targets = (trial.reached[e.output.node_type][e.hops] for e in (sources, queries))
        edges = len(trial.edges_within(self.term.relation, queries.hops).sources)
        projection = sources.update.terms[0].weights
        outputs = len(self.term.weights)
        widening = queries.update.heads * projection.shape[1] - outputs
        query_inputs = sum(term.weights.shape[1] for term in queries.update.terms)
        per_target = outputs * projection.shape[1] + widening * query_inputs
        per_edge = 2 * widening * edge_cost
        return senders * math.prod(projection.shape) - targets * per_target - edges * per_edge

    def folded_term(self) -> Term:
        term = self.term
        (projection,) = self.sources.update.terms
        assert term.matching
        return term._replace(
            weights=as_matrix(term.weights @ projection.weights),
            source_layer=projection.tables(self.sources.output)[0].layer,
            matching=term.matching._replace(value_bias=term.weights @ self.sources.update.bias),
        )

    def folded_queries(self) -> Update:
        update = self.queries.update
        (projection,) = self.sources.update.terms
        keys = as_matrix(projection.weights[: len(update.bias)])
        keys = keys.unflatten(0, (update.heads, -1)).double()

        def through_keys(values: Tensor) -> Tensor:
            by_head = values.unflatten(0, (update.heads, -1)).double()
            return torch.einsum("hdi,hd...->hi...", keys, by_head).flatten(0, 1).to(values)

        terms = [t._replace(weights=through_keys(as_matrix(t.weights))) for t in update.terms]
        return update._replace(terms=terms, bias=through_keys(update.bias))


def with_folded_keys(
    network: Network, seed_type: str, trial: Callable[[], Subgraph], edge_cost: float
) -> Network:
    """Folds each term for which that is less work on the trial, which is drawn only if needed.

    An operation along an edge counts as `edge_cost` operations of a matrix product.
    """
    layers = [dict(layer) for layer in network.layers]
    trial = cache(trial)
    for fold in _possible_folds(planned_updates(network, seed_type)):
        if fold.saving(trial(), edge_cost) > 0:
            layer, node_type = fold.output
            queries = fold.queries.output
            terms = list(layers[layer][node_type].terms)
            terms[fold.number] = fold.folded_term()
            layers[layer][node_type] = layers[layer][node_type]._replace(terms=terms)
            layers[queries.layer][queries.node_type] = fold.folded_queries()
    return network._replace(layers=layers)


def _possible_folds(planned: list[PlannedUpdate]) -> Iterator[_Fold]:
    readers = Counter(
        table for output, _, update in planned for t in update.terms for table in t.tables(output)
    )
    linear = {e.output: e for e in planned if readers[e.output] == 1 and _is_linear(e.update)}
    for output, _, update in planned:
        for number, term in enumerate(update.terms):
            sources, queries = map(linear.get, term.tables(output))
            if _can_fold(term) and sources and queries and len(sources.update.terms) == 1:
                yield _Fold(output, number, term, sources, queries)


def _can_fold(term: Term) -> bool:
    """The keys' bias does not cancel in a shared softmax, and edges' features need the query."""
    if not term.matching or term.matching.vectors is not None:
        return False
    return not (term.matching.shares_softmax or term.edges.features)


def _is_linear(update: Update) -> bool:
    is_activated = update.operations or update.slope != NO_ACTIVATION
    return not is_activated and all(term.aggregator == Aggregator.OWN for term in update.terms)
