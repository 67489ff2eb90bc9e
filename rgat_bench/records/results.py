"""The base of what jobs return and save as JSON, and the finding of a check."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

UNKNOWN_DTYPE = "unknown"
"""A result has this `dtype` if the backend declares no number formats and never required one."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Optimisation(Record):
    """Tells MLPerf's reviewers of something that a backend does and the reference does not."""

    title: str
    description: str
    kind: Literal["algebra", "weights", "placement", "other"] = "other"
    """The first two transform the weights, and the third places rows by their ranking."""


COMMAND = "command"
"""A check of this name has a command for the user to run."""


class Check(NamedTuple):
    name: str
    passed: bool | None
    """None marks a fact that is worth knowing and is not a fault."""
    detail: str


def gigabytes(count: int | None) -> str:
    return f"{count / 1e9:.2f}" if count else ""


def shares_of(seconds: Mapping[str, float]) -> dict[str, float]:
    total = sum(seconds.values())
    return {name: spent / total for name, spent in seconds.items()} if total else {}


def as_percentages(shares: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {share:.0%}" for name, share in shares.items())


def as_ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:,.1f}x"


def roughly(value: float) -> str:
    """Gives two significant digits, which is all that an estimate deserves."""
    return f"{float(f'{value:.2g}'):,.15g}"


def as_range(ends: tuple[float, float]) -> str:
    return " to ".join(map(roughly, ends))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
