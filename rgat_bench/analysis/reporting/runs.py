"""Builds the report sections that compare runs, with one column per run."""

from collections.abc import Iterator
from dataclasses import dataclass

from rgat_bench.analysis.reporting.charts import Bars, Lines, format_number
from rgat_bench.analysis.reporting.document import Section
from rgat_bench.harness.accuracy_log import ACCURACY_TEXT, StatedScore
from rgat_bench.harness.official import SAMPLES
from rgat_bench.harness.summary_log import SummaryLog
from rgat_bench.runtime.result import RunResult, own_result
from rgat_bench.submission.folders import ResultFolder
from rgat_bench.submission.system import read_fields

_PERCENTILES = ("min", "50", "90", "95", "97", "99", "99.9", "max")
_NOT_SETTINGS = ("output", "user_conf", "audit_conf")
_NOT_COMPARABLE = "Runs on different datasets, or on a generated graph, are not comparable."


@dataclass(frozen=True)
class Run:
    summary: SummaryLog | None
    score: StatedScore | None
    own: RunResult | None
    system: dict[str, object]
    is_open: bool

    @classmethod
    def read(cls, result: ResultFolder) -> "Run":
        """Reads a result, which may lack its performance run or its accuracy run."""
        performance, accuracy = (
            folder if folder and folder.exists() else None
            for folder in (result.performance, result.accuracy)
        )
        return cls(
            SummaryLog.read(performance) if performance else None,
            StatedScore.read(accuracy / ACCURACY_TEXT) if accuracy else None,
            own_result(performance or accuracy),
            read_fields(result.system_file) if result.system_file.exists() else {},
            result.division == "open",
        )

    @property
    def dataset(self) -> str:
        if own := self.own:
            generated = " (generated)" * ("the graph is generated" in own.not_submittable)
            name = "the demo" if own.demo else own.args["dataset"] or f"store {own.args['store']}"
            if own.graph and own.graph.is_users:  # it is the same graph in any form
                name = f"your own, {own.graph}"
            return f"{name}{generated}, {own.sample_count:,} samples"
        if not self.score:
            return "not recorded"
        is_full = self.score.total == SAMPLES and not self.is_open  # open allows any graph
        return "IGBH-full" if is_full else f"{self.score.total:,} samples"

    def overview(self) -> Iterator[tuple[str, str]]:
        own = self.own
        machine = own.system.get("gpu", own.system["cpu"]) if own else ""
        yield "System", str(self.system.get("system_name", machine))
        yield "Dataset", self.dataset
        if own:
            yield "Model", str(own.model or "")
            yield "Backend", f"{own.runtime} on {own.args['device']}, {own.args['dtype']}"
        if summary := self.summary:
            yield "Scenario", summary.scenario
            yield "Result", summary.headline
            yield "Validity", "VALID" if summary.is_valid else "INVALID"
        if own and own.work:
            yield "A sample needed", f"{own.work}. {own.work.caution or ''}".rstrip()
        if score := self.score:
            partial = ", a PARTIAL score" * score.is_partial
            yield "Accuracy", f"{score.percent:.3f}% ({score.good:,} of {score.total:,}){partial}"
        if own:
            yield "Peak memory", f"{own.peak_memory_bytes / 1e9:.2f} GB"
            if own.peak_gpu_memory_bytes:
                yield "Peak GPU memory", f"{own.peak_gpu_memory_bytes / 1e9:.2f} GB"
            yield "Not submittable", "; ".join(own.not_submittable)

    def stages(self) -> dict[str, str]:
        spent = self.own.stage_seconds if self.own else {}
        return {name: f"{s / sum(spent.values()):.0%} ({s:,.2f} s)" for name, s in spent.items()}

    def settings(self) -> dict[str, str]:
        found = self.own.args | self.own.system | self.own.backend if self.own else {}
        found |= self.summary.settings if self.summary else {}
        return {k: str(v) for k, v in found.items() if k not in _NOT_SETTINGS and v is not None}


def run_sections(runs: dict[str, Run]) -> list[Section]:
    summaries = {name: run.summary for name, run in runs.items() if run.summary}
    rates = {name: summary.score or 0 for name, summary in summaries.items() if summary.is_rate}
    alike = len({run.dataset for run in runs.values()}) == 1
    overviews = {name: dict(run.overview()) for name, run in runs.items()}
    if alike:
        for name, ratio in _ratios(summaries):
            overviews[name]["Result"] += f" ({ratio})"
    sections = [
        Section(
            "Results",
            *_columns(overviews),
            bars=Bars(rates, "samples/s") if len(rates) > 1 and alike else None,
            notes=[] if alike else [_NOT_COMPARABLE],
        ),
        *(
            _latency(scenario, {n: s for n, s in summaries.items() if s.scenario == scenario})
            for scenario in dict.fromkeys(summary.scenario for summary in summaries.values())
        ),
        Section("Time in each stage", *_columns({n: run.stages() for n, run in runs.items()})),
        _settings({name: run.settings() for name, run in runs.items()}),
    ]
    return [section for section in sections if section.rows]


def _ratios(summaries: dict[str, SummaryLog]) -> Iterator[tuple[str, str]]:
    """Yields each result's ratio to the first result of the same scenario."""
    firsts: dict[str, tuple[str, float]] = {}
    for name, summary in summaries.items():
        if score := summary.score:
            first, base = firsts.setdefault(summary.scenario, (name, score))
            if first != name:
                yield name, f"{score / base:.2f} times {first}"


def _latency(scenario: str, summaries: dict[str, SummaryLog]) -> Section:
    is_offline = scenario == "Offline"
    scale, unit = (1, "s") if is_offline else (1e3, "ms")
    series = {
        name: {p: scale * summary.latencies[p] for p in _PERCENTILES if p in summary.latencies}
        for name, summary in summaries.items()
    }
    cells = {
        n: {p: format_number(value) for p, value in points.items()} for n, points in series.items()
    }
    note = "Offline issues every sample at once, so its latencies show how evenly the run advanced."
    return Section(
        f"{scenario} latency, {unit}",
        *_columns(cells, "Percentile"),
        lines=Lines(list(_PERCENTILES), series, "percentile", unit)
        if any(cells.values())
        else None,
        notes=[note] * is_offline,
    )


def _settings(settings: dict[str, dict[str, str]]) -> Section:
    header, rows = _columns(settings)
    if len(settings) == 1:
        return Section("Settings", header, rows)
    return Section("Settings that differ", header, [row for row in rows if len({*row[1:]}) > 1])


def _columns(
    columns: dict[str, dict[str, str]], corner: str = ""
) -> tuple[list[str], list[list[str]]]:
    names = dict.fromkeys(name for cells in columns.values() for name in cells)
    rows = [[name, *(cells.get(name, "") for cells in columns.values())] for name in names]
    return [corner, *columns], [row for row in rows if any(row[1:])]
