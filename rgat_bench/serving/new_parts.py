"""Reads the nodes and edges that a request adds, and describes the tensors that bring them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.endpoints.protocol import TEXT, TooManyError
from rgat_bench.engine.changes import Checked
from rgat_bench.engine.resolve import Choices
from rgat_bench.errors import InputError
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.shape import GivenChange, GraphShape
from rgat_bench.graph.topology import Attribute, Owner, Relation

Described = tuple[str, str, list[int]]
"""Has a tensor's name, datatype and shape."""
_NODES = "new_nodes"
_IDS = "new_ids"
_EDGES = "new_edges"
_ATTRIBUTES = "new_attributes"
REMOVED = "removed_edges"


class NewPartsReader:
    def __init__(self, choices: Choices, own_ids: OwnIds, max_ids: int) -> None:
        dataset = choices.dataset
        model = choices.model
        self._max_ids = max_ids
        self.shape = GraphShape(dataset, model.attributes, model.learned_rows())
        self._formats = {dataset.feature_dtype, choices.config.dtype}
        self._names = own_ids.named_types
        self._attributes = dict(model.attributes)
        """Has an array of the form of each attribute that a request may give."""
        if clock := dataset.clock:
            for owner in sorted(clock.owners, key=str):
                key = Attribute(owner, clock.attribute)
                self._attributes.setdefault(key, np.empty(0, clock.dtype))
        relations = dataset.schema.relations
        is_typed = len(dataset.node_counts) > 1

        def named(kind: str, owner: Owner) -> str:
            if is_typed or (len(relations) > 1 and kind not in (_NODES, _IDS)):
                return f"{kind}.{owner if isinstance(owner, str) else '__'.join(owner)}"
            return kind

        self.inputs: dict[str, tuple[str, Any]] = {}
        for name in dataset.node_counts:
            for kind in (_NODES, _IDS) if name in self._names else (_NODES,):
                self.inputs[named(kind, name)] = kind, name
        for kind in (_EDGES, REMOVED):
            self.inputs |= {named(kind, relation): (kind, relation) for relation in relations}
        for attribute in self._attributes:
            name = named(f"{_ATTRIBUTES}.{attribute.name}", attribute.owner)
            self.inputs[name] = _ATTRIBUTES, attribute

    def tensors(self) -> Iterator[Described]:
        """Leaves out those that only an update takes."""
        for name, (kind, key) in self.inputs.items():
            if kind == _NODES:
                width = 0 if key in self.shape.featureless else self.shape.schema.widths[key]
                yield name, "FP32", [-1, width]
            elif kind == _ATTRIBUTES:
                stored = self._attributes[key]
                is_time = self.shape.clock and key.name == self.shape.clock.attribute
                datatypes = {"f": "FP64" if is_time else "FP32", "b": "BOOL"}
                yield name, datatypes.get(stored.dtype.kind, "INT64"), [-1, *stored.shape[1:]]
            elif kind == _IDS:
                yield name, TEXT, [-1]
            elif kind == _EDGES:
                is_named = key.source in self._names or key.target in self._names
                yield name, TEXT if is_named else "INT64", [2, -1]

    def require_few(self, count: int, what: str) -> None:
        if count > self._max_ids:
            raise TooManyError(f"a request may have at most {self._max_ids:,} {what}")

    def read(
        self, inputs: Mapping[str, np.ndarray], add_reverse: bool, earlier_ids: OwnIds
    ) -> Checked | None:
        if self.inputs.keys().isdisjoint(inputs):
            return None
        given: dict[str, dict] = {_NODES: {}, _IDS: {}, _EDGES: {}, _ATTRIBUTES: {}, REMOVED: {}}
        for name, values in inputs.items():
            if name in self.inputs:
                kind, key = self.inputs[name]
                given[kind][key] = self._in_its_shape(kind, key, values)
        rows = {name: self.rows(name, values, _NODES) for name, values in given[_NODES].items()}
        own_ids = earlier_ids
        if rows or given[_IDS]:
            counts = {name: len(values) for name, values in rows.items()}
            self.require_few(sum(counts.values()), "new nodes")
            own_ids = earlier_ids.with_new_nodes(counts, given[_IDS])
        edges = {r: ends_in(values, r, own_ids, _EDGES) for r, values in given[_EDGES].items()}
        removed = {
            r: ends_in(values, r, earlier_ids, REMOVED) for r, values in given[REMOVED].items()
        }
        attributes: dict[str, dict] = {}
        for (owner, name), values in given[_ATTRIBUTES].items():
            attributes.setdefault(name, {})[owner] = values
        change = GivenChange(rows, edges, attributes, None, add_reverse, removed or None)
        return self.shape.additions(change, "", earlier_ids.node_counts), own_ids

    def rows(self, node_type: str, values: np.ndarray, name: str) -> np.ndarray:
        values = self._in_its_shape(_NODES, node_type, values)
        if values.ndim != 2:
            raise InputError(f"{name} must have the shape [nodes, features]")
        self.require_few(len(values), "new nodes" if name == _NODES else name)
        rows = self.shape.rows_of(node_type, values, name)
        if rows.size and not float(np.abs(rows).max()) <= float(np.finfo(np.float32).max):
            raise InputError(f"{name} has a value that is not finite")
        for dtype in self._formats & {"fp16"}:
            FeatureTable.over(rows.astype(np.float32)).require_fit(dtype, is_typical=False)
        return values

    def _in_its_shape(self, kind: str, key: Any, values: np.ndarray) -> np.ndarray:
        """Takes a vector as [n] or as [n, 1], since MLServer's codecs send the second."""
        if kind == _NODES:
            is_column = self.shape.schema.widths[key] == 1 and key not in self.shape.featureless
            return values[:, None] if is_column and values.ndim == 1 else values
        if kind in (_EDGES, REMOVED):
            return values
        row = self._attributes[key].shape[1:] if kind == _ATTRIBUTES else ()
        is_vector = values.ndim > 0 and {row, values.shape[1:]} <= {(), (1,)}
        return values.reshape(len(values), *row) if is_vector else values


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
        raise InputError(f"{name} must have the shape [2, n], with sources above targets")
    if name == _EDGES and not own_ids.named_types:  # `GraphShape` checks these, and faster
        return values
    ends = zip(values, (relation.source, relation.target), strict=True)
    return np.stack([numbers_in(ids, node_type, own_ids, name) for ids, node_type in ends])
