"""One layer's output for one node type: the sum over the relations that end in it."""

import numpy as np

from rgat_bench.backends.base import Workload
from rgat_bench.backends.folded import FoldedLayer
from rgat_bench.backends.fused_cpu import outputs, rows
from rgat_bench.backends.fused_cpu.convolution import Convolution
from rgat_bench.backends.fused_cpu.groups import interleaved
from rgat_bench.backends.fused_cpu.rows import Rows
from rgat_bench.backends.fused_cpu.workspace import Workspace
from rgat_bench.datasets.graph import Adjacency, Relation


class Update:
    def __init__(
        self, layer: FoldedLayer, node_type: str, workload: Workload, workspace: Workspace
    ) -> None:
        self._node_type, self._workspace, self._stopwatch = node_type, workspace, workload.stopwatch
        self._bias = layer.biases[node_type].numpy()
        incoming = {r: folded for r, folded in layer.relations.items() if r.target == node_type}
        self.convolutions = {r: Convolution(f, workload, workspace) for r, f in incoming.items()}
        if incoming:
            self._target_vectors = interleaved([f.target_vectors for f in incoming.values()])

    def write(
        self, out: np.ndarray, h: dict[str, Rows], edges: dict[Relation, Adjacency], activate: bool
    ) -> None:
        with self._stopwatch("aggregate"):
            outputs.fill(out, self._bias)
            all_scores = self._target_scores(h[self._node_type], len(out))
        for (relation, convolution), scores in zip(
            self.convolutions.items(), all_scores, strict=True
        ):
            if len(edges[relation].sources):
                convolution.add_to(out, h[relation.source], edges[relation], scores)
        if activate:
            with self._stopwatch("aggregate"):
                outputs.activate(out)

    def _target_scores(self, targets: Rows, count: int) -> list[np.ndarray]:
        """For every relation, from one reading of the targets' rows."""
        if not self.convolutions:
            return []
        scores = self._workspace.scores("targets", count, self._target_vectors)
        rows.score(*targets, np.arange(count), self._target_vectors, scores)
        return [np.ascontiguousarray(part) for part in np.hsplit(scores, len(self.convolutions))]
