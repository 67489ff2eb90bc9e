"""Compares configurations side by side, in interleaved rounds of LoadGen runs."""

from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any, Literal, NamedTuple

from pydantic import PositiveFloat, PositiveInt

from rgat_bench.analysis.bench_result import BENCH_FILE, BenchResult, BenchRow, Ceilings
from rgat_bench.analysis.trials import Trial, command_trial, own_trial, sample_count
from rgat_bench.backends.registry import DEFAULT_BACKENDS
from rgat_bench.errors import InputError
from rgat_bench.graph.formats import FORMATS, PRODUCT_FORMATS, Dtype
from rgat_bench.harness.settings import BatchSize
from rgat_bench.parcels import NameOrObject, Parcel
from rgat_bench.progress import log, timed_progress
from rgat_bench.runtime.isolation import call_isolated
from rgat_bench.runtime.output import clear_output
from rgat_bench.runtime.settings import RunSettings, WorkloadSettings
from rgat_bench.settings import Listed, option

_COMMAND_BACKEND = "command"


class BenchSettings(WorkloadSettings):
    backends: Listed[NameOrObject] = option(
        DEFAULT_BACKENDS, "the backends to compare; without --command, the last is the baseline"
    )
    dtypes: Listed[Dtype] = option(("fp32",), f"any of {', '.join(PRODUCT_FORMATS)}")
    batch_sizes: Listed[BatchSize] = option((256, 1024), "the batch sizes for Offline")
    scenario: Literal["Offline", "SingleStream"] = option("Offline", "LoadGen's scenario")
    repeats: PositiveInt = option(3, "rounds, each running every configuration once")
    time: PositiveFloat = option(10.0, "about how many seconds each run lasts")
    command: str | None = option(
        None,
        "another harness to run as the baseline; {batch}, {scenario}, {user_conf} and {output} "
        "are filled in, and it must write LoadGen's logs in {output}",
    )
    output: Path = option(Path("output/bench"), "the folder for bench.json")


class _Configuration(NamedTuple):
    backend: str | Parcel
    dtype: str | None
    batch: int


def compare(settings: BenchSettings) -> BenchResult:
    """Runs the comparison. A first, uncounted round compiles kernels and sizes the later runs."""
    if settings.scenario != "Offline":
        settings.refuse(["batch_sizes"], settings.scenario)
    workload = _workload_options(settings)
    batches = list(dict.fromkeys(settings.batch_sizes)) if settings.scenario == "Offline" else [1]
    arguments = RunSettings.of(workload), list(settings.dtypes), batches
    ceilings = call_isolated("rgat_bench.analysis.ceilings:measure_ceilings", *arguments)
    clear_output(settings.output, [BENCH_FILE])

    kinds: list[tuple[str | Parcel, str | None]] = [
        (b, d) for b in settings.backends for d in settings.dtypes
    ]
    kinds += [(_COMMAND_BACKEND, None)] * bool(settings.command)
    configs = list(
        dict.fromkeys(_Configuration(*kind, batch) for batch in batches for kind in kinds)
    )
    trials = _run_rounds(settings, workload, configs)
    own = next(runs[0].result for runs in trials.values() if runs[0].result)
    return BenchResult(
        args=settings.flat("json"),
        system=own.system,
        graph=own.graph,
        model=own.model,
        ceilings=ceilings,
        rows=[_row(config, trials, settings, ceilings) for config in trials],
    )


def _workload_options(settings: BenchSettings) -> dict[str, Any]:
    options = settings.given_to_groups()
    if settings.data.names_data or settings.model.module:
        return options
    from rgat_bench.runtime.demo import built_in_graph

    weights = {"random_weights": not settings.model.model_path}
    return options | weights | {"dataset_path": built_in_graph("benchmark")}


def _run_rounds(
    settings: BenchSettings, workload: dict[str, Any], configs: list[_Configuration]
) -> dict[_Configuration, list[Trial]]:
    scenario = settings.scenario

    def run_one(config: _Configuration, count: int) -> Trial:
        if config.dtype is None:
            return command_trial(settings.command or "", scenario, config.batch, count)
        chosen = {"backend": config.backend, "dtype": config.dtype, "max_batchsize": config.batch}
        return own_trial(**workload, **chosen, scenario=scenario, count=count)

    counts, refusals, report = {}, [], timed_progress("Benchmarking")
    for done, config in enumerate(configs, start=1):
        try:
            first = run_one(
                config, sample_count(scenario, config.batch * (settings.scale.workers or 1), 0)
            )
            workers = int(first.result.backend.get("workers", 1)) if first.result else 1
            wanted = settings.time * first.performance.samples_per_second
            counts[config] = sample_count(scenario, config.batch * workers, wanted)
        except InputError as error:
            if config.dtype is None:
                raise
            refusals.append(error)
            log.warning("Leaving out %s in %s at batch %d: %s", *config, error)
        report(done / len(configs) / (1 + settings.repeats))
    if not any(config.dtype for config in counts):
        raise refusals[0]

    trials: dict[_Configuration, list[Trial]] = {config: [] for config in counts}
    for done, config in enumerate(list(counts) * settings.repeats, start=len(counts) + 1):
        trials[config].append(run_one(config, counts[config]))
        report(done / len(counts) / (1 + settings.repeats))
    return trials


def _row(
    config: _Configuration,
    trials: dict[_Configuration, list[Trial]],
    settings: BenchSettings,
    ceilings: Ceilings,
) -> BenchRow:
    def figures(of: _Configuration) -> list[float]:
        """Returns throughput or inverse latency for each round, so that higher is better."""
        performances = [trial.performance for trial in trials[of]]
        if settings.scenario == "Offline":
            return [performance.samples_per_second for performance in performances]
        return [1 / performance.latencies["90"] for performance in performances]

    kind = (_COMMAND_BACKEND, None) if settings.command else (settings.backends[-1], config.dtype)
    speedup = None
    if (baseline := _Configuration(*kind, config.batch)) != config and baseline in trials:
        speedup = median(a / b for a, b in zip(figures(config), figures(baseline), strict=True))
    row = BenchRow(
        backend=str(config.backend),
        dtype=first.args["dtype"] if (first := trials[config][0].result) else None,
        batch=config.batch,
        samples_per_second=[trial.performance.samples_per_second for trial in trials[config]],
        latency_90=None if settings.scenario == "Offline" else [1 / f for f in figures(config)],
        speedup=speedup,
    )
    if not (results := [trial.result for trial in trials[config] if trial.result]):
        return row
    stages: Counter[str] = Counter()
    for result in results:
        stages.update(result.stage_seconds)
    work, dtype = ceilings.work[config.batch], results[0].args["dtype"]
    needed_bytes = work.feature_values * FORMATS[results[0].feature_dtype].value_bytes
    shares = {"memory_share": row.median * needed_bytes / ceilings.bytes_per_second}
    if (ceiling := ceilings.operations_per_second.get(dtype)) and work.operations:
        shares["matrix_share"] = row.median * work.operations / ceiling
    return row.model_copy(
        update={
            "peak_memory_bytes": max(result.peak_memory_bytes for result in results),
            "peak_gpu_memory_bytes": results[0].peak_gpu_memory_bytes,
            "stage_shares": {name: spent / stages.total() for name, spent in stages.items()},
            **({} if settings.scale.has_workers else shares),  # the ceilings cover one process
        }
    )
