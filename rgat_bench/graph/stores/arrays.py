"""The arrays of prepared and shared stores: plain .npy files that are mapped."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike

from rgat_bench.errors import InputError
from rgat_bench.files.arrays import map_array
from rgat_bench.files.disk import write_atomically
from rgat_bench.graph.features import Columns, FeatureTable, RowReader, tensor_over
from rgat_bench.graph.topology import Adjacency

SAFE_POINT = "rows-done"
COLUMNS = "columns.npy"
_BITS = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.int8}  # NumPy lacks these two
_PIECE_VALUES = 1 << 22
_SAFE_POINT_BYTES = 1 << 30


@contextmanager
def array_file(
    file: Path, dtype: DTypeLike, shape: Sequence[int], kept_rows: int = 0
) -> Iterator[Callable[[np.ndarray], object]]:
    """Yields a function that appends values. Unlike a mapping, it raises if the disk fills."""
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(shape)}
    with file.open("r+b" if kept_rows else "wb") as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        stream.seek(kept_rows * int(np.prod(shape[1:])) * np.dtype(dtype).itemsize, os.SEEK_CUR)
        yield lambda values: stream.write(np.ascontiguousarray(values, dtype).data)
        stream.flush()
        os.fsync(stream.fileno())


def write_array(file: Path, values: np.ndarray) -> None:
    with array_file(file, values.dtype, values.shape) as append:
        append(values)


def write_rows(file: Path, read: RowReader, ids: np.ndarray) -> None:
    first = read(ids[:1]).numpy()
    with array_file(file, first.dtype, [len(ids), first.shape[1]]) as append:
        for piece in np.array_split(ids, 1 + len(ids) * first.shape[1] // _PIECE_VALUES):
            append(read(piece).numpy())


def write_table(
    folder: Path,
    shape: tuple[int, int],
    between: Callable[[int, int], FeatureTable],
    dtype: torch.dtype,
    columns: Columns | None = None,
) -> Iterator[int]:
    """Converts rows, resuming an interrupted attempt. Yields the bytes written by each step."""
    count, width = shape
    safe_point = folder / SAFE_POINT
    done = int(safe_point.read_text()) if safe_point.exists() else 0
    row_bytes = width * dtype.itemsize
    piece = max(1, _PIECE_VALUES // width)
    if columns:
        write_array(folder / COLUMNS, torch.stack(columns).numpy())
    yield done * row_bytes
    for first in range(done, max(count, 1), step := max(1, _SAFE_POINT_BYTES // row_bytes)):
        end = min(first + step, count)
        scale_count = count if dtype.itemsize == 1 else 0
        with (
            array_file(folder / "rows.npy", stored_type(dtype), [count, width], first) as rows,
            array_file(
                folder / "scales.npy", np.float32, [scale_count], min(first, scale_count)
            ) as scales,
        ):
            for start in range(first, end, piece):
                given = between(start, min(start + piece, end))
                encoded = given.converted(dtype, None if given.columns else columns)
                rows(as_bits(encoded.rows))
                if encoded.scales is not None:
                    scales(encoded.scales.numpy())
                yield len(encoded) * row_bytes
        write_atomically(safe_point, str(end))
    safe_point.unlink()


def map_table(
    folder: Path, dtype: torch.dtype, shape: tuple[int | None, ...], is_balanced: bool = False
) -> FeatureTable:
    rows = _map_stored(folder / "rows.npy", stored_type(dtype), shape).view(dtype)
    scales = columns = None
    if dtype.itemsize == 1:
        scales = _map_stored(folder / "scales.npy", np.float32, [len(rows)])
    if is_balanced:
        columns = Columns(*_map_stored(folder / COLUMNS, np.float32, [2, rows.shape[1]]))
    return FeatureTable(rows, scales, columns=columns)


def map_adjacency(folder: Path, target_count: int) -> Adjacency:
    # Going through torch gives Numba one type of array, whether or not it is mapped.
    offsets = _map_stored(folder / "offsets.npy", np.int64, [target_count + 1]).numpy()
    return Adjacency(offsets, _map_stored(folder / "sources.npy", np.int32, [offsets[-1]]).numpy())


def _map_stored(file: Path, dtype: DTypeLike, shape: Sequence[int | None]) -> torch.Tensor:
    """Maps an array and checks its type and shape, which kernels trust. None is any size."""
    values = map_array(file)
    fits = all(wanted in (None, size) for wanted, size in zip(shape, values.shape, strict=False))
    if not (
        fits and values.ndim == len(shape) and values.dtype == dtype and values.flags.c_contiguous
    ):
        raise InputError(f"{file} is damaged: it holds {values.dtype} {values.shape}")
    return tensor_over(values)


def as_bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(_BITS.get(tensor.dtype, tensor.dtype)).numpy()


def stored_type(dtype: torch.dtype) -> np.dtype:
    return as_bits(torch.empty(0, dtype=dtype)).dtype
