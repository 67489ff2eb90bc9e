"""Makes the measurements, and from them the forecast. This runs in a process of its own."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from rgat_bench.analysis.forecasting import estimates, probes
from rgat_bench.analysis.forecasting.disk import DiskRates, measure_disk
from rgat_bench.analysis.forecasting.result import (
    Effort,
    ForecastResult,
    ForecastSettings,
    FormatForecast,
    Range,
)
from rgat_bench.backends.declarations import Declaration
from rgat_bench.datasets.generated.recipe import Footprint
from rgat_bench.datasets.igbh.layout import FULL_PAPERS, OFFICIAL_WIDTH
from rgat_bench.engine.choice import BackendChoice, choose_backend
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.files.disk import require_space, require_writable
from rgat_bench.files.folders import cache_folder, scratch_folder
from rgat_bench.graph.formats import FLOAT_FORMATS, FORMATS
from rgat_bench.host.devices import hide_other_gpus, is_gpu
from rgat_bench.host.hardware import describe_system
from rgat_bench.host.limits import free_memory
from rgat_bench.records.progress import log, timed_progress
from rgat_bench.runtime.peaks import Peaks
from rgat_bench.runtime.result import PeakRates

_SMALLER_BY = 5  # no graph that is measured comes closer than this to the one that is forecast
_HOUR = 3600


def make_forecast(settings: ForecastSettings, effort: Effort) -> ForecastResult:
    memory = int(1e9 * settings.memory) if settings.memory else free_memory()
    hide_other_gpus(settings.device)
    options = settings.given_to_groups() | settings.model_dump(
        include={"device", "threads", "workers", "feature_dtype", "max_batchsize"},
        exclude_none=True,
    )
    choice = choose_backend(EngineSettings.of(options))
    torch.set_num_threads(choice.config.threads)
    require_writable(folder := settings.disk or cache_folder())
    require_space(folder, effort.disk_bytes, "measuring the disk")
    formats = _formats(choice)[: None if effort.other_formats else 1]
    report = timed_progress("Forecasting")
    with scratch_folder(folder) as scratch:
        log.addFilter(_is_ours)
        row_sizes = {FORMATS[rows].value_bytes * OFFICIAL_WIDTH for _, rows in formats}
        disk = measure_disk(scratch, effort.disk_bytes, row_sizes)
        forecaster = _Forecaster(settings, choice, effort, scratch, disk, memory)
        forecasts: list[FormatForecast] = []
        for dtype, rows in formats:
            report((len(forecasts) + 1) / (len(formats) + 1))
            forecasts.append(forecaster.forecast(options, dtype, rows))
    report(1.0)
    is_full = settings.papers == FULL_PAPERS
    return ForecastResult(
        time=int(time.time()),
        system=describe_system(choice.config.device),
        graph="IGBH-full" if is_full else f"a full-shaped graph of {settings.papers:,} papers",
        backend=str(choice.backend_name),
        max_batchsize=settings.max_batchsize,
        workers=len(forecaster.worker_threads) or None,
        memory_bytes=memory,
        formats=forecasts,
        measured=forecaster.describe_measurements(folder),
        assumptions=forecaster.assumptions(),
    )


def _is_ours(record: logging.LogRecord) -> bool:
    """Hides the notices of the many small runs, which are not about the user's own settings."""
    return record.getMessage().startswith("Forecasting") or record.levelno == logging.DEBUG


def _formats(choice: BackendChoice) -> list[tuple[str, str]]:
    """Lists (dtype, feature dtype): first the given pair, and then one for each format of rows."""
    request = choice.config
    usual = request.dtype if is_gpu(request.device) else "fp32"
    pairs = [(request.dtype, request.feature_dtype or usual)]
    if supported := Declaration.of(choice.backend_name).on(request.device):
        narrow = "fp16" if is_gpu(request.device) and "fp16" in supported.dtypes else request.dtype
        # A GPU's 8-bit products are used only if they are asked for.
        products = set(supported.dtypes) & set(FLOAT_FORMATS if is_gpu(request.device) else FORMATS)
        pairs += [(f if f in products else narrow, f) for f in supported.feature_dtypes]
    return list(dict.fromkeys(pairs))


class _Forecaster:
    def __init__(
        self,
        settings: ForecastSettings,
        choice: BackendChoice,
        effort: Effort,
        scratch: Path,
        disk: DiskRates,
        memory: int,
    ) -> None:
        self._choice = choice
        self._effort = effort
        self._disk = disk
        self._memory = memory
        self.worker_threads: Sequence[int] = ()
        self._footprint = Footprint(settings.papers)
        self._device = choice.config.device
        self._timed = self._counted = probes.ProbeGraph(scratch / "timed", effort.timed_papers)
        papers = min(effort.counted_papers, settings.papers // _SMALLER_BY)
        if papers > self._timed.papers:
            self._counted = probes.ProbeGraph(scratch / "counted", papers)
        self._reads = estimates.reads_on(settings.papers, self._counted, settings.max_batchsize)
        # A larger batch would take long, and differs only in what it shares, which is counted.
        enough = 8192 if is_gpu(self._device) else 256 if choice.backend_name == "fused" else 16
        self._batch = min(settings.max_batchsize, enough)

    def forecast(self, options: dict[str, Any], dtype: str, rows: str) -> FormatForecast:
        request = self._choice.config
        width = self._effort.width
        options = options | {"dtype": dtype, "max_batchsize": self._batch}
        if (dtype, rows) != _formats(self._choice)[0]:  # a backend need not take this option
            options["feature_dtype"] = rows
        timings = self._timed.timings(options, rows, width, self._effort.seconds)
        computing = estimates.compute_seconds(timings, self._reads)
        self.worker_threads = threads = timings[0].worker_threads
        memory = self._memory - len(threads) * estimates.PROGRAM_BYTES
        sizes = request.max_batchsize * max(1, len(threads)), sum(threads) or request.threads
        storage = estimates.Storage(self._footprint, rows, memory, self._disk, *sizes)
        waiting = storage.disk_seconds(self._reads)
        copying = self._copying_seconds(rows)
        best, worst = zip(computing, waiting, copying, strict=True)
        rate = 1 / sum(worst), 1 / max(best)
        preparing = storage.preparing_seconds(
            self._counted.edges_per_second, probes.converted_rows_per_second(width, rows)
        )
        submitting = storage.submitting_seconds(rate)
        bound: Literal["compute", "memory", "disk"] = "disk"
        if sum(waiting) < sum(computing) + sum(copying):
            is_copying = sum(copying) > sum(computing)
            is_memory = is_copying or self._is_nearer_memory(timings[1], dtype, rows)
            bound = "memory" if is_memory else "compute"
        return FormatForecast(
            dtype=dtype,
            feature_dtype=rows,
            memory_bytes=self._footprint.memory_bytes(rows),
            disk_bytes=self._footprint.download_bytes + self._footprint.store_bytes(rows),
            fits=storage.fits,
            batch_fits=not storage.evicted_share(self._reads[1], case=1),
            bound=bound,
            samples_per_second=rate,
            hours_to_prepare=(preparing[0] / _HOUR, preparing[1] / _HOUR),
            hours_to_submit=(submitting[0] / _HOUR, submitting[1] / _HOUR),
        )

    def describe_measurements(self, folder: Path) -> list[str]:
        fewest, most = self._reads
        disk = self._disk
        rates = [rate for pair in disk.rows.values() for rate in pair]
        return [
            f"The backend was timed at batch {self._batch:,} on {self._timed.papers:,} papers, "
            "both with and without shared neighbours.",
            f"Counts on {self._counted.papers:,} papers suggest that a sample will read "
            f"{fewest.rows:,.0f} to {most.rows:,.0f} rows.",
            f"The disk of {folder} gave {min(rates):,.0f} to {max(rates):,.0f} cold rows/s and "
            f"{disk.faults:,.0f} single reads/s. It streams {disk.read_bytes / 1e6:,.0f} MB/s in "
            f"and {disk.write_bytes / 1e6:,.0f} MB/s out.",
        ]

    def assumptions(self) -> list[str]:
        faster, slower = estimates.TIMING_MARGINS
        on_gpu = "Rows that the GPU cannot hold are copied from the host, at worst with no overlap."
        return [
            "The graph has IGBH-full's mean degrees, and assumed skews. No real IGBH was measured.",
            f"A sample takes {faster:g} to {slower:g} times what the timings give for its rows.",
            "The run has the machine to itself, and each of its processes needs "
            f"{estimates.PROGRAM_BYTES / 1e9:g} GB beside the data.",
            "The disk is as fast over the whole dataset as over "
            f"{self._effort.disk_bytes / 1e9:.1f} GB. A virtual disk's own cache can flatter it.",
            "Memory keeps the pages that were read last. At worst, all are equally popular.",
            "The hours leave out the download.",
            *([on_gpu] if is_gpu(self._device) else []),
        ]

    def _copying_seconds(self, rows: str) -> Range:
        if not is_gpu(self._device):
            return 0, 0
        rate = probes.copied_rows_per_second(self._effort.width, rows, self._device)
        held = min(1, torch.cuda.mem_get_info()[1] / self._footprint.memory_bytes(rows))
        hits = held ** (1 - estimates.POPULARITY_SKEW), held  # the card holds the most read rows
        return self._reads[0].rows * (1 - hits[0]) / rate, self._reads[1].rows * (
            1 - hits[1]
        ) / rate

    def _is_nearer_memory(self, alone: probes.Timing, dtype: str, rows: str) -> bool:
        """Says whether a sample needs more of the memory's bandwidth than of the matrix units."""
        threads = sum(self.worker_threads) or self._choice.config.threads
        peaks = Peaks(self._device, threads, self._effort.seconds / 10)
        rates = PeakRates(
            operations_per_second=peaks.operations_per_second(dtype),
            bytes_per_second=peaks.bytes_per_second(),
        )
        work = alone.work.model_copy(update={"feature_values": alone.rows * self._effort.width})
        shares = rates.shares(work, rows, rate=1)
        return shares["memory"] > shares["matrix"]
