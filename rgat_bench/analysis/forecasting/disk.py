"""Measures a disk on an uncached scratch file, which it reads as a run would."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.files.arrays import map_array
from rgat_bench.graph.features import FeatureTable, tensor_over
from rgat_bench.graph.paging import expect_scattered_reads, request
from rgat_bench.graph.stores.arrays import array_file

_PIECE_BYTES = 1 << 24
_ROUNDS, _FAULTS = 3, 200
_SHARE_READ = 1 / 64  # denser reads would merge, as those in a far larger file cannot


class DiskRates(NamedTuple):
    write_bytes: float
    read_bytes: float
    rows: dict[int, tuple[float, float]]
    """For each size of row, these are the lowest and highest rows/s with read-ahead."""
    faults: float
    """These are single page faults a second, as when the sampler reads edges from disk."""
    lone_pages: float
    """The same where the system reads nothing around the page, as for a row that was evicted."""


def measure_disk(folder: Path, size: int, row_sizes: set[int]) -> DiskRates:
    file = folder / "disk.npy"
    rng = np.random.default_rng(0)
    piece = rng.integers(256, size=_PIECE_BYTES, dtype=np.uint8)

    def write() -> None:
        with array_file(file, np.uint8, [size]) as append:
            for number in range(size // _PIECE_BYTES):
                append(piece ^ (number % 256))

    def read() -> None:
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(piece.data):
                pass

    def faults_per_second(is_lone: bool) -> float:
        _evict(file)
        values = map_array(file)
        places = rng.integers(size, size=_FAULTS * (10 if is_lone else 1))
        if is_lone:
            expect_scattered_reads(tensor_over(values))
        return len(places) / _seconds(lambda: values[places])

    def rows_per_second(row_bytes: int) -> float:
        _evict(file)
        table = FeatureTable.over(map_array(file).reshape(-1, row_bytes)).on_disk()
        request(table.rows, np.zeros(1, np.int64))  # compiles
        ids = torch.from_numpy(rng.integers(len(table), size=int(_SHARE_READ * size / 4096)))
        return len(ids) / _seconds(lambda: table.select(ids))

    written = size / _seconds(write)
    _evict(file)
    streamed = size / _seconds(read)
    faults = (faults_per_second(False), faults_per_second(True))
    rates = {row: sorted(rows_per_second(row) for _ in range(_ROUNDS)) for row in row_sizes}
    file.unlink()
    rows = {row: (found[0], found[-1]) for row, found in rates.items()}
    return DiskRates(written, streamed, rows, *faults)


def _evict(file: Path) -> None:
    with file.open("rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
