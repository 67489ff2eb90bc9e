"""Gathers, aggregates and projects one tile of a term's targets, in compiled code.

`bound` is a `records.BoundTerm`, and `scratch` is the thread's `memory.Scratch`. Rows are read in
place, in the feature store or the layer below, so the gathered input matrix never exists.
"""

from typing import Any

from numba import njit

from rgat_bench.backends.fused.cpu.instruction_sets import CHUNK
from rgat_bench.backends.fused.cpu.kernels.attention import (
    HEAD_GROUP,
    HEAD_GROUP_BYTES,
    score,
    softmax,
)
from rgat_bench.backends.fused.cpu.kernels.compiling import arguments_of, invoke
from rgat_bench.backends.fused.cpu.kernels.products import multiply
from rgat_bench.backends.fused.cpu.kernels.sums import add_projected, mix
from rgat_bench.backends.fused.cpu.native import bytes_at, floats_at, int32s_at, int64s_at, start_of
from rgat_bench.network.description import Aggregator

_OWN, _SUM, _MEAN, _ATTENTION, _NORMALISED = range(5)
AGGREGATORS = {
    Aggregator.OWN: _OWN,
    Aggregator.SUM: _SUM,
    Aggregator.MEAN: _MEAN,
    Aggregator.ATTENTION: _ATTENTION,
    Aggregator.NORMALISED: _NORMALISED,
}
"""Gives the number by which this code knows each aggregator that it computes."""

_Mix, _AddProjected, _Multiply = map(arguments_of, (mix, add_projected, multiply))
_Score, _Softmax = map(arguments_of, (score, softmax))

# Nothing here allocates, and counting references to arrays would cost more than some kernels do.
compiled = njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


@compiled
def collect(bound: Any, scratch: Any, target: int, end: int) -> tuple[int, int]:
    """Lists the next targets that have edges, and their rows, until the tile is full.

    Returns the next target to collect, and the number listed.
    """
    offsets, sources = int64s_at(bound.offsets), int32s_at(bound.sources)
    is_own, count, edges, scored = bound.term.aggregator == _OWN, 0, 0, 0
    while target < end and count < bound.term.product.tile_rows:
        degree = 1 if is_own else offsets[target + 1] - offsets[target]
        if edges + degree > len(scratch.weights):
            break
        if degree > 1 and bound.term.aggregator == _ATTENTION:  # one edge needs no score
            scratch.target_rows.addresses[scored] = target
            scored += 1
        for edge in range(degree):
            source = target if is_own else sources[offsets[target] + edge]
            scratch.source_rows.addresses[edges + edge] = source
        scratch.targets[count], scratch.first_edges[count] = target, edges
        target, count, edges = target + 1, count + (degree > 0), edges + degree
    scratch.first_edges[count] = edges
    _locate(bound.target, scratch.target_rows, scored)
    _locate(bound.source, scratch.source_rows, edges)
    return target, count


@compiled
def _locate(rows: Any, listed: Any, count: int) -> None:
    """Turns listed nodes into their rows' addresses. A short loop overlaps its cache misses."""
    for place in range(count):
        node = listed.addresses[place]
        row = int64s_at(rows.ids)[node] if rows.ids else node
        listed.addresses[place] = rows.address + row * rows.row_bytes
        listed.scales[place] = floats_at(rows.scales)[row] if rows.scales else 1
    if rows.width >= CHUNK:
        return
    for place in range(count):
        stored = bytes_at(listed.addresses[place])
        for byte in range(listed.padded.shape[1]):
            listed.padded[place, byte] = stored[byte] if byte < rows.row_bytes else 0
        listed.addresses[place] = start_of(listed.padded) + place * listed.padded.shape[1]


@compiled
def aggregate(bound: Any, scratch: Any, count: int, sums: int, sum_stride: int) -> None:
    """Fills the tile or, if the rows are projected already, adds them straight to the sums.

    Target t's row of sums is at `sums + t * sum_stride`.
    """
    term, product = bound.term, bound.term.product
    is_attention = term.aggregator == _ATTENTION
    for place in range(product.tile_rows):
        out = sums + scratch.targets[place] * sum_stride
        scratch.sum_rows[place] = out if place < count else start_of(scratch.discarded)
    for head in range(0, product.heads if is_attention or bound.is_projected else 1, HEAD_GROUP):
        scored = 0
        if is_attention:
            _score_targets(bound, scratch, count, head)
        for place in range(count):
            degree = scratch.first_edges[place + 1] - scratch.first_edges[place]
            if is_attention and degree > 1:
                _attend(bound, scratch, place, head, scored)
                scored += 1
            elif term.aggregator == _NORMALISED:
                _normalise(bound, scratch, scratch.targets[place], degree)
            else:  # a sum, a mean, the node's own row, or attention over one edge
                for entry in range(HEAD_GROUP * degree):
                    weight = 1 / degree if term.aggregator == _MEAN else 1
                    floats_at(start_of(scratch.weights))[entry] = weight
            if bound.is_projected:
                _add_projected(bound, scratch, place, head)
            else:
                _mix(bound, scratch, place, head)
    if bound.source_scores and not bound.is_projected:
        _keep_scores(bound, scratch, count)


@compiled
def _mix(bound: Any, scratch: Any, place: int, head: int) -> None:
    """Writes one target's weighted sums into the tile."""
    term, product, first = bound.term, bound.term.product, scratch.first_edges[place]
    row = head * product.tile_rows + place
    arguments = _Mix(
        rows=start_of(scratch.source_rows.addresses) + 8 * first,
        scales=start_of(scratch.source_rows.scales) + 4 * first,
        weights=start_of(scratch.weights),
        count=scratch.first_edges[place + 1] - first,
        width=max(bound.source.width, CHUNK),
        tile_row=start_of(scratch.tile) + row * product.tile_stride,
        tile_scale=start_of(scratch.tile_scales) + 4 * row,
        tile_stride=product.tile_stride,
        plane_rows=product.tile_rows,
        scratch=start_of(scratch.unscaled),
    )
    invoke(term.mix_group if term.aggregator == _ATTENTION else term.mix_one, arguments)


@compiled
def _add_projected(bound: Any, scratch: Any, place: int, head: int) -> None:
    product, first = bound.term.product, scratch.first_edges[place]
    arguments = _AddProjected(
        rows=start_of(scratch.source_rows.addresses) + 8 * first,
        scales=start_of(scratch.source_rows.scales) + 4 * first,
        weights=start_of(scratch.weights),
        count=scratch.first_edges[place + 1] - first,
        first_head=head,
        heads=min(HEAD_GROUP, product.heads - head),
        head_width=product.head_width,
        out=scratch.sum_rows[place],
    )
    invoke(bound.term.add_projected, arguments)


@compiled
def add_shifts(
    bound: Any, scratch: Any, count: int, sums: int, sum_stride: int, width: int
) -> None:
    """Adds, in fp32, what the centres of balanced rows give the listed targets."""
    shifts = floats_at(bound.term.shifts)
    for place in range(count):
        target = scratch.targets[place]
        degree = scratch.first_edges[place + 1] - scratch.first_edges[place]
        total = float(degree) if bound.term.aggregator == _SUM else 1.0
        if bound.edge_weights:
            weights, total = (
                floats_at(bound.edge_weights + 4 * int64s_at(bound.offsets)[target]),
                0.0,
            )
            for edge in range(degree):
                total += weights[edge]
        out = floats_at(sums + target * sum_stride)
        for column in range(width):
            out[column] += total * shifts[column]


@compiled
def _normalise(bound: Any, scratch: Any, target: int, degree: int) -> None:
    """Writes one target's weights under `Aggregator.NORMALISED`."""
    weights = floats_at(bound.edge_weights + 4 * int64s_at(bound.offsets)[target])
    for edge in range(degree):
        for head in range(HEAD_GROUP):
            scratch.weights[edge, head] = weights[edge]


@compiled
def _score_targets(bound: Any, scratch: Any, count: int, head: int) -> None:
    scored = 0
    for place in range(count):
        scored += scratch.first_edges[place + 1] - scratch.first_edges[place] > 1
    scorer, out = bound.term.target_scorer, start_of(scratch.target_scores)
    _score(scorer, head, bound.target, scratch.target_rows, 0, scored, out)
    if bound.term.score_shifts:
        for entry in range(HEAD_GROUP * scored):
            floats_at(out)[entry] += floats_at(bound.term.score_shifts)[head + entry % HEAD_GROUP]


@compiled
def _attend(bound: Any, scratch: Any, place: int, head: int, scored: int) -> None:
    """Writes one target's attention weights, for four heads."""
    term, first, weights = bound.term, scratch.first_edges[place], start_of(scratch.weights)
    degree = scratch.first_edges[place + 1] - first
    if bound.is_projected:
        sources = int32s_at(bound.sources + 4 * int64s_at(bound.offsets)[scratch.targets[place]])
        for edge in range(degree):
            kept = _kept_scores(bound, int64s_at(bound.source.ids)[sources[edge]], head)
            for entry in range(HEAD_GROUP):
                scratch.weights[edge, entry] = kept[entry]
    else:
        _score(term.source_scorer, head, bound.source, scratch.source_rows, first, degree, weights)
    target_scores = start_of(scratch.target_scores) + HEAD_GROUP_BYTES * scored
    arguments = _Softmax(scores=weights, count=degree, target=target_scores, slope=term.slope)
    invoke(term.softmax, arguments)


@compiled
def _keep_scores(bound: Any, scratch: Any, count: int) -> None:
    """Scores the rows that are being projected, for the term that will add them up."""
    for head in range(0, bound.term.product.heads, HEAD_GROUP):
        scorer, out = bound.term.source_scorer, start_of(scratch.weights)
        _score(scorer, head, bound.source, scratch.source_rows, 0, count, out)
        for place in range(count):
            kept = _kept_scores(bound, scratch.targets[place], head)
            for entry in range(HEAD_GROUP):
                kept[entry] = scratch.weights[place, entry]


@compiled
def _kept_scores(bound: Any, row: int, head: int) -> Any:
    padded_heads = (bound.term.product.heads + HEAD_GROUP - 1) & -HEAD_GROUP
    return floats_at(bound.source_scores + 4 * (row * padded_heads + head))


@compiled
def _score(
    scorer: Any, head: int, rows: Any, listed: Any, first: int, count: int, out: int
) -> None:
    arguments = _Score(
        rows=start_of(listed.addresses) + 8 * first,
        scales=start_of(listed.scales) + 4 * first,
        count=count,
        width=max(rows.width, CHUNK),
        vectors=scorer.vectors + head // HEAD_GROUP * scorer.group_bytes,
        out=out,
    )
    invoke(scorer.kernel, arguments)


@compiled
def project(bound: Any, scratch: Any, count: int) -> None:
    """Adds the tile's products to the sums."""
    product = bound.term.product
    arguments = _Multiply(
        tile=start_of(scratch.tile),
        tile_scales=start_of(scratch.tile_scales),
        plane_rows=product.tile_rows if bound.term.aggregator == _ATTENTION else 0,
        count=count,
        panels=product.panels,
        heads=product.heads,
        head_width=product.head_width,
        sums=start_of(scratch.sum_rows),
    )
    invoke(product.kernel, arguments)
