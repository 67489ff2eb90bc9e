"""Finds the types, relations and counts of PyG's graph objects."""

import copy
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import N_KEYS

from rgat_bench.errors import InputError
from rgat_bench.graph.links import PAIRS
from rgat_bench.graph.source import MATRIX, GraphSource
from rgat_bench.graph.topology import ONLY_RELATION, ONLY_TYPE, Relation


def as_graph_object(given: Any, name: str) -> Data | HeteroData:
    if isinstance(given, Data) and isinstance(given.get("edge_index_dict"), dict):
        return _from_dicts(given)
    if not isinstance(given, Data | HeteroData):
        hint = "; give one graph of it, such as dataset[0]" * hasattr(given, "num_node_features")
        raise InputError(f"{name} is {type(given).__name__}, not PyG's Data or HeteroData{hint}")
    return given


def _from_dicts(given: Data) -> HeteroData:
    """OGB keeps a graph with types in a plain `Data`, as dicts by type and by relation."""
    data = HeteroData()
    dicts = [(key, value) for key, value in given.stores[0].items() if isinstance(value, dict)]
    # The fullest dicts come first, and so set the order of the types and the relations.
    dicts.sort(key=lambda item: (-len(item[1]), item[0] not in ("x_dict", "edge_index_dict")))
    for key, by_owner in dicts:
        for owner, value in by_owner.items():
            data[owner][key.removesuffix("_dict")] = value
    return data


def stores_of(data: Data | HeteroData) -> tuple[dict[str, Any], dict[Relation, Any]]:
    """Returns the attributes of each node type and of each relation."""
    if isinstance(data, Data):
        return {ONLY_TYPE: data.stores[0]}, {ONLY_RELATION: data.stores[0]}
    # Merely looking up a missing type in a HeteroData adds an empty store for it.
    nodes = {node_type: store for node_type, store in data.node_items() if len(store)}
    # A relation may also have only pairs to predict, as a split of the links leaves it.
    edges = {
        Relation(*key): store
        for key, store in data.edge_items()
        if any("edge_label" not in name for name in store)
    }
    return nodes, edges


def stores_with_pairs(data: Data | HeteroData) -> dict[Relation, Any]:
    stores = [(ONLY_RELATION, data.stores[0])] if isinstance(data, Data) else data.edge_items()
    return {Relation(*key): each for key, each in stores if {PAIRS, f"pos_{PAIRS}"} & {*each}}


def outline_of(data: Data | HeteroData) -> Data | HeteroData:
    """Returns a copy that has the same class, stores and keys, and none of the values."""
    outline = copy.copy(data)
    for store in outline.stores:
        store.update(dict.fromkeys(store, True))
    return outline


def as_users_object(source: GraphSource) -> Data | HeteroData:
    """A graph that did not come as one of PyG's objects has only its sizes, and no edges."""
    if (given := source.given_object()) is not None:
        return copy.copy(given)
    data = HeteroData()
    for name, count in source.node_counts.items():
        data[name].x = torch.zeros(1, 1).expand(count, source.schema.widths[name])
    for relation in source.schema.relations:
        data[tuple(relation)].edge_index = torch.empty(2, 0, dtype=torch.long)
    if source.schema.relations == (ONLY_RELATION,):
        return Data(x=data[ONLY_TYPE].x, edge_index=data[tuple(ONLY_RELATION)].edge_index)
    return data


def has_rows(value: Any, count: int) -> bool:
    """Says whether this is a dense array or a list of this many numbers, or rows of them."""
    if isinstance(value, list | tuple):
        value = np.array(value) if all(isinstance(item, Real) for item in value) else None
    if isinstance(value, torch.Tensor):
        is_plain = value.layout == torch.strided and not value.is_complex()
    else:
        is_plain = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return is_plain and value.shape[:1] == (count,) and 0 not in value.shape[1:]


def has_features(nodes: Any) -> bool:
    return nodes.get("x") is not None and 0 not in np.shape(nodes["x"])[1:]


def node_count(nodes: Any, name: str, node_type: str) -> int:
    """Counts as PyG does, but does not guess from the largest id in an edge."""
    if nodes.get("num_nodes") is not None:
        return int(nodes["num_nodes"])
    arrays = [key for key, value in nodes.items() if isinstance(value, torch.Tensor | np.ndarray)]
    known = (key for key in arrays if key in N_KEYS)
    named = (key for key in arrays if "node" in key and "index" not in key)
    for key in ("x", *known, "y", *named, MATRIX):
        if shape := np.shape(nodes.get(key)) if key != MATRIX or key in arrays else ():
            return shape[0]
    raise InputError(f"{name} needs `x` or `num_nodes` for the type {node_type}")


def require_sound(matrix: torch.Tensor, where: str) -> None:
    """Checks a sparse matrix's indices, which torch trusts when it loads or reads them."""
    try:
        if matrix.layout == torch.sparse_coo:
            parts = matrix._indices(), matrix._values()
            torch.sparse_coo_tensor(*parts, matrix.shape, check_invariants=True)
            return
        is_by_row = matrix.layout in (torch.sparse_csr, torch.sparse_bsr)
        offsets = matrix.crow_indices() if is_by_row else matrix.ccol_indices()
        indices = matrix.col_indices() if is_by_row else matrix.row_indices()
        rows, columns = matrix.shape[:2] if is_by_row else matrix.shape[1::-1]
        is_sound = len(offsets) == rows + 1 and not offsets[0] and offsets[-1] == len(indices)
        is_sound = is_sound and len(matrix.values()) == len(indices) and (offsets.diff() >= 0).all()
        if not (is_sound and ((indices >= 0) & (indices < columns)).all()):
            raise RuntimeError("an index is out of range")
    except RuntimeError as error:
        raise InputError(f"{where} is a damaged sparse matrix: {error}") from None
