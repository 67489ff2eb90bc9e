"""Counts the minimum work per sample in given batches, whichever backend computes them."""

from collections.abc import Sequence

import numpy as np

from rgat_bench.backends.base import Workload
from rgat_bench.backends.fused.plan import fewest_projected_rows
from rgat_bench.harness.sut import SAMPLES_KEPT
from rgat_bench.models.layers import Network
from rgat_bench.runtime.result import Work
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

# With ten million papers, a batch of 1,024 still reads two thirds of the rows that its samples
# would read alone, and IGBH-full shares less than that.
_MIN_UNSHARED_FRACTION = 0.5
_ENOUGH_ROWS = 2_000_000  # with wide fan-outs, each sample alone may reach much of the graph


def needed_work(workload: Workload, batches: Sequence[np.ndarray], is_official: bool) -> Work:
    given = workload.sampler
    # Every sampler draws from the same distribution, and ours is the fastest.
    sampler = NeighbourSampler(
        given.graph, given.seed_type, given.fanouts, given.disjoint, given.seed
    )
    seeds = np.concatenate(batches)
    network, widths = workload.model.frozen_network(), workload.model.schema.widths
    counts = (_count(network, widths, sampler.sample(batch)) for batch in batches)
    rows, values, edges, operations = np.sum(list(counts), axis=0) / len(seeds)
    alone = _rows_alone(sampler, seeds[:SAMPLES_KEPT])
    return Work(
        operations=operations,
        feature_values=values,
        rows=rows,
        edges=edges,
        rows_alone=alone,
        shares_too_much=not (is_official or given.disjoint)
        and bool(rows < _MIN_UNSHARED_FRACTION * alone),
    )


def _rows_alone(sampler: NeighbourSampler, seeds: np.ndarray) -> float:
    rows: list[int] = []
    while len(rows) < len(seeds) and sum(rows) < _ENOUGH_ROWS:
        rows.append(sum(map(len, sampler.sample(seeds[[len(rows)]]).nodes.values())))
    return sum(rows) / len(rows)


def _count(
    network: Network, widths: dict[str, int], subgraph: Subgraph
) -> tuple[int, int, int, int]:
    """Counts the distinct rows, the values in them, the edges and the operations."""
    rows = {name: len(np.unique(ids)) for name, ids in subgraph.nodes.items()}
    edges = sum(len(sources) for _, sources in subgraph.edges.values())
    values = sum(count * widths[name] for name, count in rows.items())
    return sum(rows.values()), values, edges, _operations(network, subgraph)


def _operations(network: Network, subgraph: Subgraph) -> int:
    """Counts the operations in the matrix products, with the cheaper order for every relation."""
    seeds = sum(reached[0] for reached in subgraph.reached.values())
    classifier = network.classifier.terms if network.classifier else []
    total = sum(2 * seeds * term.weights.numel() for term in classifier)
    for hops, layer in network.with_hops():
        for node_type, update in layer.items():
            for term in update.terms:
                rows = subgraph.reached[node_type][hops]
                if term.relation:
                    rows = fewest_projected_rows(subgraph.edges_within(term.relation, hops))
                total += 2 * rows * term.weights.numel()
    return total
