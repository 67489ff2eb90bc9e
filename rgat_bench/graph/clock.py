"""Says which attribute has a graph's times, and turns each time into a moment.

A moment is an int64 that sorts as its time does, so that all other code compares only integers.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rgat_bench.errors import InputError
from rgat_bench.graph.dates import as_times, counted_in, rounded_down, unit_of

ALWAYS = np.iinfo(np.int64).min
"""Is the moment of a node or an edge that has no time."""
LATEST = np.iinfo(np.int64).max
"""A seed at this moment sees everything."""
OWN_TIME = ALWAYS
"""Stands for a seed's own time, until the engine has looked that up."""


@dataclass(frozen=True, kw_only=True)
class Clock:
    attribute: str
    owners: frozenset[Any]
    """These node types have the attribute, or else these relations."""
    dtype: np.dtype
    """The attribute has this type of number."""
    takes_latest: bool = False
    """Makes a node draw its latest edges, and not a uniform sample of those that count."""
    unit: str | None = None
    """If this is known, the times count it from 1970, and dates can be given."""
    keeps_loops: bool = False
    """Says that we have added the self-loops, which therefore always count."""

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def stored(self, times: np.ndarray) -> np.ndarray:
        """Takes the attribute's own values. NaN means no time."""
        if not self.is_float:
            return times.astype(np.int64).reshape(-1)
        values = times.astype(np.float64).reshape(-1)
        return np.where(values > -np.inf, _in_order((values + 0.0).view(np.int64)), ALWAYS)

    def asked(self, given: Any, count: int, where: str = "time") -> np.ndarray:
        """Takes one time or one for each seed. No rounding lets a later edge count."""
        times = self.in_its_unit(as_times(given, where), where).reshape(-1)
        if len(times) not in (1, count):
            raise InputError(f"{where} must be one time, or {count:,} of them, not {len(times):,}")
        if not self.is_float:
            moments = rounded_down(times) if times.dtype.kind == "f" else times
        elif times.dtype.kind == "f":
            moments = self.stored(times)
        else:
            nearest = times.astype(np.float64)
            moments = self.stored(nearest) - (rounded_down(nearest) > times)
        return np.maximum(moments.repeat(count) if len(times) == 1 else moments, OWN_TIME + 1)

    def in_its_unit(self, times: np.ndarray, where: str) -> np.ndarray:
        if times.dtype.kind != "M":
            self._require_own_unit(times, where)
            return times
        if not self.unit:
            raise InputError(
                f"{where} has dates, and the graph's {self.attribute} does not look like a time "
                "since 1970; give numbers, or --time-unit"
            )
        return counted_in(times, self.unit, not self.is_float)

    def _require_own_unit(self, numbers: np.ndarray, where: str) -> None:
        """Milliseconds that were taken for seconds would let a seed see everything."""
        if not (self.unit and numbers.size):
            return
        unit = unit_of(numbers.min().item())
        if unit and unit != self.unit and unit == unit_of(numbers.max().item()):
            raise InputError(
                f"{where} seems to count {unit} since 1970, and the graph's {self.attribute} "
                f"counts {self.unit}; give {self.unit}, or dates"
            )

    def times_of(self, moments: np.ndarray) -> np.ndarray:
        """Returns int64 or float64. `LATEST` becomes the largest finite one."""
        if not self.is_float:
            return moments
        times = _in_order(moments).view(np.float64)
        return np.where(moments == LATEST, np.finfo(np.float64).max, times)


def _in_order(bits: np.ndarray) -> np.ndarray:
    """Reverses the order of the negative floats' bits. It is its own inverse."""
    return bits ^ (bits >> 63 & LATEST)
