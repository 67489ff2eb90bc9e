"""Writes a submitter's tree from finished runs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rgat_bench
from rgat_bench.errors import writing
from rgat_bench.harness.accuracy_log import ACCURACY_LOG, ACCURACY_TEXT, truncated
from rgat_bench.harness.logs import DETAIL_LOG
from rgat_bench.harness.output import set_aside
from rgat_bench.harness.result import RunResult
from rgat_bench.harness.summary_log import SUMMARY_LOG
from rgat_bench.progress import log
from rgat_bench.tools.submission import measurements
from rgat_bench.tools.submission.folders import ACCURACY, PERFORMANCE
from rgat_bench.tools.submission.rounds import CURRENT
from rgat_bench.tools.submission.steps import Steps

_SOURCE = Path(CURRENT.source, "rgat", "rgat-bench")
_SOURCE_README = """# rgat-bench

The package that made these results. Each result's README.md has its command, for which
`python -m rgat_bench` in this folder is `rgat-bench`.
"""


def write_tree(
    tree: Path, steps: Steps, result: RunResult, system: str, fields: dict[str, Any], command: str
) -> None:
    """Other systems stay as they are. A file that this replaces is kept with the runs."""
    folder = Path("results", system, "rgat", "Offline")
    user_conf = measurements.effective_conf(result, steps.inputs.user_conf)
    texts = {
        Path("systems", f"{system}.json"): _json(fields),
        Path("documentation", f"calibration_{system}.md"): measurements.calibration_note(result),
        _SOURCE / "README.md": _SOURCE_README,
        folder / CURRENT.measurements_file: _json(measurements.measurements(result)),
        folder / "README.md": measurements.readme(result, command),
        folder / "user.conf": user_conf.text(),
        folder / "mlperf.conf": measurements.rules_conf().text(),
    }
    with writing(tree):
        files = {place: text.encode() for place, text in texts.items()} | dict(_source())
        files |= {folder / place: content for place, content in _logs(steps.folder)}
        files = {tree / place: content for place, content in files.items()}
        present = {*files, *(tree / folder).rglob("*")}
        if old := [f for f in present if f.is_file() and f.read_bytes() != files.get(f)]:
            log.info("Moved the files replaced to %s.", set_aside(old, tree, steps.folder))
        for file, content in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)


def _logs(runs: Path) -> Iterator[tuple[Path, bytes]]:
    folders = PERFORMANCE, ACCURACY, "TEST01" / PERFORMANCE
    files = [runs / folder / name for folder in folders for name in (SUMMARY_LOG, DETAIL_LOG)]
    files += [runs / ACCURACY / name for name in (ACCURACY_LOG, ACCURACY_TEXT)]
    files += [*runs.glob("TEST01/verify_*.txt"), *runs.glob(f"TEST01/{ACCURACY}/*")]
    for file in files:
        content = file.read_bytes()
        yield file.relative_to(runs), truncated(content) if file.name == ACCURACY_LOG else content


def _source() -> Iterator[tuple[Path, bytes]]:
    package = Path(rgat_bench.__file__).parent
    for file in [*package.rglob("*.py"), *package.rglob("*.jinja")]:
        yield _SOURCE / file.relative_to(package.parent), file.read_bytes()


def _json(fields: dict[str, Any]) -> str:
    return json.dumps(fields, indent=2, sort_keys=True) + "\n"
