"""Turns a graph that has patches into a plain one. It writes only to new arrays."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numba import njit

from rgat_bench.graph.patches import NO_SOURCE, patch_for
from rgat_bench.graph.topology import Adjacency, Graph, Relation
from rgat_bench.host.compiled import kept_kernel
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
        adjacency[relation] = Adjacency(splice.offsets, splice(sources, patch.astype(np.int32)))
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


def compile_merging() -> None:
    """Numba compiles for a mapped graph's read-only arrays, and again for merged ones."""
    for is_writable in (False, True):
        offsets, sources = np.arange(2), np.zeros(1, np.int32)
        offsets.flags.writeable = sources.flags.writeable = is_writable
        patch = patch_for(offsets, sources, np.zeros(1, np.int64))
        _Splice(offsets, patch)(sources, patch.astype(np.int32))


class _Splice:
    """Puts a patch's rows in place of those of its targets' stored edges."""

    def __init__(self, offsets: np.ndarray, patch: np.ndarray) -> None:
        self.offsets = np.empty_like(offsets)
        runs = np.empty((min(len(patch), len(offsets)), 4), np.int64)
        self._runs = runs[: _find_runs(offsets, patch, self.offsets, runs)]

    def __call__(self, stored: np.ndarray, patched: np.ndarray) -> np.ndarray:
        if stored.nbytes > _SURELY_FREE_BYTES:
            require_memory(stored.nbytes, "merging the changes into the graph")
        rows = np.empty((self.offsets[-1], *stored.shape[1:]), stored.dtype)
        parts = stored, patched.astype(stored.dtype, copy=False), rows
        row_bytes = stored.itemsize * math.prod(stored.shape[1:])
        _replace_runs(self._runs * row_bytes, *(each.ravel().view(np.uint8) for each in parts))
        return rows


@kept_kernel()
def _find_runs(offsets: np.ndarray, patch: np.ndarray, out: np.ndarray, runs: np.ndarray) -> int:
    """Writes the new offsets, and a run for each of the patch's targets. Returns their number."""
    count = place = out[0] = 0
    for target in range(len(offsets) - 1):
        degree = offsets[target + 1] - offsets[target]
        first = place
        while place < len(patch) and patch[place] >> 32 == target:
            place += 1
        if place > first:
            degree = place - first - (patch[first] & NO_SOURCE == NO_SOURCE)
            runs[count] = offsets[target], offsets[target + 1], first, first + degree
            count += 1
        out[target + 1] = out[target] + degree
    return count


@kept_kernel()
def _replace_runs(runs: np.ndarray, stored: np.ndarray, new: np.ndarray, out: np.ndarray) -> None:
    """Each run has the start and the end of what goes, and then those of what takes its place."""
    kept_from, written = 0, 0
    for start, end, new_start, new_end in runs:
        written += _copy(stored[kept_from:start], out[written:])
        written += _copy(new[new_start:new_end], out[written:])
        kept_from = end
    _copy(stored[kept_from:], out[written:])


@njit
def _copy(values: np.ndarray, out: np.ndarray) -> int:
    """Is many times as fast as Numba's assignment to a slice."""
    for place in range(len(values)):
        out[place] = values[place]
    return len(values)
