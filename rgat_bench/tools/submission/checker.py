"""MLPerf's rules for a whole result: its runs, its compliance tests and its descriptions."""

from glob import escape
from pathlib import Path

from rgat_bench.errors import reading
from rgat_bench.harness.accuracy_log import StatedScore
from rgat_bench.harness.result import Check
from rgat_bench.harness.summary_log import SummaryLog
from rgat_bench.tools.submission import audits, system
from rgat_bench.tools.submission.findings import Findings
from rgat_bench.tools.submission.folders import ACCURACY, PERFORMANCE, ResultFolder
from rgat_bench.tools.submission.measurements import MEASUREMENT_FIELDS
from rgat_bench.tools.submission.rounds import CURRENT, Round
from rgat_bench.tools.submission.run_checks import RESTORE, RunChecks

_RUN_AGAIN = "run `rgat-bench submit` or `compliance` again"


class Checker:
    def __init__(
        self, result: ResultFolder, mlperf_round: Round, base: Path, is_rehearsal: bool = False
    ) -> None:
        """Files are named from `base`. A rehearsal is excused for being short and small."""
        self._result, self._round = result, mlperf_round
        self._findings = Findings(base)
        self._is_open = result.division == "open"
        self._runs = RunChecks(
            self._findings, mlperf_round, bool(result.submitter), self._is_open, is_rehearsal
        )

    def check(self) -> list[Check]:
        result, runs = self._result, self._runs
        if self._round != CURRENT:
            rounds = f"checked as {self._round.name}; the current round is {CURRENT.name}"
            self._findings.add(result.root, None, rounds)
        plain = runs.performance(result.performance) if result.performance else None
        if result.accuracy:
            runs.accuracy(result.accuracy)
        runs.own_record(result.performance or result.root)
        if result.performance and result.accuracy:
            self._test01(plain)
        if result.submitter or result.system_file.exists():
            self._system(result.system_file)
        if result.submitter:
            self._descriptions(result.submitter)
        return self._findings.checks

    def _test01(self, plain: SummaryLog | None) -> None:
        """The open division does not need it, so there its faults are only noted."""
        folder, findings = self._result.test("TEST01", self._round), self._findings
        first = len(findings.checks)
        if findings.require(folder, folder.is_dir(), "is missing", _RUN_AGAIN):
            if audited := self._runs.performance(folder / PERFORMANCE, is_audited=True):
                self._test01_speed(folder / audits.VERIFY_PERFORMANCE, plain, audited)
            self._test01_answers(folder)
            self._runs.accuracy_log(folder / ACCURACY)
        if self._is_open:
            found = findings.checks[first:]
            findings.checks[first:] = [c._replace(passed=c.passed or None) for c in found]

    def _test01_speed(self, file: Path, plain: SummaryLog | None, audited: SummaryLog) -> None:
        require = self._findings.require
        with self._findings.reading(file, _RUN_AGAIN):
            missing = ", ".join(audits.unapplied("TEST01", self._round, audited))
            require(audited.file, not missing, f"lacks TEST01's {missing}", _RUN_AGAIN)
            if plain:
                passed, detail = audits.compare_speed("TEST01", plain, audited)
                if require(file, passed, detail, "run again on a quiet machine"):
                    self._findings.add(file, True, detail)
            cause = "" if audited.is_valid else ", as its run is INVALID"
            problem = f"does not say TEST PASS{cause}"
            require(file, _passes(file), problem, _RUN_AGAIN, self._is_open)

    def _test01_answers(self, folder: Path) -> None:
        with self._findings.reading(file := folder / audits.VERIFY_ACCURACY, _RUN_AGAIN):
            if _passes(file):
                self._findings.add(file, True, "the logged answers are the accuracy run's")
                return
            plain, audited = (
                StatedScore.read(folder / ACCURACY / name) for name in audits.FALLBACK_FILES
            )
            baseline, found = plain.percent, audited.percent
            agree = audits.accuracies_agree(baseline, found) and plain.total == audited.total
            detail = f"some answers differ; the fallback has {found}% against {baseline}%"
            remedy = "they must agree within 1% on the same samples, as with --sampling disjoint"
            if self._findings.require(file, agree, detail, remedy):
                self._findings.add(file, True, detail)

    def _system(self, file: Path) -> None:
        result, require, remedy = self._result, self._findings.require, "give it with --system-json"
        with self._findings.reading(file, "write it again"):
            fields = system.read_fields(file)
            filled = {
                name for name, value in fields.items() if value or name in system.MAY_BE_EMPTY
            }
            lacking = ", ".join(name for name in system.FIELDS if name not in filled)
            require(file, not lacking, f"has no value for {lacking}", remedy)
            submitter = result.submitter.resolve().name if result.submitter else None
            for problem in system.field_problems(fields, submitter, result.division):
                require(file, False, problem, "correct it")
            if unknown := [name for name, value in fields.items() if value == system.UNKNOWN]:
                self._findings.add(file, None, f"{', '.join(unknown)}: not detected; {remedy}")

    def _descriptions(self, submitter: Path) -> None:
        require, folder = self._findings.require, self._result.beside(self._round.measurements)
        source = submitter / self._round.source
        require(source, any(source.glob("*")), "is missing", "put the implementation there")
        for file in (folder / "user.conf", folder / "README.md"):
            require(file, file.is_file() and file.stat().st_size, "is missing or empty", RESTORE)
        pattern = self._round.measurements_file.format(system=escape(self._result.system))
        file = next(folder.glob(pattern), folder / pattern)
        with self._findings.reading(file, "write it again"):
            fields = system.read_fields(file)
            lacking = ", ".join(name for name in MEASUREMENT_FIELDS if not fields.get(name))
            require(file, not lacking, f"has no value for {lacking}", "fill that in")


def _passes(file: Path) -> bool:
    with reading(file, "UTF-8 text"):
        return "TEST PASS" in file.read_text(encoding="utf-8-sig")
