"""Brings a PyG graph into the form that can be padded, or says what prevents it."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch_geometric.typing import TensorFrame
from torch_geometric.utils import is_sparse

from rgat_bench.errors import InputError
from rgat_bench.graph.features import tensor_over
from rgat_bench.padding.attributes import store_of
from rgat_bench.padding.size import AnyData, BatchPart, node_count, sparse_edges, stores_of
from rgat_bench.padding.values import Attribute, attributes_of


def dense(graph: AnyData) -> AnyData:
    """Returns a shallow copy with node counts, dense tensors, and its edges in `edge_index`."""
    graph = copy.copy(graph)
    for store in graph.node_stores:
        store.num_nodes = node_count(store)
        if "batch_size" in store and isinstance(seeds := store.get("input_id"), Tensor):
            # PyG's loaders give one `input_id` per seed, and their last batch has fewer seeds.
            store.input_id = pad(seeds, (0, max(0, store.num_nodes - len(seeds))), value=-1)
    for store in graph.edge_stores:
        if edges := sparse_edges(store):
            name, store.edge_index, weights = edges
            if "edge_weight" not in store or not (weights == 1).all():
                if "edge_weight" in store:
                    raise InputError(f"{name} has values beside edge_weight; give an edge_index")
                store.edge_weight = weights
            del store[name]
    for attribute in attributes_of(graph):
        attribute.store[attribute.name] = attribute.mapped(_dense_leaf)
    for part, store in stores_of(graph).items():
        if part.level == "edges":
            _check_edges(Attribute(graph, store, "edge_index"), part)
    return graph


def _dense_leaf(name: str, leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        if leaf.dtype.kind not in "biufc":
            return leaf.tolist()
        is_shareable = leaf.dtype.isnative and min(leaf.strides, default=0) >= 0
        return tensor_over(leaf if is_shareable else leaf.astype(leaf.dtype.newbyteorder("=")))
    if is_sparse(leaf) or isinstance(leaf, TensorFrame) or getattr(leaf, "is_nested", False):
        raise ValueError("give a dense tensor, and the edges in edge_index alone")
    # PyG's EdgeIndex and Index cache sizes and sort orders that padding would invalidate.
    return leaf.as_tensor() if isinstance(leaf, Tensor) and hasattr(leaf, "as_tensor") else leaf


def _check_edges(edges: Attribute, part: BatchPart) -> None:
    index = edges.store.edge_index
    graph = edges.graph
    is_ids = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    if not is_ids or index.dim() != 2 or len(index) != 2:
        raise InputError(f"{edges} must be two rows of integers")
    for end, ids in zip(part.ends(), index, strict=True):
        count = store_of(graph, end.type).setdefault("num_nodes", 0)
        if len(wrong := ids[(ids < 0) | (ids >= count)]):
            raise InputError(f"{edges} has the id {wrong[0]}, and there are {count} {end}")
