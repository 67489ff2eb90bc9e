"""Opens array files without running code from them, and checks what they hold."""

import errno
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rgat_bench.errors import InputError, reading
from rgat_bench.files.unpickling import Builders, load_safely

_ZIP_START = b"PK\x03\x04"


def load_tensors(file: Path, mapped: bool = False, builders: Builders | None = None) -> Any:
    """Loads a `torch.save` file of tensors and harmless values, or of what `builders` can make."""
    with reading(file, "a file written by torch.save"):
        with file.open("rb") as stream:
            is_zip = stream.read(len(_ZIP_START)) == _ZIP_START  # as torch itself decides
        try:
            return torch.load(str(file), "cpu", weights_only=True, mmap=mapped and is_zip)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            raise InputError(f"{file} is incomplete; it may still be being written") from error
        except pickle.UnpicklingError as error:
            if is_zip:
                return load_safely(file, mapped, builders or {})
            named = "".join(f" ({name})" for name in re.findall(r"GLOBAL ([\w.]+)", str(error))[:1])
            raise InputError(
                f"{file} holds something other than tensors and plain values{named}, so it was "
                "not loaded; save it again in torch's default format, in which more is accepted"
            ) from error


def map_integers(file: Path) -> np.ndarray:
    tensor = load_tensors(file, mapped=True)
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != 1 or tensor.is_floating_point():
        raise InputError(f"{file} must hold a one-dimensional tensor of integers")
    return tensor.numpy()


def map_array(
    file: Path, headerless_row: tuple[int, ...] | None = None, kinds: str = "iuf"
) -> np.ndarray:
    """Maps a .npy file or, given the shape of one row, a file of bare float32 rows."""
    with reading(file, "a .npy file"), file.open("rb") as stream:
        size = file.stat().st_size
        magic = np.lib.format.MAGIC_PREFIX
        if headerless_row is not None and stream.peek(len(magic))[: len(magic)] != magic:
            row_bytes = 4 * int(np.prod(headerless_row))
            rows = max(1, -(-size // row_bytes))
            shape = (rows, *headerless_row)
            fortran = False
            dtype = np.dtype("<f4")
        elif np.lib.format.read_magic(stream) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(stream)
        if dtype.kind not in kinds:
            raise InputError(f"{file} holds {dtype} values, not numbers")
        needed = stream.tell() + int(np.prod(shape)) * dtype.itemsize
        if size < needed:
            raise InputError(f"{file} is truncated: it has {size:,} bytes and needs {needed:,}")
        if needed == stream.tell():
            return np.empty(shape, dtype)  # there is nothing to map
        return np.memmap(file, dtype, "r", stream.tell(), shape, "F" if fortran else "C")


def check_range(values: np.ndarray, count: int, file: object, what: str, hint: str = "") -> None:
    """Requires each value to be in [0, count), because compiled code uses them as raw indices."""
    if not values.size:
        return
    for extreme in values.min(), values.max():
        if not 0 <= extreme < count:
            raise InputError(f"{file} has {what} {extreme}, outside 0 to {count - 1}{hint}")


def is_integer_mask(values: np.ndarray, count: int) -> bool:
    """Says whether integers look like a mask. With only two nodes, 0 and 1 are plainly ids."""
    is_one_each = count > 2 and values.shape in ((count,), (count, 1))
    return (
        is_one_each and values.dtype.kind in "iu" and bool(values.min() >= 0 and values.max() <= 1)
    )


def find_folder(root: Path, candidates: list[str], marker: str) -> Path:
    """Returns the first of `root`'s candidate subfolders that holds `marker`."""
    for candidate in candidates:
        if (root / candidate / marker).exists():
            return root / candidate
    raise InputError(f"no dataset at {root}: expected {root / candidates[0] / marker}")


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)
