"""Sorts each node's edges by time, so that those which count at any moment come first."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from rgat_bench.errors import InputError
from rgat_bench.graph.clock import ALWAYS, Clock
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import Adjacency, Graph, Relation, edge_keys
from rgat_bench.host.limits import require_memory

_PIECE_EDGES = 1 << 15  # pieces that fit the cache sort faster
_BYTES_PER_EDGE = 64
_ADDED_LOOP = -1


def timed_relations(clock: Clock, graph: Graph) -> list[Relation]:
    """An edge has a time of its own, or else its source's."""
    return [r for r in graph.adjacency if r in clock.owners or r.source in clock.owners]


def in_time_order(graph: Graph, source: GraphSource) -> Graph:
    """Takes the source's graph, with any attributes."""
    if not (clock := source.clock):
        return graph
    graph.require_sound()
    relations = timed_relations(clock, graph)
    edge_count = sum(len(graph.adjacency[relation].sources) for relation in relations)
    require_memory(_BYTES_PER_EDGE * edge_count, "sorting the edges by time")
    times = source.given_times()
    places = given_places(source, relations)
    adjacency = dict(graph.adjacency)
    attributes = dict(graph.attributes)
    for relation in relations:
        stored = adjacency[relation]
        if relation not in times:
            moments = times[relation.source][stored.sources]
        elif places:
            moments = np.append(times[relation], ALWAYS)[places[relation]]
        else:
            moments = times[relation]
        if clock.keeps_loops and relation.source == relation.target:
            moments = np.where(np.equal(*stored.edge_index()), ALWAYS, moments)
        ties = _given_order(source, places, relation) if clock.takes_latest else stored.sources
        order = _order(stored.offsets, moments, ties)
        adjacency[relation] = Adjacency(stored.offsets, stored.sources[order])
        times[relation] = moments[order]
        attributes |= {key: r[order] for key, r in attributes.items() if key.owner == relation}
    return replace(
        graph, adjacency=adjacency, attributes=attributes, clock=clock, times=times, is_checked=True
    )


def given_places(source: GraphSource, relations: list[Relation]) -> dict[Relation, np.ndarray]:
    """Gives each stored edge's place in the user's edge index. A shared store gives none."""
    given = source.given_edges() or {}
    places = {}
    for relation in filter(given.__contains__, relations):
        edges = given[relation]
        own = np.arange(edges.shape[1])
        if source.has_self_loops and relation.source == relation.target:
            nodes = np.arange(source.node_counts[relation.target])
            own = np.append(own[edges[0] != edges[1]], np.full(len(nodes), _ADDED_LOOP))
            edges = np.hstack([edges[:, edges[0] != edges[1]], [nodes, nodes]])
        places[relation] = own[edge_keys(*edges).argsort(kind="stable")]
    return places


def _given_order(
    source: GraphSource, places: dict[Relation, np.ndarray], relation: Relation
) -> np.ndarray:
    if (order := (places or source.kept_places).get(relation)) is None:
        raise InputError(
            "--temporal-strategy last needs the order of the edges, which this store lacks; "
            "publish it with --time-attribute"
        )
    return order


def _order(offsets: np.ndarray, moments: np.ndarray, ties: np.ndarray) -> np.ndarray:
    order = np.empty(len(moments), np.int64)
    cuts = offsets.searchsorted(np.arange(_PIECE_EDGES, len(order), _PIECE_EDGES))
    for first, end in pairwise([0, *cuts, len(offsets) - 1]):
        span = slice(offsets[first], offsets[end])
        targets = np.arange(end - first).repeat(np.diff(offsets[first : end + 1]))
        order[span] = span.start + np.lexsort((ties[span], moments[span], targets))
    return order
