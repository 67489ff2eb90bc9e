"""Reads a `Data` or `HeteroData` that `torch.save` wrote, without running any code from it."""

from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import SparseTensor

from rgat_bench.files.arrays import load_tensors
from rgat_bench.files.unpickling import Build, Builders, Record

_DATA, _HETERO_DATA = (f"{kind.__module__}.{kind.__name__}" for kind in (Data, HeteroData))


def read_pyg_file(path: Path, name: str) -> Any:
    match saved := load_tensors(path, mapped=True, builders=_BUILDERS):
        case (dict(attributes), None, type() as kind):
            # This is an InMemoryDataset's processed file of one graph.
            is_typed = kind is HeteroData or vars(kind).get("name") == _HETERO_DATA
            return (HeteroData if is_typed else Data).from_dict(attributes)
        case (Data() | HeteroData() as graph, slices) if _is_one_graph(slices):
            return graph  # as OGB and older versions of PyG write it
        case (dict(attributes), slices) if _is_one_graph(slices):  # as PyG 2.4 writes it
            return (HeteroData if "_global_store" in attributes else Data).from_dict(attributes)
    return saved


def _is_one_graph(slices: Any) -> bool:
    """A collated dataset lists where each graph's part of each attribute starts and ends."""
    if isinstance(slices, dict):
        return all(map(_is_one_graph, slices.values()))
    return slices is None or (isinstance(slices, torch.Tensor) and len(slices) == 2)


def _values_in(store: Record, build: Build, key: object = None) -> dict[str, Any]:
    """Leaves out the rest of a store's state, which is only what PyG has cached."""
    return build(store.state["_mapping"], key)


def _data(record: Record, build: Build) -> Data:
    if "_store" in record.state:
        return Data.from_dict(_values_in(record.state["_store"], build))
    values = build(record.state)  # as PyG 1 kept them
    return Data.from_dict({key.strip("_"): v for key, v in values.items() if v is not None})


def _hetero_data(record: Record, build: Build) -> HeteroData:
    data = HeteroData()
    state = record.state
    data.stores[0].update(_values_in(state["_global_store"], build))
    for key, store in (state["_node_store_dict"] | state["_edge_store_dict"]).items():
        data[key].update(_values_in(store, build, key))
    return data


def _sparse_tensor(record: Record, build: Build) -> Any:
    """PyG's stand-in for the class says what to install, where torch-sparse is missing."""
    parts = record.state["storage"].state
    given = {name: build(parts[f"_{name}"]) for name in ("row", "rowptr", "col", "value")}
    return SparseTensor(**given, sparse_sizes=tuple(parts["_sparse_sizes"]), is_sorted=True)


_BUILDERS: Builders = {
    _DATA: _data,
    _HETERO_DATA: _hetero_data,
    "torch_sparse.tensor.SparseTensor": _sparse_tensor,
}
