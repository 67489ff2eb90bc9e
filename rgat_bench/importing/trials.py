"""Tries the module on new values before they last, since one that it fails on would stay."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from rgat_bench.errors import InputError
from rgat_bench.graph.topology import Attribute
from rgat_bench.host.limits import require_memory
from rgat_bench.importing.allocations import Allocations
from rgat_bench.importing.calling import Caller, ModuleError
from rgat_bench.importing.categories import X
from rgat_bench.importing.probes import Probe
from rgat_bench.network.edges import as_rows


class ValueTrials:
    """A module may look whole numbers up in a table, which only running it can show."""

    def __init__(self) -> None:
        self._ranges: dict[Attribute, tuple[np.ndarray, np.ndarray]] = {}
        """The module has taken these least and greatest values, in each column."""

    def require(
        self,
        caller: Caller,
        new: Mapping[Attribute, np.ndarray],
        graph_of: Callable[[int], Probe],
    ) -> None:
        """`graph_of` gives a graph that the module runs on, if possible with that many nodes."""
        for key, rows in new.items():
            values = as_rows(rows)
            low, high = self._ranges.get(key, (0, 1))
            is_untried = ((values < low) | (values > high)) & (values % 1 == 0)
            if not (columns := np.flatnonzero(is_untried.any(0))).size:
                continue
            extremes = np.union1d(values.argmin(0)[columns], values.argmax(0)[columns])
            _try(caller, graph_of(len(extremes)), key, rows[extremes])
            tried = values[extremes]
            self._ranges[key] = np.minimum(low, tried.min(0)), np.maximum(high, tried.max(0))


def runs_on(caller: Caller, graph: Probe) -> bool:
    return not _failure(caller, graph)


def _try(caller: Caller, graph: Probe, key: Attribute, rows: np.ndarray) -> None:
    changed = graph.copied()
    table = changed.x[str(key.owner)] if key.name == X else changed.attributes[key]
    table[: len(rows)] = torch.tensor(rows[: len(table)])
    if (error := _failure(caller, changed)) and runs_on(caller, graph):
        cause = str(error.cause).partition("\n")[0]
        raise InputError(f"the model fails on the new {key}, with {error.kind}: {cause}")


@torch.no_grad()
def _failure(caller: Caller, graph: Probe) -> ModuleError | None:
    own = caller.converted()
    try:
        with Allocations(partial(require_memory, what="one step of the model")):
            own.on(graph)
    except ModuleError as error:
        return error
    return None
