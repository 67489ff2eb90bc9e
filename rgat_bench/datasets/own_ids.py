"""Translates between the nodes' numbers and the ids by which a user knows them."""

import hashlib
import re
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.datasets.registry import EVERY_TYPE, IdAttributes
from rgat_bench.datasets.selection import node_ids
from rgat_bench.errors import InputError, quoted, reading
from rgat_bench.files.arrays import as_array, check_range
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.shape import GivenChange, GraphShape, by_type
from rgat_bench.graph.topology import Relation
from rgat_bench.host.forks import cached_property

_INTEGER = re.compile(r"-?[0-9]+")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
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
        self.added: list[str] = []
        """Has the ids of the nodes that lasting changes have added."""

    def extend(self, new: dict[str, int]) -> None:
        """Other threads go on reading, and pass over numbers beyond their own counts."""
        if new:
            first = min(new.values()) - len(self.ids)
            for left_over in self.added[first:]:  # from a change that was interrupted
                self.lookup.numbers.pop(left_over, None)
            self.added[first:] = new
            self.lookup.numbers.update(new)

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
        self._lasting_counts = self.node_counts
        self.named_types = self._names.keys()
        self.attributes = {name: _attribute_for(attributes or {}, name) for name in self._names}

    def prepare_to_read(self) -> None:
        """Does now what the first look-up would, and refuses ids that repeat."""
        for names in self._names.values():
            _ = names.lookup

    def with_counts(self, node_counts: dict[str, int]) -> "OwnIds":
        grown = object.__new__(OwnIds)  # `copy` would take a tenth of a call with one new node
        vars(grown).update(vars(self), node_counts=node_counts)
        return grown

    def made_lasting(self) -> "OwnIds":
        """Keeps the new nodes' ids for all later calls."""
        if not self._new:
            return self
        for node_type, new in self._new.items():
            self._names[node_type].extend(new)
        lasting = self.with_counts(self.node_counts)
        lasting._new = {}
        lasting._lasting_counts = self.node_counts
        return lasting

    def digest(self) -> bytes:
        """Hashes the ids that the graph came with."""
        listed = [(name, each.ids.tolist()) for name, each in sorted(self._names.items())]
        return hashlib.sha256(repr(listed).encode()).digest()

    def with_new_nodes(self, counts: Mapping[str, int], given: Mapping[str, Any]) -> "OwnIds":
        """`counts` has each type's number of new nodes. One without an id has its number as one."""
        if unnamed := given.keys() - self.named_types:
            raise InputError(f"new_ids needs an --id-attribute for the type {min(unnamed)}")
        grown = self.with_counts({t: n + counts.get(t, 0) for t, n in self.node_counts.items()})
        grown._new = dict(self._new)
        for node_type in self.named_types & {*counts, *given}:
            numbers = range(self.node_counts[node_type], grown.node_counts[node_type])
            ids = (
                _ids_in(given[node_type], "new_ids")
                if node_type in given
                else np.array(numbers, int)
            )
            if ids.shape != (len(numbers),) or ids.dtype.kind not in "iuOU":
                raise InputError(f"new_ids needs one id for each new {node_type}")
            are_numbers = ids.dtype.kind in "iu" and not self._names[node_type].lookup.are_integers
            if are_numbers and ids.tolist() != list(numbers):
                raise InputError(
                    f"the ids of {node_type} are text, so an integer would name a node by its "
                    "number; give new_ids as text"
                )
            new = dict(zip(map(str, ids.tolist()), numbers, strict=True))
            for taken in (name for name in new if self.has(name, node_type)):
                raise InputError(
                    f"there is a {node_type} with the id {quoted(taken)} already, and a new one "
                    "needs an id of its own, in new_ids"
                )
            if len(new) < len(numbers):
                raise InputError(f"each new {node_type} needs an id of its own, in new_ids")
            grown._new[node_type] = self._new.get(node_type, {}) | new
        return grown

    def numbers(self, ids: np.ndarray, node_type: str) -> list[int]:
        """Takes a vector of integers or of text. A node's number may still be out of range."""
        names = self._names.get(node_type)
        listed = ids.tolist()
        if ids.dtype.kind in "iu" and not (names and names.lookup.are_integers):
            return listed
        find = names.lookup.numbers.get if names else _as_number
        numbers = list(map(find, map(str, listed)))
        if names and names.added:
            count = self._lasting_counts[node_type]
            numbers = [None if each is None or each >= count else each for each in numbers]
        if None in numbers:
            new = self._new.get(node_type, {})
            for place in (place for place, number in enumerate(numbers) if number is None):
                if (text := str(listed[place])) not in new:
                    message = f"there is no {node_type} with the id {quoted(text)}"
                    raise UnknownIdError(message, place)
                numbers[place] = new[text]
        return numbers  # type: ignore[return-value]

    def has(self, text: str, node_type: str) -> bool:
        if not (names := self._names.get(node_type)):
            return _as_number(str(text)) is not None
        count = self._lasting_counts[node_type]
        return names.lookup.numbers.get(text, count) < count or text in self._new.get(node_type, ())

    def of_column(self, ids: np.ndarray, node_type: str, where: object) -> np.ndarray:
        """An id is taken without the spaces around it, unless some node's has those too."""
        if ids.dtype.kind not in "iuOU":
            raise InputError(f"{where} must have ids that are integers or text, not {ids.dtype}")
        try:
            numbers = np.array(self.numbers(ids, node_type))
        except UnknownIdError:
            if ids.dtype != object:
                raise
            plain = [each if self.has(each, node_type) else str(each).strip() for each in ids]
            numbers = np.array(self.numbers(np.array(plain, object), node_type))
        count = self.node_counts[node_type]
        for place in np.flatnonzero((numbers < 0) | (numbers >= count))[:1]:
            message = f"there is no {node_type} {numbers[place]}, only 0 to {count - 1}"
            raise UnknownIdError(message, int(place))
        return numbers.astype(np.int64)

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
        own = {number: text for text, number in self._new.get(node_type, {}).items()}
        texts = (own[n] if n in own else names.added[n - len(names.ids)] for n in numbers[is_new])
        new: Any = list(texts)
        if ids.dtype.kind in "iu" and all(_is_integer_like(text, ids) for text in new):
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
    shape: GraphShape, own_ids: OwnIds, node_type: str, given: GivenChange
) -> tuple[Additions, OwnIds]:
    """Also returns the ids with the new nodes'. What is not in a dict is of this node type."""
    first_counts = own_ids.node_counts
    if not own_ids.named_types and given.ids is None:
        additions = shape.additions(given, node_type, first_counts)
        return additions, own_ids.with_counts(additions.node_counts) if additions.rows else own_ids
    rows, ids = (by_type(each, node_type) for each in (given.nodes, given.ids))
    counts = {name: len(shape.rows_of(name, each, "new_nodes")) for name, each in rows.items()}
    own_ids = own_ids.with_new_nodes(counts, ids)

    def numbered(edges: Any, where: str) -> dict[Relation, np.ndarray]:
        return {r: own_ids.pairs(each, r, where) for r, each in shape.by_relation(edges, where)}

    given = given._replace(
        edges=numbered(given.edges, "new_edges"),
        removed=None if given.removed is None else numbered(given.removed, "the edges to remove"),
    )
    return shape.additions(given, node_type, first_counts), own_ids


def _as_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS else None


def _is_integer_like(text: str, others: np.ndarray) -> bool:
    """An id such as 007 would be another if it were written as an integer."""
    limits = np.iinfo(np.uint64 if others.dtype == np.uint64 else np.int64)
    return bool(_PLAIN_INTEGER.fullmatch(text)) and limits.min <= int(text) <= limits.max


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
