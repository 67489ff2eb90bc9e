"""Lists the targets that a source is not recommended: its present neighbours, and itself."""

import numpy as np

from rgat_bench.backends.ranking.selecting import Excluded
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.clock import LATEST
from rgat_bench.graph.links import NO_TARGET
from rgat_bench.graph.topology import Adjacency, Graph, Relation, edge_keys
from rgat_bench.host.limits import require_memory

_SORTING_BYTES_PER_EDGE = 48
_NO_EDGES = np.empty((2, 0), np.int64)


class KnownLinks:
    """The graph lists edges by their targets, so this has a copy that lists them by source."""

    def __init__(self, graph: Graph, relation: Relation) -> None:
        self._relation = relation
        edges = _NO_EDGES  # a relation may have only pairs to predict
        if stored := graph.adjacency.get(relation):
            graph.require_sound()
            require_memory(_SORTING_BYTES_PER_EDGE * len(stored.sources), "listing the known links")
            edges = stored.edge_index()
        keys = edge_keys(edges[1], edges[0])
        self._times = graph.times[relation][keys.argsort()] if relation in graph.times else None
        keys.sort()
        firsts = edge_keys(0, np.arange(graph.node_counts[relation.source] + 1))
        self._by_source = Adjacency(keys.searchsorted(firsts), keys.astype(np.int32))

    def of(self, sources: np.ndarray, additions: Additions | None, moment: int) -> Excluded:
        relation = self._relation
        offsets, targets = self._by_source
        own = sources if relation.source == relation.target else np.full(len(sources), NO_TARGET)
        is_changed = additions and (relation in additions.edges or relation in additions.removed)
        is_timed = self._times is not None and moment != LATEST
        if not (is_changed or is_timed):
            starts, ends = (offsets.take(sources + end, mode="clip") for end in (0, 1))
            return Excluded(own, starts, ends, targets)
        places, owners = self._by_source.edges_into(np.unique(sources))
        known = np.stack([owners, targets[places]])
        if self._times is not None:
            known = known[:, self._times[places] <= moment]
        if additions and is_changed:
            known = known[:, ~np.isin(edge_keys(*known), additions.removed.get(relation, ()))]
            new = additions.edges.get(relation, _NO_EDGES)
            if is_timed and additions.grown:
                new = new[:, additions.edge_times(additions.grown, relation) <= moment]
            known = np.hstack([known, new])
        by_source, listed = known[:, np.lexsort(known[::-1])]
        starts, ends = (by_source.searchsorted(sources + end) for end in (0, 1))
        return Excluded(own, starts, ends, listed.astype(np.int32))


def nothing_excluded(count: int) -> Excluded:
    zeros = np.zeros(count, np.int64)
    return Excluded(np.full(count, NO_TARGET), zeros, zeros, np.empty(0, np.int32))
