"""Translates between the nodes' numbers and the ids by which a user knows them."""

import re
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.datasets.registry import EVERY_TYPE, IdAttributes
from rgat_bench.datasets.selection import node_ids
from rgat_bench.errors import InputError, quoted, reading
from rgat_bench.files.arrays import as_array, check_range
from rgat_bench.graph.additions import Additions, GraphShape, by_type
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.topology import Relation
from rgat_bench.host.forks import cached_property

_INTEGER = re.compile(r"-?[0-9]+")
_MAX_DIGITS = 18


class UnknownIdError(InputError):
    def __init__(self, message: str, place: int = 0) -> None:
        super().__init__(message)
        self.place = place


class _Lookup(NamedTuple):
    numbers: dict[str, int]
    """Maps each id, as text, to its node's number."""
    are_integers: bool
    """If so, an integer that is given is one of these ids. Otherwise it is a node's number."""


class _Names:
    def __init__(self, node_type: str, ids: np.ndarray) -> None:
        self._node_type = node_type
        self.ids = ids.copy()

    @cached_property
    def lookup(self) -> _Lookup:
        """Writing ids needs none, so they may then repeat."""
        numbers: dict[str, int] = {}
        for number, name in enumerate(map(str, self.ids.tolist())):
            if numbers.setdefault(name, number) != number:
                raise InputError(
                    f"two nodes of the type {self._node_type} have the id {quoted(name)}"
                )
        return _Lookup(
            numbers, self.ids.dtype.kind in "iu" or any(map(_INTEGER.fullmatch, numbers))
        )


class OwnIds:
    """Text is one of the user's ids. So is an integer, if any of that type's looks like one."""

    def __init__(
        self, dataset: Dataset, attributes: IdAttributes | None, types: Collection[str]
    ) -> None:
        """Only these types' ids are read. Without `attributes`, all nodes go by their numbers."""
        given = {name: _own_ids(dataset, name, attributes) for name in types} if attributes else {}
        self._names = {name: _Names(name, ids) for name, ids in given.items() if ids is not None}
        self._new: dict[str, dict[str, int]] = {}
        self.node_counts = dict(dataset.node_counts)
        self.named_types = self._names.keys()

    def prepare_to_read(self) -> None:
        """Does now what the first look-up would, and refuses ids that repeat."""
        for names in self._names.values():
            _ = names.lookup

    def with_counts(self, node_counts: dict[str, int]) -> "OwnIds":
        grown = object.__new__(OwnIds)  # `copy` would take a tenth of a call with one new node
        vars(grown).update(vars(self), node_counts=node_counts, _new={})
        return grown

    def with_new_nodes(self, counts: Mapping[str, int], given: Mapping[str, Any]) -> "OwnIds":
        """`counts` has each type's number of new nodes. One without an id has its number as one."""
        if unnamed := given.keys() - self.named_types:
            raise InputError(f"new_ids needs an --id-attribute for the type {min(unnamed)}")
        grown = self.with_counts({t: n + counts.get(t, 0) for t, n in self.node_counts.items()})
        for node_type, names in self._names.items():
            numbers = range(self.node_counts[node_type], grown.node_counts[node_type])
            ids = (
                _ids_in(given[node_type], "new_ids")
                if node_type in given
                else np.array(numbers, int)
            )
            if ids.shape != (len(numbers),) or ids.dtype.kind not in "iuOU":
                raise InputError(f"new_ids needs one id for each new {node_type}")
            new = grown._new[node_type] = dict(zip(map(str, ids.tolist()), numbers, strict=True))
            if len(new) < len(numbers) or any(name in names.lookup.numbers for name in new):
                raise InputError(f"each new {node_type} needs an id of its own, in new_ids")
        return grown

    def numbers(self, ids: np.ndarray, node_type: str) -> list[int]:
        """Takes a vector of integers or of text. A node's number may still be out of range."""
        names = self._names.get(node_type)
        listed = ids.tolist()
        if ids.dtype.kind in "iu" and not (names and names.lookup.are_integers):
            return listed
        find = names.lookup.numbers.get if names else _as_number
        numbers = list(map(find, map(str, listed)))
        if None in numbers:
            new = self._new.get(node_type, {})
            for place in (place for place, number in enumerate(numbers) if number is None):
                if (text := str(listed[place])) not in new:
                    message = f"there is no {node_type} with the id {quoted(text)}"
                    raise UnknownIdError(message, place)
                numbers[place] = new[text]
        return numbers  # type: ignore[return-value]

    def has(self, text: str, node_type: str) -> bool:
        names = self._names.get(node_type)
        return text in names.lookup.numbers if names else _as_number(str(text)) is not None

    def nodes(self, given: Any, node_type: str, where: str) -> np.ndarray:
        """Checks a user's list of ids. A mask still has one value for each node."""
        count = self.node_counts[node_type]
        if node_type in self._names:
            given = _ids_in(given, where)
            is_mask = given.dtype in (bool, np.uint8) and len(given) == count
            is_own = given.dtype.kind in "OU" or self._names[node_type].lookup.are_integers
            if is_own and not is_mask and given.dtype.kind in "iuOU":
                return self._end(given.ravel(), node_type, where)
        return node_ids(given, count, where, node_type)

    def pairs(self, given: Any, relation: Relation, where: str) -> np.ndarray:
        """Checks a row of sources above a row of targets, and returns them so."""
        with reading(where, "a row of sources above a row of targets"):
            ends = [_as_ids(each) for each in given] if len(given) == 2 else []
        if not ends or ends[0].shape != ends[1].shape or ends[0].ndim != 1:
            raise InputError(f"{where} must have the shape [2, n], with sources above targets")
        types = relation.source, relation.target
        return np.stack([self._end(ids, t, where) for ids, t in zip(ends, types, strict=True)])

    def ids_of(self, numbers: np.ndarray, node_type: str) -> np.ndarray:
        """Returns integers if the ids are, and otherwise text."""
        if not (names := self._names.get(node_type)):
            return numbers
        ids = names.ids.take(numbers, mode="clip")
        if not (is_new := numbers >= len(names.ids)).any():
            return ids
        new = np.array(list(self._new[node_type]), object)[numbers[is_new] - len(names.ids)]
        if ids.dtype.kind in "iu" and all(map(_INTEGER.fullmatch, new)):
            ids, new = ids.astype(object), list(map(int, new))
        else:
            ids = ids.astype(str).astype(object)
        ids[is_new] = new
        return _as_ids(ids)

    def _end(self, ids: np.ndarray, node_type: str, where: str) -> np.ndarray:
        if ids.size and ids.dtype.kind not in ("iuOU" if node_type in self._names else "iu"):
            raise InputError(
                f"{where} must have an id for each {node_type}, not {quoted(ids.tolist()[0])}"
            )
        if node_type in self._names and ids.size:
            try:
                ids = np.array(self.numbers(ids, node_type))
            except UnknownIdError as error:
                text = quoted(str(ids[error.place]))
                raise InputError(
                    f"{where} has the id {text}, and no {node_type} has that"
                ) from None
        check_range(ids, self.node_counts[node_type], where, node_type)
        return ids.astype(np.int64)


def checked_additions(
    shape: GraphShape,
    own_ids: OwnIds,
    node_type: str,
    new_nodes: Any,
    new_edges: Any,
    new_attributes: Any,
    new_ids: Any,
) -> tuple[Additions, OwnIds]:
    """Also returns the ids with the new nodes'. What is not in a dict is of this node type."""
    if not own_ids.named_types and new_ids is None:
        additions = shape.additions(new_nodes, new_edges, node_type, new_attributes)
        return additions, own_ids.with_counts(additions.node_counts)
    rows, ids = (by_type(each, node_type) for each in (new_nodes, new_ids))
    counts = {name: len(shape.rows_of(name, given, "new_nodes")) for name, given in rows.items()}
    own_ids = own_ids.with_new_nodes(counts, ids)
    edges = {r: own_ids.pairs(each, r, "new_edges") for r, each in shape.by_relation(new_edges)}
    return shape.additions(rows, edges, node_type, new_attributes), own_ids


def _as_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS else None


def _ids_in(given: Any, where: str) -> np.ndarray:
    with reading(where, "a list of ids or a mask"):
        return _as_ids(given)


def _attribute_for(given: IdAttributes, node_type: str) -> str | None:
    """Returns None if the user wants this type's nodes to go by their numbers."""
    if node_type not in given and EVERY_TYPE not in given:
        raise InputError(f"--id-attribute names none for the type {node_type}{_remedy(node_type)}")
    return given.get(node_type, given.get(EVERY_TYPE))


def _own_ids(dataset: Dataset, node_type: str, attributes: IdAttributes) -> np.ndarray | None:
    """Returns an integer or a string for each node, or None if they go by their numbers."""
    if unknown := attributes.keys() - {EVERY_TYPE, *dataset.node_counts}:
        known = ", ".join(dataset.node_counts)
        raise InputError(f"--id-attribute names the type {min(unknown)}, and the graph has {known}")
    if (attribute := _attribute_for(attributes, node_type)) is None:
        return None
    if (given := dataset.node_attribute(node_type, attribute)) is None:
        raise InputError(
            f"the nodes of the type {node_type} have no attribute {attribute!r}{_remedy(node_type)}"
        )
    where = f"--id-attribute {attribute}"
    count = dataset.node_counts[node_type]
    with reading(where, "a list of integers or of text in UTF-8"):
        ids = _as_ids(given)
    is_text = ids.dtype.kind == "U" or (
        ids.dtype == object and all(isinstance(e, str) for e in ids.flat)
    )
    if ids.shape not in ((count,), (count, 1)) or not (is_text or ids.dtype.kind in "iu"):
        raise InputError(
            f"{where} must be an integer or a string for each of the {count:,} nodes of the type "
            f"{node_type}, not {ids.dtype} {list(ids.shape)}"
        )
    return ids.reshape(-1)


def _as_ids(given: Any) -> np.ndarray:
    """Keeps each value as it is: text stays text, and a large integer does not become a float."""
    if isinstance(given, list | tuple):  # `list` of a tensor gives a tensor for each id
        given = np.array([e.tolist() if hasattr(e, "tolist") else e for e in given], object)
    ids = as_array(given)
    if ids.dtype.kind == "S":
        return np.char.decode(ids)
    if ids.dtype == object and ids.size and all(isinstance(e, bool | np.bool_) for e in ids.flat):
        return ids.astype(bool)
    if ids.dtype == object and all(isinstance(each, Integral) for each in ids.flat):
        return ids.astype(np.uint64 if ids.size and ids.max() >= 2**63 else np.int64)
    return ids


def _remedy(node_type: str) -> str:
    return f"; name its own with {node_type}=NAME, or give {node_type}= to use its nodes' numbers"
