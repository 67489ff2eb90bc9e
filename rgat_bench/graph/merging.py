"""Turns a graph that has patches into a plain one. It writes only to new arrays."""

from dataclasses import replace
from typing import Any

import numpy as np

from rgat_bench.graph.patches import NO_SOURCE
from rgat_bench.graph.topology import Adjacency, Graph, Relation
from rgat_bench.host.limits import require_memory

_SURELY_FREE_BYTES = 64 << 20


def merged(grown: Graph) -> Graph:
    """What has not changed is shared with the earlier graph."""
    adjacency = {}
    attributes = dict(grown.attributes)
    times = dict(grown.times)
    for relation, (offsets, sources) in grown.adjacency.items():
        if new_targets := grown.node_counts[relation.target] + 1 - len(offsets):
            offsets = np.pad(offsets, (0, new_targets), "edge")
        adjacency[relation] = Adjacency(offsets, sources)
        if (patch := grown.patches.get(relation)) is None or not len(patch):
            continue
        splice = _Splice(offsets, patch)
        adjacency[relation] = Adjacency(splice.offsets, splice(sources, patch & NO_SOURCE))
        for key, rows in grown.added_rows.items():
            if key.owner == relation:
                attributes[key] = splice(attributes[key], rows)
        if relation in times:
            times[relation] = splice(times[relation], grown.added_times[relation])
    for key, rows in grown.added_rows.items():
        if not key.is_of_edges:
            attributes[key] = np.concatenate([attributes[key], rows])
    for owner, moments in grown.added_times.items():
        if not isinstance(owner, Relation):
            times[owner] = np.concatenate([times[owner], moments])
    nothing: dict[str, Any] = {"patches": {}, "added_rows": {}, "added_times": {}}
    return replace(
        grown, adjacency=adjacency, attributes=attributes, times=times, is_checked=True, **nothing
    )


class _Splice:
    """Puts a patch's rows in place of those of its targets' stored edges."""

    def __init__(self, offsets: np.ndarray, patch: np.ndarray) -> None:
        self._is_an_edge = patch & NO_SOURCE != NO_SOURCE
        targets, firsts = np.unique(patch >> 32, return_index=True)
        degrees = np.diff(offsets)
        degrees[targets] = np.add.reduceat(self._is_an_edge, firsts, dtype=np.int64)
        self.offsets = np.append(0, degrees.cumsum())
        self._was_unchanged = _outside(offsets, targets)
        self._is_unchanged = _outside(self.offsets, targets)

    def __call__(self, stored: np.ndarray, patched: np.ndarray) -> np.ndarray:
        if stored.nbytes > _SURELY_FREE_BYTES:
            require_memory(2 * stored.nbytes, "merging the changes into the graph")
        rows = np.empty((self.offsets[-1], *stored.shape[1:]), stored.dtype)
        rows[self._is_unchanged] = stored[self._was_unchanged]
        rows[~self._is_unchanged] = patched[self._is_an_edge]
        return rows


def _outside(offsets: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Marks the edges that lead into none of these ascending targets."""
    cuts = np.stack([offsets[targets], offsets[targets + 1]], 1).ravel()
    runs = np.diff(cuts, prepend=0, append=offsets[-1])
    return (np.arange(len(runs)) % 2 == 0).repeat(runs)
