"""Bounds the size of a sampled batch, whichever seeds it has and whichever edges they draw."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from rgat_bench.graph.topology import Graph, Relation


def max_batch_size(
    graph: Graph, seed_type: str, seeds: np.ndarray, batch_size: int, fanouts: Sequence[int]
) -> tuple[dict[str, int], dict[Relation, int]]:
    """Returns the maximum node and edge counts, assuming each hop reaches the highest degrees."""
    degrees = {relation: np.diff(edges.offsets) for relation, edges in graph.adjacency.items()}
    frontier = Counter({seed_type: min(batch_size, len(seeds))})
    nodes, edges = frontier.copy(), Counter[Relation]()
    for hop, fanout in enumerate(fanouts):
        reached = Counter[str]()
        for relation, stored in degrees.items():
            if count := frontier[relation.target]:
                largest = np.sort(stored if hop else stored[seeds])[-count:]
                drawn = int(largest.clip(max=fanout).sum())
                edges[relation] += drawn
                reached[relation.source] += drawn
        frontier = reached & Counter(graph.node_counts)
        nodes += frontier
    # A node appears and is sampled once per batch, unless it is a repeated seed.
    repeats = Counter({seed_type: min(batch_size - 1, len(seeds) - len(np.unique(seeds)))})
    return (
        {
            name: min(nodes[name], total + repeats[name])
            for name, total in graph.node_counts.items()
        },
        {
            r: min(edges[r], int(stored.sum()) + repeats[r.target] * max(fanouts, default=0))
            for r, stored in degrees.items()
        },
    )
