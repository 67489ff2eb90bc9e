"""Owns the graph that an engine serves. Each call reads one version of it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.graph.additions import Additions
from rgat_bench.graph.features import FeatureTable, RowReader, array_reader, with_new_rows
from rgat_bench.graph.source import GraphForm, GraphSource
from rgat_bench.graph.topology import Attribute, Graph, Schema
from rgat_bench.host.limits import require_memory


@dataclass(frozen=True, eq=False, kw_only=True)
class GraphVersion(GraphSource):
    """Never reads a tensor that the user could have changed since the engine was opened."""

    number: int
    schema: Schema
    form: GraphForm
    has_self_loops: bool
    is_igbh: bool
    is_converted: bool
    graph: Graph
    """Has only the attributes that the model reads."""
    features: dict[str, FeatureTable]
    exact_rows: Mapping[str, RowReader]
    """Reads the types whose rows a user's module takes as integers, or in float64."""
    additions: Additions | None = None
    """A version that has these is private to one call."""

    @property
    def attributes(self) -> Mapping[Attribute, np.ndarray]:  # type: ignore[override]
        return self.graph.attributes

    def given_rows(self, node_type: str, lasting: bool = False) -> RowReader:
        return self._with_added_rows(node_type, self.exact_rows.get(node_type))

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
    """Any thread may read `current`. Only one thread at a time may prepare and commit an update.

    An update writes rows in place, so its cost follows its own size and not the table's. The
    engine therefore commits it only when no call is using the version before it.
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
            graph=graph,
            features=features,
            exact_rows={name: source.given_rows(name, lasting=True) for name in exact_types},
        )
        self._exact_tables: dict[str, np.ndarray] = {}
        self._last_update: FeatureUpdate | None = None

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
        self._last_update = update
        self.finish_commit()

    def finish_commit(self) -> None:
        """A process that was forked in the middle of a commit calls this before it reads."""
        if update := self._last_update:
            update.version.features[update.node_type].put(update.ids, update.encoded)
            if update.exact_table is not None:
                update.exact_table[update.ids] = update.exact
            self.current = update.version
            self._last_update = None

    def _exact_table(self, node_type: str) -> np.ndarray:
        if node_type not in self._exact_tables:
            version = self.current
            count = version.node_counts[node_type]
            size = count * version.example_rows(node_type).nbytes
            require_memory(size, f"a copy of {node_type}'s features that can be changed")
            self._exact_tables[node_type] = version.given_rows(node_type)(np.arange(count)).numpy()
        return self._exact_tables[node_type]
