"""Reads IGBH's files of edges and features, as sources for the prepared store."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from rgat_bench.datasets.feature_files import FeatureFile
from rgat_bench.datasets.igbh.layout import (
    CITES,
    NODE_TYPES,
    OFFICIAL_WIDTH,
    STORED_RELATIONS,
    folder_name,
)
from rgat_bench.errors import InputError
from rgat_bench.files.arrays import check_range, load_tensors, map_array, map_integers
from rgat_bench.graph.features import DTYPES, FeatureTable, tensor_over
from rgat_bench.graph.stores.arrays import stored_type
from rgat_bench.graph.stores.parts import EdgeSource, pieces_of
from rgat_bench.graph.stores.prepared import fingerprint
from rgat_bench.graph.topology import MAX_NODES, EdgeList, Relation, without_loops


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
            grouped = np.searchsorted(offsets, positions, "right") - 1
            piece = others[start : start + size]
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
    return EdgeSource(len(stored) * (1 + both_ways), pieces, origin, stored.layout, stored.files)


def feature_files(folder: Path, dtype: str | None) -> dict[str, FeatureFile]:
    found = {}
    width = None
    # The small types come first because they have headers, which give the width of the rest.
    for node_type in reversed(NODE_TYPES):
        found[node_type] = _open(folder / node_type, dtype, width or OFFICIAL_WIDTH)
        file, values, _ = found[node_type]
        width = width or values.shape[-1]
        if values.ndim != 2 or values.shape[1] != width or not 0 < len(values) <= MAX_NODES:
            raise InputError(f"{file} has shape {values.shape}, not (nodes, {width})")
    return {node_type: found[node_type] for node_type in NODE_TYPES}


def encoded_files(folder: Path, dtype: str) -> tuple[Path, Path]:
    """Returns the files of one node type's generated rows and, for 8-bit types, their scales."""
    name = "node_feat.npy" if dtype == "fp32" else f"node_feat_{dtype}.npy"
    return folder / name, folder / f"node_scales_{dtype}.npy"


def _open(folder: Path, dtype: str | None, width: int) -> FeatureFile:
    """Maps one type's features. It uses the fp16 file if fp16 is wanted or no fp32 file exists."""
    file, half = folder / "node_feat.npy", folder / "node_feat_fp16.pt"
    if half.exists() and (dtype == "fp16" or not file.exists()):
        return FeatureFile(half, _map_half(half))
    stored = next((name for name in DTYPES if encoded_files(folder, name)[0].exists()), "fp32")
    if stored != "fp32":
        return _map_encoded(folder, stored)
    return FeatureFile(file, np.asarray(map_array(file, headerless_row=(width,))))


def _map_encoded(folder: Path, dtype: str) -> FeatureFile:
    file, scale_file = encoded_files(folder, dtype)
    values = np.asarray(map_array(file))
    scales = None
    if values.dtype != stored_type(DTYPES[dtype]) or not values.flags.c_contiguous:
        raise InputError(f"{file} does not hold {dtype} rows as `generate` writes them")
    if values.itemsize == 1:
        scales = map_array(scale_file)
        if scales.dtype != np.float32 or scales.shape != values.shape[:1]:
            raise InputError(f"{scale_file} must hold one float32 for each row of {file.name}")
    rows = tensor_over(values).view(DTYPES[dtype])
    return FeatureFile(
        file, values, FeatureTable(rows, None if scales is None else tensor_over(scales))
    )


def _map_half(file: Path) -> np.ndarray:
    tensor = load_tensors(file, mapped=True)
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float16:
        raise InputError(f"{file} must hold one half-precision tensor")
    return tensor.detach().numpy()
