"""Gathers, aggregates and projects one tile of a term's targets, in compiled code.

`bound` is a `records.BoundTerm`, and `scratch` is the thread's `memory.Scratch`. Rows are read in
place, in the feature store or the layer below, so the gathered input matrix never exists.
"""

from typing import Any, NamedTuple

import numpy as np

from rgat_bench.backends.fused.cpu.kernels.attention import (
    HEAD_GROUP,
    HEAD_GROUP_BYTES,
    score,
    softmax,
)
from rgat_bench.backends.fused.cpu.kernels.compiling import arguments_of, invoke
from rgat_bench.backends.fused.cpu.kernels.products import multiply
from rgat_bench.backends.fused.cpu.kernels.sums import add_projected, mix
from rgat_bench.backends.fused.cpu.pointers import at, compiled
from rgat_bench.network.description import Aggregator

OWN, _SUM, _MEAN, ATTENTION, NORMALISED = range(5)
AGGREGATORS = {
    Aggregator.OWN: OWN,
    Aggregator.SUM: _SUM,
    Aggregator.MEAN: _MEAN,
    Aggregator.ATTENTION: ATTENTION,
    Aggregator.NORMALISED: NORMALISED,
}
"""Gives the number by which this code knows each aggregator that it computes."""

_Mix, _AddProjected, _Multiply = map(arguments_of, (mix, add_projected, multiply))
_Score, _Softmax = map(arguments_of, (score, softmax))


class _Scores(NamedTuple):
    """Has the size of four heads' scores, so that they are copied together."""

    first_pair: int
    second_pair: int


@compiled
def collect(bound: Any, scratch: Any, target: int, end: int) -> tuple[int, int]:
    """Lists the next targets that have edges, and their rows, until the tile is full.

    Returns the next target to collect, and the number listed.
    """
    offsets, listed = bound.edges.offsets, scratch.source_rows.nodes
    count, edges, scored = 0, 0, 0
    while target < end and count < bound.term.product.tile_rows:
        node = bound.targets[target] if bound.targets else target
        if bound.aggregator == OWN:
            listed[edges], degree = node, 1
        elif edges + offsets[node + 1] - offsets[node] < scratch.max_edges:
            degree = _list_sources(bound, node, at(np.int64, listed + 8 * edges))
        else:
            break
        if degree > 1 and bound.aggregator == ATTENTION:  # one edge needs no score
            scratch.target_rows.nodes[scored] = node
            scored += 1
        scratch.targets[count], scratch.first_edges[count] = target, edges
        scratch.total_weights[count] = _weigh(bound, scratch, node, edges, degree)
        target, count, edges = target + 1, count + (degree > 0), edges + degree
    scratch.first_edges[count] = edges
    for place in range(scored):
        scratch.target_rows.scales[place] = 1
    _locate(bound.target, scratch.target_rows, scored)
    _locate(bound.source, scratch.source_rows, edges)
    return target, count


@compiled
def _list_sources(bound: Any, node: int, listed: Any) -> int:
    """Returns the number of edges. A self-loop that is added comes last, and replaces any other."""
    first, ids = bound.edges.offsets[node], bound.ids
    degree = bound.edges.offsets[node + 1] - first
    sources = at(np.int32, bound.edges.sources + 4 * first)
    if not bound.term.self_loops:
        for edge in range(degree):
            listed[edge] = sources[edge]
        return degree
    count, own = 0, ids[node] if ids else node
    for edge in range(degree):
        listed[count] = source = sources[edge]
        count += (ids[source] if ids else source) != own
    listed[count] = node
    return count + 1


@compiled
def _weigh(bound: Any, scratch: Any, node: int, first: int, degree: int) -> float:
    """Puts the weights that all heads share in the rows' scales, and returns their sum."""
    scales = at(np.float32, scratch.source_rows.scales + 4 * first)
    if bound.aggregator != NORMALISED:
        weight = 1 / max(1, degree) if bound.aggregator == _MEAN else 1
        for edge in range(degree):
            scales[edge] = weight
        return degree if bound.aggregator == _SUM else 1
    sources, roots = at(np.int64, scratch.source_rows.nodes + 8 * first), bound.inverse_roots
    factor = roots[node] * bound.corrections[node] if bound.corrections else roots[node]
    for edge in range(degree):
        scales[edge] = factor * roots[sources[edge]]
    if bound.term.self_loops:
        scales[degree - 1] = roots[node] * roots[node]
    total = 0.0
    for edge in range(degree if bound.term.shifts else 0):
        total += scales[edge]
    return total


@compiled
def _locate(rows: Any, listed: Any, count: int) -> None:
    """Turns listed nodes into their rows' addresses. A short loop overlaps its cache misses."""
    nodes, addresses, scales = listed.nodes, listed.addresses, listed.scales
    first_row, row_bytes, ids, row_scales = rows.address, rows.row_bytes, rows.ids, rows.scales
    for place in range(count):
        addresses[place] = ids[nodes[place]] if ids else nodes[place]
    if rows.new:
        for place in range(count):
            addresses[place], scale = _stored_or_new(rows, addresses[place])
            scales[place] *= scale
        return
    for place in range(count if row_scales else 0):
        scales[place] *= row_scales[addresses[place]]
    for place in range(count):
        addresses[place] = first_row + addresses[place] * row_bytes


@compiled
def _stored_or_new(rows: Any, row: int) -> tuple[int, Any]:
    """Returns a row's address and its scale."""
    address, scales = rows.address, rows.scales
    if rows.new and row >= rows.new.first:
        address, scales, row = rows.new.address, rows.new.scales, row - rows.new.first
    return address + row * rows.row_bytes, scales[row] if scales else np.float32(1)


@compiled
def pad(bound: Any, out: Any, first: int, end: int) -> None:
    """Copies feature rows that are narrower than a chunk, since the kernels read whole chunks."""
    rows, row_bytes, padded_bytes = bound.source, bound.source.row_bytes, out.row_bytes
    zeros = at(np.uint8, out.address + first * padded_bytes)
    for byte in range((end - first) * padded_bytes):
        zeros[byte] = 0
    for target in range(first, end):
        node = bound.targets[target] if bound.targets else target
        address, scale = _stored_or_new(rows, rows.ids[node] if rows.ids else node)
        given = at(np.uint8, address)
        copy = at(np.uint8, out.address + target * padded_bytes)
        for byte in range(row_bytes):
            copy[byte] = given[byte]
        if rows.scales:
            out.scales[target] = scale


@compiled
def aggregate(bound: Any, scratch: Any, count: int, sums: int, sum_stride: int) -> None:
    """Fills the tile or, if the rows are projected already, adds them straight to the sums.

    Target t's row of sums is at `sums + t * sum_stride`.
    """
    product, is_attention = bound.term.product, bound.aggregator == ATTENTION
    for place in range(count):
        scratch.sum_rows[place] = sums + scratch.targets[place] * sum_stride
    for place in range(count, product.tile_rows):
        scratch.sum_rows[place] = scratch.spare_row
    for head in range(0, product.heads if is_attention or bound.is_projected else 1, HEAD_GROUP):
        scored = 0
        if is_attention:
            _score_targets(bound, scratch, count, head)
        if is_attention and bound.source_scores:
            _fetch_scores(bound, scratch, scratch.first_edges[count], head)
        for place in range(count):
            if is_attention:
                scored += _attend(bound, scratch, place, head, scored)
            if bound.is_projected:
                _add_projected(bound, scratch, place, head)
            else:
                _mix(bound, scratch, place, head)


@compiled
def _mix(bound: Any, scratch: Any, place: int, head: int) -> None:
    """Writes one target's weighted sums into the tile."""
    term, product, first = bound.term, bound.term.product, scratch.first_edges[place]
    row = head * product.tile_rows + place
    arguments = _Mix(
        rows=scratch.source_rows.addresses + 8 * first,
        scales=scratch.source_rows.scales + 4 * first,
        weights=_weights_from(scratch, first),
        count=scratch.first_edges[place + 1] - first,
        width=bound.source.width,
        tile_row=scratch.tile + row * product.tile_stride,
        tile_scale=scratch.tile_scales + 4 * row,
        tile_stride=product.tile_stride,
        plane_rows=product.tile_rows,
        scratch=scratch.unscaled,
    )
    invoke(term.mix_group if bound.aggregator == ATTENTION else term.mix_one, arguments)


@compiled
def _add_projected(bound: Any, scratch: Any, place: int, head: int) -> None:
    product, first = bound.term.product, scratch.first_edges[place]
    arguments = _AddProjected(
        rows=scratch.source_rows.addresses + 8 * first,
        scales=scratch.source_rows.scales + 4 * first,
        weights=_weights_from(scratch, first),
        count=scratch.first_edges[place + 1] - first,
        first_head=head,
        heads=min(HEAD_GROUP, product.heads - head),
        head_width=product.head_width,
        out=scratch.sum_rows[place],
    )
    invoke(bound.term.add_projected, arguments)


@compiled
def add_shifts(bound: Any, scratch: Any, count: int, width: int) -> None:
    """Adds, in fp32, what the centres of balanced rows give the listed targets."""
    shifts = bound.term.shifts
    for place in range(count):
        out, total = at(np.float32, scratch.sum_rows[place]), scratch.total_weights[place]
        for column in range(width):
            out[column] += total * shifts[column]


@compiled
def _score_targets(bound: Any, scratch: Any, count: int, head: int) -> None:
    scored = 0
    for place in range(count):
        scored += scratch.first_edges[place + 1] - scratch.first_edges[place] > 1
    term, out = bound.term, scratch.target_scores
    _score(term.target_scorer, head, bound.target, scratch.target_rows, np.int64(0), scored, out)
    for entry in range(HEAD_GROUP * scored if term.score_shifts else 0):
        out[entry] += term.score_shifts[head + entry % HEAD_GROUP]


@compiled
def _attend(bound: Any, scratch: Any, place: int, head: int, scored: int) -> int:
    """Writes one target's attention weights, for four heads. Returns 1 if it used its score."""
    term, first = bound.term, scratch.first_edges[place]
    degree, weights = scratch.first_edges[place + 1] - first, _weights_from(scratch, first)
    if degree == 1:
        for entry in range(HEAD_GROUP):
            weights[entry] = 1
        return 0
    if not bound.source_scores:
        _score(term.source_scorer, head, bound.source, scratch.source_rows, first, degree, weights)
    target_scores = scratch.target_scores + HEAD_GROUP_BYTES * scored
    arguments = _Softmax(scores=weights, count=degree, target=target_scores, slope=term.slope)
    invoke(term.softmax, arguments)
    return 1


@compiled
def _weights_from(scratch: Any, edge: int) -> Any:
    return at(np.float32, scratch.weights + HEAD_GROUP_BYTES * edge)


@compiled
def _fetch_scores(bound: Any, scratch: Any, edges: int, head: int) -> None:
    """Reads the whole tile's kept scores in one short loop, which overlaps its cache misses."""
    nodes, places, out = (
        scratch.source_rows.nodes,
        bound.sender_places,
        at(_Scores, scratch.weights),
    )
    kept = at(_Scores, _kept_scores(bound, np.int64(0), head))
    groups = (bound.term.product.heads + HEAD_GROUP - 1) // HEAD_GROUP
    for edge in range(edges):
        out[edge] = kept[groups * (places[nodes[edge]] if places else nodes[edge])]


@compiled
def keep_scores(bound: Any, scratch: Any, count: int) -> None:
    """Scores the listed senders, for the term that will add them up."""
    for head in range(0, bound.term.product.heads, HEAD_GROUP):
        scorer, out = bound.term.source_scorer, scratch.weights
        _score(scorer, head, bound.source, scratch.source_rows, np.int64(0), count, out)
        for place in range(count):
            kept = _kept_scores(bound, scratch.targets[place], head)
            for entry in range(HEAD_GROUP):
                kept[entry] = out[HEAD_GROUP * place + entry]


@compiled
def _kept_scores(bound: Any, row: int, head: int) -> Any:
    padded_heads = (bound.term.product.heads + HEAD_GROUP - 1) & -HEAD_GROUP
    return at(np.float32, bound.source_scores + 4 * (row * padded_heads + head))


@compiled
def _score(
    scorer: Any, head: int, rows: Any, listed: Any, first: int, count: int, out: Any
) -> None:
    arguments = _Score(
        rows=listed.addresses + 8 * first,
        scales=listed.scales + 4 * first,
        count=count,
        width=rows.width,
        vectors=scorer.vectors + head // HEAD_GROUP * scorer.group_bytes,
        out=out,
    )
    invoke(scorer.kernel, arguments)


@compiled
def project(bound: Any, scratch: Any, count: int) -> None:
    """Adds the tile's products to the sums."""
    product = bound.term.product
    arguments = _Multiply(
        tile=scratch.tile,
        tile_scales=scratch.tile_scales,
        plane_rows=product.tile_rows if bound.aggregator == ATTENTION else 0,
        count=count,
        panels=product.panels,
        heads=product.heads,
        head_width=product.head_width,
        sums=scratch.sum_rows,
    )
    invoke(product.kernel, arguments)
