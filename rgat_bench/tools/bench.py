"""The `bench` job: configurations side by side, in interleaved rounds of LoadGen runs."""

from collections import Counter
from statistics import median
from typing import Any, NamedTuple

from rgat_bench.analysis.bench_result import BENCH_FILE, BenchResult, BenchRow, Ceilings
from rgat_bench.analysis.trials import Trial, outside_trial, own_trial, sample_count
from rgat_bench.errors import InputError
from rgat_bench.harness.settings import RunSettings, ScaleSettings
from rgat_bench.progress import log, timed_progress
from rgat_bench.runtime.isolation import call_isolated
from rgat_bench.runtime.output import clear_output, publish_texts
from rgat_bench.tools.settings import BenchSettings

_OUTSIDE = "command"
_VALUE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "int8": 1, "fp8": 1}


class _Cell(NamedTuple):
    backend: str
    dtype: str | None
    batch: int


def bench(**options: Any) -> BenchResult:
    """A first, uncounted round compiles kernels and sizes the runs of the others."""
    settings = BenchSettings.of(options)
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
    result = BenchResult(
        args=settings.model_dump(mode="json"),
        system=own.system,
        ceilings=ceilings,
        rows=[_row(cell, trials, settings, ceilings) for cell in trials],
    )
    publish_texts({BENCH_FILE: result.model_dump_json(indent=2)}, settings.output)
    return result


def _workload_options(settings: BenchSettings) -> dict[str, Any]:
    options = settings.given(ScaleSettings)
    if settings.names_data:
        return options
    from rgat_bench.runtime.demo import built_in_graph

    weights = {"random_weights": not settings.model_path}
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
            first = run_one(cell, sample_count(scenario, cell.batch * (settings.workers or 1), 0))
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
        **cell._asdict(),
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
    needed_bytes = work.feature_values * _VALUE_BYTES[results[0].feature_dtype]
    shares = {
        "matrix_share": row.median * work.operations / ceilings.operations_per_second[dtype],
        "memory_share": row.median * needed_bytes / ceilings.bytes_per_second,
    }
    return row.model_copy(
        update={
            "peak_memory_bytes": max(result.peak_memory_bytes for result in results),
            "peak_gpu_memory_bytes": results[0].peak_gpu_memory_bytes,
            "stage_shares": {name: spent / stages.total() for name, spent in stages.items()},
            **({} if settings.has_workers else shares),  # the ceilings are one process's
        }
    )
