"""Counts how often training seeds reach each node, which is the row ranking that MLPerf permits."""

import numpy as np

from rgat_bench.progress import timed_progress
from rgat_bench.sampling.sampler import NeighbourSampler

_MAX_SEEDS = 65_536
_SEEDS_PER_STEP = 256


def times_reached(given: NeighbourSampler, train_nodes: np.ndarray) -> dict[str, np.ndarray]:
    """Counts, per node, how many of up to 65,536 evenly spaced seeds have it in their subgraph."""
    seeds = train_nodes[:: -(-len(train_nodes) // _MAX_SEEDS)]
    counts = {name: np.zeros(count, np.int32) for name, count in given.graph.node_counts.items()}
    report = timed_progress("Ranking rows")
    for start in range(0, len(seeds), _SEEDS_PER_STEP):
        # Each step draws anew, so that a hub's neighbours share its visits.
        sampler = NeighbourSampler(given.graph, given.seed_type, given.fanouts, True, start)
        for name, ids in sampler.sample(seeds[start : start + _SEEDS_PER_STEP]).nodes.items():
            np.add.at(counts[name], ids, np.int32(1))
        report(min(1.0, (start + _SEEDS_PER_STEP) / len(seeds)))
    return counts
