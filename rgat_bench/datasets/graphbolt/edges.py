"""Reads a relation's edges in pieces, from a CSV file or a .npy file."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rgat_bench.datasets.edge_columns import edge_columns, warn_of_pandas_header
from rgat_bench.datasets.graphbolt.metadata import Edges
from rgat_bench.errors import InputError
from rgat_bench.files.arrays import check_range, map_array
from rgat_bench.files.tables import Table
from rgat_bench.graph.stores.parts import EdgeSource, pieces_of
from rgat_bench.graph.stores.prepared import fingerprint
from rgat_bench.graph.topology import EdgeList

_SHORTEST_LINE = len("0,0\n")


def edge_source(folder: Path, edges: Edges, counts: dict[str, int]) -> EdgeSource:
    file = folder / edges.path
    relation = edges.type
    origin: dict[str, Any] = {"files": fingerprint(file)}
    if edges.format == "numpy":
        array = _mapped_edges(file)
        max_edges = array.shape[1]
        read = pieces_of(*array)
    else:
        table = Table.open(file, edge_columns(relation))
        max_edges = file.stat().st_size // _SHORTEST_LINE + 1
        read = partial(_csv_pieces, table)
        if table.places != sorted(table.places):  # a store that has them by place is out of date
            origin["columns"] = table.places

    def pieces(size: int) -> Iterator[EdgeList]:
        for ends in read(size):
            for ids, node_type in zip(ends, (relation.source, relation.target), strict=True):
                check_range(ids, counts[node_type], file, node_type)
            yield ends

    return EdgeSource(max_edges, pieces, origin, files=[file])


def _mapped_edges(file: Path) -> np.ndarray:
    edges = np.asarray(map_array(file))
    if edges.ndim != 2 or len(edges) != 2 or edges.dtype.kind == "f":
        raise InputError(f"{file} is {edges.dtype} {edges.shape}, not integers (2, edges)")
    return edges


def _csv_pieces(table: Table, size: int) -> Iterator[EdgeList]:
    warn_of_pandas_header(table)
    return ((sources, targets) for sources, targets in table.pieces(size))
