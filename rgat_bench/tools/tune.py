"""The `tune` command, which searches for the fastest settings, one at a time, in short runs."""

import time
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from pydantic import PositiveFloat

from rgat_bench.analysis.intervals import MIN_PAIRS, Change
from rgat_bench.analysis.trials import Side, rounds, sample_count, scratch_run
from rgat_bench.backends.registry import BackendSettings
from rgat_bench.engine.affinities import for_each_node
from rgat_bench.engine.settings import AUTO, WorkloadSettings
from rgat_bench.errors import InputError, RunError
from rgat_bench.files.disk import require_writable
from rgat_bench.harness.conf import Conf
from rgat_bench.host.devices import CPU
from rgat_bench.host.limits import free_memory, usable_cores
from rgat_bench.host.machine import Machine
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.pickling import objects_among
from rgat_bench.options.settings import DEFAULT_BATCH_SIZE, option
from rgat_bench.records.progress import log, report_progress
from rgat_bench.runtime.output import publish_texts
from rgat_bench.runtime.result import RunResult, cautions_about
from rgat_bench.runtime.tuned import TUNED_CONF, TUNED_FILE, TuneResult, TuneTrial

Options = dict[str, Any]
_LAYOUT = "workers", "threads"
_SIZING_BATCH_SIZE = 64
_TIMED_SHARE = 1 / 150  # each trial's share of the time budget
_TOLERANCE, _MAX_PAIRS = 0.01, 12
_TARGET_MARGIN = 1.05


class TuneSettings(WorkloadSettings):
    backend: BackendSettings
    budget: PositiveFloat = option(300.0, "seconds to spend, after any preparing and compiling")
    memory_limit: PositiveFloat | None = option(
        None, "a run's maximum private memory, in GB (default: what is free)"
    )
    output: Path = option(Path("output/tuned"), "the folder to give as --tuned afterwards")


def _find_fastest(settings: TuneSettings) -> TuneResult:
    search = _Search(settings)
    first = search.start()
    machine = Machine.read()
    is_free = not (settings.machine.threads or settings.scale.asks_for_workers)
    if is_free and _leaves_some_out(first, machine):
        search.climb([{"workers": AUTO}])  # this comes first, since it can gain the most
    batch = int(search.best.options["max_batchsize"])
    samples = first.sample_count
    # A batch larger than the dataset would hold samples twice, and only seem faster.
    larger = [batch * 4**step for step in range(1, 8) if batch * 4**step < samples]
    if not search.best.problem:
        search.climb({"max_batchsize": size} for size in [*larger, samples])
    if search.best.options["max_batchsize"] == batch:
        search.climb({"max_batchsize": size} for size in [batch // 4, batch // 16, batch // 64, 1])
    search.climb([{"max_batchsize": min(2 * search.best.options["max_batchsize"], samples)}])
    workers = search.best.options.get("workers") or settings.scale.workers
    is_by_node = workers == AUTO and first.args["device"] == CPU and not settings.scale.ray_address
    most_cores = max(len(node.cores) for node in machine.nodes)
    if is_by_node and not settings.machine.threads and len(machine.cores) < machine.threads:
        search.climb([{"workers": AUTO, "threads": most_cores}])
    if is_free:
        _try_other_layouts(search, machine, first.args["device"])
    if search.best.problem or not search.best.samples_per_second:
        raise InputError(f"no setting that was tried fits: {search.best.problem}")

    given = settings.given_to_groups()
    given = {name: v.resolve() if isinstance(v, Path) else v for name, v in given.items()}
    return TuneResult(
        time=int(time.time()),
        folder=settings.output,
        options=given | search.best.options,
        objects=objects_among(given),
        samples_per_second=search.best.samples_per_second,
        system=first.system,
        trials=search.trials,
        backend=first.runtime,
        demo=first.demo,
        cautions=cautions_about([first]),
    )


def _leaves_some_out(result: RunResult, machine: Machine) -> bool:
    """Says whether the default took one process where there are several GPUs or NUMA nodes."""
    has_nodes = result.args["device"] == CPU and len(for_each_node(machine)) > 1
    return "idle_gpus" in result.backend or (has_nodes and "workers" not in result.backend)


def _try_other_layouts(search: "_Search", machine: Machine, device: str) -> None:
    threads = machine.threads
    if device == CPU:
        nodes = len(for_each_node(machine))
        counts = (nodes << step for step in range(1, threads.bit_length()))
        search.climb({"workers": count, "threads": threads // count} for count in counts)
        if nodes > 1:
            search.climb([{"threads": threads}])
    if "workers" not in search.best.options:
        fewer = {len(machine.cores), *(threads >> step for step in range(1, 4))}
        search.climb({"threads": count} for count in sorted(fewer, reverse=True) if count < threads)


def _changed(options: Options, change: Options) -> Options:
    """A change of the workers or the threads replaces both."""
    is_layout = any(name in change for name in _LAYOUT)
    return {n: value for n, value in options.items() if not (is_layout and n in _LAYOUT)} | change


def _threads(options: Options) -> int:
    if "threads" not in options or options.get("workers") == AUTO:
        return usable_cores()
    return options["threads"] * options.get("workers", 1)


def _layout_of(options: Options) -> tuple:
    return tuple(map(options.get, _LAYOUT))


def _rate(trial: TuneTrial) -> float:
    return 0 if trial.problem else trial.samples_per_second or 0


class _Search:
    def __init__(self, settings: TuneSettings) -> None:
        self._settings = settings
        limit = settings.memory_limit
        self._memory_limit = 1e9 * limit if limit else free_memory()
        self._start_up_seconds = 0.0
        self.trials: list[TuneTrial] = []

    def start(self) -> RunResult:
        """Times the defaults, which only a setting that proves faster can replace.

        A small run comes first. Its errors are raised, because they come from the user's input.
        """
        options = {"max_batchsize": _SIZING_BATCH_SIZE}
        given = self._settings.given_to_groups()
        sizing = scratch_run(**given | options, count=2 * _SIZING_BATCH_SIZE)
        self._deadline = time.monotonic() + self._settings.budget  # after preparing and compiling
        options = {"max_batchsize": min(DEFAULT_BATCH_SIZE, sizing.sample_count)}
        if not self._settings.scale.asks_for_workers:
            options |= {name: sizing.args[name] for name in _LAYOUT if sizing.args[name]}
        self._concurrencies = {_layout_of(options): int(sizing.backend.get("concurrency", 1))}
        assert sizing.performance
        self._rough_rate = sizing.performance.samples_per_second
        self.best = self._try(options)
        self.trials.append(self.best)
        return sizing

    def climb(self, changes: Iterable[Options]) -> None:
        """Tries each change once until one is no better, and then tests the best of them."""
        leader = self.best
        for options in (_changed(self.best.options, change) for change in changes):
            if not all(options.values()) or any(t.options == options for t in self.trials):
                continue
            if not (leader.problem or self._has_time(options)):
                log.warning("The budget ran out before all settings were tried.")
                break
            self.trials.append(trial := self._try(options))
            if _rate(trial) > _rate(leader):
                leader = trial
            elif not leader.problem:  # or else a still smaller one may fit
                break
        if self.best.problem:
            self.best = leader
        elif leader is not self.best:
            self._challenge(leader)

    def _challenge(self, leader: TuneTrial) -> None:
        """Uses `compare`'s test on new runs, since the leader's first run may have been lucky."""
        sides = [self._side(trial.options) for trial in (self.best, leader)]
        try:
            for pairs in rounds(sides):
                self._report_progress()
                verdict = (change := Change.of(pairs)).verdict(_TOLERANCE)
                may_stop = len(pairs) >= MIN_PAIRS and not self._has_time(leader.options)
                is_hopeless = len(pairs) > 1 and change.estimate <= 0
                if verdict != "undecided" or is_hopeless or may_stop or len(pairs) == _MAX_PAIRS:
                    break
        except (InputError, RunError) as error:
            self._update(leader, problem=str(error))
            return
        before, rate = map(geometric_mean, zip(*pairs, strict=True))
        self.best = self._update(self.best, samples_per_second=before)
        text = f"{verdict}: {change} against {before:,.1f}"
        leader = self._update(leader, samples_per_second=rate, verdict=text)
        if verdict == "faster":
            self.best = leader

    def _update(self, trial: TuneTrial, **found: object) -> TuneTrial:
        self.trials[self.trials.index(trial)] = updated = trial.model_copy(update=found)
        return updated

    def _side(self, options: Options) -> Side:
        return Side(self._settings.given_to_groups() | options, count=self._count(options))

    def _report_progress(self) -> None:
        left = max(0, self._deadline - time.monotonic())
        report_progress("Tuning", min(0.99, 1 - left / self._settings.budget), left)

    def _count(self, options: Options) -> int:
        """A trial has at least twice as many batches as the engine runs at once."""
        wanted = _TIMED_SHARE * self._settings.budget * self._rough_rate
        known = self._concurrencies
        batches = known.get(_layout_of(options)) or known[_layout_of(self.best.options)]
        return sample_count("Offline", batches * options["max_batchsize"], wanted)

    def _has_time(self, options: Options) -> bool:
        samples = self._count(options) + options["max_batchsize"]  # and one batch to warm up
        slowdown = _threads(self.best.options) / _threads(options)
        seconds = self._start_up_seconds + slowdown * samples / self._rough_rate
        return time.monotonic() + seconds <= self._deadline

    def _try(self, options: Options) -> TuneTrial:
        try:
            return self._as_trial(options, self._run(options))
        except (InputError, RunError) as error:  # too large for the host or the GPU
            nothing = {"samples_per_second": None, "peak_memory_bytes": None}
            return TuneTrial(options=options, problem=str(error), **nothing)

    def _run(self, options: Options) -> RunResult:
        start = time.monotonic()
        side = self._side(options)
        trial = side.trial()
        timed = (side.count + options["max_batchsize"]) / trial.performance.samples_per_second
        self._rough_rate = max(self._rough_rate, trial.performance.samples_per_second)
        self._start_up_seconds = max(0, time.monotonic() - start - timed)
        self._report_progress()
        assert trial.result
        self._concurrencies[_layout_of(options)] = batches = int(
            trial.result.backend.get("concurrency", 1)
        )
        has_filled_the_engine = side.count >= 2 * batches * options["max_batchsize"]
        return trial.result if has_filled_the_engine else self._run(options)

    def _as_trial(self, options: Options, result: RunResult) -> TuneTrial:
        assert result.performance
        used = result.peak_memory_bytes
        limit = self._memory_limit
        return TuneTrial(
            options=options,
            samples_per_second=result.performance.samples_per_second,
            peak_memory_bytes=used,
            problem=f"it needs {used / 1e9:.2f} GB, over {limit / 1e9:.2f}"
            if used > limit
            else None,
        )


@takes_options(TuneSettings, "dataset_path")
def tune(**options: Any) -> TuneResult:
    """Finds the fastest settings for Offline, and saves them where `--tuned` can find them."""
    settings = TuneSettings.of(options)
    require_writable(settings.output)
    result = _find_fastest(settings)
    target = round(_TARGET_MARGIN * result.samples_per_second, 2)
    conf = Conf({(settings.model.conf_name, "Offline", "target_qps"): target})
    texts = {TUNED_FILE: result.model_dump_json(indent=2), TUNED_CONF: conf.text()}
    publish_texts(texts, settings.output)
    return result
