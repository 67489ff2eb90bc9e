"""The size of a subgraph, and the largest that one seed's can be."""

import numpy as np

from rgat_bench.datasets.graph import Relation
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

Counts = dict[tuple[str | Relation, int], int]
"""A type's nodes within so many hops of the seeds, or a relation's edges into such nodes."""


def counts_in(subgraph: Subgraph) -> Counts:
    counts: Counts = {}
    for name, reached in subgraph.reached.items():
        counts |= {(name, hops): count for hops, count in enumerate(reached)}
    for relation, (offsets, _) in subgraph.edges.items():
        within = offsets[subgraph.reached[relation.target][:-1]].tolist()
        counts |= {(relation, hops): count for hops, count in enumerate(within)}
    return counts


def most_for_one_seed(sampler: NeighbourSampler) -> Counts:
    graph = sampler.graph
    degrees = {r: int(np.diff(a.offsets).max(initial=0)) for r, a in graph.adjacency.items()}
    frontier = {name: int(name == sampler.seed_type) for name in graph.node_counts}
    most: Counts = {(name, 0): count for name, count in frontier.items()}
    for hop, fanout in enumerate(sampler.fanouts):
        drawn = {r: frontier[r.target] * min(fanout, degree) for r, degree in degrees.items()}
        for relation, count in drawn.items():
            stored = len(graph.adjacency[relation].sources)
            most[relation, hop] = min(most.get((relation, hop - 1), 0) + count, stored)
        for name, total in graph.node_counts.items():
            frontier[name] = min(total, sum(n for r, n in drawn.items() if r.source == name))
            most[name, hop + 1] = min(total, most[name, hop] + frontier[name])
    return most
