"""Defines the result that `bench` returns and writes as `bench.json`."""

from statistics import median
from typing import Any, Literal

from pydantic import computed_field

from rgat_bench.records import Record, gigabytes
from rgat_bench.runtime.result import GraphFacts, ModelFacts, Work

BENCH_FILE = "bench.json"


class Ceilings(Record):
    operations_per_second: dict[str, float]
    """The keys are dtypes."""
    bytes_per_second: float
    work: dict[int, Work]
    """The keys are batch sizes."""

    def describe_work(self) -> list[str]:
        return [
            f"At batch {batch:,}, a sample needs {work}. {work.caution or ''}".rstrip()
            for batch, work in self.work.items()
        ]


class BenchRow(Record):
    backend: str
    dtype: str | None
    """This and the fields from `peak_memory_bytes` on are None for the `--command` harness."""
    batch: int
    samples_per_second: list[float]
    """There is one value per round."""
    latency_90: list[float] | None
    """These are in seconds, and only SingleStream has them."""
    speedup: float | None
    """This is the median gain over the baseline: in throughput, or in latency for SingleStream."""
    peak_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    stage_shares: dict[str, float] | None = None
    matrix_share: float | None = None
    memory_share: float | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def median(self) -> float:
        return median(self.samples_per_second)

    def cells(self) -> dict[str, str]:
        """Returns table cells by column name. The last column is text, not a number."""
        rates, stages = self.samples_per_second, self.stage_shares or {}
        return {
            "backend": self.backend,
            "dtype": self.dtype or "",
            "batch": f"{self.batch:,}",
            "samples/s": f"{self.median:,.1f}",
            "spread": f"{(max(rates) - min(rates)) / self.median:.0%}" if rates[1:] else "",
            "p90 ms": f"{1e3 * median(self.latency_90):,.2f}" if self.latency_90 else "",
            "speed-up": f"{self.speedup:.1f}x" if self.speedup else "",
            "memory GB": gigabytes(self.peak_memory_bytes),
            "GPU GB": gigabytes(self.peak_gpu_memory_bytes),
            "of matrix": f"{self.matrix_share:.0%}" if self.matrix_share else "",
            "of memory": f"{self.memory_share:.0%}" if self.memory_share else "",
            "time": ", ".join(f"{name} {share:.0%}" for name, share in stages.items()),
        }


class BenchResult(Record):
    format: Literal[1] = 1
    args: dict[str, Any]
    system: dict[str, str]
    graph: GraphFacts | None = None
    model: ModelFacts | None = None
    ceilings: Ceilings
    rows: list[BenchRow]

    def describe_inputs(self) -> list[str]:
        is_users = (self.graph and self.graph.is_users) or (self.model and self.model.digest)
        return [f"Model: {self.model}. Graph: {self.graph}."] if is_users else []

    def __repr__(self) -> str:
        best = max(self.rows, key=lambda row: row.median)
        return (
            f"<BenchResult: {len(self.rows)} rows; the fastest is {best.backend} at batch "
            f"{best.batch:,}, {best.median:,.1f} samples/s>"
        )

    __str__ = __repr__
