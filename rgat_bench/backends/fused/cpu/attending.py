"""Turns the listed edges of a tile's targets into attention weights, four heads at a time.

`bound` is a `records.BoundTerm`, and `scratch` is the thread's `memory.Scratch`.
"""

from typing import Any, NamedTuple

import numpy as np

from rgat_bench.backends.fused.cpu.edge_data import add_to_scores, add_to_sums, locate_features
from rgat_bench.backends.fused.cpu.instruction_sets import MIN_HEAD_BYTES
from rgat_bench.backends.fused.cpu.kernels.attention import (
    HEAD_GROUP,
    HEAD_GROUP_BYTES,
    match,
    score,
    softmax,
)
from rgat_bench.backends.fused.cpu.kernels.compiling import arguments_of, invoke
from rgat_bench.backends.fused.cpu.pointers import at, compiled

_Match, _Score, _Softmax = map(arguments_of, (match, score, softmax))


class _Scores(NamedTuple):
    """Has the size of four heads' scores, so that they are copied together."""

    first_pair: int
    second_pair: int


@compiled
def score_targets(bound: Any, scratch: Any, count: int, head: int) -> None:
    scored = 0
    for place in range(count):
        scored += scratch.first_edges[place + 1] - scratch.first_edges[place] > 1
    term = bound.term
    out = scratch.target_scores
    _score(term.target_scorer, head, bound.target, scratch.target_rows, np.int64(0), scored, out)
    for entry in range(HEAD_GROUP * scored if term.score_shifts else 0):
        out[entry] += term.score_shifts[head + entry % HEAD_GROUP]


@compiled
def attend(bound: Any, scratch: Any, place: int, head: int, scored: int) -> int:
    """Writes one target's attention weights, for four heads. Returns 1 if it used its score."""
    term = bound.term
    first = scratch.first_edges[place]
    degree = scratch.first_edges[place + 1] - first
    weights = weights_from(scratch, first)
    if degree == 1:
        for entry in range(HEAD_GROUP):
            weights[entry] = 1
        return 0
    if not bound.source_scores:
        _score(term.source_scorer, head, bound.source, scratch.source_rows, first, degree, weights)
    if term.edges.features:
        locate_features(bound, scratch, first, degree)
        add_to_scores(bound, scratch, degree, head, weights)
    target_scores = scratch.target_scores + HEAD_GROUP_BYTES * scored
    arguments = _Softmax(scores=weights, count=degree, target=target_scores, slope=term.slope)
    invoke(term.softmax, arguments)
    return 1


@compiled
def match_edges(bound: Any, scratch: Any, place: int, head: int) -> None:
    """Writes one target's attention weights, from the keys of its sources and its own query."""
    term = bound.term
    first = scratch.first_edges[place]
    degree = scratch.first_edges[place + 1] - first
    weights = weights_from(scratch, first)
    product = term.product
    data = term.edges
    sums = scratch.sum_rows[place]
    if data.features:
        locate_features(bound, scratch, first, degree)
    arguments = _Match(
        rows=scratch.source_rows.addresses + 8 * first,
        scales=scratch.source_rows.scales + 4 * first,
        count=degree,
        query=scratch.target_rows.addresses[place],
        query_scale=scratch.target_rows.scales + 4 * place,
        first_head=head,
        heads=product.heads,
        head_width=term.matcher.key_width,
        row_width=bound.source.width,
        vectors=term.matcher.vectors,
        slope=term.matcher.slope,
        features=scratch.edge_rows,
        feature_width=data.feature_width,
        projection=data.projection,
        out=weights,
    )
    invoke(term.matcher.kernel, arguments)
    peaks = scratch.target_scores
    for entry in range(HEAD_GROUP if term.matcher.shares_softmax else 0):
        peaks[entry] = _largest(weights, entry, degree)
    invoke(
        term.softmax,
        _Softmax(scores=weights, count=degree, target=term.score_shifts, slope=term.slope),
    )
    for own in range(
        head, min(head + HEAD_GROUP, product.heads) if term.matcher.shares_softmax else 0
    ):
        log_total = peaks[own - head] - np.log(_largest(weights, own - head, degree))
        share = _make_room(scratch, sums, own, product.head_width, log_total)
        for edge in range(degree):
            weights[HEAD_GROUP * edge + own - head] *= share
    if data.joins_messages:
        add_to_sums(bound, scratch, degree, head, weights, sums)


@compiled
def _largest(values: Any, entry: int, count: int) -> Any:
    largest = values[entry]
    for edge in range(count):
        largest = max(largest, values[HEAD_GROUP * edge + entry])
    return largest


@compiled
def _make_room(scratch: Any, sums: int, head: int, head_width: int, log_total: Any) -> Any:
    """Scales down what earlier terms have given a head, and returns this term's share of it."""
    place = (sums - scratch.sums) // MIN_HEAD_BYTES + head
    earlier = scratch.log_totals[place]
    scratch.log_totals[place] = joint = np.logaddexp(earlier, log_total)
    kept = np.exp(earlier - joint)
    out = at(np.float32, sums + 4 * head * head_width)
    for column in range(head_width):
        out[column] *= kept
    return np.exp(log_total - joint)


@compiled
def weights_from(scratch: Any, edge: int) -> Any:
    return at(np.float32, scratch.weights + HEAD_GROUP_BYTES * edge)


@compiled
def fetch_scores(bound: Any, scratch: Any, edges: int, head: int) -> None:
    """Reads the whole tile's kept scores in one short loop, which overlaps its cache misses."""
    nodes = scratch.source_rows.nodes
    places = bound.sender_places
    out = at(_Scores, scratch.weights)
    kept = at(_Scores, _kept_scores(bound, np.int64(0), head))
    groups = (bound.term.product.heads + HEAD_GROUP - 1) // HEAD_GROUP
    for edge in range(edges):
        out[edge] = kept[groups * (places[nodes[edge]] if places else nodes[edge])]


@compiled
def keep_scores(bound: Any, scratch: Any, count: int) -> None:
    """Scores the listed senders, for the term that will add them up."""
    for head in range(0, bound.term.product.heads, HEAD_GROUP):
        scorer = bound.term.source_scorer
        out = scratch.weights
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
