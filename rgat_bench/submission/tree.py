"""Writes a submitter's tree from finished runs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rgat_bench.errors import reading, writing
from rgat_bench.harness.accuracy_log import ACCURACY_LOG, ACCURACY_TEXT, truncated
from rgat_bench.harness.logs import DETAIL_LOG
from rgat_bench.harness.summary_log import SUMMARY_LOG
from rgat_bench.records.progress import log
from rgat_bench.runtime.folders import ACCURACY, MODEL, PERFORMANCE
from rgat_bench.runtime.output import set_aside
from rgat_bench.runtime.result import RunResult
from rgat_bench.submission import documents, measurements
from rgat_bench.submission.rounds import CURRENT
from rgat_bench.submission.source import PACKAGE, source_files
from rgat_bench.submission.steps import Steps

_SOURCE = Path(CURRENT.source, MODEL, "rgat-bench")
_DOCUMENTS = Path("documentation")


def write_tree(
    tree: Path, steps: Steps, result: RunResult, system: str, fields: dict[str, Any], command: str
) -> None:
    """Writes one system's files and leaves other systems'. Replaced files move to the runs."""
    folder = Path("results", system, MODEL, "Offline")
    user_conf = measurements.effective_conf(result, steps.inputs.user_conf)
    texts = {
        Path("systems", f"{system}.json"): _json(fields),
        folder / CURRENT.measurements_file: _json(measurements.measurements(result)),
        folder / "README.md": measurements.readme(result, command),
        folder / "user.conf": user_conf.text(),
        folder / "mlperf.conf": measurements.rules_conf().text(),
    } | dict(_documents(tree, system, documents.sections(result, fields)))
    with writing(tree):
        files = {place: text.encode(errors="surrogateescape") for place, text in texts.items()}
        files |= {_SOURCE / place: content for place, content in source_files(result)}
        files |= {folder / place: content for place, content in _logs(steps.folder)}
        files = {tree / place: content for place, content in files.items()}
        # Any other file in these folders was left by an earlier run or version.
        owned = [*(tree / folder).rglob("*"), *(tree / _SOURCE / PACKAGE.name).rglob("*")]
        present = {*files, *owned, tree / _DOCUMENTS / f"calibration_{system}.md"}
        if old := [f for f in present if f.is_file() and f.read_bytes() != files.get(f)]:
            log.info("Moved the replaced files to %s.", set_aside(old, tree, steps.folder))
        for place in sorted(owned, reverse=True):
            if place.is_dir() and not any(place.iterdir()):
                place.rmdir()
        for file, content in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)


def _documents(tree: Path, system: str, sections: dict[str, str]) -> Iterator[tuple[Path, str]]:
    for name, section in sections.items():
        file = tree / (place := _DOCUMENTS / f"{name}.md")
        with reading(file, "text"):
            earlier = file.read_text("utf-8", "surrogateescape") if file.exists() else ""
        yield place, documents.with_section(earlier, name, system, section)


def _logs(runs: Path) -> Iterator[tuple[Path, bytes]]:
    folders = PERFORMANCE, ACCURACY, "TEST01" / PERFORMANCE
    files = [runs / folder / name for folder in folders for name in (SUMMARY_LOG, DETAIL_LOG)]
    files += [runs / ACCURACY / name for name in (ACCURACY_LOG, ACCURACY_TEXT)]
    files += [*runs.glob("TEST01/verify_*.txt"), *runs.glob(f"TEST01/{ACCURACY}/*")]
    for file in files:
        content = truncated(file) if file.name == ACCURACY_LOG else file.read_bytes()
        yield file.relative_to(runs), content


def _json(fields: dict[str, Any]) -> str:
    return json.dumps(fields, indent=2, sort_keys=True) + "\n"
