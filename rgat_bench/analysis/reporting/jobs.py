"""Reports on what `compare`, `bench`, `tune`, `forecast` and `verify` saved."""

from collections import defaultdict
from statistics import median
from typing import Any

from rgat_bench.analysis.bench_result import BenchResult, BenchRow
from rgat_bench.analysis.compare_result import CompareResult
from rgat_bench.analysis.forecasting.result import ForecastResult
from rgat_bench.analysis.intervals import interval_of_mean
from rgat_bench.analysis.reporting.charts import Bars, Estimate, Lines, LoadChart
from rgat_bench.analysis.reporting.document import Finding, Section, date_of, machine_of
from rgat_bench.analysis.verify_result import VerifyResult
from rgat_bench.runtime.tuned import TuneResult

INTERVALS = "The lines are 95% intervals over repeated runs."


def compare_finding(name: str, result: CompareResult) -> Finding:
    interval = result.interval and (100 * result.interval[0], 100 * result.interval[1])
    chart = Bars(
        {"new against base": Estimate(100 * result.change, interval)},
        "change in speed, %",
        "The line is the 95% interval. Within the shaded band, the sides count as the same.",
        band=100 * result.tolerance,
    )
    verdict = f"{result.headline()} New is {result.new}, and base is {result.base}."
    section = Section.of(f"Base against new, in {name}", result.rows())
    return Finding([verdict], chart, [section], *_context(result), result.demo, result.cautions)


def bench_finding(name: str, result: BenchResult) -> Finding:
    context = _context(result)
    if curves := result.curves:
        series = {c.label: [(p.rate, 1e3 * p.p50, 1e3 * p.p99) for p in c.points] for c in curves}
        sections = [
            Section.of(
                f"Latency against load in {name}: {curve.label}",
                [point.cells() for point in curve.points],
                None,
                *result.describe_inputs(),
            )
            for curve in curves
        ]
        ranked = sorted(curves, key=lambda c: (c.verified is False, -(c.highest_rate or 0)))
        chart = LoadChart(series, 1e3 * curves[0].bound)
        verdicts = [*(curve.headline() for curve in ranked), *result.describe_every_node()]
        return Finding(verdicts, chart, sections, *context, cautions=result.cautions)
    is_rate = not result.rows[0].latency_90
    unit = "samples/s" if is_rate else "ms of 90th percentile latency"
    estimates = {_label(row): _estimate(row) for row in result.rows if row.verified is not False}
    verdicts = [
        f"{_label(row)}, gives WRONG answers, and is not ranked."
        for row in result.rows
        if row.verified is False
    ]
    bars = Bars(estimates, unit, INTERVALS) if estimates else None
    verdicts[:0] = [*result.describe_every_node(), *([bars.verdict(is_rate)] if bars else [])]
    costs = [row.cost_cells() | {"time": row.describe_time()} for row in result.rows]
    notes = *result.describe_inputs(), *result.ceilings.describe_work()
    sections = [
        Section.of(
            f"Speed side by side, in {name}",
            [row.speed_cells() for row in result.rows],
            None,
            *notes,
        ),
        Section.of(f"Memory, share of the ceilings and time, in {name}", costs),
    ]
    return Finding(verdicts, bars, sections, *context, cautions=result.cautions)


def tune_finding(name: str, result: TuneResult) -> Finding:
    series: dict[str, dict[str, float]] = defaultdict(dict)
    for trial in result.trials:
        others = (
            f"{key} {value}" for key, value in trial.options.items() if key != "max_batchsize"
        )
        if trial.samples_per_second:
            series[", ".join(others)][f"{trial.options['max_batchsize']:,}"] = (
                trial.samples_per_second
            )
    batches = sorted({trial.options["max_batchsize"] for trial in result.trials})
    chart = Lines([f"{batch:,}" for batch in batches], series, "batch size", "samples/s")
    section = Section.of(
        f"Settings that were tried, in {name}", [trial.cells() for trial in result.trials]
    )
    verdict = (
        f"In {name}, the best settings for {result.backend or 'the backend'} are {result.best()}."
    )
    return Finding([verdict], chart, [section], *_context(result), result.demo, result.cautions)


def forecast_finding(name: str, result: ForecastResult) -> Finding:
    ranges = {each.label: Estimate(None, each.samples_per_second) for each in result.formats}
    chart = Bars(ranges, "estimated samples/s", "The lines are estimated ranges, not measurements.")
    rows = [each.cells() for each in result.formats]
    notes = result.cautions() + result.measured + result.assumptions
    section = Section.of(f"Estimates for {result.graph}, in {name}", rows, None, *notes)
    return Finding([result.headline()], chart, [section], *_context(result))


def verify_finding(name: str, result: VerifyResult) -> Finding:
    rows = [case.cells() for case in result.cases]
    section = Section.of(
        f"Answers of {result.backend} against the reference model, in {name}",
        rows,
        None,
        *result.notes(),
    )
    verdict = f"In {name}, {result.headline()}"
    return Finding([verdict], None, [section], *_context(result), result.demo)


def _context(result: Any) -> tuple[list[str], list[str]]:
    return date_of(result.time), machine_of(result.system)


def _label(row: BenchRow) -> str:
    return f"{row.label}, batch {row.batch:,}"


def _figures(row: BenchRow) -> list[float]:
    return (
        [1e3 * seconds for seconds in row.latency_90] if row.latency_90 else row.samples_per_second
    )


def _estimate(row: BenchRow) -> Estimate:
    return Estimate(median(_figures(row)), interval_of_mean(_figures(row)))
