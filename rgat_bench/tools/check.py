"""The `check` command."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from rgat_bench.errors import InputError
from rgat_bench.harness.summary_log import SummaryLog
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import Settings, operand, option
from rgat_bench.records.results import Check
from rgat_bench.runtime.folders import ResultFolder, find_results
from rgat_bench.submission.checker import check_result
from rgat_bench.submission.rounds import CURRENT, SEED_NAMES, Round, round_named, round_with


class CheckSettings(Settings):
    path: Path = operand(..., "a run's folder, a result's folder or a submission tree")
    round: str | None = option(
        None, "such as v6.1 (default: the current one for a tree, and otherwise the seeds' own)"
    )


@takes_options(CheckSettings, "path")
def check(**options: Any) -> list[Check]:
    """Checks a run, result or tree, and changes nothing. Each finding is named after its file."""
    settings = CheckSettings.of(options)
    given = round_named(settings.round) if settings.round else None
    base = settings.path.parent if settings.path.is_file() else settings.path
    findings = (
        finding
        for result in find_results(settings.path)
        for finding in check_result(result, given or _round_of(result, base), base)
    )
    return list(dict.fromkeys(findings))  # a submitter's results share its documents and source


def _round_of(result: ResultFolder, base: Path) -> Round:
    if result.performance and result.root == base:
        with suppress(InputError):  # the checker reports it
            summary = SummaryLog.read(result.performance)
            return round_with(tuple(map(summary.number, SEED_NAMES))) or CURRENT
    return CURRENT
