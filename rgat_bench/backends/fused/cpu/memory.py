"""Memory that outlives a batch: the packed weights, a batch's space and each thread's scratch."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.fused.cpu.guards import (
    GUARD_BYTES,
    GUARD_VALUE,
    MAX_GUARDS,
    is_checking,
    require_intact,
)
from rgat_bench.backends.fused.cpu.instruction_sets import LINE, MIN_HEAD_BYTES
from rgat_bench.backends.fused.cpu.kernels.attention import HEAD_GROUP
from rgat_bench.backends.fused.cpu.kernels.sums import ROWS_AHEAD
from rgat_bench.backends.fused.cpu.pointers import (
    Address,
    Floats,
    Int64s,
    address_of,
    at,
    compiled,
    layout_of,
    records,
    size_of,
)
from rgat_bench.backends.fused.cpu.records import BoundTerm, Space
from rgat_bench.backends.widths import round_up

MAX_WANTED_ROWS = 1024
"""More would have left the cache again before a tile reads them."""
_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 32 << 20
_GROWTH = 2  # costs nothing until it is touched
_START, _FREE, _END = map(Space._fields.index, ("start", "free", "end"))


class Arena:
    """Hands out zeroed arrays from large slabs, for which NumPy requests huge pages."""

    def __init__(self) -> None:
        self._slabs: list[np.ndarray] = []
        self._free = np.empty(0, np.uint8)
        self._guard_bytes = GUARD_BYTES if is_checking() else 0
        self._guards: list[int] = []

    def array(self, dtype: type, *shape: int) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        guarded = size + self._guard_bytes
        if guarded > len(self._free):
            self._slabs.append(slab := np.empty(max(guarded, _SLAB_BYTES) + _HUGE_PAGE, np.uint8))
            self._free = slab[-address_of(slab) % _HUGE_PAGE :]
        taken = self._free[:size]
        taken[:] = 0
        if self._guard_bytes:
            self._free[size:guarded] = GUARD_VALUE
            self._guards.append(address_of(self._free) + size)
        self._free = self._free[round_up(guarded, LINE) :]
        return taken.view(dtype).reshape(shape)

    def check_guards(self) -> None:
        require_intact(self._guards, "a thread's scratch memory")

    def store(self, values: Tensor) -> int:
        """Copies the values, and returns their address."""
        source = values.contiguous().numpy()
        copy = self.array(source.dtype.type, *source.shape)
        copy[...] = source
        return address_of(copy)

    def store_float(self, value: float) -> int:
        return self.store(torch.tensor([value], dtype=torch.float32))

    def store_records(self, kind: type, items: Sequence[Any]) -> int:
        return self.store(torch.from_numpy(records(kind, items).view(np.uint8)))


class SpaceFullError(Exception):
    pass


Allocate = Callable[[int], np.ndarray]
"""Returns this many bytes, which take no memory until they are touched."""


def in_memory(size: int) -> np.ndarray:
    return np.empty(size, np.uint8)


def in_scratch_file(folder: Path, size: int) -> np.ndarray:
    """The file has no name, so it goes when the array or the process does."""
    with TemporaryFile(dir=folder) as file:
        return np.asarray(np.memmap(file, np.uint8, "w+", shape=size))


class Workspace:
    """Owns a `Space`. Compiled code that finds it full raises, and is run again in a larger one."""

    def __init__(self, size: int, allocate: Allocate = in_memory) -> None:
        self._allocate = allocate
        self.is_guarded = is_checking()
        self._guards = np.zeros(1 + MAX_GUARDS * self.is_guarded, np.int64)
        self._space = np.zeros(len(Space._fields), np.int64)
        self.address = address_of(self._space)
        self._memory: list[np.ndarray] = []
        self._resize(size)

    @property
    def used(self) -> int:
        return int(self._space[_FREE] - self._space[_START])

    @property
    def is_full(self) -> bool:
        return bool(self._space[_FREE] > self._space[_END])

    def clear(self) -> None:
        self._space[_FREE] = self._space[_START]
        self._guards[0] = 0

    def grow(self) -> None:
        self._resize(_GROWTH * self.used)

    def check_guards(self) -> None:
        require_intact(self._guards[1 : 1 + self._guards[0]].tolist(), "a batch's memory")

    def _resize(self, size: int) -> None:
        """Whenever this is interrupted, the space points to memory that is still held."""
        self._guards[0] = 0
        self._memory.append(memory := self._allocate(size + LINE))
        start = round_up(address_of(memory), LINE)
        guards = address_of(self._guards) if self.is_guarded else 0
        self._space[:] = Space(start=start, free=start, end=start + size, guards=guards)
        del self._memory[:-1]


@compiled
def clear(space: Any) -> None:
    space.free = space.start
    if space.guards:
        space.guards[0] = 0


@compiled
def take(space: Any, kind: Any, count: int) -> Any:
    """Returns room for records or numbers, which starts at a cache line and holds anything."""
    address = space.free
    size = count * size_of(kind)
    space.free += (size + (GUARD_BYTES if space.guards else 0) + LINE - 1) & -LINE
    if space.free > space.end:
        raise SpaceFullError
    if space.guards:
        _set_guard(space.guards, address + size)
    return at(kind, address)


@compiled
def give_back(space: Any, free: int) -> None:
    """Frees all that was taken since `space.free` had this value. A broken guard stays listed."""
    space.free = free
    guards = space.guards
    while guards and guards[0] and guards[guards[0]] >= free:
        for byte in range(GUARD_BYTES):
            if at(np.uint8, guards[guards[0]])[byte] != GUARD_VALUE:
                space.free = (guards[guards[0]] + GUARD_BYTES + LINE - 1) & -LINE
                return
        guards[0] -= 1


@compiled
def _set_guard(guards: Any, address: int) -> None:
    if guards[0] < MAX_GUARDS:
        guards[0] += 1
        guards[guards[0]] = address
        for byte in range(GUARD_BYTES):
            at(np.uint8, address)[byte] = GUARD_VALUE


@compiled
def take_zeroed(space: Any, kind: Any, count: int) -> Any:
    taken = take(space, kind, count)
    for byte in range(count * size_of(kind)):
        at(np.uint8, taken)[byte] = 0
    return taken


class Limits(NamedTuple):
    """Holds the maximum sizes over all steps of a network."""

    tile_bytes: int
    tile_rows: int
    heads: int
    input_width: int
    output_width: int
    sum_bytes: int
    degree: int
    edge_width: int
    """Is the width of the edges' features, and at least 1 if any term has rules for its edges."""


class RowList(NamedTuple):
    nodes: Int64s
    addresses: Int64s
    scales: Floats


class Scratch(NamedTuple):
    """One thread's own memory."""

    tile: Address
    tile_scales: Floats
    unscaled: Address
    sums: Address
    """The sums of a task's targets, which are zero between tasks."""
    passed_rows: Address
    passed_scales: Floats
    follower: Annotated[int, BoundTerm]
    """Within a chain, an update leaves a task's rows here, and this term reads them."""
    spare_row: Floats
    """Receives the products of the padding rows in a tile's last block, and a row of logits."""
    sum_rows: Int64s
    targets: Int64s
    first_edges: Int64s
    total_weights: Floats
    source_rows: RowList
    target_rows: RowList
    wanted_rows: Int64s
    """Has the addresses of the rows that the listed tile will read."""
    wanted_count: int
    target_scores: Floats
    weights: Floats
    log_totals: Floats
    """Has the logarithm of each head's total so far, where terms share a softmax."""
    edge_places: Int64s
    edge_rows: Int64s
    loop_row: Floats
    max_edges: int
    stage_nanoseconds: Int64s
    thread: int
    """Names the thread in a trace. It is 0 for whichever thread has called."""


def new_scratch(limits: Limits, arena: Arena, stage_nanoseconds: np.ndarray, thread: int) -> int:
    def new(dtype: type, count: int) -> int:
        return address_of(arena.array(dtype, count))

    def row_list(count: int) -> RowList:
        return RowList(
            nodes=new(np.int64, count),
            addresses=new(np.int64, count + ROWS_AHEAD),
            scales=new(np.float32, count),
        )

    rows, edges = limits.tile_rows, limits.degree
    scratch = Scratch(
        tile=new(np.uint8, limits.tile_bytes),
        tile_scales=new(np.float32, round_up(limits.heads, HEAD_GROUP) * rows),
        unscaled=new(np.float32, HEAD_GROUP * limits.input_width),
        sums=new(np.uint8, limits.sum_bytes),
        passed_rows=new(np.uint8, limits.sum_bytes),
        passed_scales=new(np.float32, limits.sum_bytes // LINE),
        follower=new(np.uint8, layout_of(BoundTerm).itemsize),
        spare_row=new(np.float32, limits.output_width),
        sum_rows=new(np.int64, rows),
        targets=new(np.int64, rows),
        first_edges=new(np.int64, rows + 1),
        total_weights=new(np.float32, rows),
        source_rows=row_list(edges),
        target_rows=row_list(rows),
        wanted_rows=new(np.int64, MAX_WANTED_ROWS),
        wanted_count=0,
        target_scores=new(np.float32, rows * HEAD_GROUP),
        weights=new(np.float32, edges * HEAD_GROUP + LINE),
        log_totals=new(np.float32, limits.sum_bytes // MIN_HEAD_BYTES),
        edge_places=new(np.int64, edges if limits.edge_width else 1),
        edge_rows=new(np.int64, edges if limits.edge_width else 1),
        loop_row=new(np.float32, max(1, limits.edge_width)),
        max_edges=edges,
        stage_nanoseconds=address_of(stage_nanoseconds),
        thread=thread,
    )
    return arena.store_records(Scratch, [scratch])


@compiled
def sum_stride(width: int) -> int:
    """One spare line keeps the rows of sums out of each other's cache sets."""
    return 4 * width + LINE
