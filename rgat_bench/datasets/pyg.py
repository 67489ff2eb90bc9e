"""Serves PyG's `HeteroData` or `Data`, whether from a reader, a saved file or a program."""

import copy
import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from rgat_bench.datasets.feature_files import constant_features
from rgat_bench.datasets.matrices import Matrix
from rgat_bench.datasets.pyg_objects import (
    as_graph_object,
    has_features,
    has_rows,
    node_count,
    outline_of,
    require_sound,
    stores_of,
    stores_with_pairs,
)
from rgat_bench.datasets.selection import SelectedTask, Selection, selected_type
from rgat_bench.errors import InputError
from rgat_bench.files.arrays import as_array, check_range
from rgat_bench.files.disk import is_within
from rgat_bench.graph.edge_order import put_in_stored_order
from rgat_bench.graph.features import (
    DTYPES,
    FeatureTable,
    array_reader,
    differs_from_fp32,
    row_bytes,
)
from rgat_bench.graph.links import PAIRS
from rgat_bench.graph.prepared_dataset import Preparation, PreparedDataset, origin_of
from rgat_bench.graph.source import EDGE_DATA, MATRIX, GraphForm, MatrixForm
from rgat_bench.graph.stores.parts import EdgeSource, FeatureSource, pieces_of, with_self_loops
from rgat_bench.graph.stores.prepared import StorePart
from rgat_bench.graph.topology import ONLY_RELATION, Attribute, Graph, Relation, compress
from rgat_bench.host.limits import free_memory, require_memory

_NODE_ATTRIBUTES = ("x", "y", "pos", "batch", "n_id")
_NO_NODE_DATA = ("x", MATRIX, "train_idx", "val_idx", "test_idx")
_KEEP_SPARSE = "; they stay sparse for a module of your own, if you give no --fanouts"
_SAVE_IT = "; a graph that is saved and given as --dataset-path can stay on disk"
_PIECE_EDGES = 1 << 24
_MAX_DENSE_BYTES = 1 << 30  # larger sparse features stay sparse, for a module that can take them
_RAW_SUFFIXES = ".dat", ".test", ".zip"  # of HGB's files


class PygTask(SelectedTask):
    """Labels are `y`, and a split is `train_`, `val_` or `test_`, followed by `idx` or `mask`."""

    def __init__(
        self, nodes: Any, name: str, node_type: str, node_count: int, selection: Selection
    ) -> None:
        self._nodes = nodes
        super().__init__(name, node_type, node_count, selection)

    def given_labels(self) -> np.ndarray | None:
        labels = self._nodes.get("y")
        return None if labels is None else as_array(labels)

    def stated_classes(self) -> int | None:
        return int(self._nodes.get("num_classes") or 0)

    def given_split(self, split: str) -> np.ndarray | None:
        if (ids := self._nodes.get(f"{split}_idx")) is not None:
            return as_array(ids)
        mask = self._nodes.get(f"{split}_mask")
        return None if mask is None else as_array(mask) != 0


class PygDataset(PreparedDataset):
    task: SelectedTask

    def __init__(
        self,
        data: HeteroData | Data,
        path: Path,
        name: str,
        preparation: Preparation,
        selection: Selection = Selection(),  # noqa: B008
        is_borrowed: bool = False,
    ) -> None:
        """`is_borrowed` says that the user may change the tensors, or the file behind them."""
        super().__init__(path, preparation, name)
        self._is_borrowed = is_borrowed
        self._data = as_graph_object(data, name)
        self._nodes, self._edges = stores_of(self._data)
        self._names = frozenset(name for store in self._data.stores for name in store)
        self._name = name
        self._selection = selection
        self._node_form = _form_of_nodes(self._data, name, preparation.keeps_sparse)
        self._counts = {t: node_count(nodes, name, t) for t, nodes in self._nodes.items()}
        labelled = [t for t, nodes in self._nodes.items() if nodes.get("y") is not None]
        chosen = selected_type(name, self._counts, labelled, selection)
        self.task = PygTask(self._nodes[chosen], name, chosen, self._counts[chosen], selection)

    @cached_property
    def form(self) -> GraphForm:  # type: ignore[override]
        """Reads the edges, which scoring does not need."""
        forms = [matrix.form for matrix in self._matrices.values()]
        matrix_form = "other edges" if "other edges" in forms else next(iter(forms), None)
        return replace(
            self._node_form,
            matrix_form=matrix_form,
            has_edge_index=self._has_edge_index,
            other_names=self._other_names(matrix_form),
        )

    def given_object(self) -> Data | HeteroData:
        if not self._selection.ignore_edge_attributes:
            return self._data
        data = copy.copy(self._data)
        kept = {key.name for key in self.attributes}
        for relation, store in stores_of(data)[1].items():
            count = self._edge_arrays[relation].shape[1]
            for name in {*store} - kept - {"x", "edge_index"}:
                if name in EDGE_DATA or has_rows(store[name], count):
                    del store[name]
        return data

    def has_file(self, file: Path) -> bool:
        if self._path.is_file():
            return file.samefile(self._path) or super().has_file(file)
        is_raw = file.name.startswith("ind.") or file.suffix in _RAW_SUFFIXES
        return (is_raw and is_within(file, self._path)) or super().has_file(file)

    def node_attribute(self, node_type: str, name: str) -> Any:
        return self._nodes[node_type].get(name)

    def relations_with_pairs(self) -> list[Relation]:
        return list(stores_with_pairs(self._data))

    def given_pairs(self, relation: Relation) -> tuple[np.ndarray, np.ndarray | None]:
        store = stores_with_pairs(self._data)[relation]
        where = self._where(relation)
        if PAIRS not in store:  # `RandomLinkSplit` has split the labels
            signs = [sign for sign in ("pos", "neg") if f"{sign}_{PAIRS}" in store]
            parts = [
                self._checked_ends(relation, store[f"{s}_{PAIRS}"], f"{s}_{PAIRS}") for s in signs
            ]
            labels = np.repeat([sign == "pos" for sign in signs], [p.shape[1] for p in parts])
            return np.hstack(parts), labels.astype(np.int64)
        pairs = self._checked_ends(relation, store[PAIRS], PAIRS)
        if (given := store.get("edge_label")) is None:
            return pairs, None
        if not has_rows(given, pairs.shape[1]):
            raise InputError(
                f"{where} needs an edge_label for each of its {pairs.shape[1]:,} pairs"
            )
        return pairs, as_array(given)

    def times_of_pairs(self, relation: Relation) -> Any:
        return stores_with_pairs(self._data)[relation].get("edge_label_time")

    def edge_sources(self) -> dict[Relation, EdgeSource]:
        return {
            relation: EdgeSource(edges.shape[1], pieces_of(*edges), origin_of(edges))
            for relation, edges in self._edge_arrays.items()
        }

    def feature_sources(self) -> dict[str, FeatureSource]:
        featureless = self._node_form.featureless
        return {
            name: constant_features(count) if name in featureless else self._features_of(name)
            for name, count in self._counts.items()
        }

    @cached_property
    def attributes(self) -> dict[Attribute, np.ndarray]:  # type: ignore[override]
        found: dict[Attribute, np.ndarray] = {}
        for relation, edges in self._edge_arrays.items():
            found |= self._edge_data(relation, edges.shape[1])
        for node_type, nodes in self._nodes.items():
            for name, value in nodes.items():
                is_taken = name in _NO_NODE_DATA or Attribute(ONLY_RELATION, name) in found
                if not (is_taken or name.startswith("edge_")) and has_rows(
                    value, self._counts[node_type]
                ):
                    found[Attribute(node_type, name)] = as_array(value)
        given = {r: matrix.values for r, matrix in self._matrices.items()}
        return found | {Attribute(r, MATRIX): each for r, each in given.items() if each is not None}

    def _edge_data(self, relation: Relation, count: int) -> dict[Attribute, np.ndarray]:
        """Leaves out what is known to be something else, as a graph may have an edge per node."""
        found = {}
        time = self._selection.time_attribute
        may_be_of_nodes = relation == ONLY_RELATION and count in self._counts.values()
        for name, value in self._edges[relation].items():
            if name in _NODE_ATTRIBUTES or name.endswith(("_index", "_idx", "e_id")):
                continue
            is_of_nodes = name.endswith("mask") or (name in ("time", time) and "edge" not in name)
            is_ignored = self._selection.ignore_edge_attributes and name != time
            if is_ignored or (may_be_of_nodes and is_of_nodes):
                continue
            if has_rows(value, count):
                found[Attribute(relation, name)] = as_array(value)
            elif name in EDGE_DATA:
                raise InputError(
                    f"{self._where(relation)} has {count:,} edges, and its {name} is not a row of "
                    "numbers for each; --ignore-edge-attributes runs without it"
                )
        return found

    @cached_property
    def _matrices(self) -> dict[Relation, Matrix]:
        given = {relation: store.get(MATRIX) for relation, store in self._edges.items()}
        given = {relation: matrix for relation, matrix in given.items() if matrix is not None}
        if not self._has_edge_index:
            return {r: Matrix.of(matrix, self._where(r)) for r, matrix in given.items()}
        return {r: Matrix.beside(matrix, self._edge_arrays[r]) for r, matrix in given.items()}

    def _other_names(self, matrix_form: MatrixForm | None) -> frozenset[str]:
        given = {"x", "num_nodes", "edge_index", *(name for _, name in self.attributes)}
        if matrix_form != "other edges":
            given.add(MATRIX)
        for relation, edges in self._edge_arrays.items():  # the user may have left these out
            given |= {n for n, v in self._edges[relation].items() if has_rows(v, edges.shape[1])}
        return self._names - given - set(EDGE_DATA)

    @property
    def _has_edge_index(self) -> bool:
        return all(store.get("edge_index") is not None for store in self._edges.values())

    def digest(self) -> str:
        """Hashes every edge and feature as it was given, with the samples and their labels."""
        tables = [source.table for source in self._feature_sources.values()]
        task = self.task
        arrays = [task.samples, task.labels_of(task.query_nodes), *self._edge_arrays.values()]
        arrays += [values for attribute, values in self.attributes.items() if attribute.is_of_edges]
        if task.label_fault and has_rows(labels := task.given_labels(), len(task.labels)):
            arrays.append(np.asarray(labels)[task.query_nodes])  # they are not classes
        digest = hashlib.sha256(repr(self.schema).encode())
        for entries in (x.to_sparse_coo().coalesce() for x in self.form.wide_features.values()):
            arrays += [as_array(entries.indices()), as_array(entries.values())]
        for array in [*arrays, *(table.rows.numpy() for table in tables if table)]:
            digest.update(repr(array.shape).encode())
            digest.update(array.reshape(-1).data)
        return digest.hexdigest()

    @cached_property
    def _edge_arrays(self) -> dict[Relation, np.ndarray]:
        if not self._edges:
            raise InputError(f"{self._name} has no edges")
        return {relation: self._checked_edges(relation) for relation in self._edges}

    def _where(self, relation: Relation) -> str:
        is_typed = relation != ONLY_RELATION
        return f"{self._name}'s relation {tuple(relation)}" if is_typed else self._name

    def _checked_edges(self, relation: Relation) -> np.ndarray:
        given = self._edges[relation].get("edge_index")
        if not self._has_edge_index and relation in self._matrices:
            given = self._matrices[relation].edges
        return self._checked_ends(relation, given, "edge_index")

    def _checked_ends(self, relation: Relation, given: Any, name: str) -> np.ndarray:
        where = self._where(relation)
        is_dense = getattr(given, "layout", torch.strided) == torch.strided
        edges = as_array(given if is_dense else None)
        if edges.ndim != 2 or len(edges) != 2 or (edges.dtype.kind not in "iu" and edges.size):
            raise InputError(f"{where} needs an {name} of integers with shape (2, edges)")
        for ids, node_type in zip(edges, (relation.source, relation.target), strict=True):
            if node_type not in self._counts:
                raise InputError(f"{where} needs `x` or `num_nodes` for the type {node_type}")
            check_range(ids, self._counts[node_type], f"{where}, in its {name},", node_type)
        return np.ascontiguousarray(edges, np.int64)

    def _features_of(self, node_type: str) -> FeatureSource:
        rows = torch.as_tensor(self._nodes[node_type]["x"])
        rows = rows[:, None] if node_type in self._node_form.flat_types else rows
        if rows.ndim != 2 or len(rows) != self._counts[node_type] or rows.is_complex():
            raise InputError(
                f"{self._name}'s features `x` must be one row for each {node_type}, not the shape "
                f"{list(rows.shape)} for {self._counts[node_type]:,} of them"
            )
        is_in_place = rows.dtype == torch.float32 and rows.is_cpu and rows.layout == torch.strided
        if not (is_in_place := is_in_place and rows.is_contiguous()):
            remedy = _KEEP_SPARSE if _is_sparse(rows) else ""
            require_memory(4 * rows.numel(), f"converting {node_type}'s features to fp32", remedy)
        rows = rows.detach().cpu().to_dense()
        table = FeatureTable(rows.float().contiguous())
        return FeatureSource(
            *(len(table), table.width, "fp32", table.between, table, origin_of(table.rows.numpy())),
            given=array_reader(rows.numpy()) if differs_from_fp32(rows.dtype) else table.reader(),
            is_borrowed=self._is_borrowed and is_in_place,
            file=self._path if self._path.is_file() else None,
        )


class PygObject(PygDataset):
    """A graph that a program holds is sorted in memory, and leaves nothing in the cache."""

    def __init__(
        self, data: Any, name: str, preparation: Preparation, selection: Selection
    ) -> None:
        super().__init__(data, Path(), name, preparation, selection, is_borrowed=True)

    @cached_property
    def graph(self) -> Graph:  # type: ignore[override]
        adjacency = {}
        for relation, edges in self._edge_arrays.items():
            targets = self._counts[relation.target]
            pieces = iter([tuple(edges)])
            if self.has_self_loops and relation.source == relation.target:
                pieces = with_self_loops(pieces, targets, _PIECE_EDGES)
            adjacency[relation] = compress(list(pieces), targets)
        return Graph(self._counts, adjacency)

    def _in_stored_order(self, relation: Relation, attribute: Attribute) -> np.ndarray:
        given = self.attributes[attribute]
        pieces = self.edge_sources()[relation].pieces(_PIECE_EDGES)
        stored = np.empty(given.shape, given.dtype)
        repeats = np.zeros(len(given), np.int32)
        sum(put_in_stored_order(self.graph.adjacency[relation], pieces, given, stored, repeats))
        return stored

    def has_file(self, file: Path) -> bool:
        return False

    def parts(self) -> list[StorePart]:
        return []

    def verify(self) -> None:
        self.edge_sources()
        self.feature_sources()

    def _tables(self, products: str) -> dict[str, FeatureTable]:
        tables = {}
        dtype = DTYPES[self._dtype]
        for name, source in self._feature_sources.items():
            table = source.between(0, source.node_count)
            columns = self._columns(name, products)
            table.require_fit(self._dtype)
            is_converted = columns or dtype != table.rows.dtype
            if is_converted or self._must_copy(source):
                size = len(table) * row_bytes(table.width, dtype)
                require_memory(size, f"a copy of {name}'s features", _SAVE_IT)
                table = table.converted(dtype, columns) if is_converted else table.copied()
            tables[name] = table
        return tables


def _form_of_nodes(data: Data | HeteroData, name: str, keeps_sparse: bool) -> GraphForm:
    nodes, _ = stores_of(data)
    features = {node_type: store.get("x") for node_type, store in nodes.items()}
    sparse = {node_type: x for node_type, x in features.items() if _is_sparse(x)}
    for node_type, x in sparse.items():
        require_sound(x, f"{name}'s x of {node_type}")
    wide = {
        node_type: x.detach().to("cpu", copy=True)
        for node_type, x in sparse.items()
        if keeps_sparse and 4 * x.numel() > min(_MAX_DENSE_BYTES, free_memory() / 4)
    }
    without_columns = frozenset(t for t, store in nodes.items() if not has_features(store))
    return GraphForm(
        featureless=without_columns.union(wide),
        zero_width_types=frozenset(t for t in without_columns if features[t] is not None),
        flat_types=frozenset(t for t, x in features.items() if len(np.shape(x)) == 1),
        sparse_layouts={t: x.layout for t, x in sparse.items() if t not in wide},
        wide_features=wide,
        outline=outline_of(data),
    )


def _is_sparse(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout != torch.strided
