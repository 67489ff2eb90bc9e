"""One relation of one layer, in whichever order needs fewer products."""

import numpy as np

from rgat_bench.backends.base import Workload
from rgat_bench.backends.folded import FoldedRelation
from rgat_bench.backends.fused_cpu import outputs, rows
from rgat_bench.backends.fused_cpu.groups import interleaved
from rgat_bench.backends.fused_cpu.products import projection_for
from rgat_bench.backends.fused_cpu.rows import Rows
from rgat_bench.backends.fused_cpu.workspace import Workspace
from rgat_bench.datasets.features import DTYPES
from rgat_bench.datasets.graph import Adjacency


class Convolution:
    def __init__(self, folded: FoldedRelation, workload: Workload, workspace: Workspace) -> None:
        self._heads, _, self._inputs = folded.weights.shape
        self._threads = workload.threads
        self._most_edges = max(workload.sampler.fanouts)
        self._stopwatch = workload.stopwatch
        self._workspace = workspace
        engine, dtype = projection_for(workload.dtype), DTYPES[workload.dtype]
        self._projection = engine(folded.weights, dtype, workload.threads)
        self._tile = workspace.tile(self._inputs, self._heads, engine.tile_dtype(dtype))
        self._source_vectors = interleaved([folded.source_vectors])

    def add_to(
        self, out: np.ndarray, source: Rows, edges: Adjacency, target_scores: np.ndarray
    ) -> None:
        with self._stopwatch("aggregate"):
            receivers = np.flatnonzero(np.diff(edges.offsets))
            senders, places = outputs.distinct(edges.sources, len(source.ids))
        if len(senders) >= len(receivers):
            self._aggregate_then_project(out, source, edges, receivers, target_scores)
            return
        projected, source_scores = self._project(source, senders, out.shape[1])
        with self._stopwatch("aggregate"):
            outputs.add_attended(
                projected, source_scores, places, *edges, receivers, target_scores,
                self._heads, self._most_edges, out, self._threads,
            )  # fmt: skip

    def _aggregate_then_project(
        self,
        out: np.ndarray,
        source: Rows,
        edges: Adjacency,
        receivers: np.ndarray,
        target_scores: np.ndarray,
    ) -> None:
        tile, sums = self._tile, self._workspace.sums(self._inputs, self._heads)
        for span in _spans(len(receivers), len(tile.array) // self._heads):
            with self._stopwatch("aggregate"):
                rows.aggregate(
                    *source, *edges, receivers[span], self._source_vectors, target_scores,
                    self._heads, self._most_edges, tile.array, tile.scales, sums,
                )  # fmt: skip
            with self._stopwatch("project"):
                self._projection.apply(tile, self._heads, out, receivers[span], keep=True)

    def _project(self, source: Rows, senders: np.ndarray, hidden: int) -> tuple[np.ndarray, ...]:
        """The senders' projections and scores."""
        tile, vectors = self._tile, self._source_vectors
        projected = self._workspace.matrix("projected", len(senders), hidden)
        scores = self._workspace.scores("sources", len(senders), vectors)
        places = np.arange(len(senders))
        for span in _spans(len(senders), len(tile.array) // self._heads):
            with self._stopwatch("aggregate"):
                rows.score(*source, senders[span], vectors, scores[span.start :])
                rows.gather(*source, senders[span], tile.array, tile.scales)
            with self._stopwatch("project"):
                self._projection.apply(tile, 1, projected, places[span], keep=False)
        return projected, scores


def _spans(count: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, count, step)]
