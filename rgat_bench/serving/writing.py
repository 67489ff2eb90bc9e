"""Writes answers to a Parquet, CSV or NumPy file, a piece at a time."""

import os
import re
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from rgat_bench.serving.settings import CSV, NPY, PARQUET

# A spreadsheet runs a cell that starts so. An id that already has the guard gets another, so that
# taking one off always gives the id back.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r\n])")


Columns = dict[str, np.ndarray]
"""Is a piece of a table. A column of two dimensions has a list in each row."""


def write_table(file: IO[bytes], suffix: str, pieces: Iterable[Columns]) -> None:
    {NPY: _write_npy, CSV: _write_csv, PARQUET: _write_parquet}[suffix](file, pieces)


def _write_npy(file: IO[bytes], pieces: Iterable[Columns]) -> None:
    """Writes the last column alone. The header is padded, so it can be written again in place."""
    count = 0
    for *_, values in map(dict.values, pieces):
        header = {
            "descr": "<f4",
            "fortran_order": False,
            "shape": (count := count + len(values), *values.shape[1:]),
        }
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, os.SEEK_END)
        file.write(np.ascontiguousarray(values, "<f4").data)


def _write_parquet(file: IO[bytes], pieces: Iterable[Columns]) -> None:
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    def column(values: np.ndarray) -> Any:
        if values.ndim == 1:
            return _as_text(values.tolist()) if _is_text(values) else pyarrow.array(values)
        offsets = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
        return pyarrow.ListArray.from_arrays(offsets, values.ravel())

    tables = ({name: column(values) for name, values in p.items()} for p in pieces)
    _write_tables(lambda schema: ParquetWriter(file, schema, use_dictionary=["class"]), tables)


def _write_csv(file: IO[bytes], pieces: Iterable[Columns]) -> None:
    from pyarrow.csv import CSVWriter

    def flat(piece: Columns) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for name, values in piece.items():
            if values.ndim == 2:
                columns |= {
                    f"{name}_{n}": part for n, part in enumerate(np.ascontiguousarray(values.T))
                }
            elif _is_text(values):
                columns[name] = _as_text(
                    [f"'{e}" if _FORMULA.match(e) else e for e in values.tolist()]
                )
            else:
                columns[name] = values
        return columns

    _write_tables(lambda schema: CSVWriter(file, schema), map(flat, pieces))


def _is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OU"


def _as_text(texts: list[str]) -> Any:
    import pyarrow

    return pyarrow.array(texts, pyarrow.string())  # an empty list has no type of its own


def _write_tables(open_writer: Any, pieces: Iterable[dict[str, Any]]) -> None:
    import pyarrow

    tables = map(pyarrow.table, pieces)
    with open_writer((first := next(tables)).schema) as writer:
        writer.write_table(first)
        del first
        for table in tables:
            writer.write_table(table)
