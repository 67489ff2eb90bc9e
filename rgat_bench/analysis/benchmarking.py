"""Sets configurations side by side: in interleaved rounds of LoadGen runs, or as load curves."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from statistics import median
from typing import Any, TypeVar

from rgat_bench.analysis.bench_result import BENCH_FILE, BenchResult, BenchRow, Ceilings, LoadCurve
from rgat_bench.analysis.bench_settings import BenchSettings, Configuration
from rgat_bench.analysis.trials import Trial, command_trial, own_trial, quietly, sample_count
from rgat_bench.backends.registry import NULL_BACKEND
from rgat_bench.errors import InputError, RunError
from rgat_bench.progress import log, timed_progress
from rgat_bench.records import shares_of
from rgat_bench.runtime.isolation import call_isolated
from rgat_bench.runtime.output import clear_output
from rgat_bench.runtime.result import PeakRates
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.verify import verified

_Outcome = TypeVar("_Outcome")
_MAX_VERIFIED_BATCH = 64  # `verify` itself checks the full size


def benchmark(settings: BenchSettings) -> BenchResult:
    workload, configs = _workload_options(settings), settings.configurations()
    threads = max(config.threads or 0 for config in configs) or None
    stored = configs[0].feature_dtype  # so that no other format has to be prepared
    widest = RunSettings.of(workload | {"threads": threads, "feature_dtype": stored})
    arguments = widest, list(settings.dtypes), list(filter(None, settings.batches))
    ceilings, facts = call_isolated("rgat_bench.analysis.ceilings:measure_ceilings", *arguments)
    clear_output(settings.output, [BENCH_FILE])
    agreement, rows, curves = _agreement_finder(workload), [], []
    if settings.scenario == "Server":
        found = _where_possible(configs, lambda config: _curve(settings, workload, config))
        curves = [curve.model_copy(update=agreement(config)) for config, curve in found.items()]
    else:
        trials = _run_rounds(settings, workload, configs)
        for config in trials:
            row, baseline = _row(config, trials, settings, ceilings), settings.baseline_of(config)
            checked = [agreement(each) for each in (config, baseline) if each in trials]
            if any(each.get("verified") is False for each in checked):
                row = row.model_copy(update={"speedup": None})
            rows.append(row.model_copy(update=checked[0]))
        facts["system"] = next(runs[0].result for runs in trials.values() if runs[0].result).system
    args, now = settings.flat("json"), int(time.time())
    return BenchResult(time=now, args=args, **facts, ceilings=ceilings, rows=rows, curves=curves)


def _workload_options(settings: BenchSettings) -> dict[str, Any]:
    options = settings.given_to_groups()
    if settings.data.names_data or settings.model.module:
        return options
    from rgat_bench.runtime.demo import built_in_graph

    weights = {"random_weights": not settings.model.model_path}
    return options | weights | {"dataset_path": built_in_graph("benchmark")}


def _where_possible(
    configs: Iterable[Configuration], attempt: Callable[[Configuration], _Outcome]
) -> dict[Configuration, _Outcome]:
    """Leaves out what a backend refuses, unless none of our own configurations is left."""
    outcomes, refusals = {}, []
    for config in configs:
        try:
            outcomes[config] = attempt(config)
        except InputError as error:
            if config.dtype is None:
                raise
            refusals.append(error)
            batch = f" at batch {config.max_batchsize}" * bool(config.max_batchsize)
            log.warning("Leaving out %s in %s%s: %s", config.backend, config.dtype, batch, error)
    if not any(config.dtype for config in outcomes):
        raise refusals[0]
    return outcomes


def _curve(settings: BenchSettings, workload: dict[str, Any], config: Configuration) -> LoadCurve:
    arguments = workload | config.options(), settings.max_latency, settings.qps, settings.time
    return call_isolated("rgat_bench.analysis.load_curves:measure_curve", *arguments)


def _agreement_finder(workload: dict[str, Any]) -> Callable[[Configuration], dict[str, Any]]:
    """Verifies one small batch for each backend and pair of number formats."""

    @cache
    def verify(config: Configuration) -> dict[str, Any]:
        try:
            with quietly():
                result = verified(RunSettings.of(workload | config.options()), only_full_batch=True)
        except (InputError, RunError) as error:  # the timings are still worth having
            log.warning("%s in %s could not be verified: %s", config.backend, config.dtype, error)
            return {}
        return {"agreement": result.agreement, "verified": result.passed}

    def agreement(config: Configuration) -> dict[str, Any]:
        if config.dtype is None or config.backend == NULL_BACKEND:
            return {}
        batch = min(config.max_batchsize or _MAX_VERIFIED_BATCH, _MAX_VERIFIED_BATCH)
        return verify(config._replace(threads=None, max_batchsize=batch))

    return agreement


def _run_rounds(
    settings: BenchSettings, workload: dict[str, Any], configs: list[Configuration]
) -> dict[Configuration, list[Trial]]:
    """A first, uncounted round compiles the kernels and sizes the later runs."""
    scenario, report = settings.scenario, timed_progress("Benchmarking")

    def run_one(config: Configuration, count: int) -> Trial:
        if config.dtype is None:
            return command_trial(settings.command or "", scenario, config.max_batchsize or 1, count)
        return own_trial(**workload, **config.options(), scenario=scenario, count=count)

    def count_for(config: Configuration, trial: Trial) -> int:
        wanted = settings.time * trial.performance.samples_per_second
        return sample_count(scenario, trial.batch_size(config.max_batchsize or 1), wanted)

    def sized(config: Configuration) -> int:
        batch = (config.max_batchsize or 1) * (settings.scale.workers or 1)
        first = run_one(config, sample_count(scenario, batch, 0))
        report((configs.index(config) + 1) / len(configs) / (1 + settings.repeats))
        return count_for(config, first)

    def counted(config: Configuration) -> Trial:
        """Two batches understate a backend that overlaps many, so a short run is made again."""
        trial = run_one(config, counts[config])
        if count_for(config, trial) <= 2 * counts[config]:
            return trial
        counts[config] = count_for(config, trial)
        return counted(config)

    counts = _where_possible(configs, sized)
    trials: dict[Configuration, list[Trial]] = {config: [] for config in counts}
    for done, config in enumerate(list(counts) * settings.repeats, start=len(counts) + 1):
        trials[config].append(counted(config))
        report(done / len(counts) / (1 + settings.repeats))
    return trials


def _row(
    config: Configuration,
    trials: dict[Configuration, list[Trial]],
    settings: BenchSettings,
    ceilings: Ceilings,
) -> BenchRow:
    own, speedup = trials[config], None
    speeds = [trial.speed(settings.scenario) for trial in own]
    if (baseline := settings.baseline_of(config)) != config and baseline in trials:
        bases = (trial.speed(settings.scenario) for trial in trials[baseline])
        speedup = median(a / b for a, b in zip(speeds, bases, strict=True))
        ours, theirs = own[0].result, trials[baseline][0].result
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
    shares, matrix_rate = {}, ceilings.operations_per_second.get(row.dtype or "")
    if matrix_rate and not settings.scale.has_workers:  # the ceilings cover one process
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
