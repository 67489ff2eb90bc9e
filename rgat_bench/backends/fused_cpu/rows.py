"""Kernels that read raw rows, straight from the feature store or the layer below.

`rows` is a matrix whose width is a multiple of `LANES`. Node `n` is row `ids[n]`, times its entry
in `scales` unless that is empty. Heads are taken four at a time, so vectors are padded to match.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit, prange

from rgat_bench.backends.fused_cpu.simd import (
    LANES,
    lane_max,
    lane_sum,
    larger_magnitude,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
    times,
)
from rgat_bench.models.rgat import ATTENTION_SLOPE

HEAD_GROUP = 4


class Rows(NamedTuple):
    rows: np.ndarray
    scales: np.ndarray
    ids: np.ndarray


@njit(inline="always")
def _scale(scales: np.ndarray, row: int) -> np.float32:
    return scales[row] if len(scales) else np.float32(1)


@njit(fastmath=True, cache=True)
def _score(
    rows: np.ndarray,
    row: int,
    scale: float,
    vectors: np.ndarray,
    scores: np.ndarray,
    place: int,
    upcoming: int,
) -> None:
    """`scores[place]` = each vector . the row, while row `upcoming` is fetched from memory."""
    width = rows.shape[1]
    for head in range(0, len(vectors), HEAD_GROUP):
        a = b = c = d = splat(0.0)
        for column in range(0, width, LANES):
            prefetch(rows, upcoming * width + column)
            x = load(rows, row * width + column)
            at = head * width + column
            a = multiply_add(x, load(vectors, at), a)
            b = multiply_add(x, load(vectors, at + width), b)
            c = multiply_add(x, load(vectors, at + 2 * width), c)
            d = multiply_add(x, load(vectors, at + 3 * width), d)
        scores[place, head] = scale * lane_sum(a)
        scores[place, head + 1] = scale * lane_sum(b)
        scores[place, head + 2] = scale * lane_sum(c)
        scores[place, head + 3] = scale * lane_sum(d)


@njit(fastmath=True, cache=True)
def softmax(scores: np.ndarray, degree: int, target_scores: np.ndarray, target: int) -> None:
    """Turns the first `degree` rows of sources' scores into attention weights, in place."""
    for head in range(scores.shape[1]):
        largest = np.float32(-3e38)
        for edge in range(degree):
            score = scores[edge, head] + target_scores[target, head]
            scores[edge, head] = max(score, np.float32(ATTENTION_SLOPE) * score)
            largest = max(largest, scores[edge, head])
        total = np.float32(0)
        for edge in range(degree):
            scores[edge, head] = np.exp(scores[edge, head] - largest)
            total += scores[edge, head]
        for edge in range(degree):
            scores[edge, head] /= total


@njit(fastmath=True, cache=True)
def _encode(
    rows: np.ndarray, row: int, scale: float, tile: np.ndarray, tile_scales: np.ndarray, place: int
) -> None:
    """Writes a row into a tile in the products' format; int8 gets a scale of its own."""
    width = rows.shape[1]
    factor = scale
    if tile.itemsize == 1:
        largest = splat(1e-30)
        for column in range(0, width, LANES):
            largest = larger_magnitude(largest, load(rows, row * width + column))
        factor = np.float32(127) / lane_max(largest)
        tile_scales[place] = scale / factor
    for column in range(0, width, LANES):
        x = times(load(rows, row * width + column), splat(factor))
        store(tile, place * tile.shape[1] + column, x)


@njit(fastmath=True, cache=True)
def _weighted_sums(
    rows: np.ndarray,
    chosen: np.ndarray,
    degree: int,
    weights: np.ndarray,
    sums: np.ndarray,
    upcoming: int,
) -> None:
    """`sums[head]` = the chosen rows weighted by `weights[:, head]`."""
    width = rows.shape[1]
    for head in range(0, len(sums), HEAD_GROUP):
        for column in range(0, width, LANES):
            prefetch(rows, upcoming * width + column)
            a = b = c = d = splat(0.0)
            for edge in range(degree):
                x = load(rows, chosen[edge] * width + column)
                a = multiply_add(x, splat(weights[edge, head]), a)
                b = multiply_add(x, splat(weights[edge, head + 1]), b)
                c = multiply_add(x, splat(weights[edge, head + 2]), c)
                d = multiply_add(x, splat(weights[edge, head + 3]), d)
            at = head * width + column
            store(sums, at, a)
            store(sums, at + width, b)
            store(sums, at + 2 * width, c)
            store(sums, at + 3 * width, d)


@njit(inline="always")
def _row_and_upcoming(ids: np.ndarray, nodes: np.ndarray, place: Any) -> tuple[int, int]:
    return ids[nodes[place]], ids[nodes[min(place + 2, len(nodes) - 1)]]


@njit(inline="always")
def share(count: int, part: int, parts: int) -> range:
    return range(count * part // parts, count * (part + 1) // parts)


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
    for place in prange(len(nodes)):
        row, upcoming = _row_and_upcoming(ids, nodes, np.int64(place))
        _score(rows, row, _scale(scales, row), vectors, scores, np.int64(place), upcoming)


@njit(parallel=True, fastmath=True, cache=True)
def gather(
    rows: np.ndarray,
    scales: np.ndarray,
    ids: np.ndarray,
    nodes: np.ndarray,
    vectors: np.ndarray,
    scores: np.ndarray,
    tile: np.ndarray,
    tile_scales: np.ndarray,
) -> None:
    """As `score`, and copies the rows into the tile."""
    for place in prange(len(nodes)):
        row, upcoming = _row_and_upcoming(ids, nodes, np.int64(place))
        _score(rows, row, _scale(scales, row), vectors, scores, np.int64(place), upcoming)
        _encode(rows, row, _scale(scales, row), tile, tile_scales, np.int64(place))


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
    threads: int,
) -> None:
    """Tile row `i * heads + h` = head h's attention-weighted sum of the rows sent to target i."""
    last_edge = len(sources) - 1
    for thread in prange(threads):
        chosen = np.empty(most_edges, np.int64)
        weights = np.empty((most_edges, len(vectors)), np.float32)
        sums = np.empty((len(vectors), rows.shape[1]), np.float32)
        for place in share(len(targets), np.int64(thread), threads):
            first = offsets[targets[place]]
            degree = offsets[targets[place] + 1] - first
            for edge in range(degree):
                chosen[edge] = ids[sources[first + edge]]
            upcoming = ids[sources[min(first + degree + 1, last_edge)]]
            if degree == 1:
                weights[0] = 1
            else:
                for edge in range(degree):
                    row, ahead = chosen[edge], ids[sources[min(first + edge + 2, last_edge)]]
                    _score(rows, row, _scale(scales, row), vectors, weights, edge, ahead)
                softmax(weights, degree, target_scores, place)
            for edge in range(degree):
                for head in range(heads):
                    weights[edge, head] *= _scale(scales, chosen[edge])
            _weighted_sums(rows, chosen, degree, weights, sums, upcoming)
            for head in range(heads):
                _encode(sums, head, np.float32(1), tile, tile_scales, place * heads + head)
