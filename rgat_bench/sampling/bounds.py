"""Counts a subgraph's nodes and edges, and bounds those counts."""

from rgat_bench.graph.topology import Relation
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

Counts = dict[tuple[str | Relation, int], int]
"""Maps (type, h) to the nodes within h hops of the seeds, and (relation, h) to their in-edges."""


def counts_in(subgraph: Subgraph) -> Counts:
    counts: Counts = {}
    for name, reached in subgraph.reached.items():
        counts |= {(name, hops): count for hops, count in enumerate(reached)}
    for relation, (offsets, _) in subgraph.edges.items():
        within = offsets[subgraph.reached[relation.target][:-1]].tolist()
        counts |= {(relation, hops): count for hops, count in enumerate(within)}
    return counts


def max_subgraph_size(sampler: NeighbourSampler, seeds: int) -> Counts:
    graph = sampler.graph
    copies = seeds if sampler.disjoint else 1
    frontier = {name: seeds * (name == sampler.seed_type) for name in graph.node_counts}
    maximum: Counts = {(name, 0): count for name, count in frontier.items()}
    for hop, fanout in enumerate(sampler.fanouts):
        drawn = {r: frontier[r.target] * min(fanout, d) for r, d in graph.largest_degrees.items()}
        for relation, count in drawn.items():
            stored = seeds * len(graph.adjacency[relation].sources)
            maximum[relation, hop] = min(maximum.get((relation, hop - 1), 0) + count, stored)
        for name, total in graph.node_counts.items():
            sent = sum(count for relation, count in drawn.items() if relation.source == name)
            frontier[name] = min(copies * total, sent)
            rows = copies * total + maximum[name, 0]  # a repeated seed keeps each of its rows
            maximum[name, hop + 1] = min(rows, maximum[name, hop] + frontier[name])
    return maximum
