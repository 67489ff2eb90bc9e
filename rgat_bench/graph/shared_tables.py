"""Keeps one copy of the features in nameless shared memory, which this process's workers map."""

import mmap
import os
from collections.abc import Mapping
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.graph.features import Columns, FeatureTable
from rgat_bench.graph.paging import as_bytes, prefer_huge_pages
from rgat_bench.host import numa
from rgat_bench.host.limits import require_memory

_ALIGNMENT = 2 << 20


class _Place(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def within(self, memory: np.ndarray) -> Tensor:
        size = self.dtype.itemsize * int(np.prod(self.shape))
        values = torch.from_numpy(memory[self.offset : self.offset + size])
        return (
            values.view(self.dtype).view(self.shape)
            if size
            else torch.empty(self.shape, dtype=self.dtype)
        )


class SharedTables(NamedTuple):
    """Is sent to processes that have inherited the file's descriptor."""

    descriptor: int
    layouts: dict[str, tuple[_Place, _Place | None, Columns | None]]

    @classmethod
    def copy_of(cls, tables: Mapping[str, FeatureTable], file: IO[bytes]) -> "SharedTables":
        end = 0

        def place_for(values: Tensor) -> _Place:
            nonlocal end
            place = _Place(end, values.dtype, tuple(values.shape))
            end += (values.nbytes // _ALIGNMENT + 1) * _ALIGNMENT
            return place

        layouts = {
            name: (place_for(t.rows), None if t.scales is None else place_for(t.scales), t.columns)
            for name, t in tables.items()
        }
        require_memory(end, "--in-memory")
        file.truncate(end)
        shared = cls(file.fileno(), layouts)
        for table, copy in zip(tables.values(), shared.mapped().values(), strict=True):
            arrays = [as_bytes(tensor) for tensor in copy.tensors]
            numa.interleave(arrays)
            for array, source, target in zip(arrays, table.tensors, copy.tensors, strict=True):
                prefer_huge_pages(array)
                target.copy_(source)
        return shared

    def mapped(self) -> dict[str, FeatureTable]:
        memory = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)
        return {
            name: FeatureTable(
                rows.within(memory), scales and scales.within(memory), columns=columns
            )
            for name, (rows, scales, columns) in self.layouts.items()
        }


def nameless_memory() -> IO[bytes]:
    """Unlike a file in /dev/shm, this is not bound by that folder's size. macOS lacks it."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("rgat-bench features"), "r+b")
    return TemporaryFile()
