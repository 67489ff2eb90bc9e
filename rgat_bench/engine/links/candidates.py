"""Keeps the candidates' embeddings, and computes again only those that a change has reached."""

from threading import Lock

import numpy as np

from rgat_bench.backends.base import Batch, NotHereError
from rgat_bench.backends.ranking.rankers import Ranker, Targets
from rgat_bench.engine.links.encoder import Encoder
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.versions import GraphVersion
from rgat_bench.sampling.reach import readers_of


class Candidates:
    """A row is computed when a call first needs it. Only the engine's own threads do that."""

    def __init__(self, encoder: Encoder, ranker: Ranker, version: GraphVersion) -> None:
        self._encoder = encoder
        self._ranker = ranker
        self._graph = version.graph
        self._empty_parts = version.empty_parts
        self._model = encoder.local.choices.model
        self._count = version.node_counts[self._model.schema.seed_type]
        self._table = ranker.new_table(self._count)
        self._is_missing = np.ones(self._count, np.bool_)
        self._is_complete = False
        self._updated: dict[str, np.ndarray] | None = None
        """Marks the nodes whose features have changed since `_is_missing` took account of that."""
        self._filling = Lock()

    def note_update(self, node_type: str, ids: np.ndarray) -> None:
        """No batch may be running."""
        self._is_complete = False
        self._updated = self._updated or _unmarked(self._graph.node_counts)
        self._updated[node_type][ids] = True

    def for_batch(self, is_allowed: np.ndarray, batch: Batch) -> list[Targets]:
        """The targets that a call's additions reach get a table of their own, for that call."""
        if not (additions := batch.additions[0] if batch.additions else None):
            return [self._kept(is_allowed, batch)]
        is_outdated = self._reached_by(additions)
        kept = self._kept((is_allowed & ~is_outdated)[: self._count], batch)
        if not len(numbers := np.flatnonzero(is_allowed & is_outdated)):
            return [kept]
        table = self._ranker.new_table(len(numbers))
        self._ranker.put(table, np.arange(len(numbers)), self._encoder.rows(numbers, batch))
        return [kept, Targets(table, np.ones(len(numbers), np.bool_), numbers)]

    def _kept(self, is_needed: np.ndarray, batch: Batch) -> Targets:
        if not self._is_complete and (self._updated or (is_needed & self._is_missing).any()):
            if batch.is_on_callers_thread:
                raise NotHereError
            with self._filling:
                self._fill(is_needed)
        return Targets(self._table, is_needed)

    def _fill(self, is_needed: np.ndarray) -> None:
        if self._updated:
            self._is_missing |= self._readers_of(self._updated, {})
            self._updated = None
        if len(ids := np.flatnonzero(is_needed & self._is_missing)):
            self._ranker.put(self._table, ids, self._encoder.rows(ids, Batch(ids)))
            self._is_missing[ids] = False
        self._is_complete = not self._is_missing.any()

    def _reached_by(self, additions: Additions) -> np.ndarray:
        changed = _unmarked(additions.node_counts)
        may_change_steps = bool(additions.parts & self._empty_parts)  # a module may skip those
        for node_type, marks in changed.items():
            marks[0 if may_change_steps else self._graph.node_counts[node_type] :] = True
        if self._model.weighs_by_degree():  # a node that gains an edge then sends other messages
            for relation, (_, targets) in additions.edges.items():
                changed[relation.target][targets] = True
        return self._readers_of(changed, additions.edges)

    def _readers_of(self, changed: dict[str, np.ndarray], new_edges: dict) -> np.ndarray:
        node_type = self._model.schema.seed_type
        if not self._model.is_local:
            return np.ones_like(changed[node_type])
        hops = len(self._encoder.local.choices.inputs.fanouts)
        return readers_of(self._graph, changed, new_edges, node_type, hops)


def _unmarked(counts: dict[str, int]) -> dict[str, np.ndarray]:
    return {node_type: np.zeros(count, np.bool_) for node_type, count in counts.items()}
