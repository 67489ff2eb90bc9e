"""Builds `Graph.patches` in compiled code, for new edges that have no times and no data."""

import numpy as np
from numba import njit

from rgat_bench.host.compiled import kept_kernel

NO_SOURCE = (1 << 32) - 1


@kept_kernel()
def patch_for(offsets: np.ndarray, sources: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Takes the new edges' keys, sorted. Raises IndexError if the stored edges are damaged."""
    keys = np.empty(patch_size(offsets, len(sources), new), np.int64)
    merge_keys(offsets, sources, new, keys)
    return keys


@njit
def patch_size(offsets: np.ndarray, edge_count: int, new: np.ndarray) -> int:
    size = len(new)
    for place in range(len(new)):
        target = new[place] >> 32
        if target < len(offsets) - 1 and not (place and new[place - 1] >> 32 == target):
            if not 0 <= offsets[target] <= offsets[target + 1] <= edge_count:
                raise IndexError
            size += offsets[target + 1] - offsets[target]
    return size


@njit
def merge_keys(offsets: np.ndarray, sources: np.ndarray, new: np.ndarray, keys: np.ndarray) -> int:
    """Merges the new keys with those of their targets' stored edges. Returns the largest degree."""
    count = 0
    place = 0
    largest = 0
    while place < len(new):
        target = new[place] >> 32
        edge, end = (offsets[target], offsets[target + 1]) if target < len(offsets) - 1 else (0, 0)
        first = count
        for stored in range(edge, end):
            keys[np.uint64(count + stored - edge)] = target << 32 | np.uint32(
                sources[np.uint64(stored)]
            )
        last = place
        while last < len(new) and new[last] >> 32 == target:
            last += 1
        count += end - edge + last - place
        # It merges from the back, where a new node's own edges belong.
        old = first + end - edge - 1
        out = count - 1
        for added in range(last - 1, place - 1, -1):
            while old >= first and keys[old] > new[added]:
                keys[out] = keys[old]
                old = old - 1
                out = out - 1
            keys[out] = new[added]
            out = out - 1
        place = last
        largest = max(largest, count - first)
    return largest
