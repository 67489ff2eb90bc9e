"""Gathers, aggregates and projects one tile of a term's targets, in compiled code.

`bound` is a `records.BoundTerm`, and `scratch` is the thread's `memory.Scratch`. Rows are read in
place, in the feature store or the layer below, so the gathered input matrix never exists.
"""

from typing import Any

import numpy as np

from rgat_bench.backends.fused.cpu.attending import (
    attend,
    fetch_scores,
    match_edges,
    score_targets,
    weights_from,
)
from rgat_bench.backends.fused.cpu.copying import copy_columns
from rgat_bench.backends.fused.cpu.edge_data import list_by_rules
from rgat_bench.backends.fused.cpu.kernels.attention import (
    HEAD_GROUP,
)
from rgat_bench.backends.fused.cpu.kernels.compiling import arguments_of, invoke
from rgat_bench.backends.fused.cpu.kernels.products import multiply
from rgat_bench.backends.fused.cpu.kernels.sums import add_projected, mix
from rgat_bench.backends.fused.cpu.memory import MAX_WANTED_ROWS
from rgat_bench.backends.fused.cpu.native import touch
from rgat_bench.backends.fused.cpu.pointers import at, compiled
from rgat_bench.network.description import Aggregator

OWN, _SUM, _MEAN, ATTENTION, NORMALISED, MAX, MATCHING = range(7)
AGGREGATORS = {
    Aggregator.OWN: OWN,
    Aggregator.SUM: _SUM,
    Aggregator.MEAN: _MEAN,
    Aggregator.ATTENTION: ATTENTION,
    Aggregator.NORMALISED: NORMALISED,
    Aggregator.MAX: MAX,
    Aggregator.MATCHING: MATCHING,
    # These differ from OWN only in which row they add, and in the kernel that adds it.
    **dict.fromkeys([Aggregator.LOOKUP, Aggregator.TIMES, Aggregator.AT_LEAST], OWN),
}
"""Gives the number by which this code knows each aggregator that it computes."""

_PAGE_BYTES = 4096
_Mix, _AddProjected, _Multiply = map(arguments_of, (mix, add_projected, multiply))


@compiled
def collect(bound: Any, scratch: Any, target: int, end: int) -> tuple[int, int]:
    """Lists the next targets that have edges, and their rows, until the tile is full.

    Returns the next target to collect, and the number listed.
    """
    offsets = bound.edges.offsets
    listed = scratch.source_rows.nodes
    count = 0
    edges = 0
    scored = 0
    has_rules = bound.term.edges.is_used and bound.aggregator != OWN
    while target < end and count < bound.term.product.tile_rows:
        node = bound.targets[target] if bound.targets else target
        if bound.aggregator == OWN:
            listed[edges] = node
            degree = 1
        elif edges + offsets[node + 1] - offsets[node] >= scratch.max_edges:
            break
        elif has_rules:
            degree = list_by_rules(bound, scratch, node, edges)
        else:
            degree = _list_sources(bound, node, at(np.int64, listed + 8 * edges))
        is_scored = degree > 1 and bound.aggregator == ATTENTION  # one edge needs no score
        if is_scored or (degree and bound.aggregator == MATCHING):
            scratch.target_rows.nodes[scored] = node
            scored += 1
        scratch.targets[count] = target
        scratch.first_edges[count] = edges
        scratch.total_weights[count] = _weigh(bound, scratch, node, edges, degree, has_rules)
        target = target + 1
        count = count + (degree > 0)
        edges = edges + degree
    scratch.first_edges[count] = edges
    for place in range(scored):
        scratch.target_rows.scales[place] = 1
    _locate(bound.target, scratch.target_rows, scored)
    _locate(bound.source, scratch.source_rows, edges)
    if bound.term.lookup.length:
        _look_up(bound.term.lookup, scratch.source_rows, edges)
    scratch.wanted_count = 0
    if bound.source.is_large:
        _want_rows(bound, scratch, scored, edges)
    return target, count


@compiled
def _want_rows(bound: Any, scratch: Any, targets: int, sources: int) -> None:
    """Lists the rows for a product to fetch, and has the CPU look up all their pages now.

    It walks the page tables for several rows at once, whereas each would stall a product alone.
    """
    row_bytes = bound.source.row_bytes
    wanted = scratch.wanted_rows
    targets = targets if bound.target.row_bytes == row_bytes else 0
    scratch.wanted_count = count = min(targets + sources, MAX_WANTED_ROWS)
    for place in range(targets):
        wanted[place] = scratch.target_rows.addresses[place]
    for place in range(targets, count):
        wanted[place] = scratch.source_rows.addresses[place - targets]
    for place in range(count):
        touch(wanted[place])
        last_page = (wanted[place] + row_bytes - 1) & -_PAGE_BYTES
        touch(max(wanted[place], last_page))


@compiled
def _list_sources(bound: Any, node: int, listed: Any) -> int:
    """Returns the number of edges. A self-loop that is added comes last, and replaces any other."""
    first = bound.edges.offsets[node]
    ids = bound.ids
    degree = bound.edges.offsets[node + 1] - first
    sources = at(np.int32, bound.edges.sources + 4 * first)
    if not bound.term.self_loops:
        for edge in range(degree):
            listed[edge] = sources[edge]
        return degree
    count = 0
    own = ids[node] if ids else node
    for edge in range(degree):
        listed[count] = source = sources[edge]
        count += (ids[source] if ids else source) != own
    listed[count] = node
    return count + 1


@compiled
def _weigh(
    bound: Any, scratch: Any, node: int, first: int, degree: int, has_weights: bool
) -> float:
    """Puts the weights that all heads share in the rows' scales, and returns their sum.

    Edges that were listed by rules have their own weights there already.
    """
    term = bound.term
    scales = at(np.float32, scratch.source_rows.scales + 4 * first)
    factor = (
        term.scale[0] / np.float32(max(1, degree)) if bound.aggregator == _MEAN else term.scale[0]
    )
    for edge in range(degree):
        scales[edge] = factor * scales[edge] if has_weights else factor
    if bound.aggregator == NORMALISED:
        sources = at(np.int64, scratch.source_rows.nodes + 8 * first)
        roots = bound.inverse_roots
        factor = roots[node] * bound.corrections[node] if bound.corrections else roots[node]
        for edge in range(degree - term.self_loops):
            scales[edge] *= factor * roots[sources[edge]]
        if term.self_loops:
            scales[degree - 1] *= roots[node] * roots[node]
    if not term.shifts or bound.aggregator in (ATTENTION, MAX, MATCHING):
        return 1
    total = 0.0
    for edge in range(degree):
        total += scales[edge]
    return total


@compiled
def _look_up(lookup: Any, listed: Any, count: int) -> None:
    """Puts the rows of an embedding in place of those that have its categories."""
    for place in range(count):
        category = at(np.float32, listed.addresses[place])[lookup.column]
        is_known = 0 <= category < lookup.length
        listed.addresses[place] = (
            lookup.address + (int(category) if is_known else 0) * lookup.row_bytes
        )
        listed.scales[place] = 1 if is_known else np.nan


@compiled
def _locate(rows: Any, listed: Any, count: int) -> None:
    """Turns listed nodes into their rows' addresses. A short loop overlaps its cache misses."""
    nodes = listed.nodes
    addresses = listed.addresses
    scales = listed.scales
    first_row = rows.address
    row_bytes = rows.row_bytes
    ids = rows.ids
    row_scales = rows.scales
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
        address = rows.new.address
        scales = rows.new.scales
        row = row - rows.new.first
    return address + row * rows.row_bytes, scales[row] if scales else np.float32(1)


@compiled
def pad(bound: Any, out: Any, first: int, end: int) -> None:
    """Copies feature rows that are narrower than a chunk, since the kernels read whole chunks."""
    rows = bound.source
    row_bytes = bound.source.row_bytes
    padded_bytes = out.row_bytes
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
    product = bound.term.product
    is_attention = bound.aggregator == ATTENTION
    for place in range(count):
        scratch.sum_rows[place] = sums + scratch.targets[place] * sum_stride
    for place in range(count, product.tile_rows):
        scratch.sum_rows[place] = scratch.spare_row
    for head in range(
        0, product.heads if _has_heads(bound) or bound.is_projected else 1, HEAD_GROUP
    ):
        scored = 0
        if is_attention:
            score_targets(bound, scratch, count, head)
        if is_attention and bound.source_scores:
            fetch_scores(bound, scratch, scratch.first_edges[count], head)
        for place in range(count):
            if is_attention:
                scored += attend(bound, scratch, place, head, scored)
            elif bound.aggregator == MATCHING:
                match_edges(bound, scratch, place, head)
            if bound.is_projected:
                _add_projected(bound, scratch, place, head)
            else:
                _mix(bound, scratch, place, head)


@compiled
def _has_heads(bound: Any) -> bool:
    return bound.aggregator in (ATTENTION, MATCHING)


@compiled
def _mix(bound: Any, scratch: Any, place: int, head: int) -> None:
    """Writes one target's weighted sums into the tile."""
    term = bound.term
    product = bound.term.product
    first = scratch.first_edges[place]
    row = head * product.tile_rows + place
    arguments = _Mix(
        rows=scratch.source_rows.addresses + 8 * first,
        scales=scratch.source_rows.scales + 4 * first,
        weights=weights_from(scratch, first),
        count=scratch.first_edges[place + 1] - first,
        width=bound.source.width,
        tile_row=scratch.tile + row * product.tile_stride,
        tile_scale=scratch.tile_scales + 4 * row,
        tile_stride=product.tile_stride,
        plane_rows=product.tile_rows,
        scratch=scratch.unscaled,
    )
    invoke(term.mix_group if _has_heads(bound) else term.mix_one, arguments)


@compiled
def _add_projected(bound: Any, scratch: Any, place: int, head: int) -> None:
    product = bound.term.product
    first = scratch.first_edges[place]
    arguments = _AddProjected(
        rows=scratch.source_rows.addresses + 8 * first,
        scales=scratch.source_rows.scales + 4 * first,
        weights=weights_from(scratch, first),
        count=scratch.first_edges[place + 1] - first,
        first_head=head,
        heads=min(HEAD_GROUP, product.heads - head),
        head_width=product.head_width,
        row_offset=bound.term.matcher.value_bytes,
        out=scratch.sum_rows[place],
    )
    invoke(bound.term.add_projected, arguments)


@compiled
def add_shifts(bound: Any, scratch: Any, count: int, width: int) -> None:
    """Adds, in fp32, what the term's shifts give the listed targets."""
    shifts = bound.term.shifts
    for place in range(count):
        out = at(np.float32, scratch.sum_rows[place])
        total = scratch.total_weights[place]
        for column in range(width):
            out[column] += total * shifts[column]


@compiled
def project(bound: Any, scratch: Any, count: int, next_count: int, next_row_bytes: int) -> None:
    """Adds the tile's products to the sums, and fetches this many of the wanted rows."""
    product = bound.term.product
    if product.run_scales:
        copy_columns(product, scratch, count)
        return
    arguments = _Multiply(
        tile=scratch.tile,
        tile_scales=scratch.tile_scales,
        plane_rows=product.tile_rows if _has_heads(bound) else 0,
        count=count,
        panels=product.panels,
        heads=product.heads,
        head_width=product.head_width,
        used_width=product.used_width,
        sums=scratch.sum_rows,
        next_rows=scratch.wanted_rows,
        next_count=next_count,
        next_row_bytes=next_row_bytes,
    )
    invoke(product.kernel, arguments)
