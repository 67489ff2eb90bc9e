"""The options of `forecast`."""

from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, PositiveFloat

from rgat_bench.backends.settings import BackendSettings
from rgat_bench.datasets.igbh.layout import FULL_PAPERS, OFFICIAL_WIDTH
from rgat_bench.devices import Device
from rgat_bench.graph.formats import FeatureDtype
from rgat_bench.harness.settings import BatchSize
from rgat_bench.settings import DEFAULT_BATCH_SIZE, Settings, SmallCount, option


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


class ForecastSettings(Settings):
    backend: BackendSettings
    feature_dtype: FeatureDtype | None = option(
        None, "the number format of the feature rows (default: fp32 on cpu, --dtype on cuda)"
    )
    max_batchsize: BatchSize = option(DEFAULT_BATCH_SIZE, "the batch size")
    device: Device | None = option(None, "cpu, cuda or cuda:N (default: a GPU if there is one)")
    threads: SmallCount | None = option(None, "CPU threads for computing (default: every core)")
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
