"""Counts the least work that a sample needs in given batches, whichever backend computes them."""

from collections.abc import Sequence

import numpy as np

from rgat_bench.backends.base import Workload
from rgat_bench.harness.result import Work
from rgat_bench.harness.sut import SAMPLES_KEPT
from rgat_bench.models.gcn import GCN
from rgat_bench.models.registry import Model
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

# With ten million papers, a batch of 1,024 still reads two thirds of the rows that its samples
# would read alone, and IGBH-full shares less than that.
_LEAST_UNSHARED = 0.5
_ENOUGH_ROWS = 2_000_000  # with wide fan-outs, each sample alone may reach much of the graph


def needed_work(workload: Workload, batches: Sequence[np.ndarray], is_official: bool) -> Work:
    given = workload.sampler
    # Every sampler draws from the same distribution, and ours is the fastest.
    sampler = NeighbourSampler(
        given.graph, given.seed_type, given.fanouts, given.disjoint, given.seed
    )
    seeds = np.concatenate(batches)
    counts = (_count(workload.model, sampler.sample(batch)) for batch in batches)
    rows, edges, operations = np.sum(list(counts), axis=0) / len(seeds)
    alone = _rows_alone(sampler, seeds[:SAMPLES_KEPT])
    return Work(
        operations=operations,
        feature_values=rows * workload.model.shape.features,
        rows=rows,
        edges=edges,
        rows_alone=alone,
        shares_too_much=not (is_official or given.disjoint)
        and bool(rows < _LEAST_UNSHARED * alone),
    )


def _rows_alone(sampler: NeighbourSampler, seeds: np.ndarray) -> float:
    rows: list[int] = []
    while len(rows) < len(seeds) and sum(rows) < _ENOUGH_ROWS:
        rows.append(sum(map(len, sampler.sample(seeds[[len(rows)]]).nodes.values())))
    return sum(rows) / len(rows)


def _count(model: Model, subgraph: Subgraph) -> tuple[int, int, int]:
    rows = sum(len(np.unique(ids)) for ids in subgraph.nodes.values())
    edges = sum(len(sources) for _, sources in subgraph.edges.values())
    return rows, edges, _operations(model, subgraph)


def _operations(model: Model, subgraph: Subgraph) -> int:
    """In the matrix products, with the cheaper order for every relation."""
    shape = model.shape
    if isinstance(model, GCN):
        widths, total = model.widths, 0
    else:
        seeds = sum(reached[0] for reached in subgraph.reached.values())
        widths = [shape.features, *[shape.hidden] * shape.layers]
        total = 2 * seeds * shape.hidden * shape.classes
    for layer in range(shape.layers):
        for relation in subgraph.edges:
            offsets, sources = subgraph.edges_within(relation, shape.layers - 1 - layer)
            rows = min(len(np.unique(sources)), int(np.count_nonzero(np.diff(offsets))))
            total += 2 * rows * widths[layer] * widths[layer + 1]
    return total
