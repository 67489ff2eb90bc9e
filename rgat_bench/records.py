"""The base of what jobs return and save as JSON, and the finding of a check."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Check(NamedTuple):
    name: str
    passed: bool | None
    """None marks a fact that is worth knowing and is not a fault."""
    detail: str


def gigabytes(count: int | None) -> str:
    return f"{count / 1e9:.2f}" if count else ""
