"""Finds the column of times in a table's header."""

from collections.abc import Sequence

from rgat_bench.errors import InputError
from rgat_bench.files.tables import words_in

_WORDS = {"time", "timestamp", "date", "datetime", "t", "hour", "day", "year"}


def place_of_times(names: Sequence[str], where: object, attribute: str | None = None) -> int | None:
    """A column that is called `time`, or as the graph's attribute is, comes before any other."""
    exact = [n for n, name in enumerate(names) if name.lower() in ("time", str(attribute).lower())]
    places = exact or [n for n, name in enumerate(names) if _WORDS & {*words_in(name)}]
    if len(places) > 1:
        listed = " or ".join(names[place] for place in places)
        raise InputError(f"{where} could have its times in {listed}; call that column time")
    return places[0] if places else None
