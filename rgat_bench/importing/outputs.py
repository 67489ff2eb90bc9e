"""Chooses which item of a tuple is a module's output, or refuses if that is not clear."""

import math
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

from torch import Tensor

from rgat_bench.errors import InputError
from rgat_bench.graph.tasks import NodeTask
from rgat_bench.importing.calling import Caller


def with_output_place(caller: Caller, task: NodeTask, items: Mapping[int, Tensor]) -> Caller:
    """`items` has those of the module's tuple that have a row for each node, by their places."""
    if caller.output_place is not None or not items:
        return caller
    widths = {place: math.prod(rows.shape[1:]) for place, rows in items.items()}
    wanted = _widths_that_fit_the_labels(task, set(widths.values()))
    first, *others = [place for place in items if widths[place] in wanted] or items
    if rivals := [place for place in others if not items[place].equal(items[first])]:
        listed = " and ".join(f"item {p}, of {widths[p]:,} columns," for p in [first, *rivals])
        raise InputError(
            f"the model returns {listed} and each could be its output; choose with --model-output"
        )
    return caller._replace(output_place=first)


def noting_items(caller: Caller, items: dict[int, Tensor]) -> Caller:
    """Returns a caller that puts the possible outputs in `items`, if the module gives a tuple."""

    class Noting(Caller):
        def logits_in(self, returned: Any, x: Mapping[str, Sized]) -> Tensor:
            if isinstance(returned, tuple | list):
                items.update(self.outputs_in(returned, x))
            return super().logits_in(returned, x)

    return Noting(*caller)


def _widths_that_fit_the_labels(task: NodeTask, widths: set[int]) -> set[int]:
    """An output for each class fits. So does one for each label, unless those are many integers."""
    given = task.given_labels()
    per_label = set() if given is None else {math.prod(given.shape[1:])}
    if task.labels.max() < 0:
        return per_label
    per_class = {task.class_count}
    with suppress(InputError):  # other nodes may have a label for "unknown"
        per_class.add(max(2, task.classes_among_samples()))
    may_be_values = 2 in per_class or (given is not None and given.dtype.kind == "f")
    return per_class if per_class & widths and not may_be_values else per_class | per_label
