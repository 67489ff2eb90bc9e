"""Adapts a reader's PyG `HeteroData` or `Data` to the prepared store."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from rgat_bench.errors import InputError
from rgat_bench.files.arrays import check_range
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.prepared_dataset import Preparation, PreparedDataset
from rgat_bench.graph.sources import EdgeSource, FeatureSource
from rgat_bench.graph.topology import EdgeList, Relation


class PygDataset(PreparedDataset):
    """Classifies the one node type that has labels `y`, and serves its test nodes.

    A split is `train_`, `val_` or `test_`, followed by `idx` or `mask`.
    """

    def __init__(
        self, data: HeteroData | Data, path: Path, name: str, preparation: Preparation
    ) -> None:
        super().__init__(path, preparation, name)
        if isinstance(data, Data):
            data = _of_one_type(data)
        if not isinstance(data, HeteroData):
            raise InputError(f"the reader of {name} returned {type(data).__name__}, not HeteroData")
        self._data, self._name = data, name
        labelled = [node_type for node_type, nodes in data.node_items() if "y" in nodes]
        if len(labelled) != 1:
            raise InputError(f"{name} must have labels `y` on one node type, not {len(labelled)}")
        self.seed_type = labelled[0]
        seeds = data[self.seed_type]
        self.labels = np.asarray(seeds.y)
        if self.labels.shape != (seeds.num_nodes,) or self.labels.dtype.kind not in "iu":
            raise InputError(f"{name}'s labels `y` must be one integer for each {self.seed_type}")
        self.class_count = int(seeds.get("num_classes") or int(self.labels.max()) + 1)
        self.train_nodes, self.validation_nodes = self._split("train"), self._split("val")
        self.query_nodes = self._split("test")
        if not len(self.query_nodes):
            raise InputError(
                f"{name} has no samples: give {self.seed_type} a test_mask or test_idx"
            )

    def edge_sources(self) -> dict[Relation, EdgeSource]:
        relations = [Relation(*edge_type) for edge_type in self._data.edge_types]
        if not relations:
            raise InputError(f"{self._name} has no edges")
        return {relation: self._edge_source(relation) for relation in relations}

    def feature_sources(self) -> dict[str, FeatureSource]:
        return {name: self._feature_source(name, nodes) for name, nodes in self._data.node_items()}

    def _split(self, split: str) -> np.ndarray:
        seeds = self._data[self.seed_type]
        chosen = seeds.get(f"{split}_idx")
        if chosen is None:
            mask = np.asarray(seeds.get(f"{split}_mask", np.zeros_like(self.labels)))
            if mask.shape != self.labels.shape:
                raise InputError(f"{self._name}'s {split}_mask must have one entry for each node")
            chosen = np.flatnonzero(mask)
        nodes, where = np.asarray(chosen), f"{self._name}'s {split} split"
        if nodes.ndim != 1 or nodes.dtype.kind not in "iu":
            raise InputError(
                f"{self._name}'s {split}_idx must be a one-dimensional list of node ids"
            )
        check_range(nodes, len(self.labels), where, self.seed_type)
        check_range(self.labels[nodes], self.class_count, where, "label")
        return nodes.astype(np.int64)

    def _edge_source(self, relation: Relation) -> EdgeSource:
        where = f"{self._name}'s relation {tuple(relation)}"
        edges = np.ascontiguousarray(self._data[tuple(relation)].get("edge_index", ()))
        if edges.ndim != 2 or len(edges) != 2 or edges.dtype.kind not in "iu":
            raise InputError(f"{where} needs an edge_index of integers with shape (2, edges)")
        for ids, node_type in zip(edges, (relation.source, relation.target), strict=True):
            if node_type not in self._data.node_types:
                raise InputError(f"{where} needs `x` or `num_nodes` for the type {node_type}")
            check_range(ids, self._data[node_type].num_nodes, where, node_type)

        def pieces(size: int) -> Iterator[EdgeList]:
            for start in range(0, edges.shape[1], size):
                yield edges[0, start : start + size], edges[1, start : start + size]

        return EdgeSource(edges.shape[1], pieces, _origin(edges))

    def _feature_source(self, node_type: str, nodes: Any) -> FeatureSource:
        """A type without features gets one constant feature, so its nodes share an embedding."""
        if not nodes.num_nodes:
            raise InputError(f"{self._name} needs `x` or `num_nodes` for the type {node_type}")
        rows: Tensor = torch.as_tensor(nodes.get("x", ()))
        if not rows.numel():
            rows = torch.ones(nodes.num_nodes, 1)
        if rows.ndim != 2 or len(rows) != nodes.num_nodes:
            raise InputError(f"{self._name}'s features `x` must be one row for each {node_type}")
        table = FeatureTable(rows.detach().to_dense().float().contiguous())
        origin = _origin(table.rows.numpy())
        return FeatureSource(len(table), table.width, "fp32", table.between, table, origin)


def _of_one_type(data: Data) -> HeteroData:
    """PyG's `to_heterogeneous` would drop what is not one tensor row for each node."""
    nodes = {name: value for name, value in data.items() if name != "edge_index"}
    edges = {"edge_index": data.get("edge_index", ())}
    return HeteroData({"node": nodes, ("node", "to", "node"): edges})


def _origin(values: np.ndarray) -> dict[str, Any]:
    return {"shape": list(values.shape), "crc32": zlib.crc32(values.reshape(-1).data)}
