"""Chooses what a model's outputs mean, from their number and the labels' values."""

from typing import Literal, NamedTuple

import numpy as np

from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.links import BestTargets
from rgat_bench.graph.tasks import NO_LABEL
from rgat_bench.options.settings import Metric

Kind = Literal["classes", "yes or no", "regression", "recommendations"]
"""Under "yes or no", each output is the logit, or the probability, of a label of its own."""


class Scoring(NamedTuple):
    dataset: Dataset
    outputs: int
    """The model gives this many values for each node."""
    kind: Kind
    metric: Metric | Literal["recall"]
    """This score comes first, and TEST01 compares it."""
    takes_outputs: bool = False
    """Says whether the responses are the outputs, because a class would not give every score."""
    values: np.ndarray | None = None
    """Unless the labels are classes, this has one for each node and output, or else NaN."""
    fault: str | None = None
    """Says why the outputs cannot be scored."""

    @classmethod
    def of(
        cls, dataset: Dataset, outputs: int | None = None, metric: Metric | None = None
    ) -> "Scoring":
        """Outputs that cannot be scored can still be timed, so only `require_labels` refuses them.

        By default there is an output for each class.
        """
        task = dataset.task
        if isinstance(task.wanted, BestTargets):
            return cls(dataset, task.wanted.k, "recommendations", "recall", takes_outputs=True)
        outputs = outputs or (1 if task.wanted else task.class_count)
        given = _label_rows(dataset)
        if outputs > 1 and metric != "mae" and (given is None or given.shape[1] == 1):
            ranks = metric not in (None, "accuracy", "f1") or (outputs == 2 and metric is None)
            takes_outputs = ranks and given is not None
            return cls(dataset, outputs, "classes", metric or "accuracy", takes_outputs)
        if given is None or given.shape[1] != outputs:
            found = "none" if given is None else f"{given.shape[1]:,}"
            fault = f"there are {outputs:,} outputs, and each {task.sample_name} has {found}"
            return cls(dataset, outputs, "regression", "mae", bool(task.wanted), fault=fault)
        values = given.astype(np.float64)
        if metric not in (None, "mae"):
            values[values < 0] = np.nan
        # The samples' labels choose the kind, since other nodes may have a value for "unknown".
        known = (scored := values[task.query_nodes])[~np.isnan(scored)]
        is_yes_or_no = bool(np.isin(known, (0, 1)).all())
        if not (is_yes_or_no or metric) and np.isin(known, (-1, 0, 1)).all():
            fault = (
                "they are only -1, 0 and 1; give --metric mae, or another if -1 marks a missing one"
            )
            return cls(dataset, outputs, "regression", "mae", True, values, fault)
        if metric == "mae" or not (is_yes_or_no or metric):
            return cls(dataset, outputs, "regression", "mae", True, values)
        unfit = None if is_yes_or_no else f"--metric {metric} takes only 0 and 1 for each output"
        return cls(dataset, outputs, "yes or no", metric or "roc-auc", True, values, unfit)

    @property
    def takes_classes(self) -> bool:
        """Says whether classes alone give the first score."""
        return self.kind == "classes" and self.metric in ("accuracy", "f1")

    @property
    def row_type(self) -> Literal["int32", "float32"]:
        """A response that is not a class has the recommended targets, or else the outputs."""
        return "int32" if self.kind == "recommendations" else "float32"

    def require_labels(self, purpose: str) -> None:
        """Refuses unless every sample can be scored."""
        task = self.dataset.task
        samples = task.query_nodes
        if self.kind == "recommendations":
            return
        if self.kind == "classes":
            task.require_labels(samples, purpose, self.outputs)
        elif self.fault or self.values is None:
            raise InputError(f"{purpose} needs labels, but {self.fault}")
        else:
            task.require_none_missing(samples, ~np.isfinite(self.values[samples]).any(1), purpose)


def _label_rows(dataset: Dataset) -> np.ndarray | None:
    classes = dataset.task.labels
    given = dataset.task.given_labels()
    if given is None and not dataset.is_igbh and (classes != NO_LABEL).any():
        given = np.where(classes == NO_LABEL, np.nan, classes)  # an early store has only classes
    if given is None or given.shape[:1] != classes.shape or given.dtype.kind not in "biuf":
        return None
    return given.reshape(len(classes), -1)
