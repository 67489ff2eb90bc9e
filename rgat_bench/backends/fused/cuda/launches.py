"""Launches the layers' kernels, with tile shapes measured on an H100."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from rgat_bench.backends.fused.cuda import kernels
from rgat_bench.backends.fused.cuda.buffers import Buffers
from rgat_bench.backends.fused.cuda.sampler import SampledEdges


class DeviceRows(NamedTuple):
    rows: Tensor
    scales: Tensor | None = None
    ids: Tensor | None = None


class Span(NamedTuple):
    """Covers at most `max_count` items, from `first` up to `end`, which only the GPU knows."""

    end: Tensor
    first: int
    max_count: int


class Projected(NamedTuple):
    edges: SampledEdges
    rows: Tensor
    scores: Tensor
    largest_degree: int


class _Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    programs: int


# The key is bytes per value. Each fits the 99 KB of shared memory of every GPU since Ampere.
_TILINGS = {2: _Tiling(128, 128, 64, 4, 3, 2), 4: _Tiling(64, 64, 32, 4, 3, 4)}
_ATTEND_VALUES, _ATTEND_PROGRAMS, _ROWS_IN_FLIGHT = 512, 128, 5
_AGGREGATE_VALUES_PER_WARP, _AGGREGATE_PROGRAMS = 1024, 8


def score_parts(head_width: int, dtype: torch.dtype) -> int:
    return max(1, head_width // _TILINGS[dtype.itemsize].columns)


def project(
    buffers: Buffers,
    inputs: DeviceRows,
    span: Span,
    weights: Tensor,
    out: Tensor,
    *,
    nodes: Tensor | None = None,
    attention: Tensor | None = None,
    scores: Tensor | None = None,
    by_head: bool = False,
    add: bool = False,
) -> None:
    """`weights` is [heads, head width, inputs]."""
    heads, head_width, width = weights.shape
    tiling = _TILINGS[weights.dtype.itemsize]
    columns = math.gcd(tiling.columns, head_width if by_head else heads * head_width)
    depth = math.gcd(tiling.depth // max(1, inputs.rows.itemsize // weights.itemsize), width)
    across = heads * head_width // columns
    grid = buffers.grid(math.ceil(span.max_count / tiling.rows) * across, 1, tiling.programs)
    kernels.project[grid](
        *inputs, nodes, *span, weights, out, attention, scores,
        width, heads * head_width, head_width, by_head, add, tiling.rows, columns, depth,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def aggregate(
    buffers: Buffers,
    inputs: DeviceRows,
    edges: SampledEdges,
    span: Span,
    vectors: Tensor,
    target_scores: Tensor,
    score_column: int,
    attention_slope: float,
    out: Tensor,
) -> None:
    heads, width = vectors.shape
    lanes = next_power_of_2(width), next_power_of_2(heads)
    kernels.aggregate[buffers.grid(span.max_count, 1, _AGGREGATE_PROGRAMS)](
        *inputs, *edges, *span, vectors, target_scores, score_column, attention_slope, out,
        width, heads, edges.places.shape[1], target_scores.shape[1], *lanes,
        num_warps=min(16, max(1, math.prod(lanes) // _AGGREGATE_VALUES_PER_WARP)),
    )  # fmt: skip


def attend(
    buffers: Buffers,
    relations: Sequence[Projected],
    target_scores: Tensor,
    span: Span,
    partial: Tensor | None,
    bias: Tensor,
    slopes: tuple[float, float],
    out: Tensor,
) -> None:
    """`bias` is [heads, head width], and `slopes` are the attention's and the activation's."""
    heads, head_width = bias.shape
    pairs = max(1, _ATTEND_VALUES // head_width)
    kernels.attend[buffers.grid(span.max_count * heads, pairs, _ATTEND_PROGRAMS)](
        tuple(relation.edges.degrees for relation in relations),
        tuple(relation.edges.places for relation in relations),
        tuple(relation.rows for relation in relations),
        tuple(relation.scores for relation in relations),
        target_scores, span.end, partial, bias, *slopes, out,
        heads, head_width, relations[0].edges.places.shape[1] if relations else 0,
        target_scores.shape[1], score_parts(head_width, out.dtype), pairs,
        tuple(min(_ROWS_IN_FLIGHT, relation.largest_degree) for relation in relations),
        num_warps=1,
    )  # fmt: skip
