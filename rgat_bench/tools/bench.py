"""The `bench` command, which sets configurations side by side, in rounds or as load curves."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from itertools import islice
from statistics import median
from typing import Any, TypeVar

from rgat_bench.analysis.bench_result import (
    BENCH_FILE,
    BenchResult,
    BenchRow,
    Ceilings,
    EveryNode,
    LoadCurve,
)
from rgat_bench.analysis.bench_settings import BenchSettings, Configuration
from rgat_bench.analysis.trials import Side, Trial, cautions_for, quietly, rounds, verified
from rgat_bench.backends.registry import DEFAULT_BACKENDS, HTTP_BACKEND, NULL_BACKEND
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.errors import InputError, KernelError, RunError
from rgat_bench.host.isolation import call_isolated
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import flag
from rgat_bench.records.progress import log, timed_progress
from rgat_bench.records.results import shares_of
from rgat_bench.runtime.output import clear_output, publish_texts
from rgat_bench.runtime.result import PeakRates
from rgat_bench.runtime.settings import RunSettings

_Outcome = TypeVar("_Outcome")
_OptionsOf = Callable[[Configuration], dict[str, Any]]
_MAX_VERIFIED_BATCH = 64  # `verify` itself checks the full size


@takes_options(BenchSettings, "dataset_path")
def bench(**options: Any) -> BenchResult:
    """Compares backends and their settings, or draws load curves, and saves `bench.json`."""
    settings = BenchSettings.of(options)
    result = _benchmark(settings)
    publish_texts({BENCH_FILE: result.model_dump_json(indent=2)}, settings.output)
    return result


def _benchmark(settings: BenchSettings) -> BenchResult:
    workload = _workload_options(settings)
    configs = settings.configurations()
    threads = max(config.threads or 0 for config in configs) or None
    stored = configs[0].feature_dtype  # so that no other format has to be prepared
    widest = EngineSettings.of(workload | {"threads": threads, "feature_dtype": stored})
    if set(settings.backends) == {HTTP_BACKEND}:
        own = settings.model_extra or {}
        widest = EngineSettings.of(widest.given() | own | {"backend": HTTP_BACKEND})
    arguments = (
        widest,
        list(settings.dtypes),
        list(filter(None, settings.batches)),
    )
    ceilings, facts = call_isolated(
        "rgat_bench.analysis.bench_measurements:measure_ceilings", *arguments
    )
    clear_output(settings.output, [BENCH_FILE])
    options_of = _options_finder(settings, workload)
    agreement = _agreement_finder(options_of)
    rows = []
    curves = []
    if settings.scenario == "Server":
        found = _where_possible(configs, lambda config: _curve(settings, options_of(config)))
        curves = [curve.model_copy(update=agreement(config)) for config, curve in found.items()]
    else:
        trials = _run_rounds(settings, options_of, configs)
        for config in trials:
            row = _row(config, trials, settings, ceilings)
            baseline = settings.baseline_of(config)
            checked = [agreement(each) for each in (config, baseline) if each in trials]
            if any(each.get("verified") is False for each in checked):
                row = row.model_copy(update={"speedup": None})
            rows.append(row.model_copy(update=checked[0]))
        facts["cautions"] = cautions_for(trial for runs in trials.values() for trial in runs)
        facts["system"] = next(runs[0].result for runs in trials.values() if runs[0].result).system
    ran = found if settings.scenario == "Server" else trials
    facts["every_node"] = _every_node(settings, options_of, ran, agreement)
    args = settings.flat("json")
    now = int(time.time())
    return BenchResult(time=now, args=args, **facts, ceilings=ceilings, rows=rows, curves=curves)


def _workload_options(settings: BenchSettings) -> dict[str, Any]:
    own = settings.model_extra or {}
    options = {name: value for name, value in settings.given_to_groups().items() if name not in own}
    if settings.data.names_data or settings.model.module or HTTP_BACKEND in settings.backends:
        return options
    from rgat_bench.datasets.generated.demo import built_in_graph

    weights = {"random_weights": not settings.model.model_path}
    return options | weights | {"dataset_path": built_in_graph("benchmark")}


def _options_finder(settings: BenchSettings, workload: dict[str, Any]) -> _OptionsOf:
    """Gives each of the backends' own options to those that declare it."""
    own: dict[object, dict[str, Any]] = {}
    if given := settings.model_extra:
        from rgat_bench.backends.declarations import Declaration  # it imports torch

        for backend in settings.backends:
            declared = Declaration.of(backend).option_fields
            own[backend] = {name: value for name, value in given.items() if name in declared}
        if stray := set(given).difference(*own.values()):
            raise InputError(f"there is no option {flag(min(stray))}")
    return lambda config: workload | own.get(config.backend, {}) | config.options()


def _where_possible(
    configs: Iterable[Configuration], attempt: Callable[[Configuration], _Outcome]
) -> dict[Configuration, _Outcome]:
    """Leaves out what a backend refuses, unless none of our own configurations is left."""
    outcomes = {}
    refusals = []
    for config in configs:
        try:
            outcomes[config] = attempt(config)
        except InputError as error:
            if config.dtype is None or isinstance(error, KernelError):
                raise
            refusals.append(error)
            batch = f" at batch {config.max_batchsize}" if config.max_batchsize else ""
            log.warning("Leaving out %s in %s%s: %s", config.backend, config.dtype, batch, error)
    if not any(config.dtype for config in outcomes):
        raise refusals[0]
    return outcomes


def _curve(settings: BenchSettings, options: dict[str, Any]) -> LoadCurve:
    arguments = options, settings.max_latency, settings.qps, settings.time
    return call_isolated("rgat_bench.analysis.bench_measurements:measure_curve", *arguments)


def _every_node(
    settings: BenchSettings,
    options_of: _OptionsOf,
    configs: Iterable[Configuration],
    agreement: Callable[[Configuration], dict[str, Any]],
) -> list[EveryNode]:
    """Measures the backend that a run would choose, in each format that gives right answers."""
    if not settings.model.module or settings.scale.asks_for_workers:
        return []
    ours = {c._replace(max_batchsize=None): c for c in configs if c.backend in DEFAULT_BACKENDS}
    backend = next((n for n in DEFAULT_BACKENDS if any(c.backend == n for c in ours)), None)
    job = "rgat_bench.analysis.every_node:measure_every_node"
    found = []
    for unbatched, config in ours.items():
        if config.backend == backend and agreement(config).get("verified") is not False:
            with quietly():
                found.append(call_isolated(job, options_of(unbatched), settings.repeats))
            if not found[-1]:
                return []
    return found


def _agreement_finder(options_of: _OptionsOf) -> Callable[[Configuration], dict[str, Any]]:
    """Verifies one small batch for each backend and pair of number formats."""

    @cache
    def verify(config: Configuration) -> dict[str, Any]:
        try:
            with quietly():
                result = verified(RunSettings.of(options_of(config)), only_full_batch=True)
        except (InputError, RunError) as error:  # the timings are still worth having
            log.warning("%s in %s could not be verified: %s", config.backend, config.dtype, error)
            return {}
        return {"agreement": result.agreement, "verified": result.passed}

    def agreement(config: Configuration) -> dict[str, Any]:
        if config.dtype is None or config.backend in (NULL_BACKEND, HTTP_BACKEND):
            return {}
        batch = min(config.max_batchsize or _MAX_VERIFIED_BATCH, _MAX_VERIFIED_BATCH)
        return verify(config._replace(threads=None, max_batchsize=batch))

    return agreement


def _run_rounds(
    settings: BenchSettings, options_of: _OptionsOf, configs: list[Configuration]
) -> dict[Configuration, list[Trial]]:
    """A first, uncounted round compiles the kernels and sizes the later runs."""
    report = timed_progress("Benchmarking")

    def sized(config: Configuration) -> Side:
        given = settings.scale.workers
        workers = given if config.dtype and isinstance(given, int) else 1
        batch = (config.max_batchsize or 1) * workers
        command = settings.command
        side = Side(options_of(config), settings.scenario, batch, None if config.dtype else command)
        side.count = side.count_for(side.trial(), settings.time)
        side.seconds = settings.time
        report((configs.index(config) + 1) / len(configs) / (1 + settings.repeats))
        return side

    sides = _where_possible(configs, sized)
    for speeds in islice(rounds(list(sides.values())), settings.repeats):
        report((1 + len(speeds)) / (1 + settings.repeats))
    return {config: side.trials for config, side in sides.items()}


def _row(
    config: Configuration,
    trials: dict[Configuration, list[Trial]],
    settings: BenchSettings,
    ceilings: Ceilings,
) -> BenchRow:
    own = trials[config]
    speedup = None
    speeds = [trial.speed(settings.scenario) for trial in own]
    if (baseline := settings.baseline_of(config)) != config and baseline in trials:
        bases = (trial.speed(settings.scenario) for trial in trials[baseline])
        speedup = median(speeds) / median(bases)
        ours = own[0].result
        theirs = trials[baseline][0].result
        if ours and theirs and (differing := ours.differs_in(theirs)):
            log.warning("The baseline differs in its %s, so there is no speed-up.", differing[0])
            speedup = None
    results = [trial.result for trial in own if trial.result and config.dtype]
    row = BenchRow(
        backend=str(config.backend),
        dtype=results[0].args["dtype"] if results else None,
        feature_dtype=config.feature_dtype,
        threads=config.threads,
        batch=config.max_batchsize or 1,
        samples_per_second=[trial.performance.samples_per_second for trial in own],
        latency_90=None if settings.scenario == "Offline" else [1 / speed for speed in speeds],
        speedup=speedup,
    )
    if not results:
        return row
    shares = {}
    matrix_rate = ceilings.operations_per_second.get(row.dtype or "")
    if matrix_rate and "workers" not in results[0].backend:  # the ceilings cover one process
        peaks = PeakRates(
            operations_per_second=matrix_rate, bytes_per_second=ceilings.bytes_per_second
        )
        shares = peaks.shares(ceilings.work[row.batch], results[0].feature_dtype, row.median)
    return row.model_copy(
        update={
            "peak_memory_bytes": max(result.peak_memory_bytes for result in results),
            "peak_gpu_memory_bytes": results[0].peak_gpu_memory_bytes,
            "stage_shares": _shares(result.stage_seconds for result in results),
            "gpu_stage_shares": _shares(result.gpu_stage_seconds for result in results),
            **{f"{name}_share": share for name, share in shares.items()},
        }
    )


def _shares(runs: Iterable[dict[str, float]]) -> dict[str, float]:
    return shares_of(sum(map(Counter, runs), Counter[str]()))
