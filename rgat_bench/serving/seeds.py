"""Holds the nodes or the pairs that `predict` is asked about, with their times."""

from typing import NamedTuple

import numpy as np

from rgat_bench.datasets.node_tables import NodeTable
from rgat_bench.engine.look_ahead import REMEDY
from rgat_bench.engine.requests import Request
from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.links import Wanted
from rgat_bench.graph.topology import Attribute
from rgat_bench.serving.writing import Columns


class Seeds(NamedTuple):
    ids: np.ndarray
    times: np.ndarray | None = None
    """These are written beside the ids, in the form in which they came."""
    moments: np.ndarray | None = None

    @classmethod
    def of(cls, table: NodeTable, node_type: str | None, dataset: Dataset) -> "Seeds":
        """Nodes of this type show their own times, if the table has none."""
        clock = dataset.clock
        if table.times is not None:
            if not clock:
                raise InputError(f"the rows have times. {REMEDY}")
            return cls(
                table.ids, table.times, clock.asked(table.times, len(table.ids), "the table")
            )
        if clock and node_type and node_type in clock.owners:
            own = dataset.attributes[Attribute(node_type, clock.attribute)]
            return cls(table.ids, own.reshape(-1)[table.ids])
        return cls(table.ids)

    def request(self, places: slice, wanted: Wanted | None = None) -> Request:
        times = None if self.moments is None else self.moments[places]
        return Request(self.ids[places], may_take_a_pass=False, wanted=wanted, times=times)

    def time_column(self, places: slice | np.ndarray) -> Columns:
        if self.times is None:
            return {}
        times = self.times[places]
        is_odd_unit = times.dtype in ("datetime64[h]", "datetime64[m]")  # Arrow has neither
        return {"time": times.astype("datetime64[s]") if is_odd_unit else times}
