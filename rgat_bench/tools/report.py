"""The `report` command."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from rgat_bench.analysis.bench_result import BENCH_FILE, BenchResult
from rgat_bench.analysis.compare_result import COMPARE_FILE, CompareResult
from rgat_bench.analysis.forecasting.result import FORECAST_FILE, ForecastResult
from rgat_bench.analysis.reporting import jobs as reports
from rgat_bench.analysis.reporting.document import Finding, as_html, as_markdown
from rgat_bench.analysis.reporting.run import Run
from rgat_bench.analysis.reporting.runs import runs_finding
from rgat_bench.analysis.verify_result import VERIFY_FILE, VerifyResult
from rgat_bench.errors import reading, writing
from rgat_bench.harness.summary_log import SUMMARY_LOG
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import Paths, Settings, operand, option
from rgat_bench.records.results import Record
from rgat_bench.runtime.folders import PERFORMANCE, find_results
from rgat_bench.runtime.output import clear_output
from rgat_bench.runtime.tuned import TUNED_FILE, TuneResult

_Saved = TypeVar("_Saved", bound=Record)
_JOBS: dict[str, tuple[type[Record], Callable[[str, Any], Finding]]] = {
    COMPARE_FILE: (CompareResult, reports.compare_finding),
    BENCH_FILE: (BenchResult, reports.bench_finding),
    TUNED_FILE: (TuneResult, reports.tune_finding),
    FORECAST_FILE: (ForecastResult, reports.forecast_finding),
    VERIFY_FILE: (VerifyResult, reports.verify_finding),
}


class ReportSettings(Settings):
    paths: Paths = operand(
        ..., "folders of runs, results or trees, or the --output of other commands"
    )
    output: Path = option(Path("output/report"), "the folder for report.html and report.md")


@takes_options(ReportSettings, "paths")
def report(**options: Any) -> Path:
    """Writes report.html, which needs no other file, and report.md. Returns the first."""
    settings = ReportSettings.of(options)
    folders = [path.parent if path.is_file() else path for path in settings.paths]
    runs = {}
    jobs = defaultdict(list)
    for name, folder in _named(list(dict.fromkeys(folders))).items():
        saved = [file for file in _JOBS if (folder / file).exists()]
        for file in saved:
            kind, describe = _JOBS[file]
            jobs[file].append(describe(name, _saved(kind, folder / file)))
        if not saved or (folder / SUMMARY_LOG).exists() or (folder / PERFORMANCE).exists():
            for result in find_results(folder):
                places = result.root.relative_to(folder).parts
                within = [part for part in places if part not in ("results", "rgat", "Offline")]
                runs["/".join([name, *within])] = Run.read(result)
    findings = [finding for file in _JOBS for finding in jobs[file]]
    if runs:  # a comparison and a bench have intervals, so they lead
        findings.insert(len(jobs[COMPARE_FILE] + jobs[BENCH_FILE]), runs_finding(runs))
    pages = {"report.html": as_html(findings), "report.md": as_markdown(findings)}
    clear_output(settings.output, list(pages))
    with writing(settings.output):
        for name, text in pages.items():
            (settings.output / name).write_text(text, encoding="utf-8", errors="replace")
    return settings.output / "report.html"


def _named(folders: list[Path]) -> dict[str, Path]:
    """Names the folders by the shortest path suffixes that tell them apart."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    length = 1
    while len({path.parts[-length:] for path in paths}) < len(paths):
        length += 1
    return {str(Path(*folder.resolve().parts[-length:])): folder for folder in folders}


def _saved(kind: type[_Saved], file: Path) -> _Saved:
    with reading(file, "what rgat-bench writes"):
        return kind.model_validate_json(file.read_text(encoding="utf-8-sig"))
