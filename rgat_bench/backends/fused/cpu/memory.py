"""Memory that outlives a batch: the packed weights, the hidden rows and each thread's scratch."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rgat_bench.backends.fused.cpu.instruction_sets import CHUNK, LINE, VALUE_BYTES
from rgat_bench.backends.fused.cpu.kernels.attention import HEAD_GROUP
from rgat_bench.backends.fused.cpu.kernels.sums import ROWS_AHEAD
from rgat_bench.backends.fused.cpu.records import Rows, address_of
from rgat_bench.backends.widths import round_up

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 32 << 20
_HEADROOM = 1.25  # costs nothing until it is touched
_MIN_EDGES = 4096


class Arena:
    """Hands out zeroed arrays from large slabs, for which NumPy requests huge pages."""

    def __init__(self) -> None:
        self._slabs: list[np.ndarray] = []
        self._free = np.empty(0, np.uint8)

    def array(self, dtype: type, *shape: int) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._slabs.append(slab := np.empty(max(size, _SLAB_BYTES) + _HUGE_PAGE, np.uint8))
            self._free = slab[-address_of(slab) % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[round_up(size, LINE) :]
        taken[:] = 0
        return taken.view(dtype).reshape(shape)

    def store(self, values: Tensor) -> int:
        """Copies the values, and returns their address."""
        source = values.contiguous().numpy()
        copy = self.array(source.dtype.type, *source.shape)
        copy[...] = source
        return address_of(copy)


class Workspace:
    """Holds the rows between a batch's layers. A batch writes every row before it reads it."""

    def __init__(self) -> None:
        self._buffers: dict[object, tuple[np.ndarray, int]] = {}

    def memory(self, name: object, size: int) -> int:
        """Returns the address of `size` bytes, valid until a larger request for this `name`."""
        if name not in self._buffers or len(self._buffers[name][0]) < size + LINE:
            buffer = np.empty(int(size * _HEADROOM) + LINE, np.uint8)
            self._buffers[name] = buffer, round_up(address_of(buffer), LINE)
        return self._buffers[name][1]

    def rows(self, name: object, count: int, width: int, row_format: str) -> Rows:
        row_bytes = width * VALUE_BYTES[row_format]
        address = self.memory(name, count * (row_bytes + 4))
        scales = address + count * row_bytes if row_format == "int8" else 0
        return Rows(address, width, row_bytes, scales)


class Limits(NamedTuple):
    """Holds the maximum sizes over all steps of a network."""

    tile_bytes: int
    tile_rows: int
    heads: int
    input_width: int
    output_width: int
    sum_bytes: int
    degree: int


class RowList(NamedTuple):
    addresses: np.ndarray
    scales: np.ndarray
    padded: np.ndarray
    """Copies of the rows that are narrower than a chunk."""


class Scratch(NamedTuple):
    """One thread's own memory."""

    tile: np.ndarray
    tile_scales: np.ndarray
    unscaled: np.ndarray
    sums: np.ndarray
    """The sums of a task's targets, which are zero between tasks."""
    discarded: np.ndarray
    """Receives the products of the padding rows in a tile's last block."""
    sum_rows: np.ndarray
    targets: np.ndarray
    first_edges: np.ndarray
    source_rows: RowList
    target_rows: RowList
    target_scores: np.ndarray
    weights: np.ndarray

    @classmethod
    def within(cls, limits: Limits) -> "Scratch":
        new, rows = Arena().array, limits.tile_rows
        edges = max(_MIN_EDGES, limits.degree)

        def row_list(count: int) -> RowList:
            padded = np.empty((count, 4 * CHUNK), np.uint8)
            return RowList(new(np.int64, count + ROWS_AHEAD), new(np.float32, count), padded)

        return cls(
            tile=new(np.uint8, limits.tile_bytes),
            tile_scales=new(np.float32, round_up(limits.heads, HEAD_GROUP) * rows),
            unscaled=new(np.float32, HEAD_GROUP * limits.input_width),
            sums=new(np.uint8, limits.sum_bytes),
            discarded=new(np.float32, limits.output_width),
            sum_rows=new(np.int64, rows),
            targets=new(np.int64, rows),
            first_edges=new(np.int64, rows + 1),
            source_rows=row_list(edges),
            target_rows=row_list(rows),
            target_scores=new(np.float32, rows, HEAD_GROUP),
            weights=new(np.float32, edges, HEAD_GROUP),
        )
