"""Searches for the fastest settings, one at a time, with a short Offline run for each step."""

import time
from collections.abc import Iterable
from pathlib import Path

import psutil
from pydantic import PositiveFloat

from rgat_bench.analysis.trials import own_trial, sample_count, scratch_run
from rgat_bench.backends.settings import BackendSettings
from rgat_bench.devices import CPU
from rgat_bench.errors import InputError, RunError
from rgat_bench.parcels import objects_among
from rgat_bench.progress import log, report_progress
from rgat_bench.runtime.result import RunResult
from rgat_bench.runtime.settings import WorkloadSettings
from rgat_bench.runtime.tuned import TuneResult, TuneTrial
from rgat_bench.settings import flag, option

_FIRST_BATCH_SIZE = 64
_TIMED_SHARE = 1 / 40  # each trial's share of the time budget
_WORTHWHILE_GAIN = 1.02  # a smaller gain is noise


class TuneSettings(WorkloadSettings):
    backend: BackendSettings
    budget: PositiveFloat = option(120.0, "seconds to spend, after any preparing and compiling")
    memory_limit: PositiveFloat | None = option(
        None, "a run's maximum private memory, in GB (default: what is free)"
    )
    output: Path = option(Path("output/tuned"), "the folder to give as --tuned afterwards")


def find_fastest(settings: TuneSettings) -> TuneResult:
    search = _Search(settings)
    first = search.start()
    batch, samples = first.args["max_batchsize"], first.sample_count
    # A batch larger than the dataset would hold samples twice, and only seem faster.
    larger = [batch * 4**step for step in range(1, 8) if batch * 4**step < samples]
    if search.best.problem:
        search.climb("max_batchsize", [batch // 4, batch // 16, 1])
    else:
        search.climb("max_batchsize", [*larger, samples])
        search.climb("max_batchsize", [min(2 * search.best.options["max_batchsize"], samples)])
    cores = first.args["threads"]
    if not (settings.machine.threads or settings.scale.has_workers):
        if first.args["device"] == CPU and not settings.data.in_memory:
            for workers in (2**step for step in range(1, cores.bit_length())):
                if not search.climb("workers", [workers], threads=cores // workers):
                    break
        if "workers" not in search.best.options:
            search.climb("threads", [cores >> step for step in range(1, 4)])
    if search.best.problem or not search.best.samples_per_second:
        raise InputError(f"no setting that was tried fits: {search.best.problem}")

    given = settings.given_to_groups()
    given = {name: v.resolve() if isinstance(v, Path) else v for name, v in given.items()}
    return TuneResult(
        folder=settings.output,
        options=given | search.best.options,
        objects=objects_among(given),
        samples_per_second=search.best.samples_per_second,
        system=first.system,
        trials=search.trials,
    )


def _threads(options: dict[str, int]) -> int:
    return options.get("threads", 1) * options.get("workers", 1)


class _Search:
    def __init__(self, settings: TuneSettings) -> None:
        self._settings = settings
        limit = settings.memory_limit
        self._memory_limit = 1e9 * limit if limit else psutil.virtual_memory().available
        self._start_up_seconds = 0.0
        self.trials: list[TuneTrial] = []

    def start(self) -> RunResult:
        """Runs the first trial. Its errors are raised, because they come from the user's input."""
        options = {"max_batchsize": _FIRST_BATCH_SIZE}
        given = self._settings.given_to_groups()
        sizing = scratch_run(**given | options, count=2 * _FIRST_BATCH_SIZE)
        self._deadline = time.monotonic() + self._settings.budget  # after preparing and compiling
        options = {"max_batchsize": min(_FIRST_BATCH_SIZE, sizing.sample_count)}
        if not self._settings.scale.has_workers:
            options["threads"] = sizing.args["threads"]
        self.best = self._as_trial(options, sizing)
        result = self._run(options, self._count(options))
        self.best = self._as_trial(options, result)
        self.trials.append(self.best)
        return result

    def climb(self, name: str, values: Iterable[int], **others: int) -> bool:
        """Tries the values in order. Returns False once one is no better or time runs out."""
        for value in values:
            options = self.best.options | {name: value} | others
            if not value or any(trial.options == options for trial in self.trials):
                continue
            if self._exceeds_budget(options):
                log.warning("The budget ran out before %s %d was tried.", flag(name), value)
                return False
            self.trials.append(trial := self._try(options))
            if self.best.problem and trial.problem and value < self.best.options.get(name, 0):
                continue  # a still smaller one may fit
            to_beat = 0 if self.best.problem else _WORTHWHILE_GAIN * self._rate
            if trial.problem or (trial.samples_per_second or 0) <= to_beat:
                return False
            self.best = trial
        return True

    @property
    def _rate(self) -> float:
        return self.best.samples_per_second or 1

    def _count(self, options: dict[str, int]) -> int:
        wanted = _TIMED_SHARE * self._settings.budget * self._rate
        workers = options.get("workers") or self._settings.scale.workers or 1
        return sample_count("Offline", workers * options["max_batchsize"], wanted)

    def _exceeds_budget(self, options: dict[str, int]) -> bool:
        samples = self._count(options) + options["max_batchsize"]  # and one batch to warm up
        slowdown = _threads(self.best.options) / _threads(options)
        seconds = self._start_up_seconds + slowdown * samples / self._rate
        return time.monotonic() + seconds > self._deadline

    def _try(self, options: dict[str, int]) -> TuneTrial:
        try:
            return self._as_trial(options, self._run(options, self._count(options)))
        except (InputError, RunError) as error:  # too large for the host or the GPU
            nothing = {"samples_per_second": None, "peak_memory_bytes": None}
            return TuneTrial(options=options, problem=str(error), **nothing)

    def _run(self, options: dict[str, int], count: int) -> RunResult:
        start = time.monotonic()
        trial = own_trial(**self._settings.given_to_groups() | options, count=count)
        timed = (count + options["max_batchsize"]) / trial.performance.samples_per_second
        self._start_up_seconds = max(0, time.monotonic() - start - timed)
        left = max(0, self._deadline - time.monotonic())
        report_progress("Tuning", min(0.99, 1 - left / self._settings.budget), left)
        assert trial.result
        return trial.result

    def _as_trial(self, options: dict[str, int], result: RunResult) -> TuneTrial:
        assert result.performance
        used, limit = result.peak_memory_bytes, self._memory_limit
        return TuneTrial(
            options=options,
            samples_per_second=result.performance.samples_per_second,
            peak_memory_bytes=used,
            problem=f"it needs {used / 1e9:.2f} GB, over {limit / 1e9:.2f}"
            if used > limit
            else None,
        )
