"""Writes an update as rows of the journal, and reads all the rows back as one change."""

import copy
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import repeat
from sqlite3 import Connection
from typing import Any

import numpy as np

from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.engine.changes import Checked, NewRows
from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.clock import ALWAYS
from rgat_bench.graph.shape import GivenChange, GraphShape
from rgat_bench.graph.topology import Attribute, Graph, Owner, Relation, edge_keys
from rgat_bench.serving.questions import Update

_SOURCE_BITS = (1 << 32) - 1
_IS_THE_PAIR = "relation = ? AND source = ? AND target = ?"


class Entries:
    def __init__(self, sql: Connection, shape: GraphShape, first_graph: Graph) -> None:
        """`first_graph` is the one that was opened, with none of the changes."""
        self._sql = sql
        self._shape = copy.copy(shape)
        # The journal's times are in the graph's unit, whichever they may look like.
        self._shape.clock = shape.clock and replace(shape.clock, unit=None)
        self._graph = first_graph

    def write(self, number: int, update: Update, own_ids: OwnIds) -> None:
        """Takes the ids with those of the update's new nodes."""
        write = self._sql.executemany
        if update.change:
            self._write_change(number, update.change[0], own_ids)
        if new := update.new_rows:
            ids = _ids(own_ids, new.ids, new.node_type)
            rows = _rows(number, new.node_type, ids, *_as_bytes(new.rows))
            write("REPLACE INTO replaced_rows VALUES (?, ?, ?, ?, ?)", rows)

    def _write_change(self, number: int, change: Additions, own_ids: OwnIds) -> None:
        write = self._sql.executemany
        for node_type, features in change.rows.items():
            numbers = np.arange(change.first_counts[node_type], change.node_counts[node_type])
            given = features[:, :0] if node_type in self._shape.featureless else features
            columns = (
                _ids(own_ids, numbers, node_type),
                *_as_bytes(given),
                self._attributes(change, node_type),
            )
            write("INSERT INTO nodes VALUES (?, ?, ?, ?, ?, ?)", _rows(number, node_type, *columns))
        for relation, keys in change.removed.items():
            pairs = np.stack([keys & _SOURCE_BITS, keys >> 32])
            ends = _ends(own_ids, pairs, relation)
            of_pairs = zip(repeat(_name(relation)), *ends)
            write(f"DELETE FROM edges WHERE {_IS_THE_PAIR}", of_pairs)
            rows = _rows(number, _name(relation), *ends, self._are_in_graph(relation, pairs))
            write("REPLACE INTO removals VALUES (?, ?, ?, ?, ?)", rows)
        for relation, edges in change.edges.items():
            ends = _ends(own_ids, edges, relation)
            rows = _rows(number, _name(relation), *ends, self._attributes(change, relation))
            write("INSERT INTO edges VALUES (?, ?, ?, ?, ?)", rows)

    def read(self, first_ids: OwnIds, is_new_graph: bool) -> tuple[Checked, list[NewRows]]:
        """For a new graph, it also notes which of the removed edges that one has."""
        nodes, ids = {}, {}
        attributes: dict[str, dict] = {}
        for node_type, (listed, dtypes, rows, texts) in self._by_owner(
            "nodes", "type", "id, dtype, row, attributes"
        ):
            self._shape.require_type(node_type)
            nodes[node_type] = _from_bytes(dtypes, rows)
            self._read_attributes(node_type, texts, attributes)
            first = first_ids.node_counts[node_type]
            if node_type in first_ids.named_types:
                ids[node_type] = np.array(listed, object)
            elif list(listed) != list(range(first, first + len(listed))):
                raise InputError(
                    f"its first new {node_type} is {listed[0]}, and the graph has {first:,}"
                )
        own_ids = first_ids.with_new_nodes({name: len(rows) for name, rows in nodes.items()}, ids)
        edges = {}
        for name, (*ends, texts) in self._by_owner(
            "edges", "relation", "source, target, attributes"
        ):
            relation = self._relation(name)
            edges[relation] = _pairs(own_ids, ends, relation)
            self._read_attributes(relation, texts, attributes)
        if is_new_graph:
            self._note_removals_from_graph(first_ids)
        removed = {
            (relation := self._relation(name)): _pairs(first_ids, ends, relation)
            for name, ends in self._by_owner(
                "removals", "relation", "source, target", "WHERE is_in_graph"
            )
        }
        given = GivenChange(nodes, edges, attributes, removed=removed)
        change = self._shape.additions(given, "", first_ids.node_counts)
        new_rows = []
        replaced = self._by_owner("replaced_rows", "type", "id, dtype, row")
        for node_type, (listed, dtypes, rows) in replaced:
            numbers = own_ids.of_column(np.array(listed, object), node_type, "the journal")
            values = self._shape.rows_for(node_type, numbers, _from_bytes(dtypes, rows))
            new_rows.append(NewRows(node_type, numbers, values))
        return (change, own_ids), new_rows

    def _by_owner(
        self, table: str, owner: str, columns: str, rest: str = "ORDER BY rowid"
    ) -> Iterator[tuple[str, list[tuple]]]:
        found: dict[str, list[list]] = {}
        for name, *values in self._sql.execute(f"SELECT {owner}, {columns} FROM {table} {rest}"):
            found.setdefault(name, []).append(values)
        while found:
            rows = found.pop(name := next(iter(found)))
            yield name, list(zip(*rows, strict=True))

    def _note_removals_from_graph(self, first_ids: OwnIds) -> None:
        """The new graph may lack some of the nodes."""
        for name, ends in self._by_owner("removals", "relation", "source, target", ""):
            source, _, target = relation = self._relation(name)
            pairs = zip(*ends, strict=True)
            known = [
                (u, v)
                for u, v in pairs
                if _has(first_ids, u, source) and _has(first_ids, v, target)
            ]
            self._sql.execute("UPDATE removals SET is_in_graph = 0 WHERE relation = ?", [name])
            if known:
                flags = self._are_in_graph(
                    relation, _pairs(first_ids, list(zip(*known, strict=True)), relation)
                )
                self._sql.executemany(
                    f"UPDATE removals SET is_in_graph = 1 WHERE {_IS_THE_PAIR}",
                    ((name, *pair) for pair, flag in zip(known, flags, strict=True) if flag),
                )

    def _are_in_graph(self, relation: Relation, pairs: np.ndarray) -> list[bool]:
        stored = self._graph.adjacency[relation]
        places, targets = stored.edges_into(np.unique(pairs[1]))
        return np.isin(edge_keys(*pairs), edge_keys(stored.sources[places], targets)).tolist()

    def _attributes(self, change: Additions, owner: Owner) -> Iterator[str | None]:
        """Has JSON for each new node or edge."""
        columns = {
            key.name: rows.tolist() for key, rows in change.attributes.items() if key.owner == owner
        }
        if (clock := self._shape.clock) and owner in change.times:
            times = np.where(
                change.times[owner] == ALWAYS, np.array(None), clock.times_of(change.times[owner])
            )
            columns.setdefault(clock.attribute, times.tolist())
        rows = zip(*columns.values(), strict=True)
        return (
            (json.dumps(dict(zip(columns, row, strict=True))) for row in rows)
            if columns
            else repeat(None)
        )

    def _read_attributes(
        self, owner: Owner, texts: Sequence[str | None], found: dict[str, dict]
    ) -> None:
        """Takes those that this model reads. It may be another than the one that wrote them."""
        shape = self._shape
        names = [key.name for key in shape.attributes if key.owner == owner]
        clock = shape.clock if shape.clock and owner in shape.clock.owners else None
        rows = [json.loads(text or "{}") for text in texts] if names or clock else []
        for name in dict.fromkeys([*names, clock.attribute] if clock else names):
            if not all(name in row for row in rows):
                raise InputError(
                    f"it has not kept {Attribute(owner, name)}, which this model needs"
                )
            values = [row[name] for row in rows]
            if clock and name == clock.attribute:
                no_time = np.nan if clock.is_float else ALWAYS
                values = [no_time if value is None else value for value in values]
            found.setdefault(name, {})[owner] = values

    def _relation(self, name: str) -> Relation:
        if (relation := Relation(*json.loads(name))) not in self._graph.adjacency:
            raise InputError(f"the graph lacks the relation {relation}")
        return relation


@cache
def _name(relation: Relation) -> str:
    return json.dumps(relation)


def _rows(number: int, owner: str, *columns: Any) -> Iterator[tuple]:
    return zip(repeat(number), repeat(owner), *columns)


def _ids(own_ids: OwnIds, numbers: np.ndarray, node_type: str) -> list[int] | list[str]:
    if node_type not in own_ids.named_types:
        return numbers.tolist()
    return list(map(str, own_ids.ids_of(numbers, node_type).tolist()))


def _ends(own_ids: OwnIds, pairs: np.ndarray, relation: Relation) -> tuple[list, list]:
    return _ids(own_ids, pairs[0], relation.source), _ids(own_ids, pairs[1], relation.target)


def _pairs(own_ids: OwnIds, ends: Sequence[tuple], relation: Relation) -> np.ndarray:
    columns = zip(ends, (relation.source, relation.target), strict=True)
    return np.stack(
        [
            own_ids.of_column(
                np.array(ids, object if isinstance(ids[0], str) else np.int64), t, "it"
            )
            for ids, t in columns
        ]
    )


def _has(own_ids: OwnIds, node: int | str, node_type: str) -> bool:
    if isinstance(node, str):
        return own_ids.has(node, node_type)
    return node < own_ids.node_counts[node_type]


def _as_bytes(rows: np.ndarray) -> tuple[Iterator[str], list[bytes]]:
    return repeat(rows.dtype.str), [row.tobytes() for row in rows]


def _from_bytes(dtypes: Sequence[str], rows: Sequence[bytes]) -> np.ndarray:
    return np.stack(list(map(np.frombuffer, rows, dtypes)))
