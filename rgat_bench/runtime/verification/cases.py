"""Chooses the batches on which backends tend to go wrong."""

import numpy as np

from rgat_bench.graph.topology import Graph

FULL, OVERLAPPING = "full", "overlapping"
_SMALL_BATCH, _SINGLES, _REPEATED_NODES, _MAX_OVERLAPPING = 16, 4, 3, 4
_MAX_CANDIDATES = 1_000_000  # degrees are looked up for this many evenly spaced nodes


def batches_by_case(
    graph: Graph,
    seed_type: str,
    samples: np.ndarray,
    max_batchsize: int,
    concurrency: int,
    only_samples: bool,
) -> dict[str, list[np.ndarray]]:
    """Hubs and isolated nodes may be any nodes of the seed type, unless `only_samples` is set."""
    rng, small = np.random.default_rng(0), min(max_batchsize, _SMALL_BATCH)

    def some(count: int) -> np.ndarray:
        return np.resize(rng.choice(samples, min(count, len(samples)), replace=False), count)

    count = graph.node_counts[seed_type]
    nodes = np.linspace(0, count - 1, min(count, _MAX_CANDIDATES), dtype=np.int64)
    nodes = samples if only_samples else nodes
    into_seeds = (edges for r, edges in graph.adjacency.items() if r.target == seed_type)
    degrees = [np.zeros_like(nodes), *(o[nodes + 1] - o[nodes] for o, _ in into_seeds)]
    # Taking the top nodes of each relation in turn also brings in the rare relations.
    hubs = np.stack([np.argsort(-each, kind="stable")[:small] for each in degrees[1:] or degrees])
    overlapping = [some(small) for _ in range(min(concurrency, _MAX_OVERLAPPING))]
    return {
        FULL: [some(max_batchsize)],
        "ragged": [some(max(1, min(max_batchsize - 1, 5 * max_batchsize // 8 | 1)))],
        "single": [some(1) for _ in range(_SINGLES)],
        "repeated seeds": [np.resize(some(_REPEATED_NODES), small)],
        "isolated nodes": [nodes[np.argsort(sum(degrees), kind="stable")[:small]]],
        "hubs": [nodes[hubs.T.reshape(-1)[:small]]],
    } | ({OVERLAPPING: overlapping} if concurrency > 1 else {})
