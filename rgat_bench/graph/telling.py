"""Chooses the seeds on which a check sees the most.

Evenly spaced seeds would miss whatever touches few nodes. So these reach every relation, and
include the nodes with no edge and with one.
"""

from typing import NamedTuple

import numpy as np

from rgat_bench.graph.source import evenly_spaced
from rgat_bench.graph.topology import Graph, Relation, damaged_edges

_SEARCHED = 100_000  # of each relation's edges, and of the seed type's nodes

Places = dict[Relation, np.ndarray]
"""Names some edges of each relation, by their places in its adjacency."""


def telling_seeds(graph: Graph, seed_type: str) -> np.ndarray:
    """Returns seeds with no edge and with one, and one from which each relation is reached."""
    seeds, _ = paths_to_every_relation(graph, seed_type)
    lonely = lonely_seeds(graph, seed_type)
    return np.array(list(dict.fromkeys([*lonely[:2], *seeds, *lonely[2:]])), np.int64)


def lonely_seeds(graph: Graph, seed_type: str) -> list[int]:
    """Returns a seed with no edge and one with one edge, overall and then for each relation."""
    nodes = evenly_spaced(graph.node_counts[seed_type], _SEARCHED)
    into_seeds = (edges for r, edges in graph.adjacency.items() if r.target == seed_type)
    degrees = [offsets[nodes + 1] - offsets[nodes] for offsets, _ in into_seeds]
    degrees.insert(0, sum(degrees, np.zeros_like(nodes)))
    return [node for each in degrees for count in (0, 1) for node in nodes[each == count][:1]]


class _Way(NamedTuple):
    """Some edges of one relation, whose targets can be reached from a seed."""

    relation: Relation
    places: np.ndarray
    sources: np.ndarray
    targets: np.ndarray


def paths_to_every_relation(graph: Graph, seed_type: str) -> tuple[list[int], Places]:
    """Returns seeds, and the edges that lead from them to one edge of each relation."""
    ways: list[_Way] = []
    waiting = {r: evenly_spaced(len(a.sources), _SEARCHED) for r, a in graph.adjacency.items()}
    while True:
        found = [
            _way_to(graph, relation, own, ways, seed_type) for relation, own in waiting.items()
        ]
        if not (found := [way for way in found if len(way.places)]):
            break
        ways += found
        for way in found:
            del waiting[way.relation]
    seeds = []
    places = {relation: list[int]() for relation in graph.adjacency}
    for way in ways:
        edge = 0
        while True:
            places[way.relation].append(way.places[edge])
            node_type = way.relation.target
            node = way.targets[edge]
            if node_type == seed_type:
                break
            way = next(w for w in ways if w.relation.source == node_type and node in w.sources)
            edge = int((way.sources == node).argmax())
        seeds.append(node)
    return seeds, {relation: np.array(own, np.int64) for relation, own in places.items()}


def _way_to(
    graph: Graph, relation: Relation, places: np.ndarray, known: list[_Way], seed_type: str
) -> _Way:
    reached = [way.sources for way in known if way.relation.source == relation.target]
    if not (reached or relation.target == seed_type):
        places = places[:0]
    sources, targets = ends_of(graph, relation, places)
    kept = slice(None)
    if reached and relation.target != seed_type:
        kept = np.isin(targets, np.concatenate(reached))  # type: ignore[assignment]
    return _Way(relation, places[kept], sources[kept], targets[kept])


def ends_of(graph: Graph, relation: Relation, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    offsets, sources = graph.adjacency[relation]
    found = sources[places].astype(np.int64)
    if ((found < 0) | (found >= graph.node_counts[relation.source])).any():
        raise damaged_edges(relation)
    return found, offsets.searchsorted(places, "right") - 1
