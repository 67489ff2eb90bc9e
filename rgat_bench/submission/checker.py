"""Applies MLPerf's rules to a whole result: its runs, its compliance test and its descriptions."""

from pathlib import Path

from rgat_bench.records import Check
from rgat_bench.submission.accuracy_checks import check_accuracy
from rgat_bench.submission.audit_checks import check_test01
from rgat_bench.submission.description_checks import check_measurements, check_system
from rgat_bench.submission.findings import Findings
from rgat_bench.submission.folders import ResultFolder
from rgat_bench.submission.rounds import CURRENT, Round
from rgat_bench.submission.run_checks import check_own_record, check_performance
from rgat_bench.submission.scope import Scope
from rgat_bench.submission.tree_checks import check_tree


def check_result(
    result: ResultFolder, mlperf_round: Round, base: Path, is_rehearsal: bool = False
) -> list[Check]:
    """Returns the findings, each named by its file's path relative to `base`."""
    scope = Scope(result, mlperf_round, Findings(base), is_rehearsal)
    if mlperf_round != CURRENT:
        rounds = f"checked as {mlperf_round.name}; the current round is {CURRENT.name}"
        scope.findings.add(result.root, None, rounds)
    plain = check_performance(scope, result.performance) if result.performance else None
    if result.accuracy:
        check_accuracy(scope, result.accuracy)
    check_own_record(scope, result.performance or result.root)
    if result.performance and result.accuracy:
        check_test01(scope, plain)
    if result.submitter or result.system_file.exists():
        check_system(scope)
    if result.submitter:
        check_measurements(scope)
        check_tree(scope, result.submitter)
    return scope.findings.checks
