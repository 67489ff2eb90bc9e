"""Builds an adjacency from more edges than memory holds, by an external merge sort."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from rgat_bench.graph.stores.arrays import array_file
from rgat_bench.graph.topology import EdgeList, edge_keys

KEY_BYTES = 8
_BYTES_PER_EDGE = 48  # includes the temporary copies made while a piece's keys are computed
_MIN_PIECE = 1 << 21
_RUNS = 64
_MARKS_PER_PIECE = 4096


def piece_size(edge_count: int, memory_limit: int) -> int:
    """Small pieces sort fastest, and few pieces merge with the fewest seeks."""
    return max(1, min(max(_MIN_PIECE, edge_count // _RUNS), memory_limit // _BYTES_PER_EDGE))


def write_adjacency(
    folder: Path, pieces: Iterable[EdgeList], target_count: int, piece: int
) -> Iterator[int]:
    """Writes offsets.npy and sources.npy, and yields how many edges each step of a pass took."""
    with TemporaryFile(dir=folder) as scratch:
        bounds = [0]
        marks = [np.empty(0, np.int64)]
        stride = max(1, piece // _MARKS_PER_PIECE)
        for edges in pieces:
            keys = edge_keys(*edges)
            keys.sort()
            scratch.write(keys.data)
            marks.append(keys[stride - 1 :: stride].copy())
            bounds.append(bounds[-1] + len(keys))
            yield len(keys)
        scratch.flush()
        # Marks are sampled keys. Cutting at them merges about a piece at a time, despite skew.
        limits = np.sort(np.concatenate(marks))[piece // stride :: piece // stride]
        with (
            array_file(folder / "offsets.npy", np.int64, [target_count + 1]) as offsets,
            array_file(folder / "sources.npy", np.int32, [bounds[-1]]) as sources,
        ):

            def write_offsets(targets: range, keys: np.ndarray, earlier: int) -> None:
                for start in targets[::piece]:
                    firsts = edge_keys(0, np.arange(start, min(start + piece, targets.stop)))
                    offsets(earlier + np.searchsorted(keys, firsts))

            written = next_target = 0
            for keys in _merged(scratch, bounds, limits):
                last_target = int(keys[-1] >> 32)
                write_offsets(range(next_target, last_target + 1), keys, written)
                sources(keys)
                written = written + len(keys)
                next_target = last_target + 1
                yield len(keys)
            write_offsets(range(next_target, target_count + 1), np.empty(0, np.int64), written)


def _merged(scratch: IO[bytes], bounds: list[int], limits: np.ndarray) -> Iterator[np.ndarray]:
    """Merges the sorted runs between `bounds`, and yields the keys in ranges cut at `limits`."""
    if not bounds[-1]:
        return
    runs = np.split(np.asarray(np.memmap(scratch, np.int64, "r")), bounds[1:-1])
    cuts = np.array([[0, *np.searchsorted(run, limits), len(run)] for run in runs])
    for starts, ends in zip(cuts.T, cuts.T[1:], strict=False):
        keys = np.concatenate([run[a:b] for run, a, b in zip(runs, starts, ends, strict=True)])
        if len(keys):
            keys.sort()
            yield keys
