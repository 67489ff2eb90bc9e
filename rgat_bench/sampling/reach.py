"""Finds the nodes that seeds reach when every edge is kept, without listing any edge."""

from typing import NamedTuple

import numpy as np

from rgat_bench.graph.topology import Graph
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


@kept_kernel()
def _mark_sources(
    offsets: np.ndarray, sources: np.ndarray, targets: np.ndarray, marks: np.ndarray
) -> None:
    for target in targets:
        for edge in range(offsets[target], offsets[target + 1]):
            marks[np.uint32(sources[edge])] = True
