"""One node type's feature rows, in any of the supported number formats."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.errors import InputError
from rgat_bench.graph.formats import FORMATS

DTYPES: dict[str, torch.dtype] = {n: getattr(torch, f.torch_name) for n, f in FORMATS.items()}
_SCALED_TO = {DTYPES[name]: kind.scaled_to for name, kind in FORMATS.items() if kind.scaled_to}
_PIECE_ROWS = 8192
_FP16 = torch.finfo(torch.float16)
TYPICAL_ROWS = 1024
"""This many of a table's first rows are read to estimate the magnitude of its values."""


RowReader = Callable[[np.ndarray], torch.Tensor]
"""Returns a new tensor with these nodes' rows."""


class Columns(NamedTuple):
    """A balanced table holds `(features - centres) / spreads`. Both have a float32 per column."""

    centres: torch.Tensor
    spreads: torch.Tensor

    def to(self, device: torch.device | str) -> "Columns":
        return Columns(self.centres.to(device), self.spreads.to(device))


@dataclass(frozen=True)
class FeatureTable:
    """Node `i` has the features `rows[i]`, times `scales[i]` in the 8-bit formats.

    If there are `columns`, that gives the balanced features, and `decoded` undoes the balancing.
    """

    rows: torch.Tensor
    scales: torch.Tensor | None = None
    request_rows: Callable[[np.ndarray], None] | None = None
    """Starts reading the given rows in the background. Only a table on disk has this."""
    columns: Columns | None = None
    is_private: bool = False
    """Is true if the rows lie in memory of our own, and not in a file or a user's tensor."""

    @classmethod
    def over(cls, array: np.ndarray) -> "FeatureTable":
        return cls(tensor_over(array))

    @classmethod
    def empty(
        cls,
        count: int,
        width: int,
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
        columns: Columns | None = None,
    ) -> "FeatureTable":
        rows = torch.empty(count, width, dtype=dtype, device=device)
        scales = rows.new_empty(count, dtype=torch.float32) if dtype in _SCALED_TO else None
        return cls(rows, scales, columns=columns and columns.to(device), is_private=True)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def bytes(self) -> int:
        return self.rows.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.rows] if self.scales is None else [self.rows, self.scales]

    def between(self, start: int, end: int) -> "FeatureTable":
        scales = None if self.scales is None else self.scales[start:end]
        return FeatureTable(self.rows[start:end], scales, columns=self.columns)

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
        scales = None if self.scales is None else self.scales[ids]
        return FeatureTable(rows.view(self.rows.dtype), scales, columns=self.columns)

    def to(self, device: torch.device | str) -> "FeatureTable":
        scales = None if self.scales is None else self.scales.to(device)
        columns = self.columns and self.columns.to(device)
        return FeatureTable(self.rows.to(device, non_blocking=True), scales, columns=columns)

    def decoded(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        values = self.rows if self.scales is None else self.rows.float() * self.scales[:, None]
        if self.columns:
            values = values * self.columns.spreads + self.columns.centres
        return values.to(dtype)

    def read(self, ids: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Gathers and decodes these nodes' rows."""
        return self.select(ids).decoded(dtype)

    def reader(self) -> RowReader:
        return lambda ids: self.read(torch.from_numpy(ids))

    def write(self, start: int, values: torch.Tensor) -> None:
        """Encodes `values` into the rows from `start` on."""
        span = slice(start, start + len(values))
        if self.columns:
            values = (values - self.columns.centres) / self.columns.spreads
        if self.scales is not None:
            scales = values.abs().amax(dim=1).clamp_min(1e-30) / _SCALED_TO[self.rows.dtype]
            self.scales[span] = scales
            values = values / scales[:, None]
        self.rows[span] = values if self.rows.is_floating_point() else values.round()

    def encoded(self, values: torch.Tensor) -> "FeatureTable":
        """Returns other rows in this table's format."""
        FeatureTable(values).require_fit(dtype_name(self.rows.dtype), is_typical=False)
        table = FeatureTable.empty(len(values), self.width, self.rows.dtype, columns=self.columns)
        table.write(0, values)
        return table

    def put(self, ids: np.ndarray, encoded: "FeatureTable") -> None:
        """Replaces rows. It uses none of torch's threads, which a forked process has lost."""
        self.rows.view(torch.uint8).numpy()[ids] = encoded.rows.view(torch.uint8).numpy()
        if self.scales is not None and encoded.scales is not None:
            self.scales.numpy()[ids] = encoded.scales.numpy()

    def converted(self, dtype: torch.dtype, columns: Columns | None = None) -> "FeatureTable":
        """Balances the rows by `columns`, or else leaves them as balanced as they are."""
        if dtype == self.rows.dtype and not columns:
            return self
        return self.encoded_anew(dtype, columns or self.columns)

    def encoded_anew(self, dtype: torch.dtype, columns: Columns | None) -> "FeatureTable":
        table = FeatureTable.empty(len(self), self.width, dtype, columns=columns)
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

    def copied(self, spare_rows: int = 0) -> "FeatureTable":
        """Copies the table into private memory, for which NumPy requests huge pages."""
        count = len(self) + spare_rows
        size = count * self.width * self.rows.itemsize
        buffer = np.empty(size + 64, np.int8)
        aligned = torch.from_numpy(buffer[-buffer.ctypes.data % 64 :][:size])
        rows = aligned.view(self.rows.dtype).view(count, self.width)
        rows[: len(self)] = self.rows
        scales = (
            None
            if self.scales is None
            else torch.cat([self.scales, self.scales.new_zeros(spare_rows)])
        )
        return FeatureTable(rows, scales, columns=self.columns, is_private=True)


def tensor_over(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory, so a mapped file stays on disk."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def array_reader(values: np.ndarray) -> RowReader:
    """Reads rows in the array's own type, whatever its byte order and memory order."""
    native = values.dtype.newbyteorder("=")
    return lambda ids: torch.from_numpy(np.ascontiguousarray(values[ids], native))


def with_new_rows(read: RowReader, stored: int, new: np.ndarray) -> RowReader:
    """Reads the ids from `stored` on in `new`."""

    def read_either(ids: np.ndarray) -> torch.Tensor:
        is_new = ids >= stored
        old = read(ids[~is_new])
        rows = old.new_empty(len(ids), old.shape[1])
        rows[torch.from_numpy(~is_new)] = old
        rows[torch.from_numpy(is_new)] = torch.tensor(new[ids[is_new] - stored]).to(rows.dtype)
        return rows

    return read_either


def differs_from_fp32(dtype: torch.dtype) -> bool:
    """Says whether a module could tell rows of this type from their conversion to fp32."""
    return dtype == torch.float64 or not dtype.is_floating_point


def row_bytes(width: int, dtype: torch.dtype) -> int:
    return width * dtype.itemsize + (4 if dtype.itemsize == 1 else 0)


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)
