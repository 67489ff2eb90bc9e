"""Owns the graph that an engine serves. Each call reads one version of it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from rgat_bench.graph.additions import Additions
from rgat_bench.graph.backlog import Backlog
from rgat_bench.graph.clock import Clock
from rgat_bench.graph.features import FeatureTable, RowReader, array_reader, with_new_rows
from rgat_bench.graph.merging import merged
from rgat_bench.graph.source import GraphForm, GraphSource
from rgat_bench.graph.topology import Attribute, Graph, Owner, Schema
from rgat_bench.host.limits import require_memory

_SPARE_SHARE = 4  # a table that grows gets room for a quarter more


@dataclass(frozen=True, eq=False, kw_only=True)
class GraphVersion(GraphSource):
    """Never reads a tensor that the user could have changed since the engine was opened."""

    number: int
    schema: Schema
    form: GraphForm
    has_self_loops: bool
    is_igbh: bool
    is_converted: bool
    clock: Clock | None = None
    has_changed: bool = False
    graph: Graph
    """Has only the attributes that the model reads."""
    features: dict[str, FeatureTable]
    exact_rows: Mapping[str, RowReader]
    """Reads the types whose rows a user's module takes as integers, or in float64."""
    additions: Additions | None = None
    """A version that has these is private to one batch."""

    @property
    def attributes(self) -> Mapping[Attribute, np.ndarray]:  # type: ignore[override]
        return self.graph.attributes

    def given_rows(self, node_type: str, lasting: bool = False) -> RowReader:
        return self._with_added_rows(node_type, self.exact_rows.get(node_type))

    def given_times(self) -> dict[Owner, np.ndarray]:
        return {
            owner: self.graph.times[owner] for owner in (self.clock.owners if self.clock else ())
        }

    def feature_rows(self, node_type: str) -> RowReader:
        """Reads the rows in fp32, as a backend gets them."""
        return self._with_added_rows(node_type, None)

    def with_additions(self, additions: Additions) -> "GraphVersion":
        """Returns the graph as one call sees it. Nothing that is stored is copied or changed."""
        return replace(self, graph=additions.applied_to(self.graph), additions=additions)

    def _with_added_rows(self, node_type: str, read: RowReader | None) -> RowReader:
        table = self.features[node_type]
        read = read or table.reader()
        if self.additions and node_type in self.additions.rows:
            return with_new_rows(read, len(table), self.additions.rows[node_type])
        return read


class FeatureUpdate(NamedTuple):
    """Replaces some rows of one type. Applying it cannot fail, and may be repeated."""

    version: GraphVersion
    """The graph is this version once the rows have been written."""
    node_type: str
    ids: np.ndarray
    encoded: FeatureTable
    exact: np.ndarray
    exact_table: np.ndarray | None


class GraphStore:
    """Any thread may read `current` and `backlog`, which together are the graph.

    Only one thread at a time may prepare a new version. An update writes rows in place, so its cost
    follows its own size and not the table's. The engine therefore commits anything only when no
    call is using the graph.
    """

    def __init__(
        self,
        source: GraphSource,
        graph: Graph,
        features: dict[str, FeatureTable],
        exact_types: Collection[str],
    ) -> None:
        self.current = GraphVersion(
            number=0,
            schema=source.schema,
            form=source.form,
            has_self_loops=source.has_self_loops,
            is_igbh=source.is_igbh,
            is_converted=source.is_converted,
            clock=source.clock,
            graph=graph,
            features=features,
            exact_rows={name: source.given_rows(name, lasting=True) for name in exact_types},
        )
        self.backlog = Backlog(graph)
        self.is_plain = not source.clock
        """Says that the graph has no times, and has never had a lasting change."""
        self._exact_tables: dict[str, np.ndarray] = {}
        self._roomy_tables: dict[str, FeatureTable] = {}
        """The tables that have grown are the first rows of these."""

    def require_fit(self, change: Additions) -> None:
        """Refuses now what could not be merged later."""
        for node_type, rows in change.rows.items():
            if (table := self.current.features[node_type]).rows.dtype == torch.float16:
                table.encoded(torch.tensor(rows, dtype=torch.float32))

    def with_change(self, change: Additions, own_ids: Any) -> Backlog:
        """Returns the next backlog, which has its own copy of the user's rows."""
        self.is_plain = False
        if change.rows:
            change = change._replace(rows={name: np.array(r) for name, r in change.rows.items()})
        return self.backlog.with_change(change, own_ids)

    def with_merged(self, changes: Additions) -> GraphVersion:
        """Calls may go on meanwhile, since this writes nothing that they read."""
        version = self.current
        version.graph.require_sound()
        features = dict(version.features)
        exact_rows = dict(version.exact_rows)
        for node_type, rows in changes.rows.items():
            features[node_type] = self._extended(node_type, rows)
            if node_type in exact_rows:
                earlier = self._exact_table(node_type)[: version.node_counts[node_type]]
                table = np.concatenate([earlier, rows.astype(earlier.dtype)])
                self._exact_tables[node_type] = table
                exact_rows[node_type] = array_reader(table)
        return replace(
            version,
            number=version.number + 1,
            has_changed=True,
            graph=merged(changes.applied_to(version.graph)),
            features=features,
            exact_rows=exact_rows,
        )

    def prepare(self, node_type: str, ids: np.ndarray, rows: np.ndarray) -> FeatureUpdate:
        """Does all of an update that can fail. Calls may go on meanwhile."""
        version = self.current
        table = version.features[node_type]
        encoded = table.encoded(torch.tensor(rows, dtype=torch.float32))
        features = version.features
        if not table.is_private:
            require_memory(table.bytes, f"a copy of {node_type}'s features that can be changed")
            features = features | {node_type: table.copied()}
        exact_rows = dict(version.exact_rows)
        exact_table = self._exact_table(node_type) if node_type in exact_rows else None
        if exact_table is not None:
            exact_rows[node_type] = array_reader(exact_table)
            rows = rows.astype(exact_table.dtype)
        later = replace(
            version, number=version.number + 1, features=features, exact_rows=exact_rows
        )
        return FeatureUpdate(later, node_type, ids, encoded, rows, exact_table)

    def commit(self, update: FeatureUpdate) -> None:
        """May be repeated, as a process does that was forked in the middle of it."""
        update.version.features[update.node_type].put(update.ids, update.encoded)
        if update.exact_table is not None:
            update.exact_table[update.ids] = update.exact
        self.current = update.version

    def _extended(self, node_type: str, rows: np.ndarray) -> FeatureTable:
        table = self.current.features[node_type]
        count = len(table) + len(rows)
        roomy = self._roomy_tables.get(node_type)
        is_in_use = roomy is not None and roomy.rows.data_ptr() == table.rows.data_ptr()
        if roomy is None or not is_in_use or len(roomy) < count:
            require_memory(
                table.bytes + rows.nbytes, f"a copy of {node_type}'s features that can grow"
            )
            roomy = self._roomy_tables[node_type] = table.copied(len(rows) + count // _SPARE_SHARE)
        roomy.put(
            np.arange(len(table), count), table.encoded(torch.tensor(rows, dtype=torch.float32))
        )
        return replace(roomy.between(0, count), is_private=True)

    def _exact_table(self, node_type: str) -> np.ndarray:
        if node_type not in self._exact_tables:
            version = self.current
            count = version.node_counts[node_type]
            size = count * version.example_rows(node_type).nbytes
            require_memory(size, f"a copy of {node_type}'s features that can be changed")
            self._exact_tables[node_type] = version.given_rows(node_type)(np.arange(count)).numpy()
        return self._exact_tables[node_type]
