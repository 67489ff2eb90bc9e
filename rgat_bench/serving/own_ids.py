"""Reads the ids by which a user knows the nodes, from one of their attributes."""

import re
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.datasets.selection import node_ids
from rgat_bench.endpoints.protocol import quoted
from rgat_bench.errors import InputError, reading
from rgat_bench.files.arrays import as_array
from rgat_bench.graph.dataset import Dataset
from rgat_bench.serving.settings import EVERY_TYPE, IdAttributes

_INTEGER = re.compile(r"-?[0-9]+")


class Names(NamedTuple):
    """Maps the user's ids of one node type, as text, to the nodes' numbers."""

    numbers: dict[str, int]
    are_integers: bool
    """If so, an integer in a request is one of these ids. Otherwise it is a node's number."""

    @classmethod
    def of(cls, node_type: str, ids: np.ndarray) -> "Names":
        numbers: dict[str, int] = {}
        for number, name in enumerate(map(str, ids.tolist())):
            if numbers.setdefault(name, number) != number:
                raise InputError(f"two nodes of the type {node_type} have the id {quoted(name)}")
        return cls(numbers, ids.dtype.kind in "iu" or any(map(_INTEGER.fullmatch, numbers)))


def nodes_by_own_ids(wanted: Any, ids: np.ndarray, node_type: str) -> np.ndarray:
    """Reads `--nodes` as `serve` reads a request. A mask still has one value for each node."""
    with reading("--nodes", "a list of ids or a mask"):
        given = _as_ids(wanted)
    names = Names.of(node_type, ids)
    is_text = given.dtype.kind in "OU"
    is_mask = given.dtype in (bool, np.uint8) and len(given) == len(ids)
    if is_mask or not (is_text or (names.are_integers and given.dtype.kind in "iu")):
        return node_ids(given, len(ids), "--nodes", node_type)
    texts = list(map(str, given.ravel().tolist()))
    if missing := [text for text in texts if text not in names.numbers]:
        raise InputError(f"--nodes has the id {quoted(missing[0])}, and no {node_type} has that")
    return np.array([names.numbers[text] for text in texts], np.int64)


def _attribute_for(given: IdAttributes, node_type: str) -> str | None:
    """Returns None if the user wants this type's nodes to go by their numbers."""
    if node_type not in given and EVERY_TYPE not in given:
        raise InputError(f"--id-attribute names none for the type {node_type}{_remedy(node_type)}")
    return given.get(node_type, given.get(EVERY_TYPE))


def own_ids(dataset: Dataset, node_type: str, attributes: IdAttributes) -> np.ndarray | None:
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
