"""Implements the sampler's inner loops.

Each node is a 64-bit key: its id in the low half and, in `disjoint` mode, the position of the
seed that reached it in the high half. Equal keys are one node of the subgraph.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from rgat_bench.files.compiled import kept_kernel

ID_BITS = 32
ID_MASK = (1 << ID_BITS) - 1
_MAX_LINEAR_SEARCH = 128  # for more picks, a set is faster than a search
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


@njit
def _pick_many(picks: np.ndarray, first: int, degree: int, stream: int) -> None:
    """Picks what `draw`'s own loop would, in linear time."""
    taken = {-1}
    for slot in range(len(picks)):
        last = degree - len(picks) + slot
        pick = _random(stream, slot) % (last + 1)
        pick = last if pick in taken else pick
        picks[slot] = first + pick
        taken.add(pick)


@kept_kernel()
def draw(
    offsets: np.ndarray,
    sources: np.ndarray,
    source_count: int,
    frontier: np.ndarray,
    fanout: int,
    stream: int,
    gives_places: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns how many edges each frontier node draws, and their sources' keys or their places.

    Raises IndexError for a stored value that is out of range.
    """
    counts = np.empty(len(frontier), np.int64)
    for row, key in enumerate(frontier):
        prefetch(offsets, frontier[min(row + _NODES_AHEAD, len(frontier) - 1)] & ID_MASK)
        node = key & ID_MASK
        if not 0 <= offsets[node] <= offsets[node + 1] <= len(sources):
            raise IndexError
        counts[row] = min(fanout, offsets[node + 1] - offsets[node])

    # All positions are picked before any source is read, so that the cache misses overlap.
    drawn = np.empty(counts.sum(), np.int64)
    start = 0
    for row, key in enumerate(frontier):
        prefetch(offsets, frontier[min(row + _NODES_AHEAD, len(frontier) - 1)] & ID_MASK)
        node = key & ID_MASK
        first, degree = offsets[node], offsets[node + 1] - offsets[node]
        node_stream = _random(stream, node)
        if degree > fanout > _MAX_LINEAR_SEARCH:
            _pick_many(drawn[start : start + fanout], first, degree, node_stream)
        else:
            for slot in range(counts[row]):
                # Floyd's algorithm picks a uniform subset, at a cost independent of the degree.
                last = degree - counts[row] + slot
                pick = last if degree <= fanout else _random(node_stream, slot) % (last + 1)
                for earlier in range(start, start + slot if degree > fanout else start):
                    if drawn[earlier] == first + pick:
                        pick = last
                drawn[start + slot] = first + pick
        start += counts[row]
    if gives_places:
        return counts, drawn

    start = 0
    for row, key in enumerate(frontier):
        for edge in range(start, start + counts[row]):
            prefetch(sources, drawn[min(edge + _EDGES_AHEAD, len(drawn) - 1)])
            source = sources[drawn[edge]]
            if not 0 <= source < source_count:
                raise IndexError
            drawn[edge] = (key & ~ID_MASK) | source
        start += counts[row]
    return counts, drawn


@kept_kernel()
def number(known: np.ndarray, drawn: np.ndarray, max_new: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `known` followed by the new keys in `drawn`, and each drawn key's index in that."""
    keys = np.empty(len(known) + min(len(drawn), max_new), np.int64)
    bits = int(np.log2(1.5 * len(keys) + 1)) + 1
    table = np.full(1 << bits, -1, np.int32)
    places = np.empty(len(drawn), np.int32)
    count = 0
    for item in range(len(known) + len(drawn)):
        is_known = item < len(known)
        key = known[item] if is_known else drawn[item - len(known)]
        slot = np.int64((np.uint64(key) * np.uint64(GAMMA)) >> np.uint64(64 - bits))
        while table[slot] >= 0 and keys[table[slot]] != key:
            slot = (slot + 1) & (len(table) - 1)
        is_new = table[slot] < 0
        if is_new:
            table[slot] = count
        # A repeated seed is known twice, and keeps both rows.
        if is_new or is_known:
            keys[count] = key
            count += 1
        if not is_known:
            places[item - len(known)] = table[slot]
    return keys[:count], places
