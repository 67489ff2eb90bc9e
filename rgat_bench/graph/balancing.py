"""Decides whether a table's columns must be centred and scaled to survive a narrow number format.

A row has one scale, so a column of years leaves no digits for its neighbours, nor for itself.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgat_bench.graph.features import DTYPES, Columns, FeatureTable, RowReader
from rgat_bench.host.forks import cached_property
from rgat_bench.host.limits import require_memory

_MIN_SAMPLED_ROWS = 1024
_SAMPLED_VALUES = 1 << 21
# Columns of one range lose 1% of their deviation in int8, and 3% in fp8.
_HARMLESS_LOSS = 0.05
_WORTHWHILE_GAIN = 2


def columns_for(read: RowReader, shape: tuple[int, int], formats: Iterable[str]) -> Columns | None:
    """Returns None if each of the formats holds the table about as well as it is."""
    if not (dtypes := [DTYPES[name] for name in formats if name != "fp32"]):
        return None
    count, width = shape
    wanted = min(count, max(_MIN_SAMPLED_ROWS, _SAMPLED_VALUES // width))
    sample = read(np.linspace(0, count - 1, wanted, dtype=np.int64)).float()
    sample = sample[sample.isfinite().all(1)]
    if len(sample) < 2 or (loss := _worst_loss(sample, dtypes, None)) <= _HARMLESS_LOSS:
        return None
    columns = _balanced(sample)
    return columns if _WORTHWHILE_GAIN * _worst_loss(sample, dtypes, columns) < loss else None


def _balanced(sample: Tensor) -> Columns:
    centres = sample.median(0).values  # the zeros of a sparse column stay exact
    # By its deviation alone, a rare value would swamp its row. By its range alone, the usual
    # values of a column of prices would vanish. This takes the middle way.
    spreads = sample.std(0).sqrt() * (sample - centres).abs().amax(0).sqrt()
    usual = min(1.0, float(spreads[spreads > 0].median()))
    return Columns(centres, spreads.where(spreads > 0, usual))


def _worst_loss(sample: Tensor, dtypes: list[torch.dtype], columns: Columns | None) -> float:
    """Returns the largest rounding error of any column, as a share of that column's deviation."""
    varies = (sample != sample[0]).any(0)
    losses = [0.0]
    if not varies.any():
        return 0.0
    for dtype in dtypes:
        table = FeatureTable.empty(len(sample), sample.shape[1], dtype, columns=columns)
        table.write(0, sample)
        errors = (table.decoded() - sample).square().mean(0).sqrt()
        losses.append(float((errors / sample.std(0))[varies].max()))
    return max(losses)


class PlainView(FeatureTable):
    """Shows a balanced table to a plug-in, for which a node's features are `rows[i] * scales[i]`.

    `read` keeps the balanced table's precision. The first use of `rows` encodes the table anew.
    """

    balanced: FeatureTable

    def __init__(self, balanced: FeatureTable) -> None:
        vars(self).update(balanced=balanced)

    def __len__(self) -> int:
        return len(self.balanced)

    @property
    def width(self) -> int:
        return self.balanced.width

    @property
    def rows(self) -> Tensor:
        return self._plain.rows

    @property
    def scales(self) -> Tensor | None:
        return self._plain.scales

    def read(self, ids: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.balanced.read(ids, dtype)

    def as_used(self) -> FeatureTable:
        return vars(self).get("_plain", self.balanced)

    def __new__(cls, *arguments: Any, **fields: Any) -> Any:
        """`dataclasses.replace` names every field, and gets an ordinary table."""
        return FeatureTable(**fields) if fields else super().__new__(cls)

    @cached_property
    def _plain(self) -> FeatureTable:
        require_memory(self.balanced.bytes, "a copy of the features with plain columns")
        return self.balanced.encoded_anew(self.balanced.rows.dtype, None)
