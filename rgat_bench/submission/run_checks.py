"""Checks LoadGen's summary and detail log against MLPerf's rules."""

import math
from pathlib import Path

from rgat_bench.harness.accuracy_log import ACCURACY_LOG
from rgat_bench.harness.logs import DETAIL_LOG, PREFIX, DetailLog
from rgat_bench.harness.official import SAMPLES, SECONDS
from rgat_bench.harness.summary_log import SUMMARY_LOG, SummaryLog
from rgat_bench.runtime.result import RESULTS_FILE, own_result
from rgat_bench.submission.rounds import SEED_NAMES, Rule, round_with
from rgat_bench.submission.scope import FULL_RUN_REMEDY, RESTORE_REMEDY, Scope

_AUDIT_KEYS = ("accuracy_log_sampling_target", "performance_issue_same", "performance_issue_unique")
# Maps each checked setting's name in the summary to its name in the detail log.
_SETTINGS = {
    name: f"effective_{name}"
    for name in (*SEED_NAMES, "samples_per_query", "performance_sample_count")
} | {"min_duration (ms)": "effective_min_duration_ms"}
# MLCommons excuses these with --submission-exceptions; the second only in a compliance run.
_UNCOMMITTED = "Loadgen built with uncommitted changes!"
_MANY_CONFS = "Multiple conf files are used"
_NETWORK_NAME = "Network SUT"


def check_performance(scope: Scope, folder: Path, is_audited: bool = False) -> SummaryLog | None:
    """Returns the summary, if it can be read."""
    findings = scope.findings
    file = folder / SUMMARY_LOG
    listing_rule = Rule.THEIRS if is_audited else scope.round.dropped()
    power = ["spl.txt"] if (folder.parent / "power").exists() else []
    scope.require_only(folder, [SUMMARY_LOG, DETAIL_LOG, ACCURACY_LOG, *power], listing_rule)
    detail = check_detail(scope, folder, "performance", is_audited)
    # MLCommons' checker reads only the detail log. At most, it checks that a summary exists.
    unreadable_rule = (
        Rule.THEIRS if listing_rule is Rule.THEIRS and not file.exists() else Rule.OURS
    )
    with findings.reading(file, RESTORE_REMEDY, unreadable_rule):
        summary = SummaryLog.read(folder)
        _check_summary(scope, summary, is_audited)
        settings = {name: summary.number(name) for name in _SETTINGS}
        _check_settings(scope, file, settings, summary.scenario)
        if detail:
            with findings.reading(detail.file, RESTORE_REMEDY):
                _compare(scope, summary, settings, detail)
        return summary
    return None


def check_detail(
    scope: Scope, folder: Path, mode: str, is_audited: bool = False
) -> DetailLog | None:
    require = scope.findings.require
    file = folder / DETAIL_LOG
    if not require(
        file, file.exists(), "is missing", RESTORE_REMEDY, Rule.THEIRS.unless(not scope.in_tree)
    ):
        return None
    with scope.findings.reading(file, RESTORE_REMEDY):
        detail = DetailLog.read(file)
        scope.require_no_bom(file)
        if scope.in_tree and not scope.round.has_first_checker:
            starts = scope.text(file).startswith(PREFIX)
            require(file, starts, f"does not start with {PREFIX.strip()}", RESTORE_REMEDY)
        wrong = f"is from the {detail.mode} run"
        require(file, detail.mode == mode, wrong, f"use the {mode} one", Rule.OURS)
        rule = Rule.THEIRS if mode == "accuracy" else scope.round.dropped(Rule.OURS)
        for error in dict.fromkeys(detail.errors):
            is_excused = _UNCOMMITTED in error or (is_audited and _MANY_CONFS in error)
            problem = f"LoadGen reported: {error}"
            if is_excused:
                problem += " (MLCommons excuses this with --submission-exceptions)"
            require(file, False, problem, "fix that and run again", rule.unless(is_excused))
        if "num_errors" in detail.values:
            is_whole = detail.number("num_errors") <= len(detail.errors)
            problem = "counts more errors than it holds"
            require(file, is_whole, problem, RESTORE_REMEDY, scope.round.dropped(Rule.OURS))
        if mode == "accuracy" and scope.in_tree:  # there the seeds only order the samples
            seeds = tuple(detail.number(_SETTINGS[name]) for name in SEED_NAMES)
            _check_seeds(scope, file, seeds, Rule.EXCUSED)
        elif scope.result.division == "network":
            is_named = _NETWORK_NAME in str(detail["sut_name"])
            require(file, is_named, f"has no {_NETWORK_NAME!r} in its sut_name", "rename the SUT")
        return detail
    return None


def check_own_record(scope: Scope, folder: Path) -> None:
    """Checks results.json for what LoadGen cannot know: the dataset, weights and fan-outs."""
    with scope.findings.reading(file := folder / RESULTS_FILE, RESTORE_REMEDY, Rule.OURS):
        if (result := own_result(folder)) and result.not_submittable:
            problem = f"not for the closed division ({'; '.join(result.not_submittable)})"
            remedy = "the open one allows other data, weights and fan-outs"
            scope.findings.require(file, False, problem, remedy, Rule.OURS.unless(scope.is_open))


def _check_summary(scope: Scope, summary: SummaryLog, is_audited: bool) -> None:
    require = scope.findings.require
    file = summary.file
    short = scope.is_rehearsal
    remedy = "run without --quick, at a higher or measured target_qps"
    invalid = scope.round.dropped(Rule.OURS).unless(short)
    if require(file, summary.is_valid, f"{summary.headline}, INVALID", remedy, invalid):
        scope.findings.add(file, True, f"{summary.headline}, VALID")
    audited = not is_audited and any(map(summary.number, _AUDIT_KEYS))
    require(file, not audited, "is a compliance run", "run again with no audit.config", Rule.OURS)
    scenario = f"the scenario is {summary.scenario}"
    if scope.in_tree and (named := scope.result.place.name).lower() != summary.scenario.lower():
        require(file, False, f"{scenario}, in a folder named {named}", "rename the folder")
    is_offline = summary.scenario == "Offline"
    closed = Rule.THEIRS.unless(scope.is_open)
    if not require(file, is_offline, scenario, "R-GAT needs Offline", closed):
        return
    seconds = summary.number("Max latency (ns)") / 1e9
    lasted = f"lasted {seconds:,.1f} s, not {SECONDS:,}"
    require(file, seconds >= SECONDS, lasted, FULL_RUN_REMEDY, Rule.OURS.unless(short))
    equal = "sample_concatenate_permutation was set to true" in summary.text
    rule = scope.round.dropped(Rule.OURS).unless(
        scope.is_open and not scope.round.open_needs_equal_issue
    )
    require(file, equal, "did not issue samples equally often", FULL_RUN_REMEDY, rule)


def _check_settings(scope: Scope, file: Path, settings: dict[str, float], scenario: str) -> None:
    _check_seeds(scope, file, tuple(settings[name] for name in SEED_NAMES), Rule.THEIRS)
    rules = [
        ("was set to last {:,g} s", settings["min_duration (ms)"] / 1e3, SECONDS, Rule.THEIRS),
        ("loaded {:,} samples", settings["performance_sample_count"], SAMPLES, Rule.THEIRS),
    ]
    if scenario == "Offline":
        rule = scope.round.dropped() if scope.is_open else Rule.THEIRS
        rules.append(("issued {:,} samples", settings["samples_per_query"], SAMPLES, rule))
    for what, value, minimum, rule in rules:
        problem = f"{what.format(value)}, not {minimum:,}"
        scope.findings.require(file, value >= minimum, problem, FULL_RUN_REMEDY, rule)


def _compare(
    scope: Scope, summary: SummaryLog, settings: dict[str, float], detail: DetailLog
) -> None:
    """Compares the two logs. MLCommons judges the detail log, so its settings are checked too."""
    logged = {name: detail.number(key) for name, key in _SETTINGS.items() if key in detail.values}
    if not (same := settings | logged == settings):
        _check_settings(scope, detail.file, settings | logged, summary.scenario)
    same &= summary.scenario == detail["effective_scenario"]
    same &= summary.is_valid == (detail["result_validity"] == "VALID")
    if summary.scenario == "Offline":
        rate = detail.number("result_samples_per_second")
        same &= math.isclose(rate, summary.score or 0, rel_tol=1e-5)
    scope.findings.require(
        summary.file, same, f"differs from {DETAIL_LOG}", RESTORE_REMEDY, Rule.OURS
    )


def _check_seeds(scope: Scope, file: Path, seeds: tuple[float, ...], rule: Rule) -> None:
    found = round_with(seeds)
    wanted = scope.round.name
    problem = f"has the seeds of {found.name if found else 'no round'}, not of {wanted}"
    remedy = f"run with {wanted}'s LoadGen" + (f", or give --round {found.name}" if found else "")
    scope.findings.require(file, found == scope.round, problem, remedy, rule)
