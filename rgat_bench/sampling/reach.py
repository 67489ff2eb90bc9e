"""Finds the nodes that seeds reach, or that a change reaches, without listing any edge."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rgat_bench.graph.topology import Graph, Relation
from rgat_bench.host.compiled import kept_kernel


class Reach(NamedTuple):
    """Has the `nodes` and `reached` of a `Subgraph`. Each hop's new nodes are ascending."""

    nodes: dict[str, np.ndarray]
    reached: dict[str, list[int]]


def reach_of(graph: Graph, seed_type: str, seeds: np.ndarray, hops: int) -> Reach:
    graph.require_sound()
    is_reached = {name: np.zeros(count, np.bool_) for name, count in graph.node_counts.items()}
    is_reached[seed_type][seeds] = True
    found = {name: [seeds if name == seed_type else seeds[:0]] for name in is_reached}
    for hop in range(hops):
        for name, marks in is_reached.items():
            before = marks.copy()
            for relation, (offsets, sources) in graph.adjacency.items():
                if relation.source == name and not marks.all():
                    _mark_sources(offsets, sources, found[relation.target][hop], marks)
            found[name].append(np.flatnonzero(marks != before))
    return Reach(
        {name: np.concatenate(parts) for name, parts in found.items()},
        {name: np.cumsum(list(map(len, parts))).tolist() for name, parts in found.items()},
    )


def readers_of(
    graph: Graph,
    changed: Mapping[str, np.ndarray],
    changed_targets: Mapping[Relation, np.ndarray],
    node_type: str,
    hops: int,
) -> np.ndarray:
    """Marks this type's nodes that have a changed node or edge within so many hops.

    `changed` has a mask for each type, which also covers any new nodes.
    """
    graph.require_sound()
    for hops_left in reversed(range(hops)):
        further = {name: marks.copy() for name, marks in changed.items()}
        for relation, edges in graph.adjacency.items():
            if (hops_left or relation.target == node_type) and changed[relation.source].any():
                _mark_targets(*edges, changed[relation.source], further[relation.target])
        for relation, targets in changed_targets.items():
            further[relation.target][targets] = True
        changed = further
    return changed[node_type]


@kept_kernel()
def _mark_targets(
    offsets: np.ndarray, sources: np.ndarray, is_changed: np.ndarray, marks: np.ndarray
) -> None:
    target = 0
    for edge in range(len(sources)):
        if is_changed[np.uint32(sources[edge])]:
            while offsets[target + 1] <= edge:
                target += 1
            marks[target] = True


@kept_kernel()
def _mark_sources(
    offsets: np.ndarray, sources: np.ndarray, targets: np.ndarray, marks: np.ndarray
) -> None:
    for target in targets:
        for edge in range(offsets[target], offsets[target + 1]):
            marks[np.uint32(sources[edge])] = True
