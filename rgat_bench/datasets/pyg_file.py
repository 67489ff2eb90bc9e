"""Reads a `Data` or `HeteroData` that `torch.save` wrote, without running any code from it."""

from pathlib import Path
from typing import Any

import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData, storage
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.feature_store import TensorAttr
from torch_geometric.data.graph_store import EdgeAttr

from rgat_bench.errors import InputError
from rgat_bench.files.arrays import load_tensors

_PYG_CLASSES = [
    *(Data, HeteroData, EdgeIndex, DataEdgeAttr, DataTensorAttr, EdgeAttr, TensorAttr),
    *(storage.BaseStorage, storage.GlobalStorage, storage.NodeStorage, storage.EdgeStorage),
]


def read_pyg_file(path: Path, name: str) -> Any:
    if not hasattr(torch.serialization, "add_safe_globals"):
        raise InputError(
            f"reading {path} safely needs torch 2.4 or later; or pass the graph itself"
        )
    torch.serialization.add_safe_globals(_PYG_CLASSES)
    match saved := load_tensors(path, mapped=True):
        case (dict(attributes), None, kind) if kind in (Data, HeteroData):
            return kind.from_dict(attributes)  # an InMemoryDataset's processed file of one graph
        case (Data() | HeteroData() as graph, slices) if _is_one_graph(slices):
            return graph  # as OGB and older versions of PyG write it
    return saved


def _is_one_graph(slices: Any) -> bool:
    """A collated dataset lists where each graph's part of each attribute starts and ends."""
    if isinstance(slices, dict):
        return all(map(_is_one_graph, slices.values()))
    return slices is None or (isinstance(slices, torch.Tensor) and len(slices) == 2)
