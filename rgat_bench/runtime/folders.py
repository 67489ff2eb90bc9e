"""Finds the results in a run's folder, a result's folder or a submission tree."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rgat_bench.errors import InputError, reading
from rgat_bench.harness.accuracy_log import ACCURACY_TEXT
from rgat_bench.harness.summary_log import SUMMARY_LOG
from rgat_bench.options.settings import read_config

PERFORMANCE = Path("performance/run_1")
ACCURACY = Path("accuracy")
MODEL = "rgat"
MODEL_MAPPING = "model_mapping.json"
_LIKE_THE_MODEL = re.compile(r"r[-_]?gat", re.IGNORECASE)


@dataclass(frozen=True)
class ResultFolder:
    root: Path
    performance: Path | None
    accuracy: Path | None
    submitter: Path | None = field(default=None, kw_only=True)
    """This is the submitter's folder, or None for a result outside a submission tree."""

    @property
    def place(self) -> Path:
        """Returns the path `system/model/scenario` of a result in a tree."""
        return Path(*self.root.resolve().parts[-3:])

    @property
    def system(self) -> str:
        return self.place.parts[0]

    @property
    def division(self) -> str | None:
        return self.submitter.resolve().parent.name if self.submitter else None

    @property
    def system_file(self) -> Path:
        if self.submitter:
            return self.submitter / "systems" / f"{self.system}.json"
        return self.root / "system.json"

    def beside(self, folder: str) -> Path:
        """Returns this result's counterpart under another of the submitter's folders."""
        return self.submitter / folder / self.place if self.submitter else self.root


def find_results(path: Path) -> list[ResultFolder]:
    if not path.exists():
        raise InputError(f"there is no file or folder named {path}")
    folder = path.parent if path.is_file() else path
    if (folder / SUMMARY_LOG).exists() or (folder / ACCURACY_TEXT).exists():
        is_accuracy = (folder / ACCURACY_TEXT).exists() or _is_accuracy_summary(
            folder / SUMMARY_LOG
        )
        return [ResultFolder(folder, *((None, folder) if is_accuracy else (folder, None)))]
    if (folder / PERFORMANCE).is_dir() or (folder / ACCURACY / SUMMARY_LOG).exists():
        runs = folder / PERFORMANCE, folder / ACCURACY
        return [ResultFolder(folder, *runs, submitter=_submitter_above(folder))]
    found = [
        result
        for above in ("", "*/", "*/*/")
        for results in sorted(folder.glob(f"{above}results"))
        for result in _results_of(results.parent)
    ]
    if not found:
        raise InputError(f"{path} holds neither LoadGen's logs nor a tree with R-GAT results")
    return found


def model_mapping(submitter: Path) -> dict[str, object]:
    """Reads the submitter's own names for MLPerf's models."""
    return read_fields(file) if (file := submitter / MODEL_MAPPING).exists() else {}


def _results_of(submitter: Path) -> Iterator[ResultFolder]:
    """Includes a name that only resembles R-GAT's, so that `check` can object to it."""
    for root in sorted(filter(Path.is_dir, submitter.glob("results/*/*/*"))):
        name = root.parent.name
        if _LIKE_THE_MODEL.search(name) or model_mapping(submitter).get(name) == MODEL:
            yield ResultFolder(root, root / PERFORMANCE, root / ACCURACY, submitter=submitter)


def _submitter_above(result: Path) -> Path | None:
    above = result.resolve().parents
    in_tree = len(above) > 3 and above[2].name == "results" and (above[3] / "systems").is_dir()
    return above[3] if in_tree else None


def _is_accuracy_summary(summary: Path) -> bool:
    """Recognises an accuracy run's summary, which holds only counts of warnings and errors."""
    with reading(summary, "LoadGen's summary"):
        return b"encountered" in (text := summary.read_bytes()) and b"====" not in text


def read_fields(file: Path, on_repeat: Callable[[str], None] | None = None) -> dict[str, Any]:
    """Reads the object. As in MLCommons' checker, a repeated field takes its last value.

    `on_repeat` is called with a message for each value that is overridden.
    """

    def last_values(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        for name, value in pairs:
            if on_repeat and repr(fields[name]) != repr(value):  # NaN differs from itself
                on_repeat(f"gives {name!r} two values")
        return fields

    with reading(file, "JSON"):
        fields = json.loads(read_config(file), object_pairs_hook=last_values)
    if not isinstance(fields, dict):
        raise InputError(f'{file} must hold one JSON object, such as {{"cooling": "Air"}}')
    return fields
