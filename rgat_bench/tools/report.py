"""The `report` command."""

from pathlib import Path
from typing import Any, TypeVar

from rgat_bench.analysis.bench_result import BENCH_FILE, BenchResult
from rgat_bench.analysis.reporting.document import as_html, as_markdown
from rgat_bench.analysis.reporting.runs import Run, run_sections
from rgat_bench.analysis.reporting.sweeps import bench_section, tune_section
from rgat_bench.errors import reading, writing
from rgat_bench.keywords import takes_options
from rgat_bench.records import Record
from rgat_bench.runtime.output import clear_output
from rgat_bench.runtime.tuned import TUNED_FILE, TuneResult
from rgat_bench.settings import Paths, Settings, operand, option
from rgat_bench.submission.folders import find_results

_Saved = TypeVar("_Saved", bound=Record)


class ReportSettings(Settings):
    paths: Paths = operand(..., "folders of runs, results, trees, bench or tune")
    output: Path = option(Path("output/report"), "the folder for report.html and report.md")


@takes_options(ReportSettings, "paths")
def report(**options: Any) -> Path:
    """Writes report.html, which needs no other file, and report.md. Returns the first."""
    settings = ReportSettings.of(options)
    folders = [path.parent if path.is_file() else path for path in settings.paths]
    runs, sweeps = {}, []
    for name, folder in _named(list(dict.fromkeys(folders))).items():
        if (folder / BENCH_FILE).exists():
            sweeps.append(bench_section(name, _saved(BenchResult, folder / BENCH_FILE)))
        elif (folder / TUNED_FILE).exists():
            sweeps.append(tune_section(name, _saved(TuneResult, folder / TUNED_FILE)))
        else:
            for result in find_results(folder):
                places = result.root.relative_to(folder).parts
                within = [part for part in places if part not in ("results", "rgat", "Offline")]
                runs["/".join([name, *within])] = Run.read(result)
    sections = (run_sections(runs) if runs else []) + sweeps
    pages = {"report.html": as_html(sections), "report.md": as_markdown(sections)}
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
