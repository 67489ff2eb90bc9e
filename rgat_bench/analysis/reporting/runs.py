"""Sets runs side by side. Only VALID runs that did the same work are ranked."""

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from rgat_bench.analysis.intervals import interval_of_mean
from rgat_bench.analysis.reporting.charts import Bars, Estimate, Lines, format_number
from rgat_bench.analysis.reporting.document import Finding, Section
from rgat_bench.analysis.reporting.run import Run
from rgat_bench.harness.summary_log import SummaryLog
from rgat_bench.records.results import as_ratio

_PERCENTILES = ("min", "50", "90", "95", "97", "99", "99.9", "max")
_NOT_COMPARABLE = (
    "Runs that differ in their graph, model or fan-outs, or do not record them, are not comparable."
)
_OTHER_LOADS = (
    "Runs that differ in their scenario or load are not comparable, and nor are Server's offered "
    "rates."
)


def runs_finding(runs: dict[str, Run]) -> Finding:
    marked = {name + ("" if run.is_valid else ", INVALID"): run for name, run in runs.items()}
    summaries = {name: run.summary for name, run in marked.items() if run.summary}
    overviews = {name: dict(run.overview()) for name, run in runs.items()}
    groups = _comparable_groups(runs)
    for group in groups:
        for name, gain in _gains(group):
            overviews[name]["Result"] += f" ({gain})"
    some = next(iter(runs.values()))
    are_alike = all(run is some or run.did_the_work_of(some) for run in runs.values())
    sections = [
        Section("Results", *_columns(overviews)),
        *(
            _latency(scenario, {n: s for n, s in summaries.items() if s.scenario == scenario})
            for scenario in dict.fromkeys(summary.scenario for summary in summaries.values())
        ),
        Section("Time in each stage", *_columns({n: run.stages() for n, run in runs.items()})),
        Section("GPU time", *_columns({n: run.stages(on_gpu=True) for n, run in runs.items()})),
        _settings(runs),
    ]
    charts = [_bars(group) for group in groups]
    cautions = list(_cautions(runs))
    if not are_alike or len(groups) > 1:
        listed = " | ".join(", ".join(group) for group in groups)
        apart = f" These stand apart: {listed}." if len(groups) > 1 else ""
        cautions.insert(0, (_OTHER_LOADS if are_alike else _NOT_COMPARABLE) + apart)
    # A lone bar would be read against the figures beside it, which are of other work.
    shown = [chart for chart in charts if len(chart.values) > 1 or len(groups) == 1]
    return Finding(
        list(_verdicts(runs, groups, charts, names_datasets=not are_alike)),
        max(shown, key=lambda chart: len(chart.values), default=None),
        [section for section in sections if section.rows],
        [day for run in runs.values() for day in run.dates or [""]],
        [run.machine for run in runs.values()],
        any(run.own and run.own.demo for run in runs.values()),
        cautions,
    )


def _cautions(runs: dict[str, Run]) -> Iterator[str]:
    """Gives each caution once, with the names of the runs that it applies to."""
    names = defaultdict(list)
    for name, run in runs.items():
        for caution in run.cautions():
            names[caution].append(name)
    return (f"{', '.join(listed)}: {caution}" for caution, listed in names.items())


def _comparable_groups(runs: dict[str, Run]) -> list[dict[str, Run]]:
    groups: list[dict[str, Run]] = []
    for name, run in ((name, run) for name, run in runs.items() if run.figure):
        fitting = (group for group in groups if run.is_comparable_with(next(iter(group.values()))))
        if not (group := next(fitting, {})):
            groups.append(group)
        group[name] = run
    return groups


def _repeats(group: dict[str, Run]) -> dict[str, dict[str, float]]:
    """Equal settings do not make repeats, since the code may differ. Numbered names must say so."""
    repeats: dict[tuple[str, str], dict[str, float]] = {}
    for name, run in group.items():
        key = re.sub(r"[-_/]\d+$", "", name), str(run.settings())
        repeats.setdefault(key, {})[name] = run.figure
    labelled = {}
    for figures in repeats.values():
        first, *others = figures
        label = f"{first} and {len(others)} more" if others else first
        labelled[_with_backend(label, group[first])] = figures
    return labelled


def _with_backend(name: str, run: Run) -> str:
    return f"{name} ({run.backend})" if run.own else name


def _gains(group: dict[str, Run]) -> Iterator[tuple[str, str]]:
    """Sets each run against the slowest, by the medians of repeats, as the verdict does."""
    repeats = _repeats(group)
    summary = next(iter(group.values())).summary
    power = 1 if summary and summary.is_rate else -1
    speeds = {label: median(figures.values()) ** power for label, figures in repeats.items()}
    slowest, *others = sorted(speeds, key=speeds.__getitem__)
    for label in others:
        gain = f"{as_ratio(speeds[label] / speeds[slowest])} the speed of {slowest}"
        yield from ((name, gain) for name in repeats[label])


def _bars(group: dict[str, Run]) -> Bars:
    estimates = {
        label: Estimate(median(figures.values()), interval_of_mean(list(figures.values())))
        for label, figures in _repeats(group).items()
    }
    caption = "A line is a 95% interval over repeats, such as new-1 and new-2. One run has none."
    return Bars(estimates, next(iter(group.values())).unit, caption)


def _verdicts(
    runs: dict[str, Run], groups: list[dict[str, Run]], charts: list[Bars], names_datasets: bool
) -> Iterator[str]:
    for group, chart in zip(groups, charts, strict=True):
        name, run = next(iter(group.items()))
        is_rate = bool(run.summary and run.summary.is_rate)
        alone = f"{_with_backend(name, run)} is VALID, at {run.headline()}."
        verdict = chart.verdict(is_rate) if len(group) > 1 else alone
        yield f"{verdict} Dataset: {run.dataset}." if names_datasets else verdict
    for name, run in runs.items():
        if run.summary and not run.figure:
            state = "without a result" if run.is_valid else "INVALID"
            if run.is_valid and run.is_client_limited:
                state = f"VALID, at {run.headline()}"
            yield f"{_with_backend(name, run)} is {state}, and is not ranked."
        elif run.accuracy() and not run.summary:
            yield f"{_with_backend(name, run)} scores {run.accuracy()}."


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
        chart=Lines(list(_PERCENTILES), series, "percentile", unit)
        if any(cells.values())
        else None,
        notes=[note] if is_offline else [],
    )


def _settings(runs: dict[str, Run]) -> Section:
    """Compares only what every run records, so that a missing entry is no difference."""
    if len(runs) == 1:
        return Section("Settings", *_columns({name: run.chosen() for name, run in runs.items()}))
    settings = {name: run.settings() for name, run in runs.items()}
    header, rows = _columns(settings)
    recorded = [each for each in settings.values() if each]
    rows = [row for row in rows if len({each.get(row[0]) for each in recorded} - {None}) > 1]
    return Section("Settings that differ", header, rows)


def _columns(
    columns: dict[str, dict[str, str]], corner: str = ""
) -> tuple[list[str], list[list[str]]]:
    names = dict.fromkeys(name for cells in columns.values() for name in cells)
    rows = [[name, *(cells.get(name, "") for cells in columns.values())] for name in names]
    return [corner, *columns], [row for row in rows if any(row[1:])]
