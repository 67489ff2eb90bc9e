"""Reads `--nodes` as a table of ids, times and labels, and makes its rows the samples."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.datasets.own_ids import OwnIds, UnknownIdError
from rgat_bench.datasets.registry import NO_TIME, TimeSettings, is_table
from rgat_bench.datasets.selection import SelectedTask, Selection, read_ids
from rgat_bench.datasets.time_columns import place_of_times
from rgat_bench.errors import InputError, reading
from rgat_bench.files.arrays import as_array
from rgat_bench.files.tables import ID_WORDS, Table, words_in
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.dates import BadTimeError, as_times

_LABEL_WORDS = {"label", "y", "target", "class"}
_TRUTH_VALUES = {"true": "1", "false": "0", "": "nan"}
_PIECE_ROWS = 1 << 18


class NodeTable(NamedTuple):
    ids: np.ndarray
    times: np.ndarray | None = None
    """Has numbers or dates, as they were given."""
    label_columns: Mapping[str, np.ndarray] = {}
    """Any one of these could have the labels."""


class TableTask(SelectedTask):
    """Each row stands where a node would: it has a label, and a number in `query_nodes`."""

    def __init__(self, dataset: Dataset, table: NodeTable) -> None:
        self._table = table
        self._of_nodes = dataset.task
        self.times = table.times
        super().__init__("--nodes", dataset.task.node_type, len(table.ids), Selection())
        if len(table.label_columns) > 1:
            self.label_fault = (
                f"could have them in {' or '.join(table.label_columns)}; call one label"
            )
        elif table.label_columns and self.given_labels() is None:
            self.label_fault = f"has values in {min(table.label_columns)} that are not numbers"

    @property
    def samples(self) -> np.ndarray:
        return self._table.ids

    def given_labels(self) -> np.ndarray | None:
        """A table without labels takes its nodes' own."""
        columns = list(self._table.label_columns.values())
        if columns:
            return None if columns[1:] else _as_labels(columns[0])
        labels = self._of_nodes.given_labels()
        is_by_node = labels is not None and labels.shape[:1] == self._of_nodes.labels.shape
        return np.asarray(labels)[self.samples] if is_by_node else None

    def stated_classes(self) -> int | None:
        return None if self._table.label_columns else self._of_nodes.class_count

    def given_split(self, split: str) -> None:
        return None


def read_nodes(nodes: Any, node_type: str, own_ids: OwnIds, times: TimeSettings) -> NodeTable:
    """Takes a table, or else a list of the user's ids. Row 1 is the first after a header."""
    if not is_table(nodes):
        listed = read_ids(nodes) if isinstance(nodes, Path) else nodes
        return NodeTable(own_ids.nodes(listed, node_type, "--nodes"))
    where = str(nodes) if isinstance(nodes, Path) else "--nodes"
    columns = _columns_of(nodes, node_type, own_ids, where)
    time_place = place_of_times(list(columns), where, times.attribute)
    given_times = None if time_place is None else columns.pop(list(columns)[time_place])
    given_ids = columns.pop(_name_of_ids(list(columns), node_type, own_ids, where))
    labels = {name: each for name, each in columns.items() if _LABEL_WORDS & {*words_in(name)}}
    if times.attribute and given_times is None and len(columns) > len(labels):
        raise InputError(f"{where} has no column called time; rename the one that has the times")
    if not len(given_ids):
        raise InputError(f"{where} has no rows")
    try:
        ids = own_ids.of_column(given_ids, node_type, where)
        is_timed = given_times is not None and times.time_attribute != NO_TIME
        return NodeTable(ids, as_times(given_times, "it") if is_timed else None, labels or columns)
    except (UnknownIdError, BadTimeError) as error:
        raise InputError(f"{where}, in row {error.place + 1:,}: {error}") from None


def _columns_of(nodes: Any, node_type: str, own_ids: OwnIds, where: str) -> dict[str, np.ndarray]:
    if isinstance(nodes, Path) and nodes.suffix.lower() != ".parquet":
        table = Table.of_text(nodes, lambda cells: own_ids.has(cells[0], node_type))
        names = (
            [each.role for each in table.columns] if table.has_header else ["id", "time", "label"]
        )
        if len(table.columns) > len(names) or len({*names}) < len(names):
            raise InputError(f"{where} needs a header that gives each column a name of its own")
        pieces = list(table.pieces(_PIECE_ROWS)) or [[np.empty(0, object)] * len(table.columns)]
        return dict(zip(names, map(np.concatenate, zip(*pieces, strict=True)), strict=False))
    with reading(where, "a table of ids, times and labels"):
        if isinstance(nodes, Path):
            from pyarrow.parquet import read_table

            nodes = read_table(nodes)
        listed = getattr(nodes, "column_names", None) or list(nodes)
        columns = {str(n): as_array(nodes[n]) for n in listed if not str(n).startswith("__index_")}
    if len({len(values) for values in columns.values()}) != 1:
        raise InputError(f"{where} must have columns of one length")
    return columns


def _name_of_ids(names: Sequence[str], node_type: str, own_ids: OwnIds, where: str) -> str:
    """The first kind of name that any column has must be that of only one."""
    type_words = {*words_in(node_type)} - ID_WORDS
    words = {name: {*words_in(name)} for name in names}
    kinds = (
        [name for name in names if name in ("id", own_ids.attributes.get(node_type))],
        [name for name in names if type_words and words[name] - ID_WORDS == type_words],
        [name for name in names if words[name] & ID_WORDS],
        [name for name in names if not words[name] & _LABEL_WORDS],
    )
    found = next(filter(None, kinds), [])
    if len(found) != 1:
        raise InputError(f"{where} does not show which column has the ids; call that one id")
    return found[0]


def _as_labels(values: np.ndarray) -> np.ndarray | None:
    if values.dtype.kind in "biuf":
        return values
    texts = ("" if each is None else str(each).strip().lower() for each in values)
    try:
        return np.array([_TRUTH_VALUES.get(text, text) for text in texts], np.float64)
    except ValueError:
        return None
