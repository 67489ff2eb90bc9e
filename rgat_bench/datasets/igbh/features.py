"""Opens IGBH's feature files, which are mapped in place or converted into the prepared store."""

from pathlib import Path

import numpy as np
import torch

from rgat_bench.datasets.feature_files import FeatureFile
from rgat_bench.datasets.igbh.layout import NODE_TYPES, OFFICIAL_WIDTH
from rgat_bench.errors import InputError
from rgat_bench.files.arrays import load_tensors, map_array
from rgat_bench.graph.features import (
    DTYPES,
    FeatureTable,
    tensor_over,
)
from rgat_bench.graph.stores.arrays import stored_type
from rgat_bench.graph.topology import MAX_NODES


def feature_files(folder: Path, dtype: str | None) -> dict[str, FeatureFile]:
    found, width = {}, None
    # The small types come first because they have headers, which give the width of the rest.
    for node_type in reversed(NODE_TYPES):
        found[node_type] = _open(folder / node_type, dtype, width or OFFICIAL_WIDTH)
        file, values, _ = found[node_type]
        width = width or values.shape[-1]
        if values.ndim != 2 or values.shape[1] != width or not 0 < len(values) <= MAX_NODES:
            raise InputError(f"{file} has shape {values.shape}, not (nodes, {width})")
    return {node_type: found[node_type] for node_type in NODE_TYPES}


def encoded_files(folder: Path, dtype: str) -> tuple[Path, Path]:
    """Returns the files of one node type's generated rows and, for 8-bit types, their scales."""
    name = "node_feat.npy" if dtype == "fp32" else f"node_feat_{dtype}.npy"
    return folder / name, folder / f"node_scales_{dtype}.npy"


def _open(folder: Path, dtype: str | None, width: int) -> FeatureFile:
    """Maps one type's features. It uses the fp16 file if fp16 is wanted or no fp32 file exists."""
    file, half = folder / "node_feat.npy", folder / "node_feat_fp16.pt"
    if half.exists() and (dtype == "fp16" or not file.exists()):
        return FeatureFile(half, _map_half(half))
    stored = next((name for name in DTYPES if encoded_files(folder, name)[0].exists()), "fp32")
    if stored != "fp32":
        return _map_encoded(folder, stored)
    return FeatureFile(file, np.asarray(map_array(file, headerless_row=(width,))))


def _map_encoded(folder: Path, dtype: str) -> FeatureFile:
    file, scale_file = encoded_files(folder, dtype)
    values, scales = np.asarray(map_array(file)), None
    if values.dtype != stored_type(DTYPES[dtype]) or not values.flags.c_contiguous:
        raise InputError(f"{file} does not hold {dtype} rows as `generate` writes them")
    if values.itemsize == 1:
        scales = map_array(scale_file)
        if scales.dtype != np.float32 or scales.shape != values.shape[:1]:
            raise InputError(f"{scale_file} must hold one float32 for each row of {file.name}")
    rows = tensor_over(values).view(DTYPES[dtype])
    return FeatureFile(
        file, values, FeatureTable(rows, None if scales is None else tensor_over(scales))
    )


def _map_half(file: Path) -> np.ndarray:
    tensor = load_tensors(file, mapped=True)
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float16:
        raise InputError(f"{file} must hold one half-precision tensor")
    return tensor.detach().numpy()
