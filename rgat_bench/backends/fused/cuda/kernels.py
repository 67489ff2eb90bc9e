"""The layers' kernels. Sums and softmaxes are in fp32, whatever the stored format.

The softmax is online: it takes one pass, and rescales the earlier sums at each new maximum score.

Node `n`'s input is row `n` of `rows`, or the row that the low half of `ids[n]` names, times that
row's entry in `scales`. Both `ids` and `scales` may be None.
"""

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-3e38)


@triton.jit
def _decode(stored: tl.tensor) -> tl.tensor:
    """fp8 arrives as bytes, because GPUs before Ada have no instruction that converts it."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        values = bits.to(tl.float16, bitcast=True) * 256.0
    else:
        values = stored
    return values


@triton.jit
def _row_of(nodes: tl.tensor, ids: tl.tensor) -> tl.tensor:
    if ids is not None:
        nodes = tl.load(ids + nodes).to(tl.int32)
    return nodes.to(tl.int64)


@triton.jit
def _activate(score: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.maximum(score, slope * score)


@triton.jit(do_not_specialize=["first", "max_count"])
def project(
    rows: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    nodes: tl.tensor,
    node_count: tl.tensor,
    first: tl.tensor,
    max_count: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    attention: tl.tensor,
    scores: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    BY_HEAD: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Sets `out[first + i]` to `weights` times the input of `nodes[i]`, gathering as it goes.

    `BY_HEAD` gives each head a row of its own. With `attention`, `scores` gets each head's dot
    product with it, in one part for each tile that the head spans.
    """
    count = tl.minimum(tl.load(node_count) - first, max_count)
    across: tl.constexpr = OUTPUTS // COLUMNS
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS) * across, tl.num_programs(0)):
        items = tile // across * ROWS + tl.arange(0, ROWS)
        left = tile % across * COLUMNS
        columns = left + tl.arange(0, COLUMNS)
        chosen = tl.minimum(items, count - 1)
        if nodes is not None:
            chosen = tl.load(nodes + chosen)
        if BY_HEAD:
            chosen = chosen * (OUTPUTS // HEAD_WIDTH) + left // HEAD_WIDTH
        row = _row_of(chosen, ids)
        inputs = rows + row[:, None] * INPUTS + tl.arange(0, DEPTH)[None, :]
        panel = weights + columns[None, :] * INPUTS + tl.arange(0, DEPTH)[:, None]
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, INPUTS, DEPTH):
            x = _decode(tl.load(inputs + depth)).to(weights.dtype.element_ty)
            # Three TF32 products carry fp32's precision; one would not.
            sums = tl.dot(x, tl.load(panel + depth), sums, input_precision="tf32x3")
        if scales is not None:
            sums *= tl.load(scales + row)[:, None]

        live = items[:, None] < count
        places = (first + items).to(tl.int64)[:, None]
        if attention is not None:
            span: tl.constexpr = min(HEAD_WIDTH, COLUMNS)
            terms = sums * tl.load(attention + columns)[None, :]
            parts = tl.sum(tl.reshape(terms, (ROWS, COLUMNS // span, span)), 2)
            part = left // span + tl.arange(0, COLUMNS // span)[None, :]
            tl.store(scores + places * (OUTPUTS // span) + part, parts, mask=live)
        at = out + places * OUTPUTS + columns[None, :]
        if ADD:
            sums += tl.load(at, mask=live)
        tl.store(at, sums.to(out.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["first", "max_count", "score_column"])
def aggregate(
    rows: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    degrees: tl.tensor,
    places: tl.tensor,
    senders: tl.tensor,
    target_count: tl.tensor,
    first: tl.tensor,
    max_count: tl.tensor,
    vectors: tl.tensor,
    target_scores: tl.tensor,
    score_column: tl.tensor,
    attention_slope: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SCORE_COLUMNS: tl.constexpr,
    INPUT_LANES: tl.constexpr,
    HEAD_LANES: tl.constexpr,
) -> None:
    """Sets `out[i, head]` to the attention-weighted sum of target `first + i`'s source rows.

    Each row is read once: it is gathered, scored, normalised and added in one pass.
    """
    heads, columns = tl.arange(0, HEAD_LANES)[:, None], tl.arange(0, INPUT_LANES)[None, :]
    cells, inside = heads * INPUTS + columns, (heads < HEADS) & (columns < INPUTS)
    folded = tl.load(vectors + cells, mask=inside, other=0.0)
    count = tl.minimum(tl.load(target_count) - first, max_count)
    for item in range(tl.program_id(0), count, tl.num_programs(0)):
        target = (first + item).to(tl.int64)
        own = target_scores + target * SCORE_COLUMNS + score_column + heads
        own = tl.load(own, mask=heads < HEADS, other=0.0)
        largest = tl.full((HEAD_LANES, 1), _LOWEST, tl.float32)
        total = tl.zeros((HEAD_LANES, 1), tl.float32)
        sums = tl.zeros((HEAD_LANES, INPUT_LANES), tl.float32)
        for edge in range(tl.load(degrees + target)):
            row = _row_of(tl.load(senders + tl.load(places + target * WIDTH + edge)), ids)
            x = tl.load(rows + row * INPUTS + columns + 0 * heads, mask=columns < INPUTS, other=0)
            x = _decode(x).to(tl.float32)
            if scales is not None:
                x *= tl.load(scales + row)
            score = _activate(tl.sum(folded * x, 1, keep_dims=True) + own, attention_slope)
            peak = tl.maximum(largest, score)
            weight, decay, largest = tl.exp(score - peak), tl.exp(largest - peak), peak
            sums, total = sums * decay + weight * x, total * decay + weight
        sums *= 1 / tl.maximum(total, 1.0)
        at = out + (target - first) * (HEADS * INPUTS) + cells
        tl.store(at, sums.to(out.dtype.element_ty), mask=inside)


@triton.jit
def attend(
    degrees: tl.tuple,
    places: tl.tuple,
    projected: tl.tuple,
    source_scores: tl.tuple,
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
) -> None:
    """Writes a node type's outputs once, with every relation, the bias and the activation.

    The tuples hold the relations that were projected first, and `partial` the sum of the others.
    The unit of work is a pair of a target and a head.
    """
    count = tl.load(target_count) * HEADS
    columns = tl.arange(0, HEAD_WIDTH)[None, :]
    for first in range(tl.program_id(0) * PAIRS, count, tl.num_programs(0) * PAIRS):
        pairs = first + tl.arange(0, PAIRS)[:, None]
        live = pairs < count
        targets, heads = (pairs // HEADS).to(tl.int64), pairs % HEADS
        cells = pairs.to(tl.int64) * HEAD_WIDTH + columns
        result = tl.load(bias + heads * HEAD_WIDTH + columns)
        if partial is not None:
            result += tl.load(partial + cells, mask=live, other=0.0)
        for relation in tl.static_range(len(degrees)):
            degree = tl.load(degrees[relation] + targets, mask=live, other=0)
            own = target_scores + targets * SCORE_COLUMNS + relation * HEADS + heads
            own = tl.load(own, mask=live, other=0.0)
            largest = tl.full((PAIRS, 1), _LOWEST, tl.float32)
            total = tl.zeros((PAIRS, 1), tl.float32)
            sums = tl.zeros((PAIRS, HEAD_WIDTH), tl.float32)
            for start in range(0, tl.max(degree), GROUPS[relation]):
                # Issuing all of a group's loads before using any hides their latency.
                rows, scores, peak = (), (), largest
                for edge in tl.static_range(tl.constexpr(GROUPS[relation])):
                    real = start + edge < degree
                    at = places[relation] + targets * WIDTH + start + edge
                    source = tl.load(at, mask=real, other=0).to(tl.int64) * HEADS + heads
                    at = projected[relation] + source * HEAD_WIDTH + columns
                    rows += (tl.load(at, mask=real, other=0.0),)  # type: ignore[assignment]
                    score = own
                    for part in tl.static_range(SCORE_PARTS):
                        at = source_scores[relation] + source * SCORE_PARTS + part
                        score += tl.load(at, mask=real, other=_LOWEST / SCORE_PARTS)
                    scores += (_activate(score, attention_slope),)  # type: ignore[assignment]
                    peak = tl.maximum(peak, scores[edge])
                decay, largest = tl.exp(largest - peak), peak
                sums, total = sums * decay, total * decay
                for edge in tl.static_range(tl.constexpr(GROUPS[relation])):
                    weight = tl.exp(scores[edge] - peak)
                    sums, total = sums + weight * rows[edge].to(tl.float32), total + weight
            result += sums * (1 / tl.maximum(total, 1.0))
        result = tl.where(result < 0, slope * result, result)
        tl.store(out + cells, result.to(out.dtype.element_ty), mask=live)
