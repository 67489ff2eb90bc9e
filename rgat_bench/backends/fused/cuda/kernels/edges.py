"""Gives each sampled edge the weight that its source's row has in its target's sum."""

import triton
import triton.language as tl

from rgat_bench.backends.fused.cuda.kernels.rows import START_UNIT, row_of, start_of
from rgat_bench.network.description import Aggregator

LOWEST_SCORE = tl.constexpr(-3e38)
_SUM, _NORMALISED = tl.constexpr(Aggregator.SUM.value), tl.constexpr(Aggregator.NORMALISED.value)


@triton.jit
def activate(score: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.maximum(score, slope * score)


@triton.jit
def _whole_degree(nodes: tl.tensor, keys: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    ids = row_of(nodes, keys)
    return (tl.load(offsets + ids + 1) - tl.load(offsets + ids)).to(tl.float32)


@triton.jit
def weigh_edges(
    degrees: tl.tensor,
    places: tl.tensor,
    senders: tl.tensor,
    target_count: tl.tensor,
    keys: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    AGGREGATOR: tl.constexpr,
    WIDTH: tl.constexpr,
    TARGETS: tl.constexpr,
    DRAWS: tl.constexpr,
) -> None:
    """Weighs edges for a sum, a mean or GCN. Such weights are the same in every layer."""
    count = tl.load(target_count)
    draws = tl.arange(0, DRAWS)[None, :]
    for first in range(tl.program_id(0) * TARGETS, count, tl.num_programs(0) * TARGETS):
        targets = first + tl.arange(0, TARGETS)[:, None]
        drawn = tl.load(degrees + targets, mask=targets < count, other=0)
        live = draws < drawn
        cells = targets.to(tl.int64) * WIDTH + draws
        weights = tl.full((TARGETS, DRAWS), 1.0, tl.float32)
        if AGGREGATOR != _SUM:
            weights /= tl.maximum(drawn, 1)
        if AGGREGATOR == _NORMALISED:
            place = tl.load(places + cells, mask=live, other=0)
            theirs = _whole_degree(tl.load(senders + place, mask=live, other=0), keys, offsets)
            own = _whole_degree(tl.minimum(targets, count - 1), keys, offsets)
            weights *= tl.where(theirs > 0, tl.sqrt(own / tl.maximum(theirs, 1.0)), 0.0)
        tl.store(out + cells, weights, mask=live)


@triton.jit(do_not_specialize=["first", "max_count", "score_column"])
def list_edges(
    scales: tl.tensor,
    ids: tl.tensor,
    starts: tl.tensor,
    degrees: tl.tensor,
    places: tl.tensor,
    senders: tl.tensor,
    target_count: tl.tensor,
    first: tl.tensor,
    max_count: tl.tensor,
    edge_weights: tl.tensor,
    source_scores: tl.tensor,
    target_scores: tl.tensor,
    score_column: tl.tensor,
    attention_slope: tl.tensor,
    out_starts: tl.tensor,
    out_weights: tl.tensor,
    INPUTS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SOURCE_COLUMNS: tl.constexpr,
    SCORE_COLUMNS: tl.constexpr,
    TARGETS: tl.constexpr,
    DRAWS: tl.constexpr,
) -> None:
    """Lists where each edge's row starts and, for each head, its weight times the row's scale.

    Without `edge_weights`, the weights are the softmax of the scores.
    """
    count = tl.minimum(tl.load(target_count) - first, max_count)
    draws = tl.arange(0, DRAWS)[None, :]
    for item in range(tl.program_id(0) * TARGETS, count, tl.num_programs(0) * TARGETS):
        items = item + tl.arange(0, TARGETS)[:, None]
        targets = (first + tl.minimum(items, count - 1)).to(tl.int64)
        live = (items < count) & (draws < tl.load(degrees + targets))
        place = tl.load(places + targets * WIDTH + draws, mask=live, other=0).to(tl.int64)
        row = row_of(tl.load(senders + place, mask=live, other=0), ids)
        cells = items * WIDTH + draws
        tl.store(out_starts + cells, start_of(row, starts, INPUTS) // START_UNIT, mask=live)
        for head in range(HEADS):
            if edge_weights is None:
                own = tl.load(target_scores + targets * SCORE_COLUMNS + score_column + head)
                scores = tl.load(source_scores + place * SOURCE_COLUMNS + head, mask=live, other=0)
                scores = tl.where(live, activate(scores + own, attention_slope), LOWEST_SCORE)
                weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
                weights /= tl.sum(weights, 1, keep_dims=True)
            else:
                weights = tl.load(edge_weights + targets * WIDTH + draws, mask=live, other=0)
            if scales is not None:
                weights *= tl.load(scales + row, mask=live, other=0)
            tl.store(out_weights + cells * HEADS + head, weights, mask=live)
