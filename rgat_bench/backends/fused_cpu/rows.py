"""Kernels that read raw rows, straight from the feature store or the layer below.

Node `n` is row `ids[n]` of `rows`, times its entry in `scales` unless that is empty. Score arrays
have a column for each head, padded to whole quads, and spare rows to make up a last group.
"""

from typing import NamedTuple

import numpy as np
from numba import njit, prange

from rgat_bench.backends.fused_cpu.groups import GROUP, dots, group_at, mix
from rgat_bench.backends.fused_cpu.simd import (
    LANES,
    QUAD,
    lane_max,
    larger_magnitude,
    load,
    prefetch,
    splat,
    store,
    times,
    vectors_of,
)
from rgat_bench.models.rgat import ATTENTION_SLOPE


class Rows(NamedTuple):
    rows: np.ndarray
    scales: np.ndarray
    ids: np.ndarray


@njit(inline="always")
def share(count: int, part: int, parts: int) -> range:
    return range(count * part // parts, count * (part + 1) // parts)


@njit(fastmath=True, cache=True)
def softmax(scores: np.ndarray, degree: int, target_scores: np.ndarray) -> None:
    """Turns the first `degree` rows of sources' scores into attention weights, in place."""
    for head in range(scores.shape[1]):
        largest = np.float32(-3e38)
        for edge in range(degree):
            score = scores[edge, head] + target_scores[head]
            scores[edge, head] = max(score, np.float32(ATTENTION_SLOPE) * score)
            largest = max(largest, scores[edge, head])
        total = np.float32(0)
        for edge in range(degree):
            scores[edge, head] = np.exp(scores[edge, head] - largest)
            total += scores[edge, head]
        for edge in range(degree):
            scores[edge, head] /= total


@njit(fastmath=True, cache=True)
def _apply_scales(scales: np.ndarray, ids: np.ndarray, nodes: np.ndarray, out: np.ndarray) -> None:
    if len(scales):
        for place, node in enumerate(nodes):
            for head in range(out.shape[1]):
                out[place, head] *= scales[ids[node]]


@njit(fastmath=True, cache=True)
def _encode(
    rows: np.ndarray, start: int, width: int, factor: float, tile: np.ndarray, place: int
) -> None:
    for column in range(0, width, LANES):
        x = times(load(rows, start + column), splat(factor))
        store(tile, place * tile.shape[1] + column, x)


@njit(inline="always")
def _int8_factor(largest: object) -> np.float32:
    return np.float32(127) / max(lane_max(largest), np.float32(1e-30))


@njit(parallel=True, fastmath=True, cache=True)
def score(
    rows: np.ndarray,
    scales: np.ndarray,
    ids: np.ndarray,
    nodes: np.ndarray,
    vectors: np.ndarray,
    scores: np.ndarray,
) -> None:
    """`scores[i]` = each vector . the row of `nodes[i]`."""
    last = len(nodes) - 1
    for number in prange(last // GROUP + 1):
        first = GROUP * np.int64(number)
        group = group_at(rows, ids, nodes, first, last)
        dots(rows, group, group_at(rows, ids, nodes, first + GROUP, last), vectors, scores, first)
        _apply_scales(scales, ids, nodes[first : first + GROUP], scores[first:])


@njit(parallel=True, fastmath=True, cache=True)
def gather(
    rows: np.ndarray,
    scales: np.ndarray,
    ids: np.ndarray,
    nodes: np.ndarray,
    tile: np.ndarray,
    tile_scales: np.ndarray,
) -> None:
    """Copies the rows into the tile, in the products' format. int8 gets a scale for each row."""
    width = rows.shape[1]
    for place in prange(len(nodes)):
        row = ids[nodes[place]]
        factor = scale = scales[row] if len(scales) else np.float32(1)
        if tile.itemsize == 1:
            largest = splat(0.0)
            for column in range(0, width, LANES):
                largest = larger_magnitude(largest, load(rows, row * width + column))
            factor = _int8_factor(largest)
            tile_scales[place] = scale / factor
        _encode(rows, row * width, width, factor, tile, np.int64(place))


@njit(parallel=True, fastmath=True, cache=True)
def aggregate(
    rows: np.ndarray,
    scales: np.ndarray,
    ids: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    vectors: np.ndarray,
    target_scores: np.ndarray,
    heads: int,
    most_edges: int,
    tile: np.ndarray,
    tile_scales: np.ndarray,
    all_sums: np.ndarray,
) -> None:
    """Tile row `i * heads + h` = head h's attention-weighted sum of the rows sent to target i.

    `all_sums` is scratch memory: a row for each padded head, for each thread.
    """
    final, width, threads = len(sources) - 1, rows.shape[1], len(all_sums)
    # int8 needs a whole row before it has a scale, and a padded head has no row in the tile.
    straight_to_tile = tile.itemsize > 1 and heads % QUAD == 0
    for thread in prange(threads):
        sums = all_sums[thread]
        weights = np.empty((most_edges + GROUP, len(sums)), np.float32)
        for place in share(len(targets), np.int64(thread), threads):
            start, end = offsets[targets[place]], offsets[targets[place] + 1]
            degree, heard = end - start, sources[start:end]
            for edge in range(end + GROUP, min(end + GROUP + degree, final)):
                prefetch(ids, np.int64(sources[edge]))
            if degree == 1:
                weights[0] = 1
            else:
                for first in range(0, degree, GROUP):
                    group = group_at(rows, ids, sources, start + first, end - 1)
                    ahead = group_at(rows, ids, sources, min(start + first + GROUP, end), final)
                    dots(rows, group, ahead, vectors, weights, first)
                _apply_scales(scales, ids, heard, weights)
                softmax(weights, degree, target_scores[targets[place]])
            _apply_scales(scales, ids, heard, weights)
            weights[degree : degree + GROUP] = 0

            last = (degree - 1) // GROUP * GROUP
            ahead = group_at(rows, ids, sources, end, final)
            for head in range(0, heads, QUAD):
                for first in range(0, last, GROUP):
                    group = group_at(rows, ids, sources, start + first, end - 1)
                    mix(rows, group, ahead, weights, first, head, sums, sums, head)
                group = group_at(rows, ids, sources, start + last, end - 1)
                at = place * heads + head
                if straight_to_tile:
                    mix(rows, group, ahead, weights, last, head, sums, tile, at)
                    continue
                largest = vectors_of(mix(rows, group, ahead, weights, last, head, sums, sums, head))
                for part in range(min(QUAD, heads - head)):
                    factor = _int8_factor(largest[part]) if tile.itemsize == 1 else np.float32(1)
                    tile_scales[at + part] = 1 / factor
                    _encode(sums, (head + part) * sums.shape[1], width, factor, tile, at + part)
