"""A typed graph, stored for sampling over incoming edges."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

MAX_NODES = 2**31 - 1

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

    def edge_index(self) -> np.ndarray:
        """The same edges as a row of sources over a row of targets."""
        targets = np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))
        return np.stack([self.sources, targets])


@dataclass(frozen=True)
class Graph:
    node_counts: dict[str, int]
    adjacency: dict[Relation, Adjacency]

    @cached_property
    def largest_degrees(self) -> dict[Relation, int]:
        return {r: int(np.diff(a.offsets).max(initial=0)) for r, a in self.adjacency.items()}

    def most_read(self, count: int) -> dict[str, np.ndarray]:
        """The ids, ascending, of the `count` nodes of highest degree."""
        sizes = list(self.node_counts.values())
        chosen = np.ones(sum(sizes), bool)
        bounds = np.cumsum(sizes)[:-1]
        if count < len(chosen):
            degrees = np.zeros(len(chosen), np.int64)
            by_type = dict(zip(self.node_counts, np.split(degrees, bounds), strict=True))
            for relation, adjacency in self.adjacency.items():
                by_type[relation.target] += np.diff(adjacency.offsets)
            left_out = len(chosen) - max(count, 0)
            chosen[np.argpartition(degrees, left_out - 1)[:left_out]] = False
        parts = map(np.flatnonzero, np.split(chosen, bounds))
        return dict(zip(self.node_counts, parts, strict=True))


def edge_keys(sources: np.ndarray | int, targets: np.ndarray) -> np.ndarray:
    """One number an edge, which sorts as an adjacency is stored. Its low half is the source."""
    return (np.asarray(targets, np.int64) << 32) | np.asarray(sources, np.int64)


def without_loops(edges: EdgeList) -> EdgeList:
    kept = edges[0] != edges[1]
    return edges[0][kept], edges[1][kept]


def compress(edge_lists: Sequence[EdgeList], target_count: int) -> Adjacency:
    """Joins edge lists, whose ids must be in range, into one adjacency in memory."""
    keys = np.sort(np.concatenate([edge_keys(*edges) for edges in edge_lists]))
    offsets = np.searchsorted(keys, edge_keys(0, np.arange(target_count + 1)))
    return Adjacency(offsets, keys.astype(np.int32))


def compress_with_self_loops(edges: EdgeList, node_count: int) -> Adjacency:
    """As `compress`, with exactly one self-loop a node however many were stored."""
    nodes = np.arange(node_count)
    return compress([without_loops(edges), (nodes, nodes)], node_count)
