"""Chooses which item of a tuple is a module's output, or refuses if that is not clear."""

import math
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

from torch import Tensor

from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.importing.calling import Caller, CallStack, Run


def with_output_place(caller: Caller, dataset: Dataset, run: Run) -> Caller:
    if caller.output_place is not None or not (items := _candidates(caller, run)):
        return caller
    widths = {place: math.prod(rows.shape[1:]) for place, rows in items.items()}
    wanted = _widths_that_fit_the_labels(dataset, set(widths.values()))
    first, *others = [place for place in items if widths[place] in wanted] or items
    if rivals := [place for place in others if not items[place].equal(items[first])]:
        listed = " and ".join(f"item {p}, of {widths[p]:,} columns," for p in [first, *rivals])
        raise InputError(
            f"the model returns {listed} and each could be its output; choose with --model-output"
        )
    return caller._replace(output_place=first)


def _candidates(caller: Caller, run: Run) -> dict[int, Tensor]:
    """Returns the items that have a row for each node, unless the module returns no tuple."""
    found: dict[int, Tensor] = {}

    class Noting(Caller):
        def logits_in(self, returned: Any, x: Mapping[str, Sized]) -> Tensor:
            if isinstance(returned, tuple | list):
                found.update(self.outputs_in(returned, x))
            return super().logits_in(returned, x)

    run(Noting(*caller.converted()), CallStack())
    return found


def _widths_that_fit_the_labels(dataset: Dataset, widths: set[int]) -> set[int]:
    """An output for each class fits. So does one for each label, unless those are many integers."""
    given = dataset.given_labels()
    per_label = set() if given is None else {math.prod(given.shape[1:])}
    if dataset.labels.max() < 0:
        return per_label
    per_class = {dataset.class_count}
    with suppress(InputError):  # other nodes may have a label for "unknown"
        per_class.add(max(2, 1 + int(dataset.labels_of(dataset.query_nodes).max())))
    may_be_values = 2 in per_class or (given is not None and given.dtype.kind == "f")
    return per_class if per_class & widths and not may_be_values else per_class | per_label
