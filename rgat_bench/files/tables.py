"""Reads columns of numbers or ids from a CSV file as people save it, by name or by place."""

import csv
import re
import shlex
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rgat_bench.errors import InputError, reading

_SEPARATORS = "\t;, "  # the first that a line has is the one, since cells may hold the later ones
_MAX_LINES = 1 << 18  # a line takes far more memory as text than as numbers
ID_WORDS = {"id", "idx", "index", "nid", "node"}
_CellTest = Callable[[list[str]], bool]


class Column(NamedTuple):
    role: str
    names: Sequence[Sequence[str]]
    """A header may use any of these, alone or beside a word such as `id`. Earlier groups win."""
    qualifiers: Sequence[str] = ()
    """These may stand beside a name too, as `user` does in `source_user`."""
    dtype: type = np.int64


@dataclass(frozen=True)
class Table:
    file: Path
    columns: Sequence[Column]
    separator: str | None
    """None stands for any run of spaces."""
    first_row: list[str]
    has_header: bool
    places: list[int]
    """Says which cell of a row each of the columns is."""

    @classmethod
    def open(
        cls, file: Path, columns: Sequence[Column], has_a_value: _CellTest = lambda cells: False
    ) -> "Table":
        """Reads only the first row. Without a header, the file must have just these columns.

        Where the values may be text, `has_a_value` tells a first row of those from a header.
        """
        with _rows_of(file, columns) as lines:
            if not (first := next(lines, "")):
                roles = ",".join(column.role for column in columns)
                raise InputError(
                    f"{file} is empty, as a failed export is; if there are no rows, give it the "
                    f"header {roles}"
                )
            separator, cells = _split(first)
            has_index = not cells[0]  # pandas leaves that column's name empty
            has_number = any(cell[:1].isdigit() or cell[:1] == "-" for cell in cells)
            has_header = has_index or not (has_number or has_a_value(cells))
            has_header = has_header or _named_places(cells, columns) is not None
            places = _places_in(cells, columns, has_header)
        return cls(file, columns, separator, cells, has_header, places)

    @classmethod
    def of_text(cls, file: Path, has_a_value: _CellTest) -> "Table":
        """Takes every column that has a first cell, whatever their number and their names."""
        with _rows_of(file, ()) as lines:
            separator, cells = _split(next(lines, ""))
        if not any(cells):
            raise InputError(f"{file} is empty, as a failed export is")
        has_number = any(cell[:1].isdigit() or cell[:1] == "-" for cell in cells)
        has_header = not (cells[0] and (has_number or has_a_value(cells)))
        places = [place for place, cell in enumerate(cells) if cell]
        columns = [
            Column(cells[place] if has_header else "value", (), (), object) for place in places
        ]
        return cls(file, columns, separator, cells, has_header, places)

    @property
    def names_its_columns(self) -> bool:
        return _named_places(self.first_row, self.columns, is_loose=True) is not None

    def pieces(self, size: int) -> Iterator[list[np.ndarray]]:
        """Yields the columns of at most this many rows at a time."""
        kinds = {
            place: column.dtype for place, column in zip(self.places, self.columns, strict=True)
        }
        row = np.dtype([(str(n), kinds.get(n, "U1")) for n in range(len(self.first_row))])
        with _rows_of(self.file, self.columns) as every_line:
            lines = islice(every_line, self.has_header, None)
            while first := next(lines, ""):
                with warnings.catch_warnings():
                    warnings.simplefilter("error", DeprecationWarning)  # NumPy 1 would round 1.5
                    rows = np.loadtxt(
                        chain([first], lines), row, None, self.separator,
                        quotechar='"', ndmin=1, max_rows=min(size, _MAX_LINES),
                    )  # fmt: skip
                yield [rows[str(place)] for place in self.places]


@contextmanager
def _rows_of(file: Path, columns: Sequence[Column]) -> Iterator[Iterator[str]]:
    """Yields the lines that have more than separators."""
    roles = ",".join(column.role for column in columns)
    expected = f"lines of `{roles}` in UTF-8" if roles else "a table in UTF-8"
    with reading(file, expected), file.open(encoding="utf-8-sig") as text:
        yield (line for line in text if line.strip(f'{_SEPARATORS}"\r\n'))


def _split(line: str) -> tuple[str | None, list[str]]:
    """Returns the first line's separator and its cells. NumPy puts a `#` before a header."""
    line = re.sub(r"^# *", "", line.rstrip("\r\n"))
    unquoted = re.sub(r"\s*([,;])\s*", r"\1", re.sub(r'"[^"]*"', "", line.rstrip()))
    separator = next((each for each in _SEPARATORS if each in unquoted), ",")
    if separator == " ":
        has_index = re.match(r" [^\s\d]", line)
        return None, [""] * bool(has_index) + shlex.split(line)
    return separator, [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]


def places_in_header(names: list[str], columns: Sequence[Column]) -> list[int]:
    return _places_in(names, columns, has_header=True)


def _places_in(cells: list[str], columns: Sequence[Column], has_header: bool) -> list[int]:
    filled = [place for place, cell in enumerate(cells) if cell]
    if places := _named_places(cells, columns):
        return places
    if len(filled) != len(columns):
        if not has_header:
            raise ValueError(f"a line has {len(filled)} columns, and no header names them")
        roles = " and one ".join(column.role for column in columns)
        raise ValueError(f"its header has {len(filled)} columns, so it must name one {roles}")
    if not has_header:
        return filled
    # A name among other words, as in `reply_to`, counts only if every column has one.
    if places := _named_places(cells, columns, is_loose=True):
        return places
    # The columns that no name settles take the other places, in order.
    matches = [_matching(cells, column, [*chain(*column.names)]) for column in columns]
    found = [own[0] for own in matches if len(own) == 1]
    settled = {
        n: own[0] for n, own in enumerate(matches) if len(own) == 1 and found.count(own[0]) == 1
    }
    others = (place for place in filled if place not in settled.values())
    return [settled[n] if n in settled else next(others) for n in range(len(columns))]


def _named_places(
    cells: list[str], columns: Sequence[Column], is_loose: bool = False
) -> list[int] | None:
    """Takes the first group of names that gives each column a cell of its own, or else all."""
    groups = zip(*([*column.names, [*chain(*column.names)]] for column in columns), strict=True)
    for group in groups:
        named = zip(columns, group, strict=True)
        matches = [_matching(cells, column, names, is_loose) for column, names in named]
        if len({own[0] for own in matches if len(own) == 1}) == len(columns):
            return [own[0] for own in matches]
    return None


def _matching(
    cells: list[str], column: Column, names: Sequence[str], is_loose: bool = False
) -> list[int]:
    """Lists the cells that have one of the names and, unless it is loose, no other word."""
    wanted = [own for name in names if (own := set(words_in(name)) - ID_WORDS)]
    known = ID_WORDS.union(*wanted, *map(words_in, column.qualifiers))
    return [
        place
        for place, words in enumerate(set(words_in(cell)) for cell in cells)
        if any(name <= words for name in wanted) and (is_loose or words <= known)
    ]


def words_in(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[a-z]{3})(?=id$)", " ", name)
    return [word.removesuffix("s") for word in re.findall(r"[^\W_]+", spaced.lower())]
