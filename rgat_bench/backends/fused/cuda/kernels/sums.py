"""Adds up rows along sampled edges, weighted by attention or by `edge_weights`.

The softmax is online: it takes one pass, and rescales the earlier sums at each new maximum score.
"""

import triton
import triton.language as tl

from rgat_bench.backends.fused.cuda.kernels.edges import LOWEST_SCORE, activate
from rgat_bench.backends.fused.cuda.kernels.rows import decode, quantise, row_of, start_of


@triton.jit(do_not_specialize=["first", "max_count", "score_column"])
def aggregate(
    rows: tl.tensor,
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
    vectors: tl.tensor,
    target_scores: tl.tensor,
    score_column: tl.tensor,
    attention_slope: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    INPUTS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SCORE_COLUMNS: tl.constexpr,
    INPUT_LANES: tl.constexpr,
    HEAD_LANES: tl.constexpr,
) -> None:
    """Sets `out[i, head]` to the weighted sum of target `first + i`'s source rows.

    Each row is read once: it is gathered, scored, normalised and added in one pass.
    """
    heads = tl.arange(0, HEAD_LANES)[:, None]
    columns = tl.arange(0, INPUT_LANES)[None, :]
    cells = heads * INPUTS + columns
    inside = (heads < HEADS) & (columns < INPUTS)
    if edge_weights is None:
        folded = tl.load(vectors + cells, mask=inside, other=0.0)
    count = tl.minimum(tl.load(target_count) - first, max_count)
    for item in range(tl.program_id(0), count, tl.num_programs(0)):
        target = (first + item).to(tl.int64)
        if edge_weights is None:
            own = target_scores + target * SCORE_COLUMNS + score_column + heads
            own = tl.load(own, mask=heads < HEADS, other=0.0)
        largest = tl.full((HEAD_LANES, 1), LOWEST_SCORE, tl.float32)
        total = tl.zeros((HEAD_LANES, 1), tl.float32)
        sums = tl.zeros((HEAD_LANES, INPUT_LANES), tl.float32)
        for edge in range(tl.load(degrees + target)):
            row = row_of(tl.load(senders + tl.load(places + target * WIDTH + edge)), ids)
            x = rows + start_of(row, starts, INPUTS) + columns + 0 * heads
            x = decode(tl.load(x, mask=columns < INPUTS, other=0)).to(tl.float32)
            if scales is not None:
                x *= tl.load(scales + row)
            if edge_weights is None:
                score = activate(tl.sum(folded * x, 1, keep_dims=True) + own, attention_slope)
                peak = tl.maximum(largest, score)
                weight = tl.exp(score - peak)
                decay = tl.exp(largest - peak)
                largest = peak
                sums = sums * decay + weight * x
                total = total * decay + weight
            else:
                sums += tl.load(edge_weights + target * WIDTH + edge) * x
        sums *= 1 / tl.maximum(total, 1.0)
        if out_scales is not None:
            sums, sum_scales = quantise(sums, out.dtype.element_ty)
            tl.store(out_scales + item * HEADS + heads, sum_scales, mask=heads < HEADS)
        at = out + (target - first) * (HEADS * INPUTS) + cells
        tl.store(at, sums.to(out.dtype.element_ty), mask=inside)


@triton.jit
def attend(
    degrees: tl.tuple,
    places: tl.tuple,
    projected: tl.tuple,
    weighing: tl.tuple,
    target_scores: tl.tensor,
    target_count: tl.tensor,
    partial: tl.tensor,
    bias: tl.tensor,
    attention_slope: tl.tensor,
    slope: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    SCORE_COLUMNS: tl.constexpr,
    SCORE_PARTS: tl.constexpr,
    PAIRS: tl.constexpr,
    GROUPS: tl.constexpr,
    ATTENDS: tl.constexpr,
) -> None:
    """Writes a node type's outputs once, with every relation, the bias and the activation.

    The tuples hold the relations that were projected first, and `partial` the sum of the others.
    A relation's `weighing` is its sources' scores if it `ATTENDS`, and else its edges' weights.
    The unit of work is a pair of a target and a head.
    """
    count = tl.load(target_count) * HEADS
    columns = tl.arange(0, HEAD_WIDTH)[None, :]
    for first in range(tl.program_id(0) * PAIRS, count, tl.num_programs(0) * PAIRS):
        pairs = first + tl.arange(0, PAIRS)[:, None]
        live = pairs < count
        targets = (pairs // HEADS).to(tl.int64)
        heads = pairs % HEADS
        cells = pairs.to(tl.int64) * HEAD_WIDTH + columns
        result = tl.load(bias + heads * HEAD_WIDTH + columns)
        if partial is not None:
            result += tl.load(partial + cells, mask=live, other=0.0)
        for relation in tl.static_range(len(degrees)):
            degree = tl.load(degrees[relation] + targets, mask=live, other=0)
            if ATTENDS[relation]:
                own = target_scores + targets * SCORE_COLUMNS + relation * HEADS + heads
                own = tl.load(own, mask=live, other=0.0)
            largest = tl.full((PAIRS, 1), LOWEST_SCORE, tl.float32)
            total = tl.zeros((PAIRS, 1), tl.float32)
            sums = tl.zeros((PAIRS, HEAD_WIDTH), tl.float32)
            for start in range(0, tl.max(degree), GROUPS[relation]):
                # Issuing all of a group's loads before using any hides their latency.
                rows = ()
                scores = ()
                peak = largest
                for edge in tl.static_range(tl.constexpr(GROUPS[relation])):
                    real = start + edge < degree
                    at = places[relation] + targets * WIDTH + start + edge
                    source = tl.load(at, mask=real, other=0).to(tl.int64) * HEADS + heads
                    at = projected[relation] + source * HEAD_WIDTH + columns
                    rows += (tl.load(at, mask=real, other=0.0),)  # type: ignore[assignment]
                    if ATTENDS[relation]:
                        score = own
                        for part in tl.static_range(SCORE_PARTS):
                            at = weighing[relation] + source * SCORE_PARTS + part
                            score += tl.load(at, mask=real, other=LOWEST_SCORE / SCORE_PARTS)
                        scores += (activate(score, attention_slope),)  # type: ignore[assignment]
                        peak = tl.maximum(peak, scores[edge])
                    else:
                        at = weighing[relation] + targets * WIDTH + start + edge
                        scores += (tl.load(at, mask=real, other=0.0),)  # type: ignore[assignment]
                if ATTENDS[relation]:
                    decay = tl.exp(largest - peak)
                    largest = peak
                    sums, total = sums * decay, total * decay
                for edge in tl.static_range(tl.constexpr(GROUPS[relation])):
                    weight = tl.exp(scores[edge] - peak) if ATTENDS[relation] else scores[edge]
                    sums = sums + weight * rows[edge].to(tl.float32)
                    total = total + weight
            result += sums * (1 / tl.maximum(total, 1.0)) if ATTENDS[relation] else sums
        result = tl.where(result < 0, slope * result, result)
        tl.store(out + cells, result.to(out.dtype.element_ty), mask=live)
