"""The sampler's kernels. They draw what `sampling/kernels.py` draws, and number nodes as they come.

Only the GPU knows the counts, so each program loops over its share of the actual items.
A node's *slot* is its id, or its index in a hash table where ids are too sparse for that.
A relation's *senders* are the distinct sources of its sampled edges.
"""

import triton
import triton.language as tl

from rgat_bench.sampling import kernels

_GAMMA = tl.constexpr(kernels.GAMMA)
_MIX_1 = tl.constexpr(kernels.MIX_1)
_MIX_2 = tl.constexpr(kernels.MIX_2)
_ID_BITS = tl.constexpr(kernels.ID_BITS)
VACANT = tl.constexpr(-1)


@triton.jit
def _random(stream: tl.tensor, counter: tl.tensor) -> tl.tensor:
    bits = stream.to(tl.uint64) + (counter + 1).to(tl.uint64) * _GAMMA
    bits = (bits ^ (bits >> 30)) * _MIX_1
    bits = (bits ^ (bits >> 27)) * _MIX_2
    return ((bits ^ (bits >> 31)) >> 1).to(tl.int64)


@triton.jit
def _slots_of(keys: tl.tensor, live: tl.tensor, table: tl.tensor, size: tl.tensor) -> tl.tensor:
    if table is None:
        slots = keys.to(tl.int32)
    else:
        slots = tl.where(live, _random(tl.zeros_like(keys), keys), tl.arange(0, keys.shape[0]))
        slots = (slots & (size - 1)).to(tl.int32)
        while tl.max(live.to(tl.int32), 0) > 0:
            # Compare-and-swap takes no mask, so a finished lane expects an impossible key.
            expected = tl.where(live, VACANT, VACANT - 1).to(tl.int64)
            found = tl.atomic_cas(table + slots, expected, keys, sem="relaxed")
            live = live & (found != VACANT) & (found != keys)
            slots = tl.where(live, (slots + 1) & (size - 1), slots)
    return slots


@triton.jit
def _number(numbers: tl.tensor, slots: tl.tensor, live: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Gives each vacant slot the next number. Returns which lanes did so, and their numbers."""
    before = tl.atomic_max(numbers + slots, tl.zeros_like(slots), mask=live, sem="relaxed")
    is_first = live & (before == VACANT)
    ones = is_first.to(tl.int32)
    given = tl.atomic_add(count, tl.sum(ones, 0), sem="relaxed") + tl.cumsum(ones, 0) - 1
    tl.store(numbers + slots, given, mask=is_first)
    return is_first, given


@triton.jit(do_not_specialize=["size"])
def enter_seeds(
    keys: tl.tensor,
    count: tl.tensor,
    table: tl.tensor,
    size: tl.tensor,
    numbers: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Numbers the seeds. A repeated seed keeps all its rows, and its edges use the last one."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = rows < tl.load(count)
    slots = _slots_of(tl.load(keys + rows, mask=live, other=0), live, table, size)
    tl.atomic_max(numbers + slots, rows, mask=live, sem="relaxed")


@triton.jit(do_not_specialize=["stream", "fanout", "size"])
def draw(
    offsets: tl.tensor,
    sources: tl.tensor,
    target_keys: tl.tensor,
    frontier_start: tl.tensor,
    frontier_end: tl.tensor,
    stream: tl.tensor,
    salt: tl.tensor,
    fanout: tl.tensor,
    degrees: tl.tensor,
    edges: tl.tensor,
    table: tl.tensor,
    size: tl.tensor,
    numbers: tl.tensor,
    source_keys: tl.tensor,
    source_count: tl.tensor,
    sender_numbers: tl.tensor,
    sender_count: tl.tensor,
    WIDTH: tl.constexpr,
    TARGETS: tl.constexpr,
    DRAWS: tl.constexpr,
) -> None:
    """Samples one relation at one hop. Each target's row of `edges` gets its sources' slots."""
    salted = tl.load(salt) ^ stream
    end = tl.load(frontier_end)
    start = tl.load(frontier_start) + tl.program_id(0) * TARGETS
    draws = tl.arange(0, DRAWS)[None, :]
    for first in range(start, end, tl.num_programs(0) * TARGETS):
        targets = first + tl.arange(0, TARGETS)[:, None]
        present = targets < end
        keys = tl.load(target_keys + targets, mask=present, other=0)
        nodes = keys.to(tl.int32)
        begin = tl.load(offsets + nodes, mask=present, other=0)
        degree = tl.load(offsets + nodes + 1, mask=present, other=0) - begin
        taken = tl.minimum(degree, fanout)
        tl.store(degrees + targets, taken.to(tl.int32), mask=present)

        # Floyd's algorithm: make every draw at once, and then replace the repeats in order.
        last = degree - taken + draws
        picks = _random(_random(salted, nodes), draws) % (last + 1)
        picks = tl.where(degree > fanout, picks, last).to(tl.int32)
        for this in range(1, fanout):
            pick = tl.sum(tl.where(draws == this, picks, 0), 1, keep_dims=True)
            repeats = tl.sum(((picks == pick) & (draws < this)).to(tl.int32), 1, keep_dims=True)
            picks = tl.where((draws == this) & (repeats > 0), last.to(tl.int32), picks)

        found = tl.load(sources + begin + picks, mask=draws < taken, other=0)
        found = tl.ravel((keys >> _ID_BITS << _ID_BITS) | found)
        live = tl.ravel(draws < taken)
        slots = _slots_of(found, live, table, size)
        tl.store(edges + tl.ravel(targets.to(tl.int64) * WIDTH + draws), slots, mask=live)
        is_first, given = _number(numbers, slots, live, source_count)
        tl.store(source_keys + given, found, mask=is_first)
        _number(sender_numbers, slots, live, sender_count)


@triton.jit
def resolve(
    degrees: tl.tensor,
    edges: tl.tensor,
    target_count: tl.tensor,
    numbers: tl.tensor,
    sender_numbers: tl.tensor,
    senders: tl.tensor,
    WIDTH: tl.constexpr,
    TARGETS: tl.constexpr,
    DRAWS: tl.constexpr,
) -> None:
    """Replaces each edge's slot with its source's index in `senders`, which lists node numbers."""
    count = tl.load(target_count)
    draws = tl.arange(0, DRAWS)[None, :]
    for first in range(tl.program_id(0) * TARGETS, count, tl.num_programs(0) * TARGETS):
        targets = first + tl.arange(0, TARGETS)[:, None]
        live = draws < tl.load(degrees + targets, mask=targets < count, other=0)
        at = edges + targets.to(tl.int64) * WIDTH + draws
        slots = tl.load(at, mask=live, other=0)
        places = tl.load(sender_numbers + slots, mask=live, other=0)
        tl.store(senders + places, tl.load(numbers + slots, mask=live, other=0), mask=live)
        tl.store(at, places, mask=live)
