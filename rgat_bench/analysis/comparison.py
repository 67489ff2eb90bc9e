"""Compares configurations side by side, in interleaved rounds of LoadGen runs."""

from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any, Literal, NamedTuple

from pydantic import PositiveFloat, PositiveInt

from rgat_bench.analysis.bench_result import BENCH_FILE, BenchResult, BenchRow, Ceilings
from rgat_bench.analysis.trials import Trial, outside_trial, own_trial, sample_count
from rgat_bench.backends.registry import DEFAULT_BACKENDS
from rgat_bench.errors import InputError
from rgat_bench.graph.formats import FORMATS, PRODUCT_FORMATS, Dtype
from rgat_bench.harness.settings import BatchSize
from rgat_bench.progress import log, timed_progress
from rgat_bench.runtime.isolation import call_isolated
from rgat_bench.runtime.output import clear_output
from rgat_bench.runtime.settings import RunSettings, WorkloadSettings
from rgat_bench.settings import Listed, option

_OUTSIDE = "command"


class BenchSettings(WorkloadSettings):
    backends: Listed[str] = option(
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


class _Cell(NamedTuple):
    backend: str
    dtype: str | None
    batch: int


def compare(settings: BenchSettings) -> BenchResult:
    """A first, uncounted round compiles kernels and sizes the runs of the others."""
    if settings.scenario != "Offline":
        settings.refuse(["batch_sizes"], settings.scenario)
    workload = _workload_options(settings)
    batches = list(dict.fromkeys(settings.batch_sizes)) if settings.scenario == "Offline" else [1]
    arguments = RunSettings.of(workload), list(settings.dtypes), batches
    ceilings = call_isolated("rgat_bench.analysis.ceilings:measure_ceilings", *arguments)
    clear_output(settings.output, [BENCH_FILE])

    kinds: list[tuple[str, str | None]] = [
        (b, d) for b in settings.backends for d in settings.dtypes
    ]
    kinds += [(_OUTSIDE, None)] * bool(settings.command)
    cells = list(dict.fromkeys(_Cell(*kind, batch) for batch in batches for kind in kinds))
    trials = _run_rounds(settings, workload, cells)
    own = next(runs[0].result for runs in trials.values() if runs[0].result)
    return BenchResult(
        args=settings.flat("json"),
        system=own.system,
        ceilings=ceilings,
        rows=[_row(cell, trials, settings, ceilings) for cell in trials],
    )


def _workload_options(settings: BenchSettings) -> dict[str, Any]:
    options = settings.given_to_groups()
    if settings.data.names_data:
        return options
    from rgat_bench.runtime.demo import built_in_graph

    weights = {"random_weights": not settings.model.model_path}
    return options | weights | {"dataset_path": built_in_graph("benchmark")}


def _run_rounds(
    settings: BenchSettings, workload: dict[str, Any], cells: list[_Cell]
) -> dict[_Cell, list[Trial]]:
    scenario = settings.scenario

    def run_one(cell: _Cell, count: int) -> Trial:
        if cell.dtype is None:
            return outside_trial(settings.command or "", scenario, cell.batch, count)
        chosen = {"backend": cell.backend, "dtype": cell.dtype, "max_batchsize": cell.batch}
        return own_trial(**workload, **chosen, scenario=scenario, count=count)

    counts, refusals, report = {}, [], timed_progress("Benchmarking")
    for done, cell in enumerate(cells, start=1):
        try:
            first = run_one(
                cell, sample_count(scenario, cell.batch * (settings.scale.workers or 1), 0)
            )
            workers = int(first.result.backend.get("workers", 1)) if first.result else 1
            wanted = settings.time * first.performance.samples_per_second
            counts[cell] = sample_count(scenario, cell.batch * workers, wanted)
        except InputError as error:
            if cell.dtype is None:
                raise
            refusals.append(error)
            log.warning("Leaving out %s in %s at batch %d: %s", *cell, error)
        report(done / len(cells) / (1 + settings.repeats))
    if not any(cell.dtype for cell in counts):
        raise refusals[0]

    trials: dict[_Cell, list[Trial]] = {cell: [] for cell in counts}
    for done, cell in enumerate(list(counts) * settings.repeats, start=len(counts) + 1):
        trials[cell].append(run_one(cell, counts[cell]))
        report(done / len(counts) / (1 + settings.repeats))
    return trials


def _row(
    cell: _Cell, trials: dict[_Cell, list[Trial]], settings: BenchSettings, ceilings: Ceilings
) -> BenchRow:
    def figures(of: _Cell) -> list[float]:
        """Higher is better."""
        performances = [trial.performance for trial in trials[of]]
        if settings.scenario == "Offline":
            return [performance.samples_per_second for performance in performances]
        return [1 / performance.latencies["90"] for performance in performances]

    kind = (_OUTSIDE, None) if settings.command else (settings.backends[-1], cell.dtype)
    speedup = None
    if (baseline := _Cell(*kind, cell.batch)) != cell and baseline in trials:
        speedup = median(a / b for a, b in zip(figures(cell), figures(baseline), strict=True))
    row = BenchRow(
        backend=cell.backend,
        dtype=first.args["dtype"] if (first := trials[cell][0].result) else None,
        batch=cell.batch,
        samples_per_second=[trial.performance.samples_per_second for trial in trials[cell]],
        latency_90=None if settings.scenario == "Offline" else [1 / f for f in figures(cell)],
        speedup=speedup,
    )
    if not (results := [trial.result for trial in trials[cell] if trial.result]):
        return row
    stages: Counter[str] = Counter()
    for result in results:
        stages.update(result.stage_seconds)
    work, dtype = ceilings.work[cell.batch], results[0].args["dtype"]
    needed_bytes = work.feature_values * FORMATS[results[0].feature_dtype].value_bytes
    shares = {"memory_share": row.median * needed_bytes / ceilings.bytes_per_second}
    if ceiling := ceilings.operations_per_second.get(dtype):  # a plug-in's may be unknown
        shares["matrix_share"] = row.median * work.operations / ceiling
    return row.model_copy(
        update={
            "peak_memory_bytes": max(result.peak_memory_bytes for result in results),
            "peak_gpu_memory_bytes": results[0].peak_gpu_memory_bytes,
            "stage_shares": {name: spent / stages.total() for name, spent in stages.items()},
            **({} if settings.scale.has_workers else shares),  # the ceilings are one process's
        }
    )
