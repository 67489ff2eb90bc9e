"""Writes answers to a Parquet, CSV or NumPy file, a piece at a time."""

import re
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import numpy as np

# A spreadsheet runs a cell that starts so. An id that already has the guard gets another, so that
# taking one off always gives the id back.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r\n])")


class Answers(NamedTuple):
    ids: np.ndarray
    outputs: np.ndarray
    classes: np.ndarray | None

    def columns(self, top_k: int | None) -> dict[str, np.ndarray]:
        """A column of two dimensions has a list for each node."""
        found = {"id": self.ids} | ({} if self.classes is None else {"class": self.classes})
        if not top_k:
            return found | {"output": self.outputs}
        best = np.argsort(-self.outputs, axis=1, kind="stable")[:, :top_k]
        return found | {"classes": best, "scores": np.take_along_axis(self.outputs, best, 1)}


def write_npy(file: IO[bytes], pieces: Iterable[Answers], shape: tuple[int, int]) -> None:
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    for piece in pieces:
        file.write(np.ascontiguousarray(piece.outputs, "<f4").data)


def write_parquet(file: IO[bytes], pieces: Iterable[Answers], top_k: int | None) -> None:
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    def column(values: np.ndarray) -> Any:
        if values.ndim == 1:
            return pyarrow.array(values.tolist() if values.dtype.kind == "U" else values)
        offsets = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
        return pyarrow.ListArray.from_arrays(offsets, values.ravel())

    tables = ({name: column(values) for name, values in p.columns(top_k).items()} for p in pieces)
    _write_tables(lambda schema: ParquetWriter(file, schema, use_dictionary=["class"]), tables)


def write_csv(file: IO[bytes], pieces: Iterable[Answers], top_k: int | None) -> None:
    from pyarrow.csv import CSVWriter

    def flat(piece: Answers) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for name, values in piece.columns(top_k).items():
            if values.ndim == 2:
                columns |= {
                    f"{name}_{n}": part for n, part in enumerate(np.ascontiguousarray(values.T))
                }
            else:
                columns[name] = values
        if piece.ids.dtype.kind not in "iu":
            columns["id"] = [f"'{e}" if _FORMULA.match(e) else e for e in piece.ids.tolist()]
        return columns

    _write_tables(lambda schema: CSVWriter(file, schema), map(flat, pieces))


def _write_tables(open_writer: Any, pieces: Iterable[dict[str, Any]]) -> None:
    import pyarrow

    tables = map(pyarrow.table, pieces)
    with open_writer((first := next(tables)).schema) as writer:
        writer.write_table(first)
        del first
        for table in tables:
            writer.write_table(table)
