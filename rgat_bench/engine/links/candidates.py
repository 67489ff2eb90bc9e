"""Keeps the candidates' embeddings, and computes again only those that a change has reached."""

from dataclasses import replace
from threading import Lock

import numpy as np

from rgat_bench.backends.base import Batch, NotHereError
from rgat_bench.backends.ranking.rankers import Ranker, Targets
from rgat_bench.engine.links.encoder import Encoder
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.clock import LATEST
from rgat_bench.graph.topology import Relation
from rgat_bench.graph.versions import GraphVersion
from rgat_bench.sampling.reach import readers_of


class _Touched:
    """Marks the nodes that send other messages than before, and those that have other edges."""

    def __init__(self, counts: dict[str, int]) -> None:
        self.nodes = {name: np.zeros(count, np.bool_) for name, count in counts.items()}
        self.targets: dict[Relation, np.ndarray] = {}

    def grow(self, counts: dict[str, int]) -> None:
        for name, marks in self.nodes.items():
            self.nodes[name] = np.append(marks, np.ones(counts[name] - len(marks), np.bool_))


class Candidates:
    """A row is computed when a call first needs it. Only the engine's own threads do that."""

    def __init__(self, encoder: Encoder, ranker: Ranker, version: GraphVersion) -> None:
        self._encoder = encoder
        self._ranker = ranker
        self._version = version
        self._model = encoder.local.choices.model
        self._node_type = self._model.schema.seed_type
        self._is_missing = np.ones(version.node_counts[self._node_type], np.bool_)
        self._table = ranker.new_table(len(self._is_missing))
        self._is_complete = False
        self._touched: _Touched | None = None
        """Has what has changed since `_is_missing` took account of that."""
        self._filling = Lock()

    def note_update(self, node_type: str, ids: np.ndarray) -> None:
        """No batch may be running."""
        self._is_complete = False
        self._touched = self._touched or _Touched(self._version.node_counts)
        self._touched.nodes[node_type][ids] = True

    def note_merge(self, version: GraphVersion, changes: Additions) -> None:
        """No batch may be running."""
        self._is_complete = False
        self._touched = self._touched_by(changes, self._touched)
        self._version = version
        if new := version.node_counts[self._node_type] - len(self._is_missing):
            self._is_missing = np.append(self._is_missing, np.ones(new, np.bool_))
            table = self._ranker.new_table(len(self._is_missing))
            table[: len(self._table)] = self._table
            self._table = table

    def for_batch(self, is_allowed: np.ndarray, batch: Batch, moment: int) -> list[Targets]:
        """The targets that have other rows in this batch get a table of their own."""
        additions = batch.additions[0] if batch.additions else None
        if not additions and moment == LATEST:
            return [self._kept(is_allowed, batch)]
        if batch.is_on_callers_thread:
            raise NotHereError
        tables = []
        if additions and moment == LATEST:
            is_outdated = self._readers_of(self._touched_by(additions, None))
            tables.append(self._kept((is_allowed & ~is_outdated)[: len(self._is_missing)], batch))
            is_allowed = is_allowed & is_outdated
        if len(numbers := np.flatnonzero(is_allowed)):
            times = None if moment == LATEST else np.full(len(numbers), moment)
            rows = self._encoder.rows(numbers, replace(batch, calls=None, times=times))
            table = self._ranker.new_table(len(numbers))
            self._ranker.put(table, np.arange(len(numbers)), rows)
            tables.append(Targets(table, np.ones(len(numbers), np.bool_), numbers))
        return tables

    def _kept(self, is_needed: np.ndarray, batch: Batch) -> Targets:
        if not self._is_complete and (self._touched or (is_needed & self._is_missing).any()):
            if batch.is_on_callers_thread:
                raise NotHereError
            with self._filling:
                self._fill(is_needed)
        return Targets(self._table, is_needed)

    def _fill(self, is_needed: np.ndarray) -> None:
        if self._touched:
            self._is_missing |= self._readers_of(self._touched)
            self._touched = None
        if len(ids := np.flatnonzero(is_needed & self._is_missing)):
            self._ranker.put(self._table, ids, self._encoder.rows(ids, Batch(ids, is_settled=True)))
            self._is_missing[ids] = False
        self._is_complete = not self._is_missing.any()

    def _touched_by(self, changes: Additions, earlier: _Touched | None) -> _Touched:
        touched = earlier or _Touched(self._version.node_counts)
        touched.grow(changes.node_counts)
        for marks in touched.nodes.values() if changes.parts & self._version.empty_parts else ():
            marks[:] = True  # a module may have skipped what was empty
        for relation, targets in changes.changed_targets().items():
            touched.targets[relation] = np.union1d(touched.targets.get(relation, targets), targets)
            if self._model.weighs_by_degree():  # such a node then sends other messages
                touched.nodes[relation.target][targets] = True
        return touched

    def _readers_of(self, touched: _Touched) -> np.ndarray:
        if not self._model.is_local:
            return np.ones_like(touched.nodes[self._node_type])
        hops = len(self._encoder.local.choices.inputs.fanouts)
        return readers_of(
            self._version.graph, touched.nodes, touched.targets, self._node_type, hops
        )
