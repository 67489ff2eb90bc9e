"""Multiplies rows by a layer's weights, on the tensor cores."""

import triton
import triton.language as tl

from rgat_bench.backends.fused.cuda.kernels.rows import (
    START_UNIT,
    convert,
    decode,
    quantise,
    row_of,
    start_of,
)


@triton.jit(do_not_specialize=["first", "max_count"])
def project(
    rows: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    starts: tl.tensor,
    nodes: tl.tensor,
    node_count: tl.tensor,
    first: tl.tensor,
    max_count: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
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
    sum_type: tl.constexpr = tl.int32 if weights.dtype.element_ty == tl.int8 else tl.float32
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS) * across, tl.num_programs(0)):
        items = tile // across * ROWS + tl.arange(0, ROWS)
        left = tile % across * COLUMNS
        columns = left + tl.arange(0, COLUMNS)
        chosen = tl.minimum(items, count - 1)
        if nodes is not None:
            chosen = tl.load(nodes + chosen)
        if BY_HEAD:
            chosen = chosen * (OUTPUTS // HEAD_WIDTH) + left // HEAD_WIDTH
        row = row_of(chosen, ids)
        inputs = rows + start_of(row[:, None], starts, INPUTS) + tl.arange(0, DEPTH)[None, :]
        panel = weights + columns[None, :] * INPUTS + tl.arange(0, DEPTH)[:, None]
        sums = tl.zeros((ROWS, COLUMNS), sum_type)
        for depth in range(0, INPUTS, DEPTH):
            x = convert(tl.load(inputs + depth), weights.dtype.element_ty)
            # Three TF32 products carry fp32's precision; one would not.
            sums = tl.dot(x, tl.load(panel + depth), sums, "tf32x3", out_dtype=sum_type)
            if rows.dtype != weights.dtype:
                # Converted rows lie in registers, which Triton would fill again while Hopper's
                # tensor cores still read them. Any use of the sums makes it wait for the product.
                sums = tl.fma(sums, 1.0, -0.0)
        if weight_scales is not None:
            sums = sums.to(tl.float32) * tl.load(weight_scales + columns)[None, :]
        if scales is not None:
            sums *= tl.load(scales + row)[:, None]

        live = items[:, None] < count
        places = (first + items).to(tl.int64)[:, None]
        if attention is not None:
            # Before 3.6, Triton's `min` of two constants is no constant.
            span: tl.constexpr = HEAD_WIDTH if HEAD_WIDTH < COLUMNS else COLUMNS
            terms = sums * tl.load(attention + columns)[None, :]
            parts = tl.sum(tl.reshape(terms, (ROWS, COLUMNS // span, span)), 2)
            part = left // span + tl.arange(0, COLUMNS // span)[None, :]
            tl.store(scores + places * (OUTPUTS // span) + part, parts, mask=live)
        at = out + places * OUTPUTS + columns[None, :]
        if ADD:
            sums += tl.load(at, mask=live)
        tl.store(at, sums.to(out.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["first", "max_count"])
def aggregate_and_project(
    rows: tl.tensor,
    edge_starts: tl.tensor,
    edge_weights: tl.tensor,
    degrees: tl.tensor,
    target_count: tl.tensor,
    first: tl.tensor,
    max_count: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Sums the rows that `list_edges` listed, and projects the sums without writing them down.

    In return, each tile of output columns reads the source rows again.
    """
    count = tl.minimum(tl.load(target_count) - first, max_count)
    across: tl.constexpr = OUTPUTS // COLUMNS
    for tile in range(tl.program_id(0), tl.cdiv(count, ROWS) * across, tl.num_programs(0)):
        items = tile // across * ROWS + tl.arange(0, ROWS)[:, None]
        left = tile % across * COLUMNS
        columns = left + tl.arange(0, COLUMNS)[None, :]
        live = items < count
        degree = tl.load(degrees + first + items, mask=live, other=0)
        most_edges = tl.max(degree)
        head = left // (OUTPUTS // HEADS)
        inputs = rows + tl.arange(0, DEPTH)[None, :]
        panel = weights + columns * INPUTS + tl.arange(0, DEPTH)[:, None]
        products = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, INPUTS, DEPTH):
            sums = tl.zeros((ROWS, DEPTH), tl.float32)
            for edge in range(most_edges):
                real = edge < degree
                cells = items * WIDTH + edge
                start = tl.load(edge_starts + cells, mask=real, other=0) * START_UNIT
                weight = tl.load(edge_weights + cells * HEADS + head, mask=real, other=0.0)
                x = tl.load(inputs + start + depth, mask=real, other=0)
                sums += weight * decode(x).to(tl.float32)
            w = tl.load(panel + depth)
            if weight_scales is None:
                products = tl.dot(sums.to(w.dtype), w, products, input_precision="tf32x3")
            else:
                quantised, scales = quantise(sums, w.dtype)
                products += tl.dot(quantised, w).to(tl.float32) * scales
        if weight_scales is not None:
            products *= tl.load(weight_scales + columns)
        at = out + (first + items).to(tl.int64) * OUTPUTS + columns
        if ADD:
            products += tl.load(at, mask=live)
        tl.store(at, products, mask=live)
