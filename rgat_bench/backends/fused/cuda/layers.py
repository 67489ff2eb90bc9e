"""Runs a network's updates on one pipeline's sampled subgraph."""

from copy import copy
from functools import partial
from itertools import accumulate
from threading import Lock

import torch
from torch import Tensor

from rgat_bench.backends.fused.cuda import tilings
from rgat_bench.backends.fused.cuda.launches import (
    Aggregation,
    DeviceRows,
    EdgeList,
    Launcher,
    Projected,
    Span,
)
from rgat_bench.backends.fused.cuda.packing import MIN_TILE, Formats, PackedTerm, PackedUpdate
from rgat_bench.backends.fused.cuda.sampler import GpuSampler
from rgat_bench.backends.widths import round_up
from rgat_bench.graph.topology import Relation

ONE_KERNEL, TWO_KERNELS = "one kernel", "two kernels"
_TARGETS_PER_PASS = 32_768  # bounds the buffer between aggregating and projecting


class Layers:
    """Runs the updates. They share scratch memory, and each writes every value that it reads."""

    def __init__(
        self, updates: list[PackedUpdate], sampler: GpuSampler, formats: Formats, launcher: Launcher
    ) -> None:
        self._updates = updates
        self._sampler = sampler
        self._launcher = launcher
        self.ways: dict[tuple[int, Relation], str] = {}
        """Says how `--autotune` chose to aggregate and project each relation in each layer."""
        self.scratch_lock = Lock()
        new = launcher.buffers.new
        dtype = formats.values
        self._outputs = [new(dtype, self._targets(s).max_count, s.layout.width) for s in updates]
        self._projected = new(dtype, max(self._starts(s)[-1] * s.layout.width for s in updates))
        self._source_scores = new(
            torch.float32, max(self._starts(s)[-1] * self._score_parts(s) for s in updates)
        )
        self._target_scores = new(
            torch.float32, max(self._targets(s).max_count * s.score_columns for s in updates)
        )
        outputs = zip(updates, self._outputs, strict=True)
        sizes = (out.numel() for update, out in outputs if update.aggregated_first or update.own)
        self._partial = new(torch.float32, max(sizes, default=0))
        terms = (
            term for update in updates for term in update.projected_first + update.aggregated_first
        )
        plain = dict.fromkeys((t.relation, t.aggregator) for t in terms if t.attention is None)
        self._edge_weights = {
            key: new(torch.float32, *sampler.edges[key[0]].places.shape) for key in plain
        }
        self._allocate_for_aggregating()

    def sharing_scratch(self, sampler: GpuSampler) -> "Layers":
        """Returns layers for another pipeline. Whichever runs must hold `scratch_lock`."""
        other = copy(self)
        new = self._launcher.buffers.new
        other._sampler = sampler
        other._edge_weights = {key: new(w.dtype, *w.shape) for key, w in self._edge_weights.items()}
        return other

    @property
    def embeddings(self) -> Tensor:
        """Returns the last layer's output, whose first rows are the seeds'."""
        return self._outputs[-1]

    def weigh_edges(self) -> None:
        for (relation, aggregator), out in self._edge_weights.items():
            self._sampler.weigh_edges(relation, aggregator, out)

    def run(self, features: dict[str, DeviceRows]) -> None:
        by_hops = {self._updates[0].hops + 1: features}
        for update, out in zip(self._updates, self._outputs, strict=True):
            self._run_update(update, by_hops[update.hops + 1], out)
            by_hops.setdefault(update.hops, {})[update.target] = DeviceRows(out)

    def _allocate_for_aggregating(self) -> None:
        new = self._launcher.buffers.new
        terms = []
        for update in self._updates:
            targets = min(self._targets(update).max_count, _TARGETS_PER_PASS)
            terms += [
                (update, term, targets * term.summed_heads) for term in update.aggregated_first
            ]
        sums = max((count for *_, count in terms), default=0)
        sizes = (count * term.weights.values[0, 0].nbytes for _, term, count in terms)
        self._sums = new(torch.uint8, max(sizes, default=0))
        self._sum_scales = new(torch.float32, sums)
        if self._launcher.autotune:
            edges = sums * self._sampler.max_fanout
            self._listed = EdgeList(new(torch.int64, edges), new(torch.float32, edges))
            sizes = (
                self._senders(s, t).max_count * t.scorer.outputs for s, t, _ in terms if t.scorer
            )
            self._sender_scores = new(torch.float32, max(sizes, default=0))

    def _run_update(self, update: PackedUpdate, inputs: dict[str, DeviceRows], out: Tensor) -> None:
        launcher = self._launcher
        targets = self._targets(update)
        columns = update.score_columns
        scores = self._target_scores[: targets.max_count * columns].view(-1, columns)
        if update.target_scorer:
            launcher.project(inputs[update.target], targets, update.target_scorer, scores)
        projected = [
            self._project(update, term, inputs[term.relation.source], start)
            for term, start in zip(update.projected_first, self._starts(update), strict=False)
        ]
        for position, term in enumerate(update.aggregated_first):
            work = Aggregation(
                term,
                inputs[term.relation.source],
                self._sampler.edges[term.relation],
                self._edge_weights.get((term.relation, term.aggregator)),
                scores,
                (len(update.projected_first) + position) * update.layout.heads,
                update.attention_slope,
            )
            self._aggregate(update, work, add=position > 0)
        for position, weights in enumerate(update.own, start=len(update.aggregated_first)):
            launcher.project(
                inputs[update.target], targets, weights, self._partial, add=position > 0
            )
        partial_sums = self._partial if update.aggregated_first or update.own else None
        launcher.attend(update, projected, scores, targets, partial_sums, out)

    def _project(
        self, update: PackedUpdate, term: PackedTerm, inputs: DeviceRows, start: int
    ) -> Projected:
        edges = self._sampler.edges[term.relation]
        attends = term.attention is not None
        rows = self._projected[start * update.layout.width :]
        scores = self._source_scores[start * self._score_parts(update) :] if attends else None
        self._launcher.project(
            inputs, self._senders(update, term), term.weights, rows,
            nodes=edges.senders, attention=term.attention, scores=scores,
        )  # fmt: skip
        weighing = self._edge_weights[term.relation, term.aggregator] if scores is None else scores
        return Projected(
            edges, rows, weighing, attends, self._sampler.capacity.degrees[term.relation]
        )

    def _aggregate(self, update: PackedUpdate, work: Aggregation, add: bool) -> None:
        ways = {
            TWO_KERNELS: partial(self._in_two_kernels, update, work, add),
            ONE_KERNEL: partial(self._in_one_kernel, update, work, add),
        }
        key = (update.hops, work.term.relation)
        weights = work.term.weights.values
        if self._launcher.autotune and key not in self.ways:
            sizes = weights.shape, work.term.summed_heads, self._targets(update).max_count
            described = f"{key} {sizes} {weights.dtype} {work.inputs.rows.dtype}"
            described += "" if work.inputs.starts is None else " sharded"
            self.ways[key] = tilings.fastest(self._launcher.buffers.device, described, ways)
        ways[self.ways.get(key, TWO_KERNELS)]()

    def _in_two_kernels(self, update: PackedUpdate, work: Aggregation, add: bool) -> None:
        weights = work.term.weights
        by_head = work.edge_weights is None
        scales = None if weights.scales is None else self._sum_scales
        sums = DeviceRows(self._sums.view(weights.values.dtype), scales)
        for span in self._passes(update):
            self._launcher.aggregate(work, span, sums)
            self._launcher.project(sums, span, weights, self._partial, by_head=by_head, add=add)

    def _in_one_kernel(self, update: PackedUpdate, work: Aggregation, add: bool) -> None:
        launcher = self._launcher
        scores = self._sender_scores
        if scorer := work.term.scorer:
            senders = self._senders(update, work.term)
            launcher.project(work.inputs, senders, scorer, scores, nodes=work.edges.senders)
        for span in self._passes(update):
            launcher.aggregate_and_project(work, span, scores, self._listed, self._partial, add)

    def _targets(self, update: PackedUpdate) -> Span:
        max_count = self._sampler.capacity.nodes[update.target][update.hops]
        return Span(self._sampler.reached(update.target, update.hops), 0, max_count)

    def _passes(self, update: PackedUpdate) -> list[Span]:
        end, _, count = self._targets(update)
        firsts = range(0, count, _TARGETS_PER_PASS)
        return [Span(end, first, min(_TARGETS_PER_PASS, count - first)) for first in firsts]

    def _senders(self, update: PackedUpdate, term: PackedTerm) -> Span:
        max_count = self._sampler.capacity.senders[term.relation][update.hops]
        return Span(self._sampler.sender_count(term.relation, update.hops), 0, max_count)

    def _starts(self, update: PackedUpdate) -> list[int]:
        """Returns the aligned row at which each relation's projections begin, and then the end."""
        counts = (self._senders(update, term).max_count for term in update.projected_first)
        return list(accumulate((round_up(count, MIN_TILE) for count in counts), initial=0))

    def _score_parts(self, update: PackedUpdate) -> int:
        columns = tilings.scored_columns(update.layout.head_width, self._projected.dtype)
        return update.layout.width // columns
