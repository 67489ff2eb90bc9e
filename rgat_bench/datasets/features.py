"""One node type's feature rows, in any of the supported number formats."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
}
_LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
_PIECE_ROWS = 8192


@dataclass(frozen=True)
class FeatureTable:
    """Node `i` has the features `rows[i]`, times `scales[i]` in the 8-bit formats."""

    rows: torch.Tensor
    scales: torch.Tensor | None = None

    @classmethod
    def over(cls, array: np.ndarray) -> "FeatureTable":
        """Shares the array's memory, so a mapped file stays on disk."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return cls(torch.from_numpy(array))

    @classmethod
    def empty(
        cls, count: int, width: int, dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> "FeatureTable":
        scales = torch.empty(count, device=device) if dtype in _LARGEST else None
        return cls(torch.empty(count, width, dtype=dtype, device=device), scales)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    def read(self, ids: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The features of these nodes, decoded."""
        if self.scales is None:
            return self.rows.index_select(0, ids).to(dtype)
        # index_select has no fp8 kernel in older torch.
        stored = self.rows.view(torch.int8).index_select(0, ids).view(self.rows.dtype)
        return (stored.float() * self.scales[ids, None]).to(dtype)

    def write(self, start: int, values: torch.Tensor) -> None:
        """Encodes `values` into the rows from `start` on."""
        span = slice(start, start + len(values))
        values = values.to(self.rows.device, non_blocking=True)
        if self.scales is not None:
            scales = values.abs().amax(dim=1).clamp_min(1e-30) / _LARGEST[self.rows.dtype]
            self.scales[span] = scales
            values = values / scales[:, None]
        self.rows[span] = values if self.rows.is_floating_point() else values.round()

    def fill_from(self, source: "FeatureTable", ids: torch.Tensor) -> None:
        """Writes the source's rows `ids` to the start of this table, with little spare memory."""
        for start in range(0, len(ids), _PIECE_ROWS):
            self.write(start, source.read(ids[start : start + _PIECE_ROWS]))

    def converted(self, dtype: torch.dtype) -> "FeatureTable":
        if dtype == self.rows.dtype:
            return self
        table = FeatureTable.empty(len(self), self.width, dtype)
        table.fill_from(self, torch.arange(len(self)))
        return table
