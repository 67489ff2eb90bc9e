"""A typed graph, stored for sampling over incoming edges."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import njit

MAX_NODES = 2**31 - 1
_PIECE_EDGES = 1 << 24

EdgeList = tuple[np.ndarray, np.ndarray]
"""Sources and targets."""


class Relation(NamedTuple):
    source: str
    name: str
    target: str

    def reversed(self) -> "Relation":
        return Relation(self.target, f"rev_{self.name}", self.source)


class Adjacency(NamedTuple):
    """Target `v` hears from `sources[offsets[v]:offsets[v + 1]]`.

    Each target's sources are ascending, so the order of edges on disk never changes a sample.
    """

    offsets: np.ndarray  # int64
    sources: np.ndarray  # int32


@dataclass(frozen=True)
class Graph:
    node_counts: dict[str, int]
    adjacency: dict[Relation, Adjacency]


def compress(edge_lists: Sequence[EdgeList], target_count: int) -> Adjacency:
    """Joins edge lists, whose ids must be in range, into one adjacency."""
    return _compress(edge_lists, target_count, True)


def compress_with_self_loops(edge_lists: Sequence[EdgeList], node_count: int) -> Adjacency:
    """As `compress`, with exactly one self-loop a node however many were stored."""
    nodes = np.arange(node_count, dtype=np.int32)
    return _compress(edge_lists, node_count, False, (nodes, nodes))


def _compress(
    stored: Sequence[EdgeList], target_count: int, keep_stored_loops: bool, *added: EdgeList
) -> Adjacency:
    parts = [(*edges, keep_stored_loops) for edges in stored] + [(*edges, True) for edges in added]
    offsets = np.zeros(target_count + 1, np.int64)
    for _, targets in _pieces(parts):
        _count(targets, offsets[1:])
    np.cumsum(offsets, out=offsets)
    adjacency = Adjacency(offsets, np.empty(offsets[-1], np.int32))
    next_free = offsets[:-1].copy()
    for sources, targets in _pieces(parts):
        _place(sources, targets, next_free, adjacency.sources)
    _sort_sources(*adjacency)
    return adjacency


def _pieces(parts: list[tuple[np.ndarray, np.ndarray, bool]]) -> Iterator[EdgeList]:
    """Edges as int32, a piece at a time, so that a mapped file is never copied whole."""
    for all_sources, all_targets, keep_loops in parts:
        for start in range(0, len(all_sources), _PIECE_EDGES):
            sources = np.array(all_sources[start : start + _PIECE_EDGES], np.int32)
            targets = np.array(all_targets[start : start + _PIECE_EDGES], np.int32)
            kept = slice(None) if keep_loops else sources != targets
            yield sources[kept], targets[kept]


@njit(cache=True)
def _count(targets: np.ndarray, degrees: np.ndarray) -> None:
    for target in targets:
        degrees[target] += 1


@njit(cache=True)
def _place(
    sources: np.ndarray, targets: np.ndarray, next_free: np.ndarray, placed: np.ndarray
) -> None:
    for edge, target in enumerate(targets):
        placed[next_free[target]] = sources[edge]
        next_free[target] += 1


@njit(cache=True)
def _sort_sources(offsets: np.ndarray, sources: np.ndarray) -> None:
    for target in range(len(offsets) - 1):
        if offsets[target + 1] - offsets[target] > 1:
            sources[offsets[target] : offsets[target + 1]].sort()
