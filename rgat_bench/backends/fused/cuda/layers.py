"""Runs a folded model's layers on one pipeline's sampled subgraph."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from rgat_bench.backends.fused.cuda import launches
from rgat_bench.backends.fused.cuda.buffers import Buffers
from rgat_bench.backends.fused.cuda.launches import DeviceRows, Projected, Span
from rgat_bench.backends.fused.cuda.sampler import GpuSampler
from rgat_bench.graph.topology import Relation
from rgat_bench.models.folded import FoldedLayer
from rgat_bench.models.widths import round_up

MIN_TILE = 16
_TARGETS_PER_PASS = 32_768  # bounds the buffer between aggregating and projecting


@dataclass(frozen=True)
class LayerStep:
    """Describes one layer's work for one node type, and holds its weights on the GPU."""

    hops: int
    target: str
    projected_first: dict[Relation, tuple[Tensor, Tensor]]
    """Weights, and the attention vector that scores a projection."""
    aggregated_first: dict[Relation, tuple[Tensor, Tensor]]
    """Weights, and the folded vectors that score a raw row."""
    target_vectors: Tensor | None
    """Score a target for every head of every relation above, in that order."""
    bias: Tensor
    attention_slope: float
    activation_slope: float

    @classmethod
    def of(
        cls,
        layer: FoldedLayer,
        hops: int,
        target: str,
        heads: int,
        projects_first: Callable[[Relation], bool],
        dtype: torch.dtype,
        device: str,
    ) -> "LayerStep":
        projected, aggregated = {}, {}
        for relation, folded in layer.relations.items():
            if relation.target == target:
                weights = folded.weights.to(device, dtype)
                if projects_first(relation):
                    projected[relation] = weights, folded.source_attention.to(device)
                else:
                    aggregated[relation] = weights, folded.source_vectors.to(device)
        vectors = None
        if relations := [*projected, *aggregated]:
            vectors = torch.cat([layer.relations[r].target_vectors for r in relations])
            vectors = pad(vectors, (0, 0, 0, -len(vectors) % (2 * MIN_TILE)))
            vectors = vectors[None].to(device, dtype)
        bias = layer.biases[target].view(heads, -1).to(device)
        slopes = float(layer.attention_slope), float(layer.activation_slope)
        return cls(hops, target, projected, aggregated, vectors, bias, *slopes)


class Layers:
    """Runs the steps. They share scratch memory, and each writes every value that it reads."""

    def __init__(
        self, steps: list[LayerStep], sampler: GpuSampler, dtype: torch.dtype, buffers: Buffers
    ) -> None:
        self._steps, self._sampler, self._buffers = steps, sampler, buffers
        heads, head_width = steps[0].bias.shape
        hidden = heads * head_width
        self._outputs = [
            buffers.new(dtype, self._targets(step).max_count, hidden) for step in steps
        ]
        senders = max(self._starts(step)[-1] for step in steps)
        self._projected = buffers.new(dtype, senders, hidden)
        parts = launches.score_parts(head_width, dtype)
        self._source_scores = buffers.new(torch.float32, senders, heads * parts)
        self._target_scores = buffers.new(
            torch.float32, max(self._targets(s).max_count * self._score_columns(s) for s in steps)
        )
        aggregated = [
            (self._targets(step).max_count, vectors.numel())
            for step in steps
            for _, vectors in step.aggregated_first.values()
        ]
        targets = max((max_count for max_count, _ in aggregated), default=0)
        self._partial = buffers.new(torch.float32, targets, hidden)
        sums = max(
            (min(max_count, _TARGETS_PER_PASS) * size for max_count, size in aggregated), default=0
        )
        self._sums = buffers.new(dtype, sums)

    @property
    def embeddings(self) -> Tensor:
        """Returns the last layer's output, whose first rows are the seeds'."""
        return self._outputs[-1]

    def run(self, features: dict[str, DeviceRows]) -> None:
        by_hops = {self._steps[0].hops + 1: features}
        for step, out in zip(self._steps, self._outputs, strict=True):
            self._run_step(step, by_hops[step.hops + 1], out)
            by_hops.setdefault(step.hops, {})[step.target] = DeviceRows(out)

    def _run_step(self, step: LayerStep, inputs: dict[str, DeviceRows], out: Tensor) -> None:
        buffers, targets, columns = self._buffers, self._targets(step), self._score_columns(step)
        scores = self._target_scores[: targets.max_count * columns].view(-1, columns)
        if step.target_vectors is not None:
            launches.project(buffers, inputs[step.target], targets, step.target_vectors, scores)
        projected = [
            self._project(step, relation, inputs[relation.source], start)
            for relation, start in zip(step.projected_first, self._starts(step), strict=False)
        ]
        for position, relation in enumerate(step.aggregated_first):
            self._aggregate(step, relation, inputs[relation.source], scores, position)
        partial = self._partial if step.aggregated_first else None
        slopes = step.attention_slope, step.activation_slope
        launches.attend(buffers, projected, scores, targets, partial, step.bias, slopes, out)

    def _project(
        self, step: LayerStep, relation: Relation, inputs: DeviceRows, start: int
    ) -> Projected:
        sampler, (weights, attention) = self._sampler, step.projected_first[relation]
        max_count = sampler.capacity.senders[relation][step.hops]
        senders = Span(sampler.sender_count(relation, step.hops), 0, max_count)
        edges, rows, scores = sampler.edges[relation], self._projected, self._source_scores
        launches.project(
            self._buffers, inputs, senders, weights, rows[start:],
            nodes=edges.senders, attention=attention, scores=scores[start:],
        )  # fmt: skip
        return Projected(edges, rows[start:], scores[start:], sampler.capacity.degrees[relation])

    def _aggregate(
        self, step: LayerStep, relation: Relation, inputs: DeviceRows, scores: Tensor, position: int
    ) -> None:
        weights, vectors = step.aggregated_first[relation]
        buffers, edges, targets = self._buffers, self._sampler.edges[relation], self._targets(step)
        column = (len(step.projected_first) + position) * len(vectors)
        for first in range(0, targets.max_count, _TARGETS_PER_PASS):
            span = Span(targets.end, first, min(_TARGETS_PER_PASS, targets.max_count - first))
            scoring = vectors, scores, column, step.attention_slope
            launches.aggregate(buffers, inputs, edges, span, *scoring, self._sums)
            sums = DeviceRows(self._sums)
            launches.project(
                buffers, sums, span, weights, self._partial, by_head=True, add=position > 0
            )

    def _targets(self, step: LayerStep) -> Span:
        max_count = self._sampler.capacity.nodes[step.target][step.hops]
        return Span(self._sampler.reached(step.target, step.hops), 0, max_count)

    def _starts(self, step: LayerStep) -> list[int]:
        """Returns the aligned row at which each relation's projections begin, and then the end."""
        senders = self._sampler.capacity.senders
        sizes = (round_up(senders[r][step.hops], MIN_TILE) for r in step.projected_first)
        return list(accumulate(sizes, initial=0))

    @staticmethod
    def _score_columns(step: LayerStep) -> int:
        return 1 if step.target_vectors is None else step.target_vectors.shape[1]
