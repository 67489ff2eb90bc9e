"""The format of prepared and shared stores: a manifest, and plain .npy files that are mapped."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from rgat_bench.datasets.disk import write_atomically
from rgat_bench.datasets.features import FeatureTable, tensor_over
from rgat_bench.datasets.files import map_array
from rgat_bench.datasets.graph import Adjacency
from rgat_bench.errors import InputError, reading

FORMAT = 1
MANIFEST = "manifest.json"
SAFE_POINT = "rows-done"
_BITS = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.int8}  # NumPy lacks these two
_PIECE_VALUES = 1 << 22
_SAFE_POINT_BYTES = 1 << 30


def write_manifest(folder: Path, entries: dict[str, Any]) -> None:
    write_atomically(folder / MANIFEST, json.dumps({"format": FORMAT} | entries, indent=1))


def read_manifest(folder: Path) -> dict[str, Any]:
    with reading(file := folder / MANIFEST, "a store's manifest"):
        manifest = json.loads(file.read_bytes())
        if manifest["format"] != FORMAT:
            raise InputError(f"{file} has format {manifest['format']}: upgrade rgat-bench")
    return manifest


@contextmanager
def array_file(
    file: Path, dtype: DTypeLike, shape: Sequence[int], kept_rows: int = 0
) -> Iterator[Callable[[np.ndarray], object]]:
    """Gives a function that appends values. A full disk is then an error, not a bus error."""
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


def write_table(
    folder: Path,
    shape: tuple[int, int],
    between: Callable[[int, int], FeatureTable],
    dtype: torch.dtype,
) -> Iterator[int]:
    """Converts rows, carrying on from where an earlier attempt stopped. Yields the bytes done."""
    count, width = shape
    safe_point = folder / SAFE_POINT
    done = int(safe_point.read_text()) if safe_point.exists() else 0
    row_bytes, piece = width * dtype.itemsize, max(1, _PIECE_VALUES // width)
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
                encoded = between(start, min(start + piece, end)).converted(dtype)
                rows(as_bits(encoded.rows))
                if encoded.scales is not None:
                    scales(encoded.scales.numpy())
                yield len(encoded) * row_bytes
        write_atomically(safe_point, str(end))
    safe_point.unlink()


def map_table(folder: Path, dtype: torch.dtype) -> FeatureTable:
    rows = tensor_over(map_array(folder / "rows.npy")).view(dtype)
    return FeatureTable(
        rows, tensor_over(map_array(folder / "scales.npy")) if dtype.itemsize == 1 else None
    )


def map_adjacency(folder: Path) -> Adjacency:
    # Through torch, so that Numba sees one type of array whether or not it is mapped.
    return Adjacency(
        *(tensor_over(map_array(folder / f"{n}.npy")).numpy() for n in Adjacency._fields)
    )


def as_bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(_BITS.get(tensor.dtype, tensor.dtype)).numpy()


def stored_type(dtype: torch.dtype) -> np.dtype:
    return as_bits(torch.empty(0, dtype=dtype)).dtype
