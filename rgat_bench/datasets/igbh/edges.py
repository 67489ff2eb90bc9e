"""Reads IGBH's edges, in any of their three layouts, for the prepared store."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rgat_bench.datasets.igbh.layout import CITES, STORED_RELATIONS, folder_name
from rgat_bench.errors import InputError
from rgat_bench.files.arrays import check_range, map_array, map_integers
from rgat_bench.graph.sources import EdgeSource, pieces_of
from rgat_bench.graph.stores.prepared import fingerprint
from rgat_bench.graph.topology import EdgeList, Relation, without_loops


def edge_sources(folder: Path, layout: str, counts: dict[str, int]) -> dict[Relation, EdgeSource]:
    """Returns all eleven relations: citations both ways, and the other five with their reverses."""
    sources = {}
    for relation in STORED_RELATIONS:
        compressed = folder / layout / folder_name(relation)
        # MLPerf Training's converter leaves journals and conferences out of the small sizes.
        left_out = relation.target in ("journal", "conference") and not compressed.exists()
        if layout == "COO" or left_out:
            stored = _EdgeFiles(folder / folder_name(relation), "COO", relation, counts)
        else:
            stored = _EdgeFiles(compressed, layout, relation, counts)
        for direction in [relation] if relation == CITES else [relation, relation.reversed()]:
            sources[direction] = _source(stored, direction)
    return sources


@dataclass(frozen=True)
class _EdgeFiles:
    folder: Path
    layout: str
    relation: Relation
    counts: dict[str, int]

    @property
    def files(self) -> list[Path]:
        names = ["edge_index.npy"] if self.layout == "COO" else ["indptr.pt", "indices.pt"]
        return [self.folder / name for name in names]

    def __len__(self) -> int:
        return len(self._edge_list() if self.layout == "COO" else map_integers(self.files[1]))

    def pieces(self, size: int) -> Iterator[EdgeList]:
        source, _, target = self.relation
        for edges in (
            self._coo_pieces(size) if self.layout == "COO" else self._compressed_pieces(size)
        ):
            for ids, node_type in zip(edges, (source, target), strict=True):
                count = self.counts[node_type]
                hint = f"; or else {node_type}/node_feat.npy is truncated, at {count:,} rows"
                check_range(ids, count, self.files[-1], node_type, hint)
            yield edges

    def _edge_list(self) -> np.ndarray:
        edges = map_array(file := self.files[0])
        if edges.ndim != 2 or edges.shape[1] != 2 or edges.dtype.kind == "f":
            raise InputError(f"{file} is {edges.dtype} {edges.shape}, not integers (edges, 2)")
        return np.asarray(edges)

    def _coo_pieces(self, size: int) -> Iterator[EdgeList]:
        return pieces_of(*self._edge_list().T)(size)

    def _compressed_pieces(self, size: int) -> Iterator[EdgeList]:
        offsets, others = map(map_integers, self.files)
        windows = (offsets[start : start + size + 1] for start in range(0, len(offsets), size))
        decreases = any((window[1:] < window[:-1]).any() for window in windows)
        if decreases or not len(offsets) or offsets[0] or offsets[-1] != len(others):
            raise InputError(f"{self.files[0]} does not rise from 0 to {len(others):,}")
        for start in range(0, len(others), size):
            positions = np.arange(start, min(start + size, len(others)), dtype=offsets.dtype)
            grouped, piece = (
                np.searchsorted(offsets, positions, "right") - 1,
                others[start : start + size],
            )
            yield (piece, grouped) if self.layout == "CSC" else (grouped, piece)


def _source(stored: _EdgeFiles, relation: Relation) -> EdgeSource:
    # The compressed layouts already hold each citation both ways, and a loop for each paper.
    both_ways = relation == CITES and stored.layout == "COO"

    def pieces(size: int) -> Iterator[EdgeList]:
        for edges in stored.pieces(size):
            sources, targets = without_loops(edges) if relation == CITES else edges
            if relation == stored.relation:
                yield sources, targets
            if relation != stored.relation or both_ways:
                yield targets, sources

    origin = {"files": fingerprint(*stored.files)}
    return EdgeSource(len(stored) * (1 + both_ways), pieces, origin, stored.layout)
