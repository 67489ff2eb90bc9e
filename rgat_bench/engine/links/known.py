"""Lists the targets that a source is not recommended: its present neighbours, and itself."""

import numpy as np

from rgat_bench.backends.ranking.selecting import Excluded
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.links import NO_TARGET
from rgat_bench.graph.topology import Graph, Relation, compress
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
        self._offsets, self._targets = compress(
            [(edges[1], edges[0])], graph.node_counts[relation.source]
        )

    def of(self, sources: np.ndarray, additions: Additions | None) -> Excluded:
        is_one_type = self._relation.source == self._relation.target
        own = sources if is_one_type else np.full(len(sources), NO_TARGET)
        starts, ends = (self._offsets.take(sources + end, mode="clip") for end in (0, 1))
        new = additions.edges.get(self._relation) if additions else None
        if new is None:
            return Excluded(own, starts, ends, self._targets)
        degrees = ends - starts
        stored = self._targets[np.arange(degrees.sum()) + (ends - degrees.cumsum()).repeat(degrees)]
        every = np.hstack([[sources.repeat(degrees), stored], new])
        by_source, targets = every[:, np.lexsort(every[::-1])]
        starts, ends = (by_source.searchsorted(sources + end) for end in (0, 1))
        return Excluded(own, starts, ends, targets.astype(np.int32))


def nothing_excluded(count: int) -> Excluded:
    zeros = np.zeros(count, np.int64)
    return Excluded(np.full(count, NO_TARGET), zeros, zeros, np.empty(0, np.int32))
