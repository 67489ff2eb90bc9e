"""Offers an array of features to the prepared store, which reads it in place or converts it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.graph.features import FeatureTable, array_reader, dtype_name, tensor_over
from rgat_bench.graph.stores.parts import FeatureSource
from rgat_bench.graph.stores.prepared import fingerprint


class FeatureFile(NamedTuple):
    file: Path
    values: np.ndarray
    """The mapped file, in whatever type and memory order it has."""
    encoded: FeatureTable | None = None
    """The same rows, if `generate` wrote them in a type other than fp32."""

    def source(self) -> FeatureSource:
        values = self.values
        table = self.encoded
        dtype = "fp16" if values.dtype == np.float16 else "fp32"
        if table:
            dtype = dtype_name(table.rows.dtype)
        elif values.dtype in (np.float32, np.float16) and values.flags.c_contiguous:
            table = FeatureTable.over(values)
        origin = {"files": fingerprint(self.file)}
        given = self.encoded.reader() if self.encoded else array_reader(values)
        return FeatureSource(
            *(len(values), values.shape[1], dtype, self._between, table, origin, given),
            is_borrowed=True,
            file=self.file,
            may_be_huge=True,
        )

    def _between(self, start: int, end: int) -> FeatureTable:
        if self.encoded:
            return self.encoded.between(start, end)
        return FeatureTable(tensor_over(np.ascontiguousarray(self.values[start:end], np.float32)))


def constant_features(node_count: int) -> FeatureSource:
    """Gives a type without features one constant feature, so that its nodes share an embedding."""
    table = FeatureTable(torch.ones(node_count, 1, dtype=torch.float32))
    return FeatureSource(
        node_count, 1, "fp32", table.between, table, {"constant": node_count}, table.reader()
    )
