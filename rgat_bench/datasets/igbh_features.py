"""IGBH's feature files: mapped where they lie, or converted into the prepared store."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.datasets.arrays import write_table
from rgat_bench.datasets.features import DTYPES, FeatureTable, row_bytes, tensor_over
from rgat_bench.datasets.files import load_tensors, map_array
from rgat_bench.datasets.graph import MAX_NODES
from rgat_bench.datasets.igbh_layout import NODE_TYPES, OFFICIAL_WIDTH
from rgat_bench.datasets.prepared import Part, fingerprint
from rgat_bench.errors import InputError


class FeatureFile(NamedTuple):
    file: Path
    values: np.ndarray
    """Mapped, in whatever type and order the file has."""

    @property
    def own_dtype(self) -> str:
        return "fp16" if self.values.dtype == np.float16 else "fp32"

    def serves_as(self, dtype: str) -> bool:
        """Whether the kernels can read it in place."""
        wanted = {"fp32": np.float32, "fp16": np.float16}.get(dtype, object)
        return self.values.dtype == wanted and self.values.flags.c_contiguous

    def part(self, dtype: str) -> Part:
        count, width = self.values.shape
        write = partial(
            write_table, shape=(count, width), between=self._between, dtype=DTYPES[dtype]
        )
        size = count * row_bytes(width, DTYPES[dtype])
        origin = {"files": fingerprint(self.file), "width": width}
        return Part(f"features-{dtype}-{self.file.parent.name}", origin, size, write)

    def _between(self, start: int, end: int) -> FeatureTable:
        return FeatureTable(tensor_over(np.ascontiguousarray(self.values[start:end], np.float32)))


def feature_files(folder: Path, dtype: str | None) -> dict[str, FeatureFile]:
    """The half-precision file serves where it is what is wanted, or all that there is."""
    found, width = {}, None
    # The small types come first because they have headers, which give the width of the rest.
    for node_type in reversed(NODE_TYPES):
        file, half = (folder / node_type / name for name in ("node_feat.npy", "node_feat_fp16.pt"))
        if half.exists() and (dtype == "fp16" or not file.exists()):
            file, values = half, _map_half(half)
        else:
            values = np.asarray(map_array(file, headerless_row=(width or OFFICIAL_WIDTH,)))
        width = width or values.shape[-1]
        if values.ndim != 2 or values.shape[1] != width or not 0 < len(values) <= MAX_NODES:
            raise InputError(f"{file} has shape {values.shape}, not (nodes, {width})")
        found[node_type] = FeatureFile(file, values)
    return {node_type: found[node_type] for node_type in NODE_TYPES}


def _map_half(file: Path) -> np.ndarray:
    tensor = load_tensors(file, mapped=True)
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float16:
        raise InputError(f"{file} must hold one half-precision tensor")
    return tensor.detach().numpy()
