"""Checks the accuracy run's score and log against MLPerf's rules."""

import re
from pathlib import Path

from rgat_bench.errors import InputError, reading
from rgat_bench.harness import accuracy_log
from rgat_bench.harness.accuracy_log import ACCURACY_LOG, ACCURACY_TEXT, StatedScore
from rgat_bench.harness.logs import DETAIL_LOG, DetailLog
from rgat_bench.harness.official import ACCURACY_TARGET, SAMPLES
from rgat_bench.harness.summary_log import SUMMARY_LOG
from rgat_bench.submission.rounds import Rule
from rgat_bench.submission.run_checks import check_detail
from rgat_bench.submission.scope import FULL_RUN_REMEDY, RESTORE_REMEDY, Scope

# MLCommons' checker takes the first figure on a line that starts with the word, in JSON or not.
_FIGURE = re.compile(r'^(?:\{")?accuracy[": ]*=?[ \t]*(\d{1,3}\.?\d*)(%?)', re.MULTILINE)
_HASH = re.compile(r"^hash=\w+$", re.MULTILINE)
_COUNT_KEYS = ("effective_accuracy_sample_count", "qsl_reported_total_count")


def check_accuracy(scope: Scope, folder: Path) -> None:
    findings = scope.findings
    file = folder / ACCURACY_TEXT
    total = None
    listing_rule = scope.round.dropped()
    scope.require_only(folder, [SUMMARY_LOG, DETAIL_LOG, ACCURACY_LOG, ACCURACY_TEXT], listing_rule)
    if scope.in_tree:
        summary = folder / SUMMARY_LOG
        findings.require(summary, summary.exists(), "is missing", RESTORE_REMEDY, listing_rule)
    no_score_rule = listing_rule if scope.is_open and file.exists() else Rule.THEIRS
    with findings.reading(file, "write it with `rgat-bench accuracy`", no_score_rule):
        total = _check_score(scope, file)
    check_answers(scope, folder, total)
    if detail := check_detail(scope, folder, "accuracy"):
        with findings.reading(detail.file, RESTORE_REMEDY):
            _check_count(scope, detail)


def stated_percent(scope: Scope, file: Path) -> float:
    """Reads a score as MLCommons' checker does, which needs no counts."""
    if not (found := _FIGURE.search(scope.text(file))):
        raise InputError(f"{file} has no line that starts like 'accuracy=72.879%'")
    figure = float(found[1])
    return figure if found[2] or figure > 1 else 100 * figure


def check_answers(scope: Scope, folder: Path, total: int | None, is_audited: bool = False) -> None:
    """Checks an accuracy log and its hash. For TEST01, MLCommons' checker reads neither."""
    findings = scope.findings
    file = folder / ACCURACY_LOG
    text = folder / ACCURACY_TEXT
    require = findings.require
    with findings.reading(file, RESTORE_REMEDY, Rule.THEIRS.unless(is_audited)):
        with reading(file, "a file"):
            is_small = file.stat().st_size <= accuracy_log.MAX_SUBMITTED_LOG_BYTES
        remedy = "keep its first and last 4,096 bytes"
        rule = Rule.THEIRS.unless(is_audited)
        may_be_whole = scope.is_open and scope.round.has_first_checker
        fits = is_small or not scope.in_tree
        require(file, fits, "is not truncated", remedy, rule.unless(may_be_whole))
        stated = scope.text(text)
        rule = rule.unless(scope.is_open)
        if not require(text, _HASH.search(stated), "has no hash", "add the log's sha256", rule):
            return
        if accuracy_log.is_truncated(file):
            findings.add(file, None, "is truncated, so its hash cannot be checked here")
            return
        with findings.reading(file, RESTORE_REMEDY, Rule.OURS):
            _check_whole_log(scope, file, stated, total)


def _check_score(scope: Scope, file: Path) -> int | None:
    """Returns how many samples were scored, if the file says."""
    require = scope.findings.require
    score = StatedScore.find(scope.text(file))
    if score:
        percent, good, total, _ = score
        adds_up = good <= total and abs(percent - 100 * good / total) < 0.001
        wrong = f"{percent}% is not {good:,} of {total:,}"
        require(file, adds_up, wrong, "score the log again", Rule.OURS)
        few = f"covers {total:,} samples, not {SAMPLES:,}"
        require(file, total == SAMPLES, few, FULL_RUN_REMEDY, Rule.OURS.unless(scope.is_rehearsal))
    percent = stated_percent(scope, file)
    if not scope.is_open:
        scope.require_no_bom(file)
    counts = f", {score.good:,} of {score.total:,}" if score else " (with no counts to confirm it)"
    stated = f"accuracy {percent:.3f}%{counts}"
    target = f"{ACCURACY_TARGET:.4%}"
    reaches = (score.good / score.total if score else percent / 100) >= ACCURACY_TARGET
    below = f"{stated}, is below the closed division's {target}"
    remedy = "use the official checkpoint, or a wider --dtype"
    if require(file, reaches, below, remedy, Rule.OURS.unless(scope.is_open)):
        scope.findings.add(file, True if score else None, f"{stated}; IGBH-full needs {target}")
    return score.total if score else None


def _check_whole_log(scope: Scope, file: Path, stated: str, total: int | None) -> None:
    require = scope.findings.require
    if accuracy_log.hash_line(file) in stated:
        scope.findings.add(file, True, f"has the hash in {ACCURACY_TEXT}")
    else:
        problem = f"does not have the hash in {ACCURACY_TEXT}"
        if accuracy_log.hash_line(file, without=b"\r") in stated:
            problem += ", because its line endings were changed"
        require(file, False, problem, RESTORE_REMEDY, Rule.OURS)
    held = accuracy_log.count_samples(file)
    require(
        file, total in (None, held), f"has {held:,} samples, not {total}", RESTORE_REMEDY, Rule.OURS
    )


def _check_count(scope: Scope, detail: DetailLog) -> None:
    if key := next((key for key in _COUNT_KEYS if key in detail.values), None):
        count = detail.number(key)
        rule = Rule.THEIRS.unless(scope.is_rehearsal)
        few = f"issued {count:,} samples, not {SAMPLES:,}"
        scope.findings.require(detail.file, count == SAMPLES, few, FULL_RUN_REMEDY, rule)
