"""Turns a request's tensors into checked ids and additions, and describes those tensors."""

from typing import Any

import numpy as np

from rgat_bench.endpoints.protocol import IDS, OUTPUT, TEXT, TooManyError, quoted
from rgat_bench.engine.requests import Request
from rgat_bench.engine.resolve import Choices
from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions, GraphShape
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Relation
from rgat_bench.serving.own_ids import Names, own_ids
from rgat_bench.serving.settings import IdAttributes

_NODES = "new_nodes"
_IDS = "new_ids"
_EDGES = "new_edges"
_ATTRIBUTES = "new_attributes"


class QuestionReader:
    def __init__(self, choices: Choices, id_attributes: IdAttributes | None, max_ids: int) -> None:
        dataset = choices.dataset
        self._model = choices.model
        self._max_ids = max_ids
        self._shape = GraphShape(dataset, self._model.attributes)
        self._type = dataset.task.node_type
        self._formats = {dataset.feature_dtype, choices.config.dtype}
        self._names: dict[str, Names] = {}
        if id_attributes:
            given = {name: own_ids(dataset, name, id_attributes) for name in dataset.node_counts}
            self._names = {t: Names.of(t, ids) for t, ids in given.items() if ids is not None}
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

    def tensors(self) -> dict[str, list[dict[str, Any]]]:
        """Returns the inputs and outputs of the model's metadata. Only `ids` is required."""
        inputs = [(IDS, TEXT if self._type in self._names else "INT64", [-1])]
        for name, (kind, key) in self._inputs.items():
            if kind == _NODES:
                width = 0 if key in self._shape.featureless else self._shape.schema.widths[key]
                inputs.append((name, "FP32", [-1, width]))
            elif kind == _ATTRIBUTES:
                stored = self._model.attributes[key]
                datatype = {"f": "FP32", "b": "BOOL"}.get(stored.dtype.kind, "INT64")
                inputs.append((name, datatype, [-1, *stored.shape[1:]]))
            elif kind == _IDS:
                inputs.append((name, TEXT, [-1]))
            else:
                is_named = key.source in self._names or key.target in self._names
                inputs.append((name, TEXT if is_named else "INT64", [2, -1]))
        listed = {"inputs": inputs, "outputs": [(OUTPUT, "FP32", [-1, self._model.shape.classes])]}
        keys = "name", "datatype", "shape"
        return {
            side: [dict(zip(keys, t, strict=True)) for t in each] for side, each in listed.items()
        }

    def read(self, inputs: dict[str, np.ndarray]) -> Request:
        if (ids := inputs.get(IDS)) is None or ids.shape[1:] not in ((), (1,)) or not ids.ndim:
            raise InputError(f"a request needs the input {IDS}, with the shape [n]")
        self._require_few(len(ids), "ids")
        additions, new_names = self._additions(inputs) if len(inputs) > 1 else (None, {})
        count = (additions or self._shape).node_counts[self._type]
        numbers = self._numbers(ids.ravel(), self._type, new_names)
        if numbers and not 0 <= min(numbers) <= max(numbers) < count:
            raise InputError(f"{IDS} has a {self._type} outside 0 to {count - 1}")
        return Request(np.array(numbers, np.int64), self._type, additions)

    def _require_few(self, count: int, what: str) -> None:
        if count > self._max_ids:
            raise TooManyError(f"a request may have at most {self._max_ids:,} {what}")

    def _additions(
        self, inputs: dict[str, np.ndarray]
    ) -> tuple[Additions, dict[str, dict[str, int]]]:
        given: dict[str, dict[Any, np.ndarray]] = {
            _NODES: {},
            _IDS: {},
            _EDGES: {},
            _ATTRIBUTES: {},
        }
        for name, values in inputs.items():
            if name != IDS:
                if name not in self._inputs:
                    known = ", ".join([IDS, *self._inputs])
                    raise InputError(f"there is no input {quoted(name)}; the model has {known}")
                kind, key = self._inputs[name]
                given[kind][key] = self._in_its_shape(kind, key, values)
        rows = {name: self._rows(name, values) for name, values in given[_NODES].items()}
        self._require_few(sum(map(len, rows.values())), "new nodes")
        names = {
            t: self._new_names(t, len(rows.get(t, ())), given[_IDS].get(t)) for t in self._names
        }
        edges = {r: self._edges(r, values, names) for r, values in given[_EDGES].items()}
        attributes: dict[str, dict] = {}
        for (owner, name), values in given[_ATTRIBUTES].items():
            attributes.setdefault(name, {})[owner] = values
        additions = self._shape.additions(rows, edges, self._type, attributes)
        self._model.require_additions(additions)
        return additions, names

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
        self._require_few(len(values), "new nodes")
        rows = self._shape.rows_of(node_type, values, _NODES)
        if rows.size and not float(np.abs(rows).max()) <= float(np.finfo(np.float32).max):
            raise InputError(f"{_NODES} has a value that is not finite")
        for name in self._formats & {"fp16"}:
            FeatureTable.over(rows.astype(np.float32)).require_fit(name, is_typical=False)
        return values

    def _new_names(self, node_type: str, count: int, given: np.ndarray | None) -> dict[str, int]:
        """A new node that is given no id has its number as one."""
        first = self._shape.node_counts[node_type]
        numbers = range(first, first + count)
        if given is not None and (given.shape != (count,) or given.dtype.kind not in "iuO"):
            raise InputError(f"{_IDS} needs one id for each new {node_type}")
        texts = map(str, numbers if given is None else given.tolist())
        names = dict(zip(texts, numbers, strict=True))
        if len(names) < count or any(name in self._names[node_type].numbers for name in names):
            raise InputError(f"each new {node_type} needs an id of its own, in {_IDS}")
        return names

    def _edges(
        self, relation: Relation, values: np.ndarray, names: dict[str, dict[str, int]]
    ) -> np.ndarray:
        if values.ndim != 2 or len(values) != 2:
            raise InputError(f"{_EDGES} must have the shape [2, edges]")
        if not self._names:
            return values
        ends = zip(values, (relation.source, relation.target), strict=True)
        try:
            return np.array(
                [self._numbers(ids, node_type, names) for ids, node_type in ends], np.int64
            )
        except OverflowError:
            raise InputError(f"{_EDGES} has a node that is not in the graph") from None

    def _numbers(
        self, ids: np.ndarray, node_type: str, new: dict[str, dict[str, int]]
    ) -> list[int]:
        """Integers are the nodes' numbers, unless the user's own ids are integers too."""
        names = self._names.get(node_type)
        listed = ids.tolist()
        is_text = ids.dtype == object
        if ids.dtype.kind not in "iuO" or (is_text and not self._names):
            raise InputError("ids must be integers" + (" or BYTES" if self._names else ""))
        if not (is_text or (names and names.are_integers)):
            return listed
        numbers = []
        added = new.get(node_type, {})
        for text in map(str, listed):
            if names:
                number = names.numbers.get(text, added.get(text))
            else:
                number = int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None
            if number is None:
                raise InputError(f"there is no {node_type} with the id {quoted(text)}")
            numbers.append(number)
        return numbers
