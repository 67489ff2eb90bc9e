"""Makes a result's runs, reusing each unless it is damaged or its inputs have changed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rgat_bench.errors import InputError, writing
from rgat_bench.harness.conf import Conf
from rgat_bench.progress import log
from rgat_bench.runtime.result import RunResult
from rgat_bench.runtime.run import make_run
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.submission.folders import ACCURACY, PERFORMANCE
from rgat_bench.submission.inputs import Inputs
from rgat_bench.submission.records import RECORD, changes_since, intact_result, write_record

_LOAD_OPTIONS = (
    "quick",
    "time",
    "count",
    "qps",
    "max_latency",
    "samples_per_query",
    "performance_sample_count",
)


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
        folder, conf = self.folder / place, conf or self.inputs.user_conf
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
        write_record(folder, key)
        return result

    def redo_next_time(self, place: Path) -> None:
        """Marks a run that failed its test to be repeated. Its logs are kept."""
        (self.folder / place / RECORD).unlink(missing_ok=True)


def _reusable_result(name: str, folder: Path, key: dict[str, Any]) -> RunResult | None:
    if not (folder / RECORD).exists():
        return None
    try:
        if not (changed := changes_since(folder, key)):
            return intact_result(folder)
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
