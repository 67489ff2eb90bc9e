"""Makes a result's runs, reusing each unless it is damaged or its inputs have changed."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rgat_bench.errors import InputError, reading, writing
from rgat_bench.files.disk import md5_of, write_atomically
from rgat_bench.harness.accuracy_log import ACCURACY_LOG, ACCURACY_TEXT
from rgat_bench.harness.conf import Conf
from rgat_bench.harness.logs import DETAIL_LOG
from rgat_bench.harness.summary_log import SUMMARY_LOG
from rgat_bench.records.progress import log
from rgat_bench.runtime.folders import ACCURACY, PERFORMANCE
from rgat_bench.runtime.result import RESULTS_FILE, RunResult, own_result
from rgat_bench.runtime.run import make_run
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.submission.inputs import Inputs

_LOAD_OPTIONS = (
    "quick",
    "time",
    "count",
    "qps",
    "max_latency",
    "samples_per_query",
    "performance_sample_count",
)
RECORD = "step.json"
_CHECKSUMS = "checksums"
_FILES = (RESULTS_FILE, SUMMARY_LOG, DETAIL_LOG, ACCURACY_LOG, ACCURACY_TEXT)


@dataclass(frozen=True)
class Steps:
    inputs: Inputs
    folder: Path

    def performance(self) -> RunResult:
        return self.run("performance", PERFORMANCE)

    def accuracy(self) -> RunResult:
        """Runs every sample, ignoring the options that shorten the other runs."""
        no_load_options = dict.fromkeys(_LOAD_OPTIONS) | {"quick": False}
        return self.run("accuracy", ACCURACY, Conf(), None, **no_load_options, accuracy=True)

    def run(
        self,
        name: str,
        place: Path,
        conf: Conf | None = None,
        audit: Conf | None = None,
        **changes: Any,
    ) -> RunResult:
        folder = self.folder / place
        conf = conf or self.inputs.user_conf
        options = self.inputs.options | changes
        key = self.inputs.identity | {name: options.get(name) or None for name in _LOAD_OPTIONS}
        key |= {"user.conf": conf.lines(), "audit": audit and audit.lines()}
        if result := _reusable_result(name, folder, key):
            log.info("Keeping the %s run in %s.", name, folder)
            return result
        log.info("Making the %s run.", name)
        with writing(folder):
            self.redo_next_time(place)
            folder.mkdir(parents=True, exist_ok=True)
            options["user_conf"] = conf.write(folder / "step.conf")
            options["audit_conf"] = audit.write(folder / "step.audit") if audit else os.devnull
        result = make_run(RunSettings.of(options | {"output": folder}))
        _write_record(folder, key)
        return result

    def redo_next_time(self, place: Path) -> None:
        """Marks a run that failed its test to be repeated. Its logs are kept."""
        (self.folder / place / RECORD).unlink(missing_ok=True)


def _reusable_result(name: str, folder: Path, key: dict[str, Any]) -> RunResult | None:
    if not (folder / RECORD).exists():
        return None
    try:
        if not (changed := _changes_since(folder, key)):
            return _intact_result(folder)
        log.info("Since the last %s run, these changed: %s.", name, ", ".join(changed))
    except InputError as error:
        log.warning("The last %s run cannot be kept: %s.", name, error)
    return None


@contextmanager
def steps_in(folder: Path, inputs: Inputs) -> Iterator[Steps]:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"another process is making the runs in {folder}") from None
    with lock:
        yield Steps(inputs, folder)


def _write_record(folder: Path, key: dict[str, Any]) -> None:
    with writing(folder):
        record = key | {_CHECKSUMS: _checksums(folder)}
        write_atomically(folder / RECORD, json.dumps(record, indent=1))


def _changes_since(folder: Path, key: dict[str, Any]) -> list[str]:
    """Lists the inputs that differ from the record."""
    earlier = _read(folder)
    return [n for n in key | earlier if n != _CHECKSUMS and earlier.get(n) != key.get(n)]


def _intact_result(folder: Path) -> RunResult:
    """Returns the result, or raises InputError if any of the run's files has changed."""
    if not isinstance(recorded := _read(folder).get(_CHECKSUMS), dict):
        raise InputError(f"{folder / RECORD} has no checksums")
    with reading(folder, "a finished run"):
        found = _checksums(folder)
    for name in _FILES:
        if found.get(name) != recorded.get(name):
            raise InputError(f"{folder / name} is missing or has changed")
    if not (result := own_result(folder)):
        raise InputError(f"{folder / RESULTS_FILE} is missing or cut off")
    return result


def _checksums(folder: Path) -> dict[str, str]:
    return {name: md5_of(folder / name) for name in _FILES if (folder / name).exists()}


def _read(folder: Path) -> dict[str, Any]:
    with reading(folder / RECORD, "a step's record"):
        return {**json.loads((folder / RECORD).read_bytes())}
