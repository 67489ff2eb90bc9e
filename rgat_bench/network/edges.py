"""Turns a subgraph's edges into those that a term reads, with its self-loops and degree weights."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.graph.topology import Adjacency, Attribute, Graph, Relation
from rgat_bench.host.compiled import code_in, kept_kernel
from rgat_bench.network.description import Aggregator, Column, EdgeFeatures, Term
from rgat_bench.sampling import kernels
from rgat_bench.sampling.subgraph import Subgraph


class WeightedEdges(NamedTuple):
    adjacency: Adjacency
    weights: np.ndarray | None
    """Holds a float32 for each edge under `Aggregator.NORMALISED`."""


class TermEdges(NamedTuple):
    """Holds the edges that one term reads, as tensors."""

    ends: Tensor  # [2, edges], with sources above targets
    weights: Tensor | None = None
    features: Tensor | None = None


def term_edges(subgraph: Subgraph, device: torch.device | str, term: Term, hops: int) -> TermEdges:
    assert term.relation
    if term.edges.operations():
        return _edges_by_rules(subgraph, device, term, term.relation, hops)
    is_normalised = term.aggregator == Aggregator.NORMALISED
    edges, weights = edges_for(subgraph, term.relation, term.self_loops, is_normalised)
    edges = edges.first(subgraph.reached[term.relation.target][hops])
    index = torch.from_numpy(edges.edge_index()).to(device)
    if weights is None:
        return TermEdges(index)
    return TermEdges(index, torch.from_numpy(weights[: len(edges.sources)]).to(device))


def _edges_by_rules(
    subgraph: Subgraph, device: torch.device | str, term: Term, relation: Relation, hops: int
) -> TermEdges:
    rules = term.edges
    ids = subgraph.nodes[relation.target]
    drawn = subgraph.edges_within(relation, hops)
    u, v = drawn.edge_index()
    targets = np.arange(len(drawn.offsets) - 1)

    def rows_of(attribute: str) -> np.ndarray:
        return as_rows(
            subgraph.graph.read(Attribute(relation, attribute), subgraph.places[relation][: len(u)])
        )

    def column(named: Column) -> np.ndarray:
        return rows_of(named.attribute)[:, named.number]

    weights = column(rules.weights).astype(np.float64) if rules.weights else np.ones(len(u))
    loop_weights = np.full(len(targets), rules.loop_weight)
    if term.aggregator == Aggregator.NORMALISED:
        count = subgraph.reached[relation.target][hops + 1]
        moments = subgraph.moments_of(relation.target)[:count]
        factors = degree_factors(subgraph.graph, term, ids[:count], moments)
        roots = factors.inverse_roots
        unbiased = factors.edge_counts[v] / np.diff(drawn.offsets)[v]
        weights *= unbiased * roots[u] * roots[v]
        loop_weights = factors.loop_weights[targets] * roots[targets] ** 2
    is_kept = column(rules.types) == rules.wanted_type if rules.types else np.ones(len(u), bool)
    if term.self_loops and rules.stored_loops != "kept":
        is_kept &= ids[u] != ids[v]
    ends = np.stack([u, v])[:, is_kept]
    weights = weights[is_kept]
    features = (
        rows_of(rules.features.attribute)[is_kept].astype(np.float64) if rules.features else None
    )
    if term.self_loops:
        if rules.features and features is not None:
            features = np.vstack(
                [features, _loop_rows(rules.features, features, ends[1], len(targets))]
            )
        ends = np.hstack([ends, [targets, targets]])
        weights = np.append(weights, loop_weights)
    found = TermEdges(torch.from_numpy(ends).to(device), torch.from_numpy(weights).to(device))
    return (
        found
        if features is None
        else found._replace(features=torch.from_numpy(features).to(device))
    )


def _loop_rows(features: EdgeFeatures, rows: np.ndarray, v: np.ndarray, count: int) -> np.ndarray:
    totals = np.zeros((count, rows.shape[1]))
    if not isinstance(features.loop, str):
        return totals + features.loop
    np.add.at(totals, v, rows)
    degrees = np.bincount(v, minlength=count).clip(1)
    return totals / degrees[:, None] if features.loop == "mean" else totals


def as_rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), math.prod(values.shape[1:]))


class DegreeFactors(NamedTuple):
    inverse_roots: np.ndarray
    loop_weights: np.ndarray
    edge_counts: np.ndarray


def degree_factors(graph: Graph, term: Term, ids: np.ndarray, moments: np.ndarray) -> DegreeFactors:
    """Reads all of the edges into these nodes, whose weights sum to their degrees."""
    assert term.relation
    rules = term.edges
    source_count = graph.node_counts[term.relation.source]
    edges = *graph.edges_of(term.relation), *graph.times_of(term.relation)
    keys = ids | np.arange(len(ids)) << kernels.ID_BITS
    every_edge = partial(
        kernels.draw, *edges, source_count, keys, moments, False, kernels.NO_LIMIT, 0
    )
    counts, sources = every_edge(False)
    _, places = every_edge(True)
    weights = np.ones(len(places))
    rows = np.arange(len(ids)).repeat(counts)
    if rules.weights:
        attribute = Attribute(term.relation, rules.weights.attribute)
        weights *= as_rows(graph.read(attribute, places))[:, rules.weights.number]
    loop_weights = np.full(len(ids), rules.loop_weight * term.self_loops)
    if term.self_loops and rules.stored_loops != "kept":
        is_loop = sources == keys[rows]
        if rules.stored_loops == "last":
            loop_weights[rows[is_loop]] = weights[is_loop]
        weights[is_loop] = 0
    degrees = np.bincount(rows, weights, len(ids)) + loop_weights
    with np.errstate(all="ignore"):  # as in PyG, a negative degree gives NaN
        return DegreeFactors(np.where(degrees == 0, 0, degrees**-0.5), loop_weights, counts)


def edges_for(
    subgraph: Subgraph, relation: Relation, self_loops: bool, is_normalised: bool
) -> WeightedEdges:
    drawn = edges = subgraph.edges[relation]
    ids = subgraph.nodes[relation.target]
    if self_loops:
        edges = Adjacency(*_with_one_loop_each(*drawn, ids))
    if not is_normalised:
        return WeightedEdges(edges, None)
    whole = *subgraph.graph.edges_of(relation), *subgraph.graph.times_of(relation)
    nodes = ids, subgraph.moments_of(relation.target)
    return WeightedEdges(edges, _degree_weights(*whole, *nodes, drawn.offsets, *edges, self_loops))


@kept_kernel()
def _with_one_loop_each(
    offsets: np.ndarray, sources: np.ndarray, ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compares ids, not rows, to find the drawn loops, since a repeated seed has two rows."""
    new_offsets = np.zeros(len(offsets), np.int64)
    new_sources = np.empty(len(sources) + len(offsets), np.int32)
    count = 0
    for target in range(len(offsets) - 1):
        for source in sources[offsets[target] : offsets[target + 1]]:
            new_sources[count] = source
            count += ids[source] != ids[target]
        new_sources[count] = target
        new_offsets[target + 1] = count = count + 1
    return new_offsets, new_sources[:count]


@kept_kernel(code_in(kernels.__file__))
def _degree_weights(
    whole_offsets: np.ndarray,
    whole_sources: np.ndarray,
    patch: np.ndarray,
    times: np.ndarray,
    patch_times: np.ndarray,
    ids: np.ndarray,
    moments: np.ndarray,
    drawn_offsets: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    self_loops: bool,
) -> np.ndarray:
    inverse_roots = np.empty(len(ids))
    degrees = np.empty(len(ids), np.int64)
    for row, node in enumerate(ids):
        first, degree = kernels.edges_into(whole_offsets, len(whole_sources), patch, node)
        degrees[row] = degree = kernels.degree_until(
            times, patch_times, first, degree, moments[row]
        )
        inverse_roots[row] = (
            kernels.inverse_root_of_span(whole_sources, patch, first, degree, node, self_loops)
            if len(times) + len(patch_times)
            else kernels.inverse_root(whole_offsets, whole_sources, patch, node, self_loops)
        )
    weights = np.empty(len(sources), np.float32)
    for target in range(len(offsets) - 1):
        unbiased = degrees[target] / max(1, drawn_offsets[target + 1] - drawn_offsets[target])
        for edge in range(offsets[target], offsets[target + 1]):
            scale = 1 if self_loops and sources[edge] == target else unbiased
            weights[edge] = scale * inverse_roots[target] * inverse_roots[sources[edge]]
    return weights
