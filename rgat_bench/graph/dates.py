"""Reads times that are numbers, timestamps or ISO dates, and finds the unit of a graph's."""

import re
import warnings
from datetime import date
from typing import Any

import numpy as np

from rgat_bench.errors import InputError, quoted, reading

_UNITS = "s", "ms", "us", "ns"
_EARLIEST_SECOND, _LATEST_SECOND = 10**8, 5 * 10**9  # in 1973 and 2128
_INTEGER = re.compile(r"[-+]?\d{1,19}", re.ASCII)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_ISO_DATE = re.compile(
    r"\d{4}-\d\d-\d\d([T ]\d\d(:\d\d(:\d\d(\.\d{1,9})?)?)?(Z|[-+]\d\d(:?\d\d)?)?)?", re.ASCII
)
_LARGEST = np.iinfo(np.int64).max
_LARGEST_FLOAT = float(_LARGEST - 1023)  # the largest that an int64 holds


class BadTimeError(InputError):
    def __init__(self, message: str, place: int) -> None:
        super().__init__(message)
        self.place = place


def as_times(given: Any, where: str, may_lack: bool = False) -> np.ndarray:
    """Returns int64, float64 or datetime64, in the given shape. A date without a zone is in UTC."""
    from rgat_bench.files.arrays import as_array  # --help does not need torch

    with reading(where, "times"):
        values = as_array(given)
    if values.dtype.kind in "OUS":
        values = _from_text(values.ravel().tolist(), where).reshape(values.shape)
    kind = values.dtype.kind
    if kind not in "iufM":
        raise InputError(f"{where} must have numbers, timestamps or ISO dates, not {values.dtype}")
    if kind in "fM" and not may_lack and (is_missing := np.isnan(values)).any():
        raise BadTimeError(f"{where} lacks a time", int(is_missing.argmax()))
    if values.dtype == np.uint64:
        values = values.clip(max=_LARGEST)
    return values if kind == "M" else values.astype(np.float64 if kind == "f" else np.int64)


def unit_of(latest: float) -> str | None:
    """Only one unit since 1970 makes a graph's latest time a date of our age."""
    for power, unit in enumerate(_UNITS):
        if _EARLIEST_SECOND <= latest / 1000**power < _LATEST_SECOND:
            return unit
    return None


def counted_in(dates: np.ndarray, unit: str, is_whole: bool) -> np.ndarray:
    """Counts the units since 1970. A whole number is rounded down."""
    per_second = np.timedelta64(1, "s") / np.timedelta64(1, unit)  # type: ignore[call-overload]
    seconds = dates.astype("datetime64[s]")
    rough = seconds.astype(np.int64) * per_second
    whole = dates.astype(f"datetime64[{unit}]").astype(np.int64)
    if not is_whole:
        return rough + (dates - seconds) / np.timedelta64(1, "s") * per_second
    return np.where(np.abs(rough) < _LARGEST_FLOAT, whole, rounded_down(rough))


def rounded_down(values: np.ndarray) -> np.ndarray:
    return np.floor(values).clip(-_LARGEST_FLOAT, _LARGEST_FLOAT).astype(np.int64)


def _from_text(items: list[Any], where: str) -> np.ndarray:
    texts = [_as_text(each) for each in items]
    if all(map(_INTEGER.fullmatch, texts)):
        return np.array([max(-_LARGEST, min(_LARGEST, int(each))) for each in texts], np.int64)
    pattern = _NUMBER if _NUMBER.fullmatch(texts[0]) else _ISO_DATE
    for place, text in enumerate(texts):
        if not pattern.fullmatch(text):
            raise BadTimeError(
                f"{where} has the time {quoted(text)}; times must all be numbers, or all ISO dates "
                "such as 2024-01-31 or 2024-01-31T09:30:00Z",
                place,
            )
    with reading(where, "times"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns as it converts a zone to UTC
        return np.array(texts, np.float64 if pattern is _NUMBER else "datetime64")


def _as_text(item: Any) -> str:
    if isinstance(item, date):
        return item.isoformat()
    return (item.decode(errors="replace") if isinstance(item, bytes) else str(item)).strip()
