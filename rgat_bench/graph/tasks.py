"""Chooses what a model's outputs mean, from their number and the labels' values."""

from typing import Literal, NamedTuple

import numpy as np

from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import NO_LABEL, Dataset
from rgat_bench.options.settings import Metric

Kind = Literal["classes", "yes or no", "regression"]
"""Under "yes or no", each output is the logit, or the probability, of a label of its own."""


class Task(NamedTuple):
    dataset: Dataset
    kind: Kind
    metric: Metric
    """This score comes first, and TEST01 compares it."""
    takes_outputs: bool = False
    """Says whether the responses are the outputs, because a class would not give every score."""
    values: np.ndarray | None = None
    """Unless the labels are classes, this has one for each node and output, or else NaN."""
    fault: str | None = None
    """Says why the outputs cannot be scored."""

    @classmethod
    def of(cls, dataset: Dataset, metric: Metric | None = None) -> "Task":
        """A task that cannot be scored can still be timed, so only `require_labels` refuses it."""
        outputs, given = dataset.class_count, _label_rows(dataset)
        if outputs > 1 and metric != "mae" and (given is None or given.shape[1] == 1):
            ranks = metric not in (None, "accuracy", "f1") or (outputs == 2 and metric is None)
            return cls(dataset, "classes", metric or "accuracy", ranks and given is not None)
        if given is None or given.shape[1] != outputs:
            found = "none" if given is None else f"{given.shape[1]:,}"
            fault = f"there are {outputs:,} outputs, and each {dataset.seed_type} has {found}"
            return cls(dataset, "regression", "mae", fault=fault)
        values = given.astype(np.float64)
        if metric not in (None, "mae"):
            values[values < 0] = np.nan
        # The samples' labels choose the task, since other nodes may have a value for "unknown".
        known = (scored := values[dataset.query_nodes])[~np.isnan(scored)]
        is_yes_or_no = bool(np.isin(known, (0, 1)).all())
        if not (is_yes_or_no or metric) and np.isin(known, (-1, 0, 1)).all():
            fault = (
                "they are only -1, 0 and 1; give --metric mae, or another if -1 marks a missing one"
            )
            return cls(dataset, "regression", "mae", True, values, fault)
        if metric == "mae" or not (is_yes_or_no or metric):
            return cls(dataset, "regression", "mae", True, values)
        unfit = None if is_yes_or_no else f"--metric {metric} takes only 0 and 1 for each output"
        return cls(dataset, "yes or no", metric or "roc-auc", True, values, unfit)

    @property
    def takes_classes(self) -> bool:
        """Says whether classes alone give the first score."""
        return self.kind == "classes" and self.metric in ("accuracy", "f1")

    def require_labels(self, nodes: np.ndarray, purpose: str) -> None:
        if self.kind == "classes":
            return self.dataset.require_labels(nodes, purpose)
        if self.fault or self.values is None:
            raise InputError(f"{purpose} needs labels, but {self.fault}")
        if len(missing := nodes[~np.isfinite(self.values[nodes]).any(1)]):
            raise InputError(
                f"{purpose} needs labels, and {len(missing):,} of its {len(nodes):,} nodes have "
                f"none, such as {self.dataset.seed_type} {missing[0]}"
            )
        return None


def _label_rows(dataset: Dataset) -> np.ndarray | None:
    given, count = dataset.given_labels(), len(dataset.labels)
    if given is None and not dataset.is_igbh and (dataset.labels != NO_LABEL).any():
        given = np.where(dataset.labels == NO_LABEL, np.nan, dataset.labels)  # an early store
    is_usable = given is not None and given.shape[:1] == (count,) and given.dtype.kind in "biuf"
    return given.reshape(count, -1) if given is not None and is_usable else None
