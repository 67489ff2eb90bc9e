"""Launches the layers' kernels."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import Config, JITFunction, cdiv, next_power_of_2

from rgat_bench.backends.fused.cuda import tilings
from rgat_bench.backends.fused.cuda.buffers import Buffers
from rgat_bench.backends.fused.cuda.kernels import edges as edge_kernels
from rgat_bench.backends.fused.cuda.kernels import products, sums
from rgat_bench.backends.fused.cuda.packing import PackedTerm, PackedUpdate, Weights
from rgat_bench.backends.fused.cuda.sampler import SampledEdges

_ATTEND_PROGRAMS = 128
_AGGREGATE_PROGRAMS = 8
_ROWS_IN_FLIGHT = 3


class DeviceRows(NamedTuple):
    """`kernels/rows.py` says how these find a node's row."""

    rows: Tensor
    scales: Tensor | None = None
    ids: Tensor | None = None
    starts: Tensor | None = None

    def as_bytes_if_fp8(self) -> "DeviceRows":
        is_fp8 = self.rows.dtype == torch.float8_e4m3fn
        return self._replace(rows=self.rows.view(torch.uint8)) if is_fp8 else self


class Span(NamedTuple):
    """Covers at most `max_count` items, from `first` up to `end`, which only the GPU knows."""

    end: Tensor
    first: int
    max_count: int


class Projected(NamedTuple):
    edges: SampledEdges
    rows: Tensor
    weighing: Tensor
    """Holds the sources' scores if the relation attends, and otherwise its edges' weights."""
    attends: bool
    largest_degree: int


class Aggregation(NamedTuple):
    """Holds what is needed to weigh and add up one relation's raw rows."""

    term: PackedTerm
    inputs: DeviceRows
    edges: SampledEdges
    edge_weights: Tensor | None
    target_scores: Tensor
    score_column: int
    attention_slope: float

    @property
    def scoring(self) -> tuple[Tensor, int, float]:
        return self.target_scores, self.score_column, self.attention_slope


class EdgeList(NamedTuple):
    starts: Tensor
    weights: Tensor


class Launcher(NamedTuple):
    buffers: Buffers
    autotune: bool

    def project(
        self,
        inputs: DeviceRows,
        span: Span,
        weights: Weights,
        out: Tensor,
        *,
        nodes: Tensor | None = None,
        attention: Tensor | None = None,
        scores: Tensor | None = None,
        by_head: bool = False,
        add: bool = False,
    ) -> None:
        _, head_width, width = weights.values.shape
        dtype = weights.values.dtype
        inputs = inputs if inputs.rows.dtype == dtype else inputs.as_bytes_if_fp8()
        columns = head_width if by_head else weights.outputs
        shapes = tilings.for_project(dtype, inputs.rows.dtype, columns, width)
        if attention is not None:
            scored = tilings.scored_columns(head_width, dtype)
            shapes = [each for each in shapes if min(head_width, each.kwargs["COLUMNS"]) == scored]
        self._launch(products.project, shapes, self._tiles(span, weights))(
            *inputs, nodes, *span, *weights, out, attention, scores,
            width, weights.outputs, head_width, by_head, add,
        )  # fmt: skip

    def aggregate(self, work: Aggregation, span: Span, out: DeviceRows) -> None:
        heads = work.term.summed_heads
        width = work.term.weights.values.shape[2]
        lanes = next_power_of_2(width), next_power_of_2(heads)
        grid = self.buffers.grid(span.max_count, 1, _AGGREGATE_PROGRAMS)
        self._launch(sums.aggregate, tilings.for_aggregate(math.prod(lanes)), lambda _: grid)(
            *work.inputs.as_bytes_if_fp8(), *work.edges, *span, work.edge_weights,
            work.term.vectors, *work.scoring, out.rows, out.scales,
            width, heads, work.edges.places.shape[1], work.target_scores.shape[1], *lanes,
        )  # fmt: skip

    def aggregate_and_project(
        self,
        work: Aggregation,
        span: Span,
        scores: Tensor,
        listed: EdgeList,
        out: Tensor,
        add: bool,
    ) -> None:
        """`scores` are the senders', if the term has attention."""
        term = work.term
        rows, *finding = work.inputs.as_bytes_if_fp8()
        sizes = term.weights.values.shape[2], term.summed_heads, work.edges.places.shape[1]
        width, heads, fanout = sizes
        grid, shape = self.buffers.edge_grid(span.max_count, fanout)
        edge_kernels.list_edges[grid](
            *finding, *work.edges, *span, work.edge_weights, scores, *work.scoring, *listed,
            *sizes, term.scorer.outputs if term.scorer else 0, work.target_scores.shape[1], *shape,
        )  # fmt: skip
        shapes = tilings.for_aggregate_and_project(term.weights.outputs // heads, width)
        self._launch(products.aggregate_and_project, shapes, self._tiles(span, term.weights))(
            rows, *listed, work.edges.degrees, *span, *term.weights, out,
            width, term.weights.outputs, heads, fanout, add,
        )  # fmt: skip

    def attend(
        self,
        update: PackedUpdate,
        relations: Sequence[Projected],
        target_scores: Tensor,
        span: Span,
        partial_sums: Tensor | None,
        out: Tensor,
    ) -> None:
        heads, head_width = update.bias.shape

        def grid(shape: dict[str, int]) -> tuple[int]:
            return self.buffers.grid(span.max_count * heads, shape["PAIRS"], _ATTEND_PROGRAMS)

        self._launch(sums.attend, tilings.for_attend(head_width), grid)(
            tuple(relation.edges.degrees for relation in relations),
            tuple(relation.edges.places for relation in relations),
            tuple(relation.rows for relation in relations),
            tuple(relation.weighing for relation in relations),
            target_scores, span.end, partial_sums, update.bias,
            update.attention_slope, update.activation_slope, out,
            heads, head_width, relations[0].edges.places.shape[1] if relations else 0,
            target_scores.shape[1], head_width // tilings.scored_columns(head_width, out.dtype),
            GROUPS=tuple(min(_ROWS_IN_FLIGHT, relation.largest_degree) for relation in relations),
            ATTENDS=tuple(relation.attends for relation in relations),
        )  # fmt: skip

    def _tiles(self, span: Span, weights: Weights) -> Callable[[dict[str, int]], tuple[int]]:
        programs = max(2, weights.values.itemsize)  # for each processor

        def grid(shape: dict[str, int]) -> tuple[int]:
            tiles = cdiv(span.max_count, shape["ROWS"]) * (weights.outputs // shape["COLUMNS"])
            return self.buffers.grid(tiles, 1, programs)

        return grid

    def _launch(
        self, kernel: JITFunction, shapes: list[Config], grid: Callable[[dict[str, int]], tuple]
    ) -> Callable[..., Any]:
        if self.autotune:
            return tilings.autotuned(kernel, tuple(dict.fromkeys(shapes)))[grid]
        return partial(kernel[grid(shapes[0].kwargs)], **shapes[0].all_kwargs())
