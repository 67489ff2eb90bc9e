"""Lists each command's settings, job and output. A job is imported only when it runs."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import rgat_bench
from rgat_bench.cli.summary import describe_target, summarise
from rgat_bench.cli.tables import (
    bench_table,
    compare_table,
    forecast_table,
    tune_table,
    verify_table,
)
from rgat_bench.records import Check
from rgat_bench.settings import Settings


class Outcome(NamedTuple):
    text: str
    passed: bool = True


class Command(NamedTuple):
    about: str
    settings_path: str
    """Names the settings class within `tools`, so that only the chosen command is imported."""
    job: Callable[..., Outcome]

    @property
    def settings(self) -> type[Settings]:
        return pkgutil.resolve_name(f"rgat_bench.tools.{self.settings_path}")


def _call(name: str, options: dict[str, Any]) -> Any:
    """Calls a function of the API without its decorator, so that its errors name flags."""
    return inspect.unwrap(getattr(rgat_bench, name))(**options)


def _run(**options: Any) -> Outcome:
    result = _call("run", options)
    score = result.accuracy_results
    return Outcome(summarise(result), result.valid and (not score or score.passed))


def _accuracy(**options: Any) -> Outcome:
    score = _call("accuracy", options)
    return Outcome(f"{score}\nTarget: {describe_target(score)}", score.passed)


def _generate(**options: Any) -> Outcome:
    return Outcome(f"Wrote {_call('generate', options)}")


def _train(**options: Any) -> Outcome:
    validation, test = _call("train", options)
    tested = "" if test is None else f" and test accuracy {test:.2%}"
    return Outcome(f"Wrote {options['output']}, with validation accuracy {validation:.2%}{tested}")


def _bench(**options: Any) -> Outcome:
    return Outcome(bench_table(_call("bench", options)))


def _tune(**options: Any) -> Outcome:
    return Outcome(tune_table(_call("tune", options)))


def _verify(**options: Any) -> Outcome:
    result = _call("verify", options)
    return Outcome(verify_table(result), result.passed)


def _compare(**options: Any) -> Outcome:
    result = _call("compare", options)
    return Outcome(compare_table(result), result.passed)


def _forecast(**options: Any) -> Outcome:
    return Outcome(forecast_table(_call("forecast", options)))


def _download(**options: Any) -> Outcome:
    return Outcome(f"Downloaded {_call('download', options)}")


def _split(**options: Any) -> Outcome:
    return Outcome(f"The split is in {_call('split', options)}")


def _prepare(**options: Any) -> Outcome:
    return Outcome(f"The prepared store is {_call('prepare', options)}")


def _store(**options: Any) -> Outcome:
    lines = [f"{name}  {size / 1e9:,.2f} GB" for name, size in _call("store", options).items()]
    return Outcome("\n".join(lines) or "There are no stores.")


def _doctor(**options: Any) -> Outcome:
    return _checks_outcome(_call("doctor", options))


def _compliance(**options: Any) -> Outcome:
    return _checks_outcome(_call("compliance", options))


def _submit(**options: Any) -> Outcome:
    submission = _call("submit", options)
    text, passed = _checks_outcome(submission.checks)
    verdict = "It passes every check." if passed else "It is NOT ready: see the failures above."
    if passed and submission.is_rehearsal:
        verdict = "It is a REHEARSAL, and cannot be submitted."
    places = f"The tree is {submission.tree}, and the full logs are in {submission.runs}."
    return Outcome(f"{text}\n\n{places}\n{verdict}", passed)


def _check(**options: Any) -> Outcome:
    return _checks_outcome(_call("check", options))


def _report(**options: Any) -> Outcome:
    page = _call("report", options)
    return Outcome(f"Wrote {page} and {page.with_suffix('.md')}")


def _checks_outcome(checks: list[Check]) -> Outcome:
    marks = {True: "ok  ", False: "FAIL", None: "note"}
    lines = [f"{marks[check.passed]}  {check.name}: {check.detail}" for check in checks]
    return Outcome("\n".join(lines), all(check.passed is not False for check in checks))


RUN = Command(
    "Runs MLPerf Inference's R-GAT benchmark. With no dataset, it runs a short built-in demo.",
    "run:RunSettings",
    _run,
)
SUBCOMMANDS = {
    "accuracy": Command("Scores an accuracy log.", "accuracy:AccuracySettings", _accuracy),
    "generate": Command(
        "Writes a random graph in IGBH's layout.", "generate:GenerateSettings", _generate
    ),
    "train": Command("Trains a model and writes a checkpoint.", "train:TrainSettings", _train),
    "download": Command(
        "Fetches IGBH, the checkpoint or Cora.", "download:DownloadSettings", _download
    ),
    "split": Command(
        "Writes IGBH's training and validation papers.", "split:SplitSettings", _split
    ),
    "prepare": Command(
        "Prepares a dataset ahead of the first run.", "prepare:PrepareSettings", _prepare
    ),
    "store": Command(
        "Publishes, lists or drops datasets in shared memory.", "store:StoreSettings", _store
    ),
    "doctor": Command(
        "Checks the data, the checkpoint and this machine.", "doctor:DoctorSettings", _doctor
    ),
    "forecast": Command(
        "Estimates what IGBH-full will take on this machine.",
        "forecast:ForecastSettings",
        _forecast,
    ),
    "verify": Command(
        "Checks a backend's answers against the plain model.", "verify:VerifySettings", _verify
    ),
    "compare": Command(
        "Says whether one side is faster than another.", "compare:CompareSettings", _compare
    ),
    "bench": Command(
        "Sets backends and settings side by side, or draws latency against load.",
        "bench:BenchSettings",
        _bench,
    ),
    "tune": Command(
        "Finds this machine's fastest settings for Offline.", "tune:TuneSettings", _tune
    ),
    "compliance": Command(
        "Runs MLPerf's compliance tests.", "compliance:ComplianceSettings", _compliance
    ),
    "submit": Command(
        "Makes every run and writes a submission tree.", "submit:SubmitSettings", _submit
    ),
    "check": Command(
        "Checks a run or a tree against MLPerf's rules.", "check:CheckSettings", _check
    ),
    "report": Command(
        "Writes a page with the verdicts, charts and tables.", "report:ReportSettings", _report
    ),
}
