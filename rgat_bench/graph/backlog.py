"""Holds the lasting changes that have not been merged into the graph yet."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rgat_bench.graph.additions import Additions
from rgat_bench.graph.topology import Graph, Relation, edge_keys
from rgat_bench.host.forks import cached_property


@dataclass(frozen=True, eq=False)
class Backlog:
    """Is replaced whole by each change, so whoever reads it sees one state."""

    graph: Graph
    """The changes apply to this."""
    own_ids: Any = None
    """Names every node, the new ones too. Only the engine's callers read it."""
    merging: Additions | None = None
    """These earlier changes are being merged."""
    recent: Additions | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.merging or self.recent)

    @property
    def node_counts(self) -> dict[str, int]:
        return (self.recent or self.merging or self.graph).node_counts

    @cached_property
    def changes(self) -> Additions | None:
        if self.merging and self.recent:
            return self.merging.then(self.recent)
        return self.merging or self.recent

    @cached_property
    def applied(self) -> Additions | None:
        """Has its patches ready, for all the calls that add nothing of their own."""
        return self.changes and self.changes._replace(grown=self.changes.applied_to(self.graph))

    def with_change(self, change: Additions, own_ids: Any) -> "Backlog":
        recent = self.recent.then(change) if self.recent else change
        return Backlog(self.graph, own_ids, self.merging, recent)

    def emptied_by(self, change: Additions) -> Iterator[Relation]:
        """Names the relations that the change removes edges from, and would leave without any."""
        for relation, keys in change.removed.items():
            removed = [c.removed.get(relation, keys[:0]) for c in (self.merging, self.recent) if c]
            stored = self.graph.adjacency[relation]
            gone = np.concatenate([keys, *removed])
            targets = (gone >> 32).clip(max=len(stored.offsets) - 2)
            if (stored.offsets[targets + 1] - stored.offsets[targets]).sum() < len(stored.sources):
                continue  # this is the usual case, and is quick to tell
            places, targets = stored.edges_into(np.unique(targets))
            lost = np.isin(edge_keys(stored.sources[places], targets), gone).sum()
            total = self.changes.then(change) if self.changes else change
            if lost == len(stored.sources) and relation not in total.parts:
                yield relation

    def before_merging(self) -> "Backlog":
        return Backlog(self.graph, self.own_ids, self.changes)

    def after_merging(self, graph: Graph) -> "Backlog":
        return Backlog(graph, self.own_ids, None, self.recent)
