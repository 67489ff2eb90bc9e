"""Implements the sampler's inner loops.

Each node is a 64-bit key: its id in the low half and, in the high half, the group of the seeds
that reached it. Equal keys are one node of the subgraph, so groups share none.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from rgat_bench.host.compiled import kept_kernel

ID_BITS = 32
ID_MASK = (1 << ID_BITS) - 1
NO_LIMIT = 2**62
_MAX_LINEAR_SEARCH = 128  # for more picks, a set is faster than a search
_MAX_SCANNED = 64
_NODES_AHEAD, _EDGES_AHEAD = 16, 64  # the prefetch distances

# SplitMix64's constants.
GAMMA = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Starts to load `array[index]` of a contiguous array. An index out of range is harmless."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        item = builder.gep(context.make_array(array)(context, builder, values[0]).data, values[1:])
        for_reading, every_cache, is_data = map(ir.IntType(32), (0, 3, 1))
        arguments = builder.bitcast(item, cgutils.voidptr_t), for_reading, every_cache, is_data
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, arguments)

    return types.void(array, types.int64), generate


@njit(inline="always")
def _random(stream: int, counter: int) -> int:
    """Returns number `counter` of a SplitMix64 stream, cut to 63 bits."""
    bits = np.uint64(stream) + np.uint64(counter + 1) * np.uint64(GAMMA)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(MIX_1)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(MIX_2)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(1))  # type: ignore[return-value]


@njit(_nrt=True)  # it allocates, even where its caller counts no references
def _pick_many(picks: np.ndarray, first: int, degree: int, stream: int) -> None:
    """Picks what `draw`'s own loop would, in linear time."""
    taken = {-1}
    for slot in range(len(picks)):
        last = degree - len(picks) + slot
        pick = _random(stream, slot) % (last + 1)
        pick = last if pick in taken else pick
        picks[slot] = first + pick
        taken.add(pick)


@njit
def _count_below(ascending: np.ndarray, value: int) -> int:
    low = 0
    high = len(ascending)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return low


@njit
def edges_into(
    offsets: np.ndarray, edge_count: int, patch: np.ndarray, node: int
) -> tuple[int, int]:
    """Returns the place of the node's first edge, and its degree. A patch's places come last."""
    # A patch marks a node that has lost every edge by a source of all ones.
    if len(patch):
        first = _count_below(patch, node << ID_BITS)
        end = _count_below(patch, node + 1 << ID_BITS)
        if first < end:
            return edge_count + first, end - first - (patch[first] & ID_MASK == ID_MASK)
    if node >= len(offsets) - 1:
        return 0, 0
    if not 0 <= offsets[node] <= offsets[node + 1] <= edge_count:
        raise IndexError
    return offsets[node], offsets[node + 1] - offsets[node]


@njit
def degree_until(
    times: np.ndarray, patch_times: np.ndarray, first: int, degree: int, moment: int
) -> int:
    """Counts those of a node's edges that exist at this moment. Without times, all do."""
    if not degree or not len(times) + len(patch_times):
        return degree
    if first >= len(times):
        return _count_until(patch_times, first - len(times), degree, moment)
    return _count_until(times, first, degree, moment)


@njit
def _count_until(times: np.ndarray, first: int, count: int, moment: int) -> int:
    low = first
    while count > 1:  # this has no branch to mispredict
        half = count >> 1
        low += half * (times[np.uint64(low + half)] <= moment)
        count -= half
    return low - first + (times[np.uint64(low)] <= moment)


@njit
def span_until(
    times: np.ndarray, patch_times: np.ndarray, first: int, degree: int, moment: int, most: int
) -> tuple[int, int]:
    """Narrows a node's edges to the `most` latest of those that exist at this moment."""
    count = degree_until(times, patch_times, first, degree, moment)
    return first + max(0, count - most), min(count, most)


@njit
def keep_edges_until(
    times: np.ndarray,
    patch_times: np.ndarray,
    frontier: np.ndarray,
    moments: np.ndarray,
    most: int,
    spans: np.ndarray,
) -> None:
    """Applies `span_until` to what `find_edges` has found. `moments` has one for each group."""
    for row in range(len(frontier)):
        ahead = 2 * min(row + _NODES_AHEAD, len(frontier) - 1)
        for quarter in range(1, 4):
            prefetch(times, spans[ahead] + (quarter * spans[ahead + 1] >> 2))
        moment = moments[frontier[row] >> ID_BITS]
        spans[2 * row], spans[2 * row + 1] = span_until(
            times, patch_times, spans[2 * row], spans[2 * row + 1], moment, most
        )


@njit
def inverse_root_of_span(
    sources: np.ndarray, patch: np.ndarray, first: int, degree: int, node: int, has_one_loop: bool
) -> float:
    """Is `inverse_root` for edges in any order, all of which it reads to find the loops."""
    total = degree + has_one_loop
    for place in range(first, first + degree * has_one_loop):
        source = sources[place] if place < len(sources) else patch[place - len(sources)] & ID_MASK
        total -= source == node
    return 1 / np.sqrt(total) if total else 0


@njit
def inverse_root(
    offsets: np.ndarray, sources: np.ndarray, patch: np.ndarray, node: int, has_one_loop: bool
) -> float:
    """Returns GCN's factor for a node. As in PyG, one that has no edges sends nothing."""
    first, degree = edges_into(offsets, len(sources), patch, node)
    if has_one_loop and first >= len(sources):
        loop = node << ID_BITS | node
        degree += 1 - _count_below(patch, loop + 1) + _count_below(patch, loop)
    elif has_one_loop:
        low = first
        high = first + degree
        # It halves a long list and scans the rest, which is faster than branches that are guessed.
        while high - low > _MAX_SCANNED and sources[(low + high) >> 1] != node:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if sources[middle] < node else (low, middle)
        degree += 1
        for place in range(low, high):
            degree -= sources[np.uint64(place)] == node
    return 1 / np.sqrt(degree) if degree else 0


@kept_kernel()
def all_inverse_roots(
    offsets: np.ndarray, sources: np.ndarray, patch: np.ndarray, has_one_loop: bool
) -> np.ndarray:
    roots = np.empty(len(offsets) - 1, np.float32)
    for node in range(len(roots)):
        roots[node] = inverse_root(offsets, sources, patch, node, has_one_loop)
    return roots


@njit
def find_edges(
    offsets: np.ndarray, edge_count: int, patch: np.ndarray, frontier: np.ndarray, spans: np.ndarray
) -> None:
    """Writes the place of each node's first edge, and then its degree, to `spans`."""
    for row in range(len(frontier)):
        prefetch(offsets, frontier[min(row + _NODES_AHEAD, len(frontier) - 1)] & ID_MASK)
        first, degree = edges_into(offsets, edge_count, patch, frontier[row] & ID_MASK)
        spans[2 * row] = first
        spans[2 * row + 1] = degree


@njit
def pick_edges(
    frontier: np.ndarray, spans: np.ndarray, fanout: int, stream: int, drawn: np.ndarray
) -> None:
    """Writes the places of the edges that the nodes draw."""
    start = 0
    for row in range(len(frontier)):
        first = spans[2 * row]
        degree = spans[2 * row + 1]
        node_stream = _random(stream, frontier[row] & ID_MASK)
        if degree <= fanout:
            for slot in range(degree):
                drawn[start + slot] = first + slot
        elif fanout > _MAX_LINEAR_SEARCH:
            _pick_many(drawn[start : start + fanout], first, degree, node_stream)
        else:
            for slot in range(fanout):
                # Floyd's algorithm picks a uniform subset, at a cost independent of the degree.
                last = degree - fanout + slot
                pick = first + np.int64(np.uint64(_random(node_stream, slot)) % np.uint64(last + 1))
                is_taken = False
                for earlier in range(start, start + slot):
                    is_taken |= drawn[np.uint64(earlier)] == pick
                drawn[start + slot] = first + last if is_taken else pick
        start += min(degree, fanout)


@njit
def read_sources(
    sources: np.ndarray,
    patch: np.ndarray,
    source_count: int,
    frontier: np.ndarray,
    spans: np.ndarray,
    fanout: int,
    drawn: np.ndarray,
) -> None:
    """Turns places into their sources' keys. All are picked first, so that cache misses overlap."""
    start = 0
    for edge in range(min(_EDGES_AHEAD, len(drawn))):
        prefetch(sources, drawn[edge])
    for row in range(len(frontier)):
        end = start + min(fanout, spans[2 * row + 1])
        for edge in range(start, end):
            prefetch(sources, drawn[min(edge + _EDGES_AHEAD, len(drawn) - 1)])
            place = drawn[edge]
            source = (
                sources[place] if place < len(sources) else patch[place - len(sources)] & ID_MASK
            )
            if not 0 <= source < source_count:
                raise IndexError
            drawn[edge] = (frontier[row] & ~ID_MASK) | source
        start = end


@kept_kernel()
def draw(
    offsets: np.ndarray,
    sources: np.ndarray,
    patch: np.ndarray,
    times: np.ndarray,
    patch_times: np.ndarray,
    source_count: int,
    frontier: np.ndarray,
    moments: np.ndarray,
    takes_latest: bool,
    fanout: int,
    stream: int,
    gives_places: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns how many edges each frontier node draws, and their sources' keys or their places.

    Raises IndexError for a stored value that is out of range.
    """
    spans = np.empty(2 * len(frontier), np.int64)
    counts = np.empty(len(frontier), np.int64)
    find_edges(offsets, len(sources), patch, frontier, spans)
    if len(times) + len(patch_times):
        most = fanout if takes_latest else NO_LIMIT
        keep_edges_until(times, patch_times, frontier, moments, most, spans)
    for row in range(len(frontier)):
        counts[row] = min(fanout, spans[2 * row + 1])
    drawn = np.empty(counts.sum(), np.int64)
    pick_edges(frontier, spans, fanout, stream, drawn)
    if not gives_places:
        read_sources(sources, patch, source_count, frontier, spans, fanout, drawn)
    return counts, drawn


@njit
def table_bits(keys: int) -> int:
    """Sizes a hash table, as a power of two, so that it is at most two thirds full."""
    bits = 1
    while 2 << bits <= 3 * keys:
        bits += 1
    return bits


@njit
def number_in(
    keys: np.ndarray, known: int, drawn: np.ndarray, table: np.ndarray, places: np.ndarray
) -> int:
    """Appends the new keys in `drawn` to the first `known`, and writes each drawn key's index.

    Returns the number of keys. The hash `table` needs `table_bits` for the length of `keys`.
    """
    shift = np.uint64(64 - table_bits(len(keys)))
    count = known
    for entry in range(len(table)):
        table[entry] = -1
    for item in range(-known, len(drawn)):
        key = keys[known + item] if item < 0 else drawn[item]
        slot: Any = np.int64((np.uint64(key) * np.uint64(GAMMA)) >> shift)
        while table[slot] >= 0 and keys[table[slot]] != key:
            slot = (slot + 1) & (len(table) - 1)
        if table[slot] < 0:  # a repeated seed keeps both rows, and edges lead from the first
            table[slot] = known + item if item < 0 else count
            keys[table[slot]] = key
            count += item >= 0
        if item >= 0:
            places[item] = table[slot]
    return count


@kept_kernel()
def number(known: np.ndarray, drawn: np.ndarray, max_new: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `known` followed by the new keys in `drawn`, and each drawn key's index in that."""
    keys = np.empty(len(known) + min(len(drawn), max_new), np.int64)
    for row in range(len(known)):
        keys[row] = known[row]
    table = np.empty(1 << table_bits(len(keys)), np.int32)
    places = np.empty(len(drawn), np.int32)
    return keys[: number_in(keys, len(known), drawn, table, places)], places
