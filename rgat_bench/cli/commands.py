"""Lists each command's settings, job and output. A job is imported only when it runs."""

import inspect
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import rgat_bench
from rgat_bench.cli import text
from rgat_bench.cli.text import describe_target, summarise
from rgat_bench.harness.result import Score
from rgat_bench.options.settings import Settings
from rgat_bench.records.results import COMMAND, Check, counted
from rgat_bench.runtime.result import RunResult

PROGRAM = "rgat-bench"


class Command(NamedTuple):
    """Stands for the function of the API that has the same name, which is in `tools`."""

    name: str
    about: str
    show: Callable[[Any], str]

    @property
    def program(self) -> str:
        """Is what the user types before the flags."""
        return PROGRAM if self is RUN else f"{PROGRAM} {self.name}"

    @property
    def settings(self) -> type[Settings]:
        return pkgutil.resolve_name(f"rgat_bench.tools.{self.name}:{self.name.title()}Settings")

    def call(self, options: dict[str, Any]) -> Any:
        """Calls the function without its decorator, so that its errors name flags."""
        return inspect.unwrap(getattr(rgat_bench, self.name))(**options)


def has_passed(result: Any) -> bool:
    """A result that has no verdict of its own, such as a path, has passed."""
    if isinstance(result, RunResult):
        return result.valid and has_passed(result.accuracy_results)
    if isinstance(checks := getattr(result, "checks", result), list):
        return all(check.passed is not False for check in checks)
    return getattr(result, "passed", True)


def _sentence(start: str) -> Callable[[object], str]:
    return lambda path: f"{start} {path}"


def _score(score: Score) -> str:
    return f"{score}\nTarget: {describe_target(score)}"


def _trained(accuracies: tuple[float, float | None]) -> str:
    validation, test = accuracies
    tested = "" if test is None else f" and test accuracy {test:.2%}"
    return f"Wrote the checkpoint, with validation accuracy {validation:.2%}{tested}"


def _stores(sizes: dict[str, int]) -> str:
    lines = [f"{name}  {size / 1e9:,.2f} GB" for name, size in sizes.items()]
    return "\n".join(lines) or "There are no stores."


def _checks(checks: list[Check]) -> str:
    marks = {True: "ok  ", False: "FAIL", None: "note"}
    return "\n".join(f"{marks[check.passed]}  {check.name}: {check.detail}" for check in checks)


def _diagnosis(checks: list[Check]) -> str:
    commands = (f"  {check.detail}" for check in checks if check.name == COMMAND)
    findings = _checks([check for check in checks if check.name != COMMAND])
    return "\n".join([findings, "", "For IGBH-full on this machine, run:", *commands])


def _checked(checks: list[Check]) -> str:
    failures = counted(sum(check.passed is False for check in checks), "check")
    verdict = "It passes every check." if has_passed(checks) else f"It FAILS {failures}."
    return f"{_checks(checks)}\n\n{verdict}"


def _submission(submission: Any) -> str:
    verdict = "It passes every check."
    if not has_passed(submission):
        verdict = "It is NOT ready: see the failures above."
    elif submission.is_rehearsal:
        verdict = "It is a REHEARSAL, and cannot be submitted."
    places = f"The tree is {submission.tree}, and the full logs are in {submission.runs}."
    return f"{_checks(submission.checks)}\n\n{places}\n{verdict}"


def _report(page: Path) -> str:
    return f"Wrote {page} and {page.with_suffix('.md')}"


RUN = Command(
    "run",
    "Runs MLPerf Inference's R-GAT benchmark, or measures your own graph and model.",
    summarise,
)
_SUBCOMMANDS = (
    Command(
        "predict",
        "Writes nodes' outputs, pairs' scores or recommendations to a file.",
        _sentence("Wrote"),
    ),
    Command(
        "serve",
        "Answers for nodes, scores pairs and recommends, over HTTP.",
        lambda _: "",  # its log says all
    ),
    Command("accuracy", "Scores an accuracy log.", _score),
    Command("generate", "Writes a random graph in IGBH's layout.", _sentence("Wrote")),
    Command("train", "Trains a model and writes a checkpoint.", _trained),
    Command("download", "Fetches IGBH, the checkpoint or Cora.", _sentence("Downloaded")),
    Command("split", "Writes IGBH's training and validation papers.", _sentence("The split is in")),
    Command(
        "prepare", "Prepares a dataset ahead of the first run.", _sentence("The prepared store is")
    ),
    Command("store", "Publishes, lists or drops datasets in shared memory.", _stores),
    Command("doctor", "Checks the data, the checkpoint and this machine.", _diagnosis),
    Command("forecast", "Estimates what IGBH-full will take on this machine.", text.forecast_table),
    Command("verify", "Checks a backend's answers against the reference model.", text.verify_table),
    Command("compare", "Says whether one side is faster than another.", text.compare_table),
    Command("bench", "Compares backends and settings, or draws load curves.", text.bench_table),
    Command("tune", "Finds this machine's fastest settings for Offline.", text.tune_table),
    Command("compliance", "Runs MLPerf's compliance tests.", _checks),
    Command("submit", "Makes every run and writes a submission tree.", _submission),
    Command("check", "Checks a run or a tree against MLPerf's rules.", _checked),
    Command("report", "Writes a page with the verdicts, charts and tables.", _report),
)
SUBCOMMANDS = {command.name: command for command in _SUBCOMMANDS}
