"""Defines what a reader supplies for each relation and node type, to build the prepared store."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.graph.features import FeatureTable, RowReader
from rgat_bench.graph.topology import EdgeList


class EdgeSource(NamedTuple):
    max_edges: int
    pieces: Callable[[int], Iterator[EdgeList]]
    """Yields all edges in any order, at most the given number at a time, with ids in range."""
    origin: dict[str, Any]
    """JSON that changes whenever the edges do, so that the store is rebuilt."""
    layout: str = "COO"
    """Keeps edges that were read from different forms of one dataset apart in the store."""


def pieces_of(sources: np.ndarray, targets: np.ndarray) -> Callable[[int], Iterator[EdgeList]]:
    def pieces(size: int) -> Iterator[EdgeList]:
        for start in range(0, len(sources), size):
            yield sources[start : start + size], targets[start : start + size]

    return pieces


class FeatureSource(NamedTuple):
    node_count: int
    width: int
    dtype: str
    """The number format that holds the rows without loss."""
    between: Callable[[int, int], FeatureTable]
    """Reads the rows from a start up to an end."""
    table: FeatureTable | None
    """All the rows, if they are contiguous and in `dtype`, so that they can be read in place."""
    origin: dict[str, Any]
    """JSON that changes whenever the rows do."""
    given: RowReader
    """Reads rows as the user gave them, in their own type."""
    is_borrowed: bool = False
    """Says whether `table` is memory that the user may change: a tensor or a saved graph."""
