"""Records a finished step's inputs, and a checksum of each file that it wrote."""

import json
import math
from pathlib import Path
from typing import Any

from rgat_bench.errors import InputError, reading, writing
from rgat_bench.files.disk import md5_of, write_atomically
from rgat_bench.harness.accuracy_log import ACCURACY_LOG, ACCURACY_TEXT, count_samples, hash_line
from rgat_bench.harness.logs import DETAIL_LOG, DetailLog
from rgat_bench.harness.summary_log import SUMMARY_LOG, SummaryLog
from rgat_bench.runtime.result import RESULTS_FILE, RunResult, own_result
from rgat_bench.runtime.settings import RunSettings

RECORD = "step.json"
_CHECKSUMS = "checksums"
_FILES = (RESULTS_FILE, SUMMARY_LOG, DETAIL_LOG, ACCURACY_LOG, ACCURACY_TEXT)


def write_record(folder: Path, key: dict[str, Any]) -> None:
    with writing(folder):
        record = key | {_CHECKSUMS: _checksums(folder)}
        write_atomically(folder / RECORD, json.dumps(record, indent=1))


def changes_since(folder: Path, key: dict[str, Any]) -> list[str]:
    """Lists the inputs that differ from the record, which may predate a setting or system fact."""
    earlier = _read(folder)
    defaults = {name: field.default for name, field in RunSettings.options().items()}
    then = defaults | earlier
    if isinstance(facts := earlier.get("system"), dict):
        then["system"] = key["system"] | facts
    names = key | {name: None for name in earlier if name != _CHECKSUMS}
    return [name for name in names if name not in key or then.get(name) != key[name]]


def intact_result(folder: Path) -> RunResult:
    """Returns the result, or raises InputError if any of the run's files has changed."""
    recorded = _read(folder).get(_CHECKSUMS)
    with reading(folder, "a finished run"):
        found = _checksums(folder)
        if recorded is not None:
            for name in _FILES:
                if found.get(name) != recorded.get(name):
                    raise InputError(f"{folder / name} is missing or has changed")
        if not (result := own_result(folder)):
            raise InputError(f"{folder / RESULTS_FILE} is missing or cut off")
        if recorded is None:
            _check_without_checksums(folder, result)
    return result


def _check_without_checksums(folder: Path, result: RunResult) -> None:
    """Version 0.1.0 recorded no checksums, so its files must be whole and agree with each other."""
    summary, detail = (
        (folder / name).read_text(encoding="utf-8") for name in (SUMMARY_LOG, DETAIL_LOG)
    )
    log, answers = DetailLog.read(folder / DETAIL_LOG), folder / ACCURACY_LOG
    last_line = summary.rstrip().rpartition("\n")[2].lower()
    last_key = "power_end" if result.mode == "accuracy" else "num_errors"
    is_whole = {
        SUMMARY_LOG: "\0" not in summary and "error" in last_line and summary.endswith(".\n"),
        DETAIL_LOG: "\0" not in detail
        and last_key in log.values
        and log.effective_settings == result.loadgen,
    }
    if score := result.accuracy_results:
        text = (folder / ACCURACY_TEXT).read_text(encoding="utf-8")
        is_whole[f"{ACCURACY_LOG} or {ACCURACY_TEXT}"] = text == f"{score}\n{hash_line(answers)}\n"
    else:
        measured, stated = log.performance(), SummaryLog.read(folder)
        is_whole[RESULTS_FILE] = measured == result.performance
        if stated.is_rate:
            rates = stated.score or 0, measured.samples_per_second
            is_whole[SUMMARY_LOG] &= math.isclose(*rates, rel_tol=1e-5, abs_tol=0.01)
        if result.loadgen["accuracy_log_sampling_target"]:
            count_samples(answers)
    if damaged := [name for name, holds in is_whole.items() if not holds]:
        raise InputError(f"{folder / damaged[0]} is cut off or damaged")


def _checksums(folder: Path) -> dict[str, str]:
    return {name: md5_of(folder / name) for name in _FILES if (folder / name).exists()}


def _read(folder: Path) -> dict[str, Any]:
    with reading(folder / RECORD, "a step's record"):
        return {**json.loads((folder / RECORD).read_bytes())}
