"""Memory that every batch reuses. Each batch overwrites whatever it goes on to read."""

import numpy as np
import torch

from rgat_bench.backends.folded import round_up
from rgat_bench.backends.fused_cpu.groups import GROUP
from rgat_bench.backends.fused_cpu.products import TILE_MULTIPLE, Tile, new_tile
from rgat_bench.backends.fused_cpu.simd import LANES, QUAD

_TILE_BYTES_A_THREAD = 700 << 10  # fits the second-level cache beside a panel of weights
_HEADROOM = 1.25  # costs nothing until it is touched


class Workspace:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._buffers: dict[object, np.ndarray] = {}
        self._tiles: dict[int, Tile] = {}

    def matrix(self, name: object, rows: int, columns: int) -> np.ndarray:
        size = rows * columns
        if len(self._buffers.get(name, ())) <= size:
            # NumPy asks for huge pages, but does not align to a cache line.
            buffer = np.empty(int(size * _HEADROOM) + 32, np.float32)
            self._buffers[name] = buffer[-buffer.ctypes.data % 64 // buffer.itemsize :]
        return self._buffers[name][:size].reshape(rows, columns)

    def scores(self, name: str, rows: int, vectors: np.ndarray) -> np.ndarray:
        return self.matrix(name, rows + GROUP, QUAD * len(vectors))

    def sums(self, width: int, heads: int) -> np.ndarray:
        """Each thread's rows for `aggregate`."""
        rows = round_up(heads, QUAD)
        matrix = self.matrix("sums", self._threads * rows, width + LANES)
        return matrix.reshape(self._threads, rows, -1)

    def tile(self, width: int, heads: int, dtype: torch.dtype) -> Tile:
        """Room for as many targets as stay in cache between being aggregated and projected."""
        if width not in self._tiles:
            targets = self._threads * _TILE_BYTES_A_THREAD // (heads * width * dtype.itemsize)
            self._tiles[width] = new_tile(
                heads * round_up(targets + 1, TILE_MULTIPLE), width, dtype
            )
        return self._tiles[width]
