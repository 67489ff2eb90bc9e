"""Reads the nodes and edges that a request adds, and describes the tensors that bring them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.endpoints.protocol import TEXT, TooManyError
from rgat_bench.engine.resolve import Choices
from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.shape import GivenChange, GraphShape
from rgat_bench.graph.topology import Relation

Described = tuple[str, str, list[int]]
"""Has a tensor's name, datatype and shape."""
_NODES = "new_nodes"
_IDS = "new_ids"
_EDGES = "new_edges"
_ATTRIBUTES = "new_attributes"


class NewPartsReader:
    def __init__(self, choices: Choices, own_ids: OwnIds, max_ids: int) -> None:
        dataset = choices.dataset
        self._model = choices.model
        self._max_ids = max_ids
        self._shape = GraphShape(dataset, self._model.attributes, self._model.learned_rows())
        self._formats = {dataset.feature_dtype, choices.config.dtype}
        self._own_ids = own_ids
        self._names = own_ids.named_types
        relations = dataset.schema.relations
        is_typed = len(dataset.node_counts) > 1
        self._inputs: dict[str, tuple[str, Any]] = {}
        for name in dataset.node_counts:
            for kind in (_NODES, _IDS) if name in self._names else (_NODES,):
                self._inputs[f"{kind}.{name}" if is_typed else kind] = kind, name
        for relation in relations:
            name = f"{_EDGES}.{'__'.join(relation)}" if is_typed or relations[1:] else _EDGES
            self._inputs[name] = _EDGES, relation
        for attribute in self._model.attributes:
            owner = (
                attribute.owner if isinstance(attribute.owner, str) else "__".join(attribute.owner)
            )
            name = f"{_ATTRIBUTES}.{attribute.name}"
            self._inputs[f"{name}.{owner}" if is_typed or relations[1:] else name] = (
                _ATTRIBUTES,
                attribute,
            )

    def tensors(self) -> Iterator[Described]:
        for name, (kind, key) in self._inputs.items():
            if kind == _NODES:
                width = 0 if key in self._shape.featureless else self._shape.schema.widths[key]
                yield name, "FP32", [-1, width]
            elif kind == _ATTRIBUTES:
                stored = self._model.attributes[key]
                datatype = {"f": "FP32", "b": "BOOL"}.get(stored.dtype.kind, "INT64")
                yield name, datatype, [-1, *stored.shape[1:]]
            elif kind == _IDS:
                yield name, TEXT, [-1]
            else:
                is_named = key.source in self._names or key.target in self._names
                yield name, TEXT if is_named else "INT64", [2, -1]

    def require_few(self, count: int, what: str) -> None:
        if count > self._max_ids:
            raise TooManyError(f"a request may have at most {self._max_ids:,} {what}")

    def read(self, inputs: Mapping[str, np.ndarray]) -> tuple[Additions | None, OwnIds]:
        """Also returns the user's ids, with those of the new nodes."""
        if self._inputs.keys().isdisjoint(inputs):
            return None, self._own_ids
        given: dict[str, dict[Any, np.ndarray]] = {
            _NODES: {},
            _IDS: {},
            _EDGES: {},
            _ATTRIBUTES: {},
        }
        for name, values in inputs.items():
            if name in self._inputs:
                kind, key = self._inputs[name]
                given[kind][key] = self._in_its_shape(kind, key, values)
        rows = {name: self._rows(name, values) for name, values in given[_NODES].items()}
        counts = {name: len(values) for name, values in rows.items()}
        self.require_few(sum(counts.values()), "new nodes")
        own_ids = self._own_ids.with_new_nodes(counts, given[_IDS])
        edges = {r: ends_in(values, r, own_ids, _EDGES) for r, values in given[_EDGES].items()}
        attributes: dict[str, dict] = {}
        for (owner, name), values in given[_ATTRIBUTES].items():
            attributes.setdefault(name, {})[owner] = values
        return self._shape.additions(
            GivenChange(rows, edges, attributes), "", self._own_ids.node_counts
        ), own_ids

    def _in_its_shape(self, kind: str, key: Any, values: np.ndarray) -> np.ndarray:
        """Takes a vector as [n] or as [n, 1], since MLServer's codecs send the second."""
        if kind == _NODES:
            is_column = self._shape.schema.widths[key] == 1 and key not in self._shape.featureless
            return values[:, None] if is_column and values.ndim == 1 else values
        row = self._model.attributes[key].shape[1:] if kind == _ATTRIBUTES else ()
        is_vector = kind != _EDGES and values.ndim > 0 and {row, values.shape[1:]} <= {(), (1,)}
        return values.reshape(len(values), *row) if is_vector else values

    def _rows(self, node_type: str, values: np.ndarray) -> np.ndarray:
        if values.ndim != 2:
            raise InputError(f"{_NODES} must have the shape [nodes, features]")
        self.require_few(len(values), "new nodes")
        rows = self._shape.rows_of(node_type, values, _NODES)
        if rows.size and not float(np.abs(rows).max()) <= float(np.finfo(np.float32).max):
            raise InputError(f"{_NODES} has a value that is not finite")
        for name in self._formats & {"fp16"}:
            FeatureTable.over(rows.astype(np.float32)).require_fit(name, is_typical=False)
        return values


def numbers_in(ids: np.ndarray, node_type: str, own_ids: OwnIds, name: str) -> np.ndarray:
    if ids.dtype.kind not in ("iuO" if own_ids.named_types else "iu") and ids.size:
        raise InputError("ids must be integers" + (" or BYTES" if own_ids.named_types else ""))
    numbers = own_ids.numbers(ids, node_type)
    count = own_ids.node_counts[node_type]
    if numbers and not 0 <= min(numbers) <= max(numbers) < count:
        raise InputError(f"{name} has a {node_type} outside 0 to {count - 1}")
    return np.array(numbers, np.int64)


def ends_in(values: np.ndarray, relation: Relation, own_ids: OwnIds, name: str) -> np.ndarray:
    if values.ndim != 2 or len(values) != 2:
        raise InputError(f"{name} must have the shape [2, edges], with sources above targets")
    if name == _EDGES and not own_ids.named_types:  # `GraphShape` checks these, and faster
        return values
    ends = zip(values, (relation.source, relation.target), strict=True)
    return np.stack([numbers_in(ids, node_type, own_ids, name) for ids, node_type in ends])
