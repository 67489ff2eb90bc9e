"""Reads the labels and the splits of one of a GraphBolt folder's tasks."""

import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch

from rgat_bench.datasets.graphbolt.metadata import Array, NodeSet, Task
from rgat_bench.datasets.selection import SelectedTask, Selection, node_ids
from rgat_bench.errors import InputError
from rgat_bench.files.arrays import as_array, load_tensors, map_array

_LINKS = ("node_pairs", "negative_srcs", "negative_dsts")
_SEEDS = ("seeds", "seed_nodes")  # DGL renamed them in 2.1


class GraphBoltTask(SelectedTask):
    def __init__(
        self, file: Path, listed: list[Task], node_type: str, node_count: int, selection: Selection
    ) -> None:
        """`file` is the metadata, which has listed these tasks."""
        self._file = file
        self.node_type = node_type
        self._candidates = self._that_could_be_meant(listed, selection)
        super().__init__(str(file), node_type, node_count, selection)

    def require_labels(self, nodes: np.ndarray, purpose: str, outputs: int | None = None) -> None:
        self._chosen()
        super().require_labels(nodes, purpose, outputs)

    def given_labels(self) -> np.ndarray | None:
        if len(self._candidates) > 1:  # the model may yet decide
            return None
        labels = None
        for nodes in self._own_sets(self._chosen()):
            if array := nodes.array("labels"):
                file = self._file.parent / array.path
                seeds = self._seeds_of(nodes)
                values = read_array(self._file, array)
                if values.shape[:1] != seeds.shape:
                    raise InputError(f"{file} needs one label for each seed")
                rows = values.reshape(len(seeds), math.prod(values.shape[1:]))
                if labels is None:
                    shape = self._node_count, rows.shape[1]
                    labels = np.full(shape, np.nan, np.promote_types(rows.dtype, np.float32))
                if rows.shape[1] != labels.shape[1]:
                    raise InputError(f"{file} has another width than the other labels")
                labels[seeds] = rows
        return labels

    def stated_classes(self) -> int | None:
        return self._candidates[0].num_classes if len(self._candidates) == 1 else None

    def given_split(self, split: str) -> np.ndarray | None:
        sets = [nodes for nodes in self._chosen().sets()[split] if nodes.type == self.node_type]
        return np.concatenate(list(map(self._seeds_of, sets))) if sets else None

    def _that_could_be_meant(self, listed: list[Task], selection: Selection) -> list[Task]:
        tasks = [task for task in listed if self._own_sets(task)]
        if name := selection.task:
            if not (named := [task for task in tasks if task.name == name]):
                raise InputError(
                    f"{self._file} has no task {name} on {self.node_type}; it has {_names(tasks)}"
                )
            return named
        if len(tasks) < 2:
            return tasks
        return [task for task in tasks if self._classes_of(task) == selection.min_classes] or tasks

    def _chosen(self) -> Task:
        if len(tasks := self._candidates) > 1:
            raise InputError(
                f"{self._file} has {len(tasks)} tasks on {self.node_type} that could be meant; "
                f"choose one with --task: {_names(tasks)}"
            )
        return tasks[0] if tasks else Task()

    def _own_sets(self, task: Task) -> list[NodeSet]:
        return node_sets(self._file, task, [self.node_type])

    def _classes_of(self, task: Task) -> int:
        arrays = filter(None, (nodes.array("labels") for nodes in self._own_sets(task)))
        largest = (np.nan_to_num(read_array(self._file, each)).max(initial=0) for each in arrays)
        return task.num_classes or 1 + int(max(largest, default=-1))

    def _seeds_of(self, nodes: NodeSet) -> np.ndarray:
        array = _seed_array(self._file, nodes)
        where = str(self._file.parent / array.path)
        seeds = read_array(self._file, array).reshape(-1)
        return node_ids(seeds, self._node_count, where, nodes.type)


def node_sets(file: Path, task: Task, types: Collection[str]) -> list[NodeSet]:
    """Leaves out the sets of a task that predicts links, whose seeds are pairs."""
    sets = (nodes for split in task.sets().values() for nodes in split if nodes.type in types)
    return [nodes for nodes in sets if not holds_links(file, nodes)]


def holds_links(file: Path, nodes: NodeSet) -> bool:
    if nodes.array(*_LINKS):
        return True
    return read_array(file, _seed_array(file, nodes)).shape[1:] not in ((), (1,))


def read_array(metadata_file: Path, array: Array, kinds: str = "biuf") -> np.ndarray:
    file = metadata_file.parent / array.path
    if array.format == "numpy":
        return np.asarray(map_array(file, kinds=kinds))
    if not isinstance(tensor := load_tensors(file, mapped=True), torch.Tensor):
        raise InputError(f"{file} must hold one tensor")
    return as_array(tensor)


def _seed_array(file: Path, nodes: NodeSet) -> Array:
    if not (array := nodes.array(*_SEEDS)):
        names = ", ".join(array.name or "one without a name" for array in nodes.data)
        raise InputError(f"{file} has a set of nodes with no `seeds`, only {names}")
    return array


def _names(tasks: list[Task]) -> str:
    return ", ".join(task.name or "one without a name" for task in tasks) or "none"
