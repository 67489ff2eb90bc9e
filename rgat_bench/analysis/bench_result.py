"""Defines the result that `bench` returns and writes as `bench.json`."""

from itertools import takewhile
from statistics import median
from typing import Any, Literal

from pydantic import Field, computed_field

from rgat_bench.harness.result import LoadPoint
from rgat_bench.records.results import Record, as_percentages, as_ratio, counted, gigabytes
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


class Measured(Record):
    """Names one configuration, and says how well its answers agree with the reference model's."""

    backend: str
    dtype: str | None
    """This is None for the `--command` harness, which has only its speed measured."""
    feature_dtype: str | None = None
    threads: int | None = None
    batch: int
    agreement: float | None = None
    verified: bool | None = None

    @property
    def label(self) -> str:
        rows = f"{self.feature_dtype} rows" if self.feature_dtype else None
        threads = counted(self.threads, "thread") if self.threads else None
        return ", ".join(
            filter(None, [f"{self.backend} {self.dtype or ''}".strip(), rows, threads])
        )

    def name_cells(self) -> dict[str, str]:
        return {
            "backend": self.backend,
            "dtype": self.dtype or "",
            "rows": self.feature_dtype or "",
            "threads": str(self.threads or ""),
            "batch": f"{self.batch:,}",
        }

    def describe_agreement(self) -> str:
        if self.agreement is None:
            return ""
        return f"{self.agreement:.1%}" + ("" if self.verified else " WRONG")


class BenchRow(Measured):
    samples_per_second: list[float]
    """There is one value per round."""
    latency_90: list[float] | None
    """These are in seconds, and only SingleStream has them."""
    speedup: float | None
    """This is the ratio of its median to the baseline's: of throughput, or else of latency."""
    peak_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    stage_shares: dict[str, float] | None = None
    gpu_stage_shares: dict[str, float] | None = None
    matrix_share: float | None = None
    memory_share: float | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def median(self) -> float:
        return median(self.samples_per_second)

    def speed_cells(self) -> dict[str, str]:
        rates = self.samples_per_second
        return self.name_cells() | {
            "samples/s": f"{self.median:,.1f}",
            "spread": f"{(max(rates) - min(rates)) / self.median:.0%}" if rates[1:] else "",
            "p90 ms": f"{1e3 * median(self.latency_90):,.2f}" if self.latency_90 else "",
            "speed-up": as_ratio(self.speedup) if self.speedup else "",
            "agreement": self.describe_agreement(),
        }

    def cost_cells(self) -> dict[str, str]:
        return self.name_cells() | {
            "memory GB": gigabytes(self.peak_memory_bytes),
            "GPU GB": gigabytes(self.peak_gpu_memory_bytes),
            "of matrix": f"{self.matrix_share:.0%}" if self.matrix_share else "",
            "of memory": f"{self.memory_share:.0%}" if self.memory_share else "",
        }

    def describe_time(self) -> str:
        on_gpu = (
            f"; on the GPU, {as_percentages(self.gpu_stage_shares)}"
            if self.gpu_stage_shares
            else ""
        )
        return as_percentages(self.stage_shares or {}) + on_gpu


class EveryNode(Measured):
    """Sets one call for every node beside the module's own forward pass. LoadGen has no part."""

    nodes: int
    form: str
    """The module was fastest with the edges in this form."""
    forward_seconds: list[float]
    seconds: list[float]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float:
        return median(self.forward_seconds) / median(self.seconds)

    def headline(self) -> str:
        return (
            f"For all {self.nodes:,} nodes at once, {self.label} takes {median(self.seconds):.3g} "
            f"s, and the module's own forward pass on {self.form} takes "
            f"{median(self.forward_seconds):.3g} s: a speed-up of {as_ratio(self.speedup)}."
        )


class LoadCurve(Measured):
    bound: float
    """This bounds the 99th percentile latency, in seconds."""
    capacity: float
    """This is the throughput of full batches, with no bound."""
    points: list[LoadPoint]
    client_limit: str | None = None
    """Says how our own client, and not the endpoint, ended the curve."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def highest_rate(self) -> float | None:
        """This rate holds, and so does every lower one that was tried."""
        return max((p.rate for p in takewhile(lambda p: p.holds, self.points)), default=None)

    @property
    def label(self) -> str:
        return f"{super().label}, batches of up to {self.batch:,}"

    def headline(self) -> str:
        bound = f"a 99th percentile latency of {1e3 * self.bound:g} ms"
        notes = f" The answers of {self.backend} are WRONG." if self.verified is False else ""
        if self.client_limit:
            notes += f" {self.client_limit}"
        if self.highest_rate is None:
            return f"{self.label}, holds {bound} at no rate that was tried.{notes}"
        rate = f"{'at least ' if self.client_limit else ''}{self.highest_rate:,.1f} samples/s"
        more = ", the highest rate tried" if self.points[-1].holds else ""
        return f"{self.label}, holds {rate}{more} within {bound}.{notes}"


class BenchResult(Record):
    format: Literal[1] = 1
    time: int | None = None
    args: dict[str, Any]
    system: dict[str, str]
    graph: GraphFacts | None = None
    model: ModelFacts | None = None
    ceilings: Ceilings
    rows: list[BenchRow]
    curves: list[LoadCurve] = Field(default_factory=list)
    """Server has these in place of rows."""
    every_node: list[EveryNode] = Field(default_factory=list)
    """A user's module that keeps every edge has these too."""
    cautions: list[str] = Field(default_factory=list)

    def describe_every_node(self) -> list[str]:
        caution = (
            "The other figures are for batches, each of which computes its own neighbourhood. "
            "A speed-up there is not the gain over one forward pass."
        )
        return [*(each.headline() for each in self.every_node), caution] if self.every_node else []

    def describe_inputs(self) -> list[str]:
        is_users = (self.graph and self.graph.is_users) or (self.model and self.model.digest)
        return [f"Model: {self.model}. Graph: {self.graph}."] if is_users else []

    def __repr__(self) -> str:
        if not self.rows:
            return f"<BenchResult: the highest rates are {[c.highest_rate for c in self.curves]}>"
        best = max(self.rows, key=lambda row: (row.verified is not False, row.median))
        return (
            f"<BenchResult: {len(self.rows)} rows; the fastest is {best.backend} at batch "
            f"{best.batch:,}, {best.median:,.1f} samples/s>"
        )

    __str__ = __repr__
