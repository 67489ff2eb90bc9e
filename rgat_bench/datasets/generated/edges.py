"""Draws a generated graph's edges. Each end is drawn with weight `(rank + 10) ** -skew`.

The benchmark graph draws from tables as large as its node counts, and a seed must go on giving the
same graph. The full-shaped graph is far larger, so it computes ranks and ids without tables.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

from rgat_bench.datasets.generated.recipe import EdgeRecipe
from rgat_bench.graph.stores.arrays import array_file

_RANK_OFFSET = 10.0
_TABLE_PIECE, _STREAM_PIECE = 1 << 24, 1 << 20


class Shuffle:
    """Permutes `count` ids without a table, by a random stride that is coprime to `count`."""

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        self.count = count
        self._start, self._step = rng.integers(count, size=2).tolist()
        while math.gcd(self._step, count) != 1:
            self._step += 1

    def __call__(self, ranks: np.ndarray) -> np.ndarray:
        ids = ranks * self._step
        ids += self._start
        ids %= self.count
        return ids


def write_streamed_edges(
    file: Path, edges: EdgeRecipe, sources: int, targets: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Writes the edges a piece at a time, and yields each piece."""
    ends = (Shuffle(sources, rng), edges.source_skew), (Shuffle(targets, rng), edges.target_skew)
    with array_file(file, np.int64, (edges.total, 2)) as append:
        for start in range(0, edges.total, _STREAM_PIECE):
            places = np.arange(start, min(start + _STREAM_PIECE, edges.total))
            columns = [
                order(places if skew is None else _draw_ranks(order.count, skew, len(places), rng))
                for order, skew in ends
            ]
            piece = np.stack(columns, axis=1)
            if places[-1] == edges.total - 1:
                _reach_last_target(piece, targets)
            append(piece)
            yield piece


def write_tabled_edges(
    file: Path, edges: EdgeRecipe, sources: int, targets: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Writes all the sources and then all the targets, and yields the edges in pieces."""
    pairs = open_memmap(file, "w+", np.int64, (edges.total, 2))
    _draw_from_table(pairs[:, 0], sources, edges.source_skew, rng)
    _draw_from_table(pairs[:, 1], targets, edges.target_skew, rng)
    _reach_last_target(pairs, targets)
    for start in range(0, len(pairs), _TABLE_PIECE):
        yield pairs[start : start + _TABLE_PIECE]


def _reach_last_target(pairs: np.ndarray, targets: int) -> None:
    """MLCommons' reference counts a type's nodes by the largest id that has an edge."""
    pairs[-1, 1] = targets - 1


def _draw_ranks(count: int, skew: float, size: int, rng: np.random.Generator) -> np.ndarray:
    """Draws by inverting the weight's integral. Rank r gets the area from r - 0.5 to r + 0.5."""
    low = _RANK_OFFSET - 0.5
    high = _RANK_OFFSET - 0.5 + count
    draws = rng.random(size)
    if skew == 1:
        points = low * (high / low) ** draws
    else:
        power = 1 - skew
        points = (low**power + draws * (high**power - low**power)) ** (1 / power)
    return (points - low).astype(np.int64).clip(0, count - 1)


def _draw_from_table(
    ends: np.ndarray, count: int, skew: float | None, rng: np.random.Generator
) -> None:
    by_rank = rng.permutation(count)
    if skew is None:
        ends[:] = by_rank[: len(ends)]
        return
    weights = (np.arange(count) + _RANK_OFFSET) ** -skew
    cumulative = np.cumsum(weights / weights.sum())
    cumulative /= cumulative[-1]
    for start in range(0, len(ends), _TABLE_PIECE):
        piece = ends[start : start + _TABLE_PIECE]
        # Like `rng.choice`, but a search for sorted draws is many times faster on a large graph.
        order = np.argsort(draws := rng.random(len(piece)))
        piece[order] = by_rank[cumulative.searchsorted(draws[order], "right")]
