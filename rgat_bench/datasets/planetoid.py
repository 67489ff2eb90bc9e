"""Planetoid's citation graphs (Cora, CiteSeer, PubMed) with their public split."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import HeteroData

from rgat_bench.errors import reading
from rgat_bench.files.arrays import check_range, find_folder

_FOLDERS = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}  # as PyG spells them
_VALIDATION_PAPERS = 500


def read_planetoid(path: Path, name: str) -> HeteroData:
    """Gives the same graph as PyG's reader, which would run any code that the pickles hold."""
    prefix = f"ind.{name}"
    folder = find_folder(path, [f"{_FOLDERS[name]}/raw", "raw", "."], f"{prefix}.graph")
    y, allx, ally, tx, ty, neighbours = (
        _unpickle(folder / f"{prefix}.{part}")
        for part in ("y", "allx", "ally", "tx", "ty", "graph")
    )
    index_file = folder / f"{prefix}.test.index"
    with reading(index_file, "a list of paper ids"):
        test = np.array(index_file.read_text("utf-8-sig").split(), np.int64)
    with reading(folder, f"Planetoid's {_FOLDERS[name]}"):
        # CiteSeer has papers in its graph that have no row of features or labels.
        count = max(len(ally) + len(ty), max(neighbours) + 1)
        check_range(test, count, index_file, "paper")
        features = np.zeros((count, allx.shape[1]), np.float32)
        labels = np.zeros(count, np.int64)
        features[: len(ally)] = allx
        features[test] = tx
        labels[: len(ally)] = ally.argmax(1)
        labels[test] = ty.argmax(1)
        pairs = np.array([(u, v) for u, cited in neighbours.items() for v in cited if u != v])
    check_range(pairs, count, folder / f"{prefix}.graph", "paper")

    data = HeteroData()
    papers = data["paper"]
    papers.x = torch.from_numpy(features)
    papers.y = torch.from_numpy(labels)
    papers.num_classes = y.shape[1]
    papers.train_idx = torch.arange(len(y))
    papers.val_idx = torch.arange(len(y), min(len(y) + _VALIDATION_PAPERS, len(ally)))
    papers.test_idx = torch.from_numpy(np.sort(test))
    both_ways = np.unique(np.vstack([pairs, pairs[:, ::-1]]), axis=0)
    data["paper", "cites", "paper"].edge_index = torch.from_numpy(both_ways.T)
    return data


class _SparseMatrix:
    """Receives the fields of a pickled `scipy.sparse.csr_matrix`."""

    _shape: tuple[int, int]
    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray

    def dense(self) -> np.ndarray:
        matrix = np.zeros(self._shape, np.float32)
        rows = np.repeat(np.arange(len(matrix)), np.diff(self.indptr))
        np.add.at(matrix, (rows, self.indices), self.data)
        return matrix


class _DataUnpickler(pickle.Unpickler):
    """Builds arrays and containers only, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if (package, name) == ("scipy", "csr_matrix"):
            return _SparseMatrix
        if (package, name) == ("numpy", "_reconstruct"):
            return np.empty(0).__reduce__()[0]
        if f"{module}.{name}" in (
            "numpy.ndarray",
            "numpy.dtype",
            "collections.defaultdict",
            "__builtin__.list",
            "builtins.list",
        ):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, so it was not loaded")


def _unpickle(file: Path) -> Any:
    with reading(file, "a Planetoid file"), file.open("rb") as stream:
        value = _DataUnpickler(stream, encoding="latin1").load()
        return value.dense() if isinstance(value, _SparseMatrix) else value
