"""Builds the report sections for the results that `bench` and `tune` saved."""

from collections import defaultdict

from rgat_bench.analysis.bench_result import BenchResult
from rgat_bench.analysis.reporting.charts import Lines
from rgat_bench.analysis.reporting.document import Section
from rgat_bench.runtime.tuned import TuneResult


def bench_section(name: str, result: BenchResult) -> Section:
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for row in result.rows:
        series[f"{row.backend} {row.dtype or ''}".strip()][row.batch] = row.median
    rows = [row.cells() for row in result.rows]
    notes = *result.describe_inputs(), *result.ceilings.describe_work()
    return _sweep(f"bench: {name}", rows, series, result.system, *notes)


def tune_section(name: str, result: TuneResult) -> Section:
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for trial in result.trials:
        others = [
            f"{key} {value}" for key, value in trial.options.items() if key != "max_batchsize"
        ]
        if trial.samples_per_second:
            series[", ".join(others)][trial.options["max_batchsize"]] = trial.samples_per_second
    rows = [trial.cells() for trial in result.trials]
    return _sweep(f"tune: {name}", rows, series, result.system, f"Best: {result.best()}.")


def _sweep(
    title: str,
    rows: list[dict[str, str]],
    series: dict[str, dict[int, float]],
    system: dict[str, str],
    *notes: str,
) -> Section:
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    batches = sorted({batch for points in series.values() for batch in points})
    named = {
        name: {f"{b:,}": rate for b, rate in points.items()} for name, points in series.items()
    }
    return Section(
        title,
        header,
        [[row[name] for name in header] for row in rows],
        lines=Lines([f"{batch:,}" for batch in batches], named, "batch size", "samples/s"),
        notes=[f"On {system.get('gpu', system['cpu'])}, {system['cores']} cores.", *notes],
    )
