"""Defines what a reader supplies, and turns that into the parts of a prepared store."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from rgat_bench.files.arrays import map_array
from rgat_bench.graph.edge_order import put_in_stored_order
from rgat_bench.graph.features import (
    DTYPES,
    TYPICAL_ROWS,
    Columns,
    FeatureTable,
    RowReader,
    row_bytes,
)
from rgat_bench.graph.stores.arrays import array_file, map_adjacency, map_table, write_table
from rgat_bench.graph.stores.freshness import edge_digest, holds_rows
from rgat_bench.graph.stores.prepared import BALANCED, StorePart
from rgat_bench.graph.stores.sorting import KEY_BYTES, piece_size, write_adjacency
from rgat_bench.graph.topology import Adjacency, EdgeList, Relation, without_loops

EDGE_VALUES = "values.npy"
_PIECE_BYTES, _PIECE_EDGES = 1 << 26, 1 << 20


class EdgeSource(NamedTuple):
    max_edges: int
    pieces: Callable[[int], Iterator[EdgeList]]
    """Yields all edges in any order, at most the given number at a time, with ids in range."""
    origin: dict[str, Any]
    """JSON that changes whenever the edges do, so that the store is rebuilt."""
    layout: str = "COO"
    """Keeps edges that were read from different forms of one dataset apart in the store."""
    files: Sequence[Path] = ()
    """`origin` has only the size and time of these."""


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
    """Says whether `table` is memory that the user may change: a tensor or a mapped file."""
    file: Path | None = None
    may_be_huge: bool = False
    """A dataset's own file is too large for a checksum at each start, or a copy in the cache."""


def edge_part(
    source: EdgeSource,
    relation: Relation,
    label: str,
    node_counts: dict[str, int],
    self_loops: bool,
    memory_limit: int,
) -> StorePart:
    """With `self_loops`, a relation within one node type gets exactly one loop for each node."""
    sources, targets = node_counts[relation.source], node_counts[relation.target]
    is_within_type = relation.source == relation.target
    loops = targets if self_loops and is_within_type else 0
    max_edges = source.max_edges + loops
    size = piece_size(max_edges, memory_limit)

    def pieces() -> Iterator[EdgeList]:
        return with_self_loops(source.pieces(size), loops, size) if loops else source.pieces(size)

    def write(folder: Path) -> Iterator[int]:
        bytes_per_pass = (KEY_BYTES + 4) // 2
        return (bytes_per_pass * n for n in write_adjacency(folder, pieces(), targets, size))

    def check(folder: Path, reads_values: bool) -> bool:
        adjacency = map_adjacency(folder, targets)
        return not reads_values or adjacency.is_sound(sources)

    def matches_source(folder: Path) -> bool:
        return edge_digest(pieces()) == edge_digest(map_adjacency(folder, targets).pieces())

    kind = "plain-edges" if is_within_type and not self_loops else "edges"
    return StorePart(
        name=f"{kind}-{source.layout}-{quote(label, safe='')}",
        origin=source.origin | {"layout": source.layout, "nodes": [sources, targets]},
        size=4 * max_edges + 8 * targets,
        write=write,
        check=check,
        scratch=KEY_BYTES * max_edges,
        files=source.files,
        matches_source=matches_source,
    )


def edge_data_part(
    source: EdgeSource,
    adjacency: Adjacency,
    label: str,
    values: np.ndarray,
    origin: dict[str, Any],
    files: Sequence[Path],
) -> StorePart:
    """Stores an attribute of the edges in the adjacency's order. `origin` is that of the values."""

    def write(folder: Path) -> Iterator[int]:
        with array_file(file := folder / EDGE_VALUES, values.dtype, values.shape) as append:
            for piece in np.array_split(values, 1 + values.nbytes // _PIECE_BYTES):
                append(piece)  # a full disk raises here, and would kill a write through a mapping
        stored = np.load(file, "r+")
        row_bytes = values.nbytes // len(values)
        with TemporaryFile(dir=folder) as scratch:
            repeats = np.asarray(np.memmap(scratch, np.int32, "w+", shape=len(values)))
            pieces = source.pieces(max(1, _PIECE_BYTES // (row_bytes + 3 * KEY_BYTES)))
            for count in put_in_stored_order(adjacency, pieces, values, stored, repeats):
                yield count * row_bytes
        stored.flush()

    def check(folder: Path, reads_values: bool) -> bool:
        stored = map_array(folder / EDGE_VALUES, kinds="biuf")
        return (stored.shape, stored.dtype) == (values.shape, values.dtype)

    def matches_source(folder: Path) -> bool:
        stored = map_array(folder / EDGE_VALUES, kinds="biuf")
        size = max(1, min(_PIECE_EDGES, _PIECE_BYTES * len(values) // (8 * values.nbytes)))
        given = edge_digest(source.pieces(size), values)
        return given == edge_digest(adjacency.pieces(size), stored)

    return StorePart(
        name=f"edge-data-{quote(label, safe='')}",
        origin={"edges": source.origin, "values": origin},
        size=values.nbytes,
        write=write,
        check=check,
        scratch=4 * len(values),
        files=[*source.files, *files] if source.files else (),  # or else the origin has a checksum
        matches_source=matches_source,
    )


def with_self_loops(pieces: Iterator[EdgeList], node_count: int, size: int) -> Iterator[EdgeList]:
    """Replaces any self-loops with exactly one for each node."""
    yield from map(without_loops, pieces)
    for start in range(0, node_count, size):
        yield (nodes := np.arange(start, min(start + size, node_count))), nodes


def feature_part(
    source: FeatureSource, node_type: str, dtype: str, columns: Columns | None
) -> StorePart:
    shape = source.node_count, source.width
    source.between(0, TYPICAL_ROWS).require_fit(dtype)

    def check(folder: Path, reads_values: bool) -> bool:
        map_table(folder, DTYPES[dtype], shape, is_balanced=bool(columns))
        return True  # any value is possible

    def matches_source(folder: Path) -> bool:
        stored = map_table(folder, DTYPES[dtype], shape, is_balanced=bool(columns))
        return holds_rows(stored, source.between)

    return StorePart(
        name=f"{BALANCED if columns else 'features'}-{dtype}-{quote(node_type, safe='')}",
        origin=source.origin | {"width": source.width},
        size=source.node_count * row_bytes(source.width, DTYPES[dtype]),
        write=partial(
            write_table, shape=shape, between=source.between, dtype=DTYPES[dtype], columns=columns
        ),
        check=check,
        files=[source.file] if source.file and source.may_be_huge else (),
        matches_source=matches_source,
    )
