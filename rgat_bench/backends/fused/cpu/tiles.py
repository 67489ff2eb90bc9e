"""Gathers, aggregates and projects one tile of a step's targets, in compiled code.

`step` is a `records.Step`, and `scratch` is the thread's `memory.Scratch`. Rows are read in place,
from the feature store or the layer below, so the gathered input matrix never exists.
"""

from typing import Any

from numba import njit

from rgat_bench.backends.fused.cpu.engines import CHUNK
from rgat_bench.backends.fused.cpu.kernels.attention import QUAD, QUAD_BYTES
from rgat_bench.backends.fused.cpu.kernels.compiling import invoke
from rgat_bench.backends.fused.cpu.native import (
    bytes_at,
    floats_at,
    int32s_at,
    int64s_at,
    start_of,
)
from rgat_bench.models.layers import Aggregator

_OWN, _SUM, _MEAN, _ATTENTION = (
    int(Aggregator[name]) for name in ("OWN", "SUM", "MEAN", "ATTENTION")
)

# Nothing here allocates, and counting references to arrays would cost more than some kernels do.
compiled = njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


@compiled
def collect(step: Any, scratch: Any, target: int, end: int) -> tuple[int, int]:
    """Lists the next targets that have edges, and their rows, until the tile is full.

    Returns the next target to collect, and the number listed.
    """
    offsets, sources = int64s_at(step.offsets), int32s_at(step.sources)
    is_own, count, edges, scored = step.term.aggregator == _OWN, 0, 0, 0
    while target < end and count < step.term.product.tile_rows:
        degree = 1 if is_own else offsets[target + 1] - offsets[target]
        if edges + degree > len(scratch.weights):
            break
        if degree > 1 and step.term.aggregator == _ATTENTION:  # one edge needs no score
            scratch.target_rows.addresses[scored] = target
            scored += 1
        for edge in range(degree):
            source = target if is_own else sources[offsets[target] + edge]
            scratch.source_rows.addresses[edges + edge] = source
        scratch.targets[count], scratch.first_edges[count] = target, edges
        target, count, edges = target + 1, count + (degree > 0), edges + degree
    scratch.first_edges[count] = edges
    _locate(step.target, scratch.target_rows, scored)
    _locate(step.source, scratch.source_rows, edges)
    return target, count


@compiled
def _locate(rows: Any, listed: Any, count: int) -> None:
    """Turns listed nodes into their rows' addresses. A short loop overlaps its cache misses."""
    for place in range(count):
        node = listed.addresses[place]
        row = int64s_at(rows.ids)[node] if rows.ids else node
        listed.addresses[place] = rows.address + row * rows.row_bytes
        listed.scales[place] = floats_at(rows.scales)[row] if rows.scales else 1
    for place in range(count if rows.width < CHUNK else 0):
        stored = bytes_at(listed.addresses[place])
        for byte in range(listed.padded.shape[1]):
            listed.padded[place, byte] = stored[byte] if byte < rows.row_bytes else 0
        listed.addresses[place] = start_of(listed.padded) + place * listed.padded.shape[1]


@compiled
def aggregate(step: Any, scratch: Any, count: int, sums: int, sum_stride: int) -> None:
    """Fills the tile or, if the rows are projected already, adds them straight to the sums.

    Target t's row of sums is at `sums + t * sum_stride`.
    """
    term, product, rows = step.term, step.term.product, scratch.source_rows
    is_attention, width = term.aggregator == _ATTENTION, max(step.source.width, CHUNK)
    for place in range(product.tile_rows):
        out = sums + scratch.targets[place] * sum_stride
        scratch.sum_rows[place] = out if place < count else start_of(scratch.discarded)
    for head in range(0, product.heads if is_attention or step.is_projected else 1, QUAD):
        scored = 0
        if is_attention:
            _score_targets(step, scratch, count, head)
        for place in range(count):
            first = scratch.first_edges[place]
            degree = scratch.first_edges[place + 1] - first
            if is_attention and degree > 1:
                _attend(step, scratch, place, head, scored)
                scored += 1
            elif step.edge_weights:
                _normalise(step, scratch, scratch.targets[place], degree)
            else:
                for entry in range(QUAD * degree):
                    weight = 1 / degree if term.aggregator == _MEAN else 1
                    floats_at(start_of(scratch.weights))[entry] = weight
            edges = (
                start_of(rows.addresses) + 8 * first,
                start_of(rows.scales) + 4 * first,
                start_of(scratch.weights),
                degree,
            )
            if step.is_projected:
                heads = head, min(QUAD, product.heads - head), product.head_width
                invoke(term.add_projected, (*edges, *heads, scratch.sum_rows[place]))
                continue
            row = head * product.tile_rows + place
            tile = (
                start_of(scratch.tile) + row * product.tile_stride,
                start_of(scratch.tile_scales) + 4 * row,
                product.tile_stride,
                product.tile_rows,
            )
            mix = term.mix_quad if is_attention else term.mix_one
            invoke(mix, (*edges, width, *tile, start_of(scratch.unscaled)))
    if step.source_scores and not step.is_projected:
        _keep_scores(step, scratch, count)


@compiled
def add_shifts(step: Any, scratch: Any, count: int, sums: int, sum_stride: int, width: int) -> None:
    """Adds, in fp32, what the centres of balanced rows give the listed targets."""
    shifts = floats_at(step.term.shifts)
    for place in range(count):
        target = scratch.targets[place]
        degree = scratch.first_edges[place + 1] - scratch.first_edges[place]
        total = float(degree) if step.term.aggregator == _SUM else 1.0
        if step.edge_weights:
            weights, total = floats_at(step.edge_weights + 4 * int64s_at(step.offsets)[target]), 0.0
            for edge in range(degree):
                total += weights[edge]
        out = floats_at(sums + target * sum_stride)
        for column in range(width):
            out[column] += total * shifts[column]


@compiled
def _normalise(step: Any, scratch: Any, target: int, degree: int) -> None:
    """Writes one target's weights under `Aggregator.NORMALISED`."""
    weights = floats_at(step.edge_weights + 4 * int64s_at(step.offsets)[target])
    for edge in range(degree):
        for head in range(QUAD):
            scratch.weights[edge, head] = weights[edge]


@compiled
def _score_targets(step: Any, scratch: Any, count: int, head: int) -> None:
    scored = 0
    for place in range(count):
        scored += scratch.first_edges[place + 1] - scratch.first_edges[place] > 1
    scorer, out = step.term.target_scorer, start_of(scratch.target_scores)
    _score(scorer, head, step.target, scratch.target_rows, 0, scored, out)
    if step.term.score_shifts:
        for entry in range(QUAD * scored):
            floats_at(out)[entry] += floats_at(step.term.score_shifts)[head + entry % QUAD]


@compiled
def _attend(step: Any, scratch: Any, place: int, head: int, scored: int) -> None:
    """Writes one target's attention weights, for four heads."""
    term, first, weights = step.term, scratch.first_edges[place], start_of(scratch.weights)
    degree = scratch.first_edges[place + 1] - first
    if step.is_projected:
        sources = int32s_at(step.sources + 4 * int64s_at(step.offsets)[scratch.targets[place]])
        for edge in range(degree):
            kept = _kept_scores(step, int64s_at(step.source.ids)[sources[edge]], head)
            for entry in range(QUAD):
                scratch.weights[edge, entry] = kept[entry]
    else:
        _score(term.source_scorer, head, step.source, scratch.source_rows, first, degree, weights)
    target_scores = start_of(scratch.target_scores) + QUAD_BYTES * scored
    invoke(term.softmax, (weights, degree, target_scores, term.slope))


@compiled
def _keep_scores(step: Any, scratch: Any, count: int) -> None:
    """Scores the rows that are being projected, for the step that will add them up."""
    for head in range(0, step.term.product.heads, QUAD):
        scorer, out = step.term.source_scorer, start_of(scratch.weights)
        _score(scorer, head, step.source, scratch.source_rows, 0, count, out)
        for place in range(count):
            kept = _kept_scores(step, scratch.targets[place], head)
            for entry in range(QUAD):
                kept[entry] = scratch.weights[place, entry]


@compiled
def _kept_scores(step: Any, row: int, head: int) -> Any:
    padded_heads = (step.term.product.heads + QUAD - 1) & -QUAD
    return floats_at(step.source_scores + 4 * (row * padded_heads + head))


@compiled
def _score(
    scorer: Any, head: int, rows: Any, listed: Any, first: int, count: int, out: int
) -> None:
    lists = start_of(listed.addresses) + 8 * first, start_of(listed.scales) + 4 * first
    vectors = scorer.vectors + head // QUAD * scorer.quad_bytes
    invoke(scorer.kernel, (*lists, count, max(rows.width, CHUNK), vectors, out))


@compiled
def project(step: Any, scratch: Any, count: int) -> None:
    """Adds the tile's products to the sums."""
    product = step.term.product
    plane_rows = product.tile_rows if step.term.aggregator == _ATTENTION else 0
    tile = start_of(scratch.tile), start_of(scratch.tile_scales), plane_rows
    weights = product.panels, product.heads, product.head_width
    invoke(product.kernel, (*tile, count, *weights, start_of(scratch.sum_rows)))
