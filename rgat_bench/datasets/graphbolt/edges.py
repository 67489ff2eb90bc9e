"""Reads a relation's edges in pieces, from a CSV file or a .npy file."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from rgat_bench.datasets.graphbolt.metadata import Edges
from rgat_bench.errors import InputError, reading
from rgat_bench.files.arrays import check_range, map_array
from rgat_bench.graph.sources import EdgeSource, pieces_of
from rgat_bench.graph.stores.prepared import fingerprint
from rgat_bench.graph.topology import EdgeList
from rgat_bench.progress import log

_MAX_LINES = 1 << 18  # a line takes far more memory as text than as two numbers
_SHORTEST_LINE = len("0,0\n")


def edge_source(folder: Path, edges: Edges, counts: dict[str, int]) -> EdgeSource:
    file, (source, _, target) = folder / edges.path, edges.type
    origin = {"files": fingerprint(file)}
    array = _mapped_edges(file) if edges.format == "numpy" else None

    def pieces(size: int) -> Iterator[EdgeList]:
        for ends in _csv_pieces(file, size) if array is None else pieces_of(*array)(size):
            for ids, node_type in zip(ends, (source, target), strict=True):
                check_range(ids, counts[node_type], file, node_type)
            yield ends

    max_edges = file.stat().st_size // _SHORTEST_LINE + 1 if array is None else array.shape[1]
    return EdgeSource(max_edges, pieces, origin)


def _mapped_edges(file: Path) -> np.ndarray:
    edges = np.asarray(map_array(file))
    if edges.ndim != 2 or len(edges) != 2 or edges.dtype.kind == "f":
        raise InputError(f"{file} is {edges.dtype} {edges.shape}, not integers (2, edges)")
    return edges


def _csv_pieces(file: Path, size: int) -> Iterator[EdgeList]:
    expected = "lines of `source,target` in UTF-8, without a header"
    with reading(file, expected), file.open(encoding="utf-8-sig") as stream:
        lines, piece_count = filter(str.strip, stream), 0
        while piece := list(islice(lines, min(size, _MAX_LINES))):
            pairs = np.loadtxt(piece, np.int64, None, ",", quotechar='"', ndmin=2)
            if pairs.shape[1] != 2:
                raise ValueError(f"a line has {pairs.shape[1]} columns")
            piece_count += 1
            yield pairs[:, 0], pairs[:, 1]
    if not piece_count:
        log.warning("%s is empty, so its relation has no edges.", file)
