"""Decides whether a model's outputs are classes, so that the largest of them means something."""

import numpy as np

from rgat_bench.engine.resolve import Choices
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.tasks import NO_LABEL, are_one_hot


def why_no_classes(choices: Choices) -> str | None:
    """What a module's `forward` gives is taken for classes, unless the labels say otherwise."""
    given = choices.given
    dataset = choices.dataset
    width = choices.model.shape.classes
    if given.outputs.layer is not None or width == 1:
        return "there is one" if width == 1 else "these are a layer's"
    if not given.model.module:
        return None if choices.scoring().kind == "classes" else "there is one for each label"
    if given.data.metric == "accuracy":
        return None
    labels = _known_labels(dataset)
    if given.data.metric == "mae" or not _are_classes(labels, width):
        return "the graph's labels are not classes; --metric accuracy says that the outputs are"
    is_other_output = given.model.method not in (None, "forward") or (
        given.model.model_output is not None and len(labels)
    )
    if is_other_output and width not in _class_counts(dataset, labels):
        return "these are not one for each of the graph's classes; --metric accuracy says they are"
    return None


def _known_labels(dataset: Dataset) -> np.ndarray:
    """Returns a row for each node that has a label. A graph that is yet to be scored has none."""
    labels = dataset.task.given_labels()
    count = len(dataset.task.labels)
    if labels is None or labels.shape[:1] != (count,):
        labels = dataset.task.labels
    rows = labels.reshape(count, -1)
    return rows[~(np.isnan(rows) | (rows == NO_LABEL)).all(1)]


def _are_classes(labels: np.ndarray, width: int) -> bool:
    """Takes a whole number for each node, or a row with a single one among zeros."""
    if labels.shape[1] == 1 or not len(labels):
        return bool((labels == labels // 1).all())
    return labels.shape[1] == width and are_one_hot(labels)


def _class_counts(dataset: Dataset, labels: np.ndarray) -> set[int]:
    """The highest label may mean "unknown", if no sample has it."""
    if labels.shape[1] > 1 or not len(labels):
        return {labels.shape[1]}
    return {1 + int(labels.max()), dataset.task.classes_among_samples()}
