"""Reads a relation's edges in pieces, from a CSV file or a .npy file."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from rgat_bench.datasets.graphbolt.metadata import Edges
from rgat_bench.errors import InputError, reading
from rgat_bench.files.arrays import check_range, map_array
from rgat_bench.graph.stores.parts import EdgeSource, pieces_of
from rgat_bench.graph.stores.prepared import fingerprint
from rgat_bench.graph.topology import EdgeList
from rgat_bench.progress import log

_MAX_LINES = 1 << 18  # a line takes far more memory as text than as two numbers
_SOURCE_NAMES, _TARGET_NAMES = ("src", "source", "from"), ("dst", "dest", "target", "to")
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
    with (
        reading(file, "lines of `source,target` in UTF-8"),
        file.open(encoding="utf-8-sig") as text,
    ):
        lines: Iterator[str] = filter(str.strip, text)
        first, edge_count = list(islice(lines, 1)), 0
        names = [name.strip().lower() for name in next(csv.reader(first), [])]
        if names == ["0", "1"]:
            log.warning(
                "%s starts with 0,1, which is read as an edge, as GraphBolt reads it. If it is "
                "pandas' header, delete that line.",
                file,
            )
        has_index = len(names) == 3 and not names[0]  # pandas leaves that column's name empty
        if not _is_header(names, has_index):
            lines = chain(first, lines)
        while piece := list(islice(lines, min(size, _MAX_LINES))):
            table = np.loadtxt(piece, np.int64, None, ",", quotechar='"', ndmin=2)
            if table.shape[1] != 2 + has_index:
                raise ValueError(f"a line has {table.shape[1]} columns")
            edge_count += len(table)
            yield table[:, -2], table[:, -1]
    if not edge_count:
        log.warning("%s is empty, so its relation has no edges.", file)


def _is_header(names: list[str], has_index: bool) -> bool:
    if not (has_index or (names and all(name[:1].isalpha() or name[:1] == "_" for name in names))):
        return False
    if len(names) != 2 + has_index:
        raise ValueError(f"its header has {len(names)} columns")
    if names[-2].startswith(_TARGET_NAMES) and names[-1].startswith(_SOURCE_NAMES):
        raise ValueError(f"its header puts {names[-2]} before {names[-1]}")
    return True
