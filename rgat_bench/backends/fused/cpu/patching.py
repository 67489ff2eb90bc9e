"""Lets compiled code see the edges and nodes that each call of a batch has added to the graph.

While a batch is sampled, each call numbers its own new nodes from the end of the stored ones, so it
draws what it would alone. A node's key names its group, and so its call.
"""

from typing import Any

import numpy as np
from numba import njit

from rgat_bench.backends.fused.cpu.memory import take
from rgat_bench.backends.fused.cpu.pointers import as_array, at, compiled
from rgat_bench.graph.clock import LATEST
from rgat_bench.graph.patches import merge_keys, patch_size
from rgat_bench.sampling.kernels import ID_BITS, ID_MASK, NO_LIMIT, edges_into, prefetch, span_until

_PREFETCHED = 64  # of a call's new edges, so that the cache misses at their targets overlap
_CACHED_KEYS = 4096  # a search of a longer patch mostly waits for memory


@compiled
def find_lists(growth: Any, graph: Any) -> None:
    growth.new_rows = growth[1] + 0
    growth.patches = growth.new_rows[graph.type_count] + 0
    growth.first_rows = growth.patches[graph.relation_count * growth.call_count] + 0


@compiled
def make_patches(batch: Any, relation: int, max_edges: int) -> bool:
    """Lays the calls' patches end to end. Says whether they have at most `max_edges` in all."""
    growth = batch.growth
    space = batch.subgraph_space
    patches = growth.patches[relation * growth.call_count]
    offsets, sources = stored_edges(batch, relation)
    if growth.call_count == 1 and patches.ready_length:
        patches.keys = patches.ready_keys
        patches.length = patches.ready_length
        return True
    total = 0
    for call in range(growth.call_count):
        patch = patches[call]
        patch.keys = take(space, np.int64, patch.new_length)  # until they are merged
        new = as_array(patch.keys, patch.new_length)
        for edge in range(min(len(new), _PREFETCHED)):
            prefetch(offsets, patch.new_edges[len(new) + edge])
        _sort_keys(as_array(patch.new_edges, 2 * len(new)), new)
        for edge in range(min(len(new), _PREFETCHED)):
            prefetch(sources, offsets[min(new[edge] >> ID_BITS, len(offsets) - 1)])
        patch.length = patch_size(offsets, len(sources), new) + patch.ready_length
        total += patch.length
    if total > max_edges:
        return False
    merged = take(space, np.int64, total)
    fanout = 0
    for hop in range(batch.graph.hops):
        fanout = max(fanout, batch.graph.fanouts[hop])
    for call in range(growth.call_count):
        patch = patches[call]
        new = as_array(patch.keys, patch.new_length)
        patch.keys = merged
        degree = merge_keys(offsets, sources, new, as_array(merged, patch.length))
        for edge in range(patch.ready_length):
            merged[edge] = patch.ready_keys[edge]
        if min(degree, fanout) > batch.max_degree:
            raise IndexError
        merged = at(np.int64, merged + 8 * patch.length)
    return True


@compiled
def _sort_keys(edges: np.ndarray, keys: np.ndarray) -> None:
    """Writes the edges' keys, and sorts them by Shell's method, which needs no memory."""
    for place in range(len(keys)):
        keys[place] = edges[len(keys) + place] << 32 | edges[place]
    gap = len(keys)
    while gap > 1:
        gap = gap // 3 | 1
        for end in range(gap, len(keys)):
            key = keys[end]
            place = end
            while place >= gap and keys[place - gap] > key:
                keys[place] = keys[place - gap]
                place = place - gap
            keys[place] = key


@compiled
def find_grown_edges(batch: Any, relation: int, hop: int, frontier: np.ndarray, spans: Any) -> None:
    """Does what `find_edges` does, with each node's own patch. Places count over `all_patches`."""
    offsets, sources = stored_edges(batch, relation)
    first_patch = batch.growth.patches[relation * batch.growth.call_count]
    is_narrowed = batch.growth.call_count == 1 and first_patch.length > _CACHED_KEYS
    if is_narrowed:
        _narrow_searches(as_array(first_patch.keys, first_patch.length), frontier, spans)
    for row in range(len(frontier)):
        prefetch(offsets, frontier[min(row + _PREFETCHED, len(frontier) - 1)] & ID_MASK)
        patch = _patch_record(batch, relation, frontier[row])
        low, high = (spans[2 * row], spans[2 * row + 1] + 1) if is_narrowed else (0, patch.length)
        keys = as_array(at(np.int64, patch.keys + 8 * low), high - low)
        first, degree = edges_into(offsets, len(sources), keys, frontier[row] & ID_MASK)
        first += low * (first >= len(sources))
        if batch.graph.relations[relation].has_times:
            times, patch_times = edge_times(batch, relation, frontier[row])
            moment = moment_of(batch, frontier[row])
            first, degree = span_until(
                times, patch_times, first, degree, moment, most_latest(batch, hop)
            )
        if first >= len(sources):
            first += (patch.keys - first_patch.keys) // 8
        spans[2 * row] = first
        spans[2 * row + 1] = degree


@compiled
def _narrow_searches(keys: np.ndarray, frontier: np.ndarray, spans: Any) -> None:
    """Writes a first and a last place for each node, between which lie all of its keys.

    The binary searches take each step together, so that their cache misses overlap.
    """
    for bound in range(2 * len(frontier)):
        spans[bound] = 0
    count = len(keys)
    while count > 1:
        half = count >> 1
        for bound in range(2 * len(frontier)):
            limit = (frontier[bound >> 1] & ID_MASK) + (bound & 1) << ID_BITS
            spans[bound] += half * (keys[np.uint64(spans[bound] + half)] < limit)
        count -= half


@compiled
def moment_of(batch: Any, key: int) -> int:
    return batch.moments[key >> ID_BITS] if batch.moments else LATEST


@compiled
def most_latest(batch: Any, hop: int) -> int:
    """A node draws from this many of its latest edges."""
    return batch.graph.fanouts[hop] if batch.graph.takes_latest else NO_LIMIT


@compiled
def keep_keys(batch: Any, node_type: int) -> None:
    """Also turns each new node's id into that of its row among all the calls'."""
    growth = batch.growth
    nodes = batch.nodes[node_type]
    count = nodes.reached[batch.graph.hops]
    nodes.keys = take(batch.subgraph_space, np.int64, count)
    has_calls = bool(growth) and growth.call_count > 1
    for row in range(count):
        nodes.keys[row] = key = nodes.ids[row]
        if has_calls and key & ID_MASK >= batch.graph.node_counts[node_type]:
            call = growth.group_calls[key >> ID_BITS]
            nodes.ids[row] += growth.first_rows[node_type * growth.call_count + call]


@compiled
def node_count(batch: Any, node_type: int) -> int:
    new = batch.growth.new_rows[node_type].length if batch.growth else 0
    return batch.graph.node_counts[node_type] + new


@njit(inline="always")  # a function that counts no references cannot return an array
def stored_edges(batch: Any, relation: int) -> tuple[np.ndarray, np.ndarray]:
    stored = batch.graph.relations[relation]
    offsets = as_array(stored.offsets, batch.graph.node_counts[stored.target_type] + 1)
    return offsets, as_array(stored.sources, stored.edge_count)


@njit(inline="always")
def patch_of(batch: Any, relation: int, key: int) -> np.ndarray:
    """Returns what `Graph.patches` would have for the call that reached this node."""
    keys = _patch_record(batch, relation, key).keys if batch.growth else at(np.int64, 0)
    return as_array(keys, _patch_record(batch, relation, key).length if batch.growth else 0)


@njit(inline="always")
def edge_times(batch: Any, relation: int, key: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns what `Graph.times_of` would, for the call that reached this node."""
    stored = batch.graph.relations[relation]
    added = _patch_record(batch, relation, key).times if batch.growth else at(np.int64, 0)
    length = _patch_record(batch, relation, key).length if batch.growth else 0
    return as_array(stored.times, stored.edge_count), as_array(added, length)


@njit(inline="always")
def all_patches(batch: Any, relation: int) -> np.ndarray:
    first = at(np.int64, 0)
    length = 0
    if batch.growth:
        patches = batch.growth.patches[relation * batch.growth.call_count]
        last = patches[batch.growth.call_count - 1]
        first = patches.keys
        length = (last.keys - first) // 8 + last.length
    return as_array(first, length)


@compiled
def _patch_record(batch: Any, relation: int, key: int) -> Any:
    growth = batch.growth
    call = growth.group_calls[key >> ID_BITS] if growth.group_calls else 0
    return growth.patches[relation * growth.call_count + call]
