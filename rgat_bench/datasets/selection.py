"""Chooses the node type, labels and samples of a graph that does not prescribe them as IGBH does.

Each is checked only when it is used: timing needs no labels, and `Predictor` needs no samples.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.errors import InputError, reading
from rgat_bench.files.arrays import as_array, check_range, is_integer_mask, load_tensors, map_array
from rgat_bench.graph.tasks import NO_LABEL, NodeTask
from rgat_bench.graph.topology import MAX_NODES

SPLITS = ("train", "val", "test")
_FEW_IDS = 32
MAX_CHOICES = 64
_EVERY_NODE = "all"
_MAX_CLASSES = 10**6


class SeveralFeaturesError(InputError):
    """A node type has several features, and only a model's sizes could tell which is its input."""

    def __init__(self, message: str, choices: Sequence[tuple[str, ...]] = ()) -> None:
        """Each choice is a value of `node_features`. Too many to try count as none."""
        super().__init__(message)
        self.choices = choices if len(choices) <= MAX_CHOICES else ()


class SeveralTypesError(InputError):
    """Nothing in the graph says which of these node types the task is about."""

    def __init__(self, message: str, types: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.types = types


class Selection(NamedTuple):
    node_type: str | None = None
    nodes: Any = None
    """The name of a split, "all", a file, ids or a mask. None means the test split, or else all."""
    ignore_edge_attributes: bool = False
    min_classes: int | None = None
    """A model may know classes that no node has."""
    task: str | None = None
    node_features: tuple[str, ...] = ()
    time_attribute: str | None = None


def selected_type(
    name: str, counts: dict[str, int], labelled: Collection[str], selection: Selection
) -> str:
    """Checks a graph's numbers of nodes, and chooses the type that its task is about."""
    for node_type, count in counts.items():
        if not 0 <= count <= MAX_NODES:
            raise InputError(f"{name} has {count:,} nodes of the type {node_type}")
    candidates = [selection.node_type] if selection.node_type else list(labelled or counts)
    if len(candidates) != 1:
        raise SeveralTypesError(
            f"{name} has labels on {len(labelled)} of its node types, so choose one with "
            f"--node-type: {', '.join(candidates)}",
            [each for each in candidates if counts[each]],
        )
    (chosen,) = candidates
    if chosen not in counts:
        raise InputError(f"{name} has no node type {chosen!r}, only {', '.join(counts)}")
    if not counts[chosen]:
        raise InputError(f"{name} has 0 nodes of the type {chosen}")
    return chosen


class SelectedTask(NodeTask, ABC):
    """A reader's subclass gives the labels and the splits as the user stored them."""

    def __init__(self, name: str, node_type: str, node_count: int, selection: Selection) -> None:
        self.node_type = node_type
        self._name = name
        self._node_count = node_count
        self._selection = selection
        self.labels, self.label_fault = self._usable_labels(self.given_labels())
        least = self.stated_classes() or max(2, int(self.labels.max()) + 1)
        self.class_count = max(least, selection.min_classes or 0)

    @abstractmethod
    def stated_classes(self) -> int | None: ...

    @abstractmethod
    def given_split(self, split: str) -> np.ndarray | None:
        """Returns the ids or the mask of one of `SPLITS`."""

    @cached_property
    def train_nodes(self) -> np.ndarray:  # type: ignore[override]
        return self._split("train")

    @cached_property
    def validation_nodes(self) -> np.ndarray:  # type: ignore[override]
        return self._split("val")

    @cached_property
    def query_nodes(self) -> np.ndarray:  # type: ignore[override]
        wanted = self._selection.nodes
        if wanted is None:
            wanted = _EVERY_NODE if self.given_split("test") is None else "test"
        nodes = nodes_named(wanted, self._node_count, self.node_type, self._split)
        if not len(nodes):
            chosen = f"its {wanted} split" if isinstance(wanted, str) else "the selection"
            raise InputError(
                f"{self._name} has no samples, as {chosen} is empty; give other --nodes"
            )
        return nodes

    def require_labels(self, nodes: np.ndarray, purpose: str, outputs: int | None = None) -> None:
        if self.label_fault:
            raise InputError(f"{purpose} needs labels, and {self._name} {self.label_fault}")
        super().require_labels(nodes, purpose, outputs)

    def _split(self, split: str) -> np.ndarray:
        given = self.given_split(split)
        where = f"{self._name}'s {split} split"
        return node_ids([] if given is None else given, self._node_count, where, self.node_type)

    def _holds_for_the_samples(self, by_node: np.ndarray) -> bool:
        """Other nodes may have any value for "unknown"."""
        with suppress(InputError):
            return bool(by_node[self.query_nodes].all())
        return False

    def _usable_labels(self, given: np.ndarray | None) -> tuple[np.ndarray, str | None]:
        """Accepts a column, and whole floats with NaN for unlabelled nodes, as OGB stores them."""
        count = self._node_count
        if given is None:
            fault = f"has none for the type {self.node_type}"
        elif given.shape not in ((count,), (count, 1)) or given.dtype.kind not in "biuf":
            fault = f"has {given.dtype} {list(given.shape)}, not a class for each {self.node_type}"
        else:
            values = np.where(given >= 0, given, np.int64(NO_LABEL)).reshape(-1)
            is_class = (values < _MAX_CLASSES) & (values == values.round())
            if is_class.all() or self._holds_for_the_samples(is_class):
                return np.where(is_class, values, NO_LABEL).astype(np.int64), None
            fault = f"has values that are not classes, from 0 to {_MAX_CLASSES:,}"
        return np.broadcast_to(NO_LABEL, count), fault


def read_ids(file: Path) -> Any:
    return map_array(file, kinds="biufSU") if file.suffix == ".npy" else load_tensors(file)


def nodes_named(
    wanted: Any, count: int, node_type: str, split: Callable[[str], np.ndarray]
) -> np.ndarray:
    """Reads the value of `--nodes`."""
    if isinstance(wanted, Path):
        return node_ids(read_ids(wanted), count, str(wanted), node_type)
    if not isinstance(wanted, str):
        return node_ids(wanted, count, "--nodes", node_type)
    if wanted == _EVERY_NODE:
        return np.arange(count)
    if wanted in SPLITS:
        return split(wanted)
    raise InputError(
        f"--nodes {wanted}: give {', '.join([*SPLITS, _EVERY_NODE])}, a .npy or .pt file of ids, "
        "a .parquet or .csv table, or in Python the ids themselves, which a result's `args` does "
        "not hold"
    )


def _are_few_ids(given: object, count: int) -> bool:
    """Checks a short list in Python, since NumPy's checks take longer than scoring a node does."""
    if type(given) is not list or len(given) >= _FEW_IDS or len(given) >= count:  # it may be a mask
        return False
    for each in given:  # noqa: SIM110  # a generator takes twice as long
        if type(each) is not int or not 0 <= each < count:
            return False
    return True


def node_ids(given: Any, count: int, where: str, node_type: str) -> np.ndarray:
    """Turns ids or a mask, as a tensor, an array or a list, into checked ids."""
    if isinstance(given, range):
        given = np.arange(given.start, given.stop, given.step)
    elif _are_few_ids(given, count):
        return np.array(given, np.int64)
    with reading(where, "a list of node ids or a mask"):
        nodes = as_array(given)
    is_mask = nodes.dtype == bool or (nodes.dtype == np.uint8 and nodes.max(initial=0) <= 1)
    if is_mask and nodes.shape in ((count,), (count, 1)):
        return np.flatnonzero(nodes)
    if is_integer_mask(nodes, count):
        raise InputError(
            f"{where} has a 0 or a 1 for each {node_type}, so it may be a mask or ids; give a "
            "mask as booleans"
        )
    if nodes.dtype == bool and nodes.ndim == 2 and len(nodes) == count:
        raise InputError(f"{where} holds {nodes.shape[1]} masks; keep only one of its columns")
    if nodes.ndim != 1 or (nodes.dtype.kind not in "iu" and len(nodes)):
        raise InputError(
            f"{where} must be a list of node ids, or a mask of {count:,} booleans, not "
            f"{nodes.dtype} {list(nodes.shape)}"
        )
    check_range(nodes, count, where, node_type)
    return nodes.astype(np.int64)
