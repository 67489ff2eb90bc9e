"""Reads pairs of the user's ids from a Parquet, CSV or NumPy file, a piece at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rgat_bench.datasets.edge_columns import edge_columns, warn_of_pandas_header
from rgat_bench.datasets.node_tables import NodeTable
from rgat_bench.datasets.own_ids import OwnIds, UnknownIdError
from rgat_bench.datasets.time_columns import place_of_times
from rgat_bench.errors import InputError, quoted, reading
from rgat_bench.files.arrays import map_array
from rgat_bench.files.tables import Column, Table, places_in_header
from rgat_bench.graph.dates import BadTimeError, as_times
from rgat_bench.graph.topology import Relation
from rgat_bench.records.progress import log
from rgat_bench.serving.settings import NPY, PARQUET, require_libraries

_Pieces = Iterator[Sequence[np.ndarray]]
_TEXT_SUFFIXES = ".csv", ".tsv", ".txt"


def pairs_in(
    file: Path, relation: Relation, own_ids: OwnIds, size: int, reads_times: bool
) -> Iterator[NodeTable]:
    """Yields rows of two nodes' numbers, with any times. Row 1 is the first after a header."""
    types = relation.source, relation.target
    columns = [column._replace(dtype=object) for column in edge_columns(relation)]
    suffix = file.suffix.lower()
    if suffix == NPY:
        pieces = _of_numpy(file, size)
    elif suffix == PARQUET:
        pieces = _of_parquet(file, columns, size, reads_times)
    elif suffix in _TEXT_SUFFIXES:
        table = Table.open(file, columns, partial(_has_an_id, own_ids, types))
        warn_of_pandas_header(table)
        if table.has_header and not table.names_its_columns:
            log.warning("%s starts with no known id, so that line is read as a header.", file)
        if (
            reads_times
            and table.has_header
            and (place := place_of_times(table.first_row, file)) is not None
        ):
            with_times = [*columns, Column("time", (), (), object)]
            table = replace(table, columns=with_times, places=[*table.places, place])
        pieces = table.pieces(size)
    else:
        raise InputError(f"--pairs must end in {', '.join([PARQUET, *_TEXT_SUFFIXES, NPY])}")
    first_row = 1
    for piece in pieces:
        try:
            ends = [own_ids.of_column(*end, file) for end in zip(piece, types, strict=False)]
            yield NodeTable(np.stack(ends, 1), as_times(piece[2], "it") if piece[2:] else None)
        except (UnknownIdError, BadTimeError) as error:
            raise InputError(f"{file}, in row {first_row + error.place:,}: {error}") from None
        first_row += len(piece[0])


def _has_an_id(own_ids: OwnIds, types: Sequence[str], cells: Sequence[str]) -> bool:
    return any(own_ids.has(cell, node_type) for cell in cells for node_type in types)


def _of_numpy(file: Path, size: int) -> _Pieces:
    pairs = map_array(file, kinds="iuSU")
    if pairs.ndim != 2 or 2 not in pairs.shape:
        raise InputError(f"{file} must have the shape [2, n] or [n, 2], not {list(pairs.shape)}")
    pairs = pairs if len(pairs) == 2 else pairs.T
    for start in range(0, pairs.shape[1], size):
        piece = pairs[:, start : start + size]
        with reading(file, "text in UTF-8"):
            piece = np.char.decode(piece) if piece.dtype.kind == "S" else piece
        yield list(piece)


def _of_parquet(file: Path, columns: Sequence[Column], size: int, reads_times: bool) -> _Pieces:
    require_libraries("a .parquet file", "pyarrow")
    from pyarrow.parquet import ParquetFile

    with reading(file, "a Parquet file of a source and a target"), ParquetFile(file) as table:
        header = [name for name in table.schema_arrow.names if not name.startswith("__index_")]
        names = [header[place] for place in places_in_header(header, columns)]
        if reads_times and (place := place_of_times(header, file)) is not None:
            names.append(header[place])
        first_row = 1
        for batch in filter(len, table.iter_batches(size, columns=names)):
            for name in names:
                if batch[name].null_count:
                    row = first_row + batch[name].is_null().index(True).as_py()
                    raise InputError(f"{file}, in row {row:,}: its {quoted(name)} is missing")
            yield [batch[name].to_numpy(zero_copy_only=False) for name in names]
            first_row += len(batch)
