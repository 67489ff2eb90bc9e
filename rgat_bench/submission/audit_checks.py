"""Checks TEST01's files against MLPerf's rules."""

from pathlib import Path

from rgat_bench.harness.accuracy_log import ACCURACY_LOG, ACCURACY_TEXT, StatedScore
from rgat_bench.harness.summary_log import SummaryLog
from rgat_bench.runtime.folders import ACCURACY, PERFORMANCE
from rgat_bench.submission import audits
from rgat_bench.submission.accuracy_checks import check_answers, stated_percent
from rgat_bench.submission.rounds import Rule
from rgat_bench.submission.run_checks import check_performance
from rgat_bench.submission.scope import OURS_MARK, Scope

_RUN_AGAIN = "run `rgat-bench submit` or `compliance` again"
_PASS = "TEST PASS"


def check_test01(scope: Scope, plain: SummaryLog | None) -> None:
    """Checks TEST01. The open division does not require it, so there a failure becomes a note."""
    folder = scope.result.beside(scope.round.compliance) / "TEST01"
    findings = scope.findings
    first = len(findings.checks)
    if findings.require(folder, folder.is_dir(), "is missing", _RUN_AGAIN):
        audited = check_performance(scope, folder / PERFORMANCE, is_audited=True)
        _check_speed(scope, folder / audits.VERIFY_PERFORMANCE, plain, audited)
        with findings.reading(file := folder / audits.VERIFY_ACCURACY, _RUN_AGAIN):
            _check_verdict(scope, file, folder / ACCURACY)
        check_answers(scope, folder / ACCURACY, None, is_audited=True)
    if scope.is_open:
        findings.checks[first:] = [
            check._replace(
                passed=check.passed or None, detail=check.detail.removesuffix(f" {OURS_MARK}")
            )
            for check in findings.checks[first:]
        ]


def _check_speed(
    scope: Scope, file: Path, plain: SummaryLog | None, audited: SummaryLog | None
) -> None:
    findings = scope.findings
    require = scope.findings.require
    with findings.reading(file, _RUN_AGAIN):
        is_invalid = audited and not audited.is_valid
        cause = ", as its run is INVALID, which a rehearsal's always is" if is_invalid else ""
        problem = f"does not say {_PASS}{cause}"
        rule = Rule.THEIRS.unless(scope.is_open)
        require(file, _PASS in scope.text(file), problem, _RUN_AGAIN, rule)
    if not audited:
        return
    with findings.reading(audited.file, _RUN_AGAIN, Rule.OURS):
        missing = ", ".join(audits.unapplied("TEST01", scope.round, audited))
        require(audited.file, not missing, f"lacks TEST01's {missing}", _RUN_AGAIN, Rule.OURS)
        if plain:
            passed, detail = audits.compare_speed("TEST01", plain, audited)
            if require(file, passed, detail, "run again on a quiet machine", Rule.OURS):
                findings.add(file, True, detail)


def _check_verdict(scope: Scope, file: Path, answers: Path) -> None:
    findings = scope.findings
    text = scope.text(file)
    lines = [line.strip() for line in text.splitlines()]
    is_same = _PASS in (text if scope.round.has_first_checker else lines)
    names = [ACCURACY_LOG, ACCURACY_TEXT, *(() if is_same else audits.FALLBACK_FILES)]
    listing_rule = scope.round.dropped() if is_same else Rule.THEIRS
    scope.require_only(answers, names, listing_rule)
    for needed in (answers / ACCURACY_LOG, answers / ACCURACY_TEXT):
        if listing_rule is Rule.THEIRS:  # otherwise `check_answers` notes it
            findings.require(needed, needed.exists(), "is missing", _RUN_AGAIN)
    if is_same:
        findings.add(file, True, "the logged answers match the accuracy run's")
        return
    files = [answers / name for name in audits.FALLBACK_FILES]
    baseline, found = (stated_percent(scope, each) for each in files)
    for each in files:
        scope.require_no_bom(each)
    detail = f"some answers differ; the fallback has {found:g}% against {baseline:g}%"
    remedy = "they must agree within 1%"
    if findings.require(file, audits.accuracies_agree(baseline, found), detail, remedy):
        findings.add(file, True, detail)
    totals = {score.total for each in files if (score := StatedScore.find(scope.text(each)))}
    problem = "the fallback's two scores are of different samples"
    findings.require(file, len(totals) < 2, problem, _RUN_AGAIN, Rule.OURS)
