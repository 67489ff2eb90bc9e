"""What `bench` returns, and writes as `bench.json`."""

from statistics import median
from typing import Any, Literal

from pydantic import computed_field

from rgat_bench.harness.result import Record

BENCH_FILE = "bench.json"


class Work(Record):
    """The least that one sample needs."""

    operations: float
    feature_values: float
    """Each distinct row that a batch reaches, read once."""


class Ceilings(Record):
    operations_per_second: dict[str, float]
    """By number type."""
    bytes_per_second: float
    work: dict[int, Work]
    """By batch size."""


class BenchRow(Record):
    backend: str
    dtype: str | None
    """None, like the fields from `peak_memory_bytes` on, for the outside command."""
    batch: int
    samples_per_second: list[float]
    """One for each round."""
    latency_90: list[float] | None
    """Seconds, in SingleStream."""
    speedup: float | None
    """The median over the rounds, against the baseline: in rate, or in SingleStream in latency."""
    peak_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    stage_shares: dict[str, float] | None = None
    matrix_share: float | None = None
    memory_share: float | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def median(self) -> float:
        return median(self.samples_per_second)


class BenchResult(Record):
    format: Literal[1] = 1
    args: dict[str, Any]
    system: dict[str, str]
    ceilings: Ceilings
    rows: list[BenchRow]
