"""One node type's feature rows, in any of the supported number formats."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import psutil
import torch
from rich.filesize import decimal

from rgat_bench.errors import InputError
from rgat_bench.graph.formats import FORMATS

DTYPES: dict[str, torch.dtype] = {n: getattr(torch, f.torch_name) for n, f in FORMATS.items()}
_SCALED_TO = {DTYPES[name]: kind.scaled_to for name, kind in FORMATS.items() if kind.scaled_to}
_PIECE_ROWS = 8192
_FP16 = torch.finfo(torch.float16)
TYPICAL_ROWS = 1024
"""This many of a table's first rows are read to estimate the magnitude of its values."""


@dataclass(frozen=True)
class FeatureTable:
    """Node `i` has the features `rows[i]`, times `scales[i]` in the 8-bit formats."""

    rows: torch.Tensor
    scales: torch.Tensor | None = None
    request_rows: Callable[[np.ndarray], None] | None = None
    """Starts reading the given rows in the background. Only a table on disk has this."""

    @classmethod
    def over(cls, array: np.ndarray) -> "FeatureTable":
        return cls(tensor_over(array))

    @classmethod
    def empty(
        cls, count: int, width: int, dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> "FeatureTable":
        scales = torch.empty(count, device=device) if dtype in _SCALED_TO else None
        return cls(torch.empty(count, width, dtype=dtype, device=device), scales)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def bytes(self) -> int:
        return self.rows.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def between(self, start: int, end: int) -> "FeatureTable":
        return FeatureTable(
            self.rows[start:end], None if self.scales is None else self.scales[start:end]
        )

    def on_disk(self) -> "FeatureTable":
        """Returns the table with read-ahead, for a mapped file that will not stay in memory."""
        from rgat_bench.graph import paging  # Numba is slow to load, and scoring needs none

        paging.expect_scattered_reads(self.rows)
        return replace(self, request_rows=partial(paging.request, self.rows))

    def select(self, ids: torch.Tensor, pinned: bool = False) -> "FeatureTable":
        """Gathers these nodes' rows without decoding them."""
        if self.request_rows:
            self.request_rows(ids.numpy())
        # index_select has no fp8 kernel in older torch.
        stored = self.rows if self.scales is None else self.rows.view(torch.int8)
        rows = stored.new_empty(len(ids), stored.shape[1], pin_memory=pinned)
        torch.index_select(stored, 0, ids, out=rows)
        return FeatureTable(
            rows.view(self.rows.dtype), None if self.scales is None else self.scales[ids]
        )

    def to(self, device: torch.device | str) -> "FeatureTable":
        scales = None if self.scales is None else self.scales.to(device)
        return FeatureTable(self.rows.to(device, non_blocking=True), scales)

    def decoded(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if self.scales is None:
            return self.rows.to(dtype)
        return (self.rows.float() * self.scales[:, None]).to(dtype)

    def read(self, ids: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Gathers and decodes these nodes' rows."""
        return self.select(ids).decoded(dtype)

    def write(self, start: int, values: torch.Tensor) -> None:
        """Encodes `values` into the rows from `start` on."""
        span = slice(start, start + len(values))
        if self.scales is not None:
            scales = values.abs().amax(dim=1).clamp_min(1e-30) / _SCALED_TO[self.rows.dtype]
            self.scales[span] = scales
            values = values / scales[:, None]
        self.rows[span] = values if self.rows.is_floating_point() else values.round()

    def converted(self, dtype: torch.dtype) -> "FeatureTable":
        if dtype == self.rows.dtype:
            return self
        table = FeatureTable.empty(len(self), self.width, dtype)
        for start in range(0, len(self), _PIECE_ROWS):
            piece = self.between(start, start + _PIECE_ROWS)
            piece.require_fit(dtype_name(dtype), is_typical=False)
            table.write(start, piece.decoded())
        return table

    def require_fit(self, dtype: str, is_typical: bool = True) -> None:
        """Refuses values that would overflow `dtype` or, if these rows are typical, underflow it.

        Only fp16 has so narrow a range. A value that is not finite stays so in every type.
        """
        if dtype != "fp16" or self.rows.dtype == torch.float16 or not len(self):
            return
        largest = self.decoded().abs().nan_to_num(0, 0).max().item()
        if largest > _FP16.max or (is_typical and 0 < largest < _FP16.smallest_normal):
            raise InputError(
                f"the features reach {largest:.6g}, and fp16 holds {_FP16.smallest_normal:.2g} to "
                f"{_FP16.max:g}; bf16 and fp32 hold them"
            )

    def copied(self) -> "FeatureTable":
        """Copies the table into private memory, for which NumPy requests huge pages."""
        buffer = np.empty(self.rows.nbytes + 64, np.int8)
        aligned = torch.from_numpy(buffer[-buffer.ctypes.data % 64 :][: self.rows.nbytes])
        rows = aligned.view(self.rows.dtype).view(self.rows.shape).copy_(self.rows)
        return FeatureTable(rows, None if self.scales is None else self.scales.clone())


def tensor_over(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory, so a mapped file stays on disk."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def row_bytes(width: int, dtype: torch.dtype) -> int:
    return width * dtype.itemsize + (4 if dtype.itemsize == 1 else 0)


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


def require_memory(needed: int, what: str) -> None:
    if needed > (free := psutil.virtual_memory().available):
        raise InputError(f"{what} needs {decimal(needed)} of memory and {decimal(free)} is free")
