"""The options of `forecast`, and the result that it returns and writes as `forecast.json`."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, PositiveFloat, computed_field

from rgat_bench.backends.registry import BackendSettings
from rgat_bench.datasets.igbh.layout import FULL_PAPERS, OFFICIAL_WIDTH
from rgat_bench.engine.settings import Workers
from rgat_bench.graph.formats import Dtype
from rgat_bench.host.devices import Device
from rgat_bench.options.settings import DEFAULT_BATCH_SIZE, BatchSize, Settings, SmallCount, option
from rgat_bench.records.results import Record, as_range, counted

FORECAST_FILE = "forecast.json"
Range = tuple[float, float]


class Effort(NamedTuple):
    """Sizes the measurements."""

    timed_papers: int
    counted_papers: int
    width: int
    disk_bytes: int
    seconds: float
    """Each timed run lasts about this long."""
    other_formats: bool = True


EFFORT = Effort(200_000, 2_000_000, OFFICIAL_WIDTH, disk_bytes=1 << 31, seconds=1.5)
QUICK_EFFORT = Effort(50_000, 500_000, OFFICIAL_WIDTH, 1 << 28, seconds=0.5, other_formats=False)


class ForecastSettings(Settings):
    backend: BackendSettings
    feature_dtype: Dtype | None = option(
        None, "the number format of the feature rows (default: fp32 on cpu, --dtype on cuda)"
    )
    max_batchsize: BatchSize = option(DEFAULT_BATCH_SIZE, "the batch size")
    device: Device | None = option(None, "cpu, cuda or cuda:N (default: a GPU if there is one)")
    threads: SmallCount | None = option(
        None, "CPU threads for computing, in each worker (default: every core)"
    )
    workers: Workers | None = option(None, "as for a run (default: auto on a CPU)")
    quick: bool = option(False, "measure only the given number formats, and on less data")
    memory: PositiveFloat | None = option(
        None, "the memory that the run will have, in GB (default: what is free now)"
    )
    disk: Path | None = option(
        None, "a folder on the disk that will hold the dataset (default: the cache's)"
    )
    papers: Annotated[int, Field(ge=1_000_000, le=2_000_000_000)] = option(
        FULL_PAPERS, "forecast a full-shaped graph of this size, instead of IGBH-full"
    )
    output: Path = option(Path("output/forecast"), "the folder for forecast.json")


class FormatForecast(Record):
    dtype: str
    feature_dtype: str
    memory_bytes: int
    """The graph and the features take this much."""
    disk_bytes: int | None = None
    """The download and the prepared store take this much."""
    fits: bool
    batch_fits: bool
    """Is false if memory may not even hold the rows of the batches in flight."""
    bound: Literal["compute", "memory", "disk"]
    samples_per_second: Range
    hours_to_prepare: Range
    hours_to_submit: Range

    @property
    def label(self) -> str:
        rows = f", {self.feature_dtype} rows" * (self.feature_dtype != self.dtype)
        return self.dtype + rows

    def cells(self) -> dict[str, str]:
        return {
            "format": self.label,
            "memory GB": f"{self.memory_bytes / 1e9:,.0f}",
            "fits": "yes" if self.fits else "no",
            "disk GB": f"{self.disk_bytes / 1e9:,.0f}" if self.disk_bytes else "",
            "bound by": self.bound,
            "samples/s": as_range(self.samples_per_second),
            "hours to prepare": as_range(self.hours_to_prepare),
            "hours to submit": as_range(self.hours_to_submit),
        }


class ForecastResult(Record):
    format: Literal[1] = 1
    is_estimate: Literal[True] = True
    time: int
    system: dict[str, str]
    graph: str
    backend: str
    max_batchsize: int
    workers: int | None = None
    memory_bytes: int
    formats: list[FormatForecast]
    """The first is for the settings that were given."""
    measured: list[str]
    assumptions: list[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def samples_per_second(self) -> Range:
        return self.formats[0].samples_per_second

    def headline(self) -> str:
        given = self.formats[0]
        workers = f", {counted(self.workers, 'worker')}" if self.workers else ""
        return (
            f"An estimate: {self.graph} would run at {as_range(given.samples_per_second)} "
            f"samples/s ({self.backend}, {given.label}, batch {self.max_batchsize:,}{workers}), "
            f"bound by {given.bound}, with {self.memory_bytes / 1e9:,.0f} GB of memory."
        )

    def cautions(self) -> list[str]:
        crowded = ", ".join(each.label for each in self.formats if not each.batch_fits)
        caution = (
            f"In {crowded}, memory may not hold even the rows of the batches in flight. A smaller "
            "--max-batchsize would then be far faster."
        )
        return [caution] if crowded else []

    def __repr__(self) -> str:
        return f"<ForecastResult: an estimate of {as_range(self.samples_per_second)} samples/s>"

    __str__ = __repr__
