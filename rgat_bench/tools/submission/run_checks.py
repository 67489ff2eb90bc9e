"""MLPerf's rules for one performance run and one accuracy run."""

import math
from dataclasses import dataclass
from pathlib import Path

from rgat_bench.errors import reading
from rgat_bench.harness import accuracy_log
from rgat_bench.harness.accuracy_log import ACCURACY_LOG, ACCURACY_TEXT, StatedScore
from rgat_bench.harness.logs import DETAIL_LOG, DetailLog
from rgat_bench.harness.official import ACCURACY_TARGET, SAMPLES, SECONDS
from rgat_bench.harness.result import RESULTS_FILE, own_result
from rgat_bench.harness.summary_log import SUMMARY_LOG, SummaryLog
from rgat_bench.tools.submission.findings import Findings
from rgat_bench.tools.submission.rounds import SEED_NAMES, Round, round_with

RESTORE = "copy it again from the run, or repeat the run"
_UNSHORTENED = "run the full dataset, with nothing that shortens the run, such as --quick"
_AUDIT_KEYS = ("accuracy_log_sampling_target", "performance_issue_same", "performance_issue_unique")


@dataclass(frozen=True)
class RunChecks:
    findings: Findings
    round: Round
    in_tree: bool
    is_open: bool
    is_rehearsal: bool

    def performance(self, folder: Path, is_audited: bool = False) -> SummaryLog | None:
        """The summary, if it can be read."""
        with self.findings.reading(folder / SUMMARY_LOG, RESTORE):
            summary = SummaryLog.read(folder)
            self._summary(summary, is_audited)
            if (detail := self._detail(folder, "performance")) and summary.scenario == "Offline":
                rate = detail.values.get("result_samples_per_second", math.nan)
                same = math.isclose(rate, summary.score or 0, rel_tol=1e-5)
                same &= summary.is_valid == (detail.values.get("result_validity") == "VALID")
                self.findings.require(summary.file, same, f"differs from {DETAIL_LOG}", RESTORE)
            return summary
        return None

    def accuracy(self, folder: Path) -> None:
        require, file, total = self.findings.require, folder / ACCURACY_TEXT, None
        with self.findings.reading(file, "write it with `rgat-bench accuracy`"):
            percent, good, total, _ = StatedScore.read(file)
            adds_up = good <= total and abs(percent - 100 * good / total) < 0.001
            require(
                file, adds_up, f"{percent}% is not {good:,} of {total:,}", "score the log again"
            )
            stated = f"accuracy {percent:.3f}%, {good:,} of {total:,}"
            below = f"{stated}, is below the closed division's {ACCURACY_TARGET:.4%}"
            remedy = "use the official checkpoint, or a wider --dtype"
            if require(file, good / total >= ACCURACY_TARGET, below, remedy, self.is_open):
                self.findings.add(file, True, f"{stated}; the target is {ACCURACY_TARGET:.4%}")
            few = f"covers {total:,} samples, not {SAMPLES:,}"
            require(file, total == SAMPLES, few, _UNSHORTENED, self.is_rehearsal)
        self.accuracy_log(folder, total)
        self._detail(folder, "accuracy")

    def accuracy_log(self, folder: Path, total: int | None = None) -> None:
        require, file, text = self.findings.require, folder / ACCURACY_LOG, folder / ACCURACY_TEXT
        with self.findings.reading(file, RESTORE):
            with reading(text, "UTF-8 text"):
                stated = text.read_text(encoding="utf-8-sig")
            with reading(file, "a file"):
                content = file.read_bytes()
            small = len(content) <= accuracy_log.LARGEST_SUBMITTED_LOG or not self.in_tree
            require(file, small, "is not truncated", "keep its first and last 4,096 bytes")
            if not require(text, "hash=" in stated, "has no hash", "add the whole log's sha256"):
                return
            if accuracy_log.is_truncated(content):
                self.findings.add(file, None, "is truncated, so its hash cannot be checked here")
                return
            other_ends = accuracy_log.hash_line(content.replace(b"\r\n", b"\n")) in stated
            problem = f"does not have the hash in {ACCURACY_TEXT}"
            problem += ", because its line ends were changed" if other_ends else ""
            if require(file, accuracy_log.hash_line(content) in stated, problem, RESTORE):
                self.findings.add(file, True, f"has the hash in {ACCURACY_TEXT}")
            held = len(set(accuracy_log.read_answers(file)[0].tolist()))
            require(file, total in (None, held), f"has {held:,} samples, not {total}", RESTORE)

    def own_record(self, folder: Path) -> None:
        """Our runs record what LoadGen cannot know: the dataset, the weights and the fan-outs."""
        with self.findings.reading(file := folder / RESULTS_FILE, RESTORE):
            if (result := own_result(folder)) and result.not_submittable:
                problem = f"not for the closed division ({'; '.join(result.not_submittable)})"
                remedy = "the open one allows other data, weights and fan-outs"
                self.findings.require(file, False, problem, remedy)

    def _summary(self, summary: SummaryLog, is_audited: bool) -> None:
        require, file, number = self.findings.require, summary.file, summary.number
        short, remedy = self.is_rehearsal, "run without --quick, at a higher or measured target_qps"
        if require(file, summary.is_valid, f"{summary.headline}, INVALID", remedy, short):
            self.findings.add(file, True, f"{summary.headline}, VALID")
        self._seeds(file, tuple(map(number, SEED_NAMES)))
        audited = not is_audited and any(map(number, _AUDIT_KEYS))
        require(file, not audited, "is a compliance run", "run again with no audit.config")
        scenario = f"the scenario is {summary.scenario}"
        if not require(file, summary.scenario == "Offline", scenario, "R-GAT needs Offline"):
            return
        seconds, wanted = number("Max latency (ns)") / 1e9, number("min_duration (ms)") / 1e3
        for what, value, least, waived in [
            ("lasted {:,.1f} s", seconds, SECONDS, short),
            ("was set to last {:,g} s", wanted, SECONDS, False),
            ("issued {:,} samples", number("samples_per_query"), SAMPLES, self.is_open),
            ("loaded {:,} samples", number("performance_sample_count"), SAMPLES, False),
        ]:
            problem = f"{what.format(value)}, not {least:,}"
            require(file, value >= least, problem, _UNSHORTENED, waived)
        equal = "sample_concatenate_permutation was set to true" in summary.text
        require(file, equal, "did not issue samples equally often", _UNSHORTENED, self.is_open)

    def _detail(self, folder: Path, mode: str) -> DetailLog | None:
        require, file = self.findings.require, folder / DETAIL_LOG
        if not require(file, file.exists(), "is missing", RESTORE, not self.in_tree):
            return None
        with self.findings.reading(file, RESTORE):
            detail = DetailLog.read(file)
            require(
                file, detail.mode == mode, f"is of the {detail.mode} run", f"use the {mode} one"
            )
            for error in dict.fromkeys(detail.errors):
                require(file, False, f"LoadGen reported: {error}", "mend that and run again")
            if mode == "accuracy" and self.in_tree:
                self._seeds(file, tuple(detail[f"effective_{name}"] for name in SEED_NAMES))
            return detail
        return None

    def _seeds(self, file: Path, seeds: tuple[float, ...]) -> None:
        found, wanted = round_with(seeds), self.round.name
        problem = f"has the seeds of {found.name if found else 'no round'}, not of {wanted}"
        remedy = f"run with {wanted}'s LoadGen" + (
            f", or give --round {found.name}" if found else ""
        )
        self.findings.require(file, found == self.round, problem, remedy)
