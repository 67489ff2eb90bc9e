"""Makes audited runs, and compares them with a plain performance run and an accuracy run."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rgat_bench.datasets.opening import open_with_task
from rgat_bench.datasets.registry import OF_THE_TASK, LabelSettings, TaskSettings
from rgat_bench.errors import RunError, writing
from rgat_bench.graph.scoring import Scoring
from rgat_bench.harness.accuracy_log import ACCURACY_LOG, ACCURACY_TEXT, hash_line, read_answers
from rgat_bench.harness.metrics import scores_of
from rgat_bench.harness.postprocess import PostProcessIGBH
from rgat_bench.harness.summary_log import SummaryLog
from rgat_bench.records.results import Check
from rgat_bench.runtime.folders import ACCURACY, PERFORMANCE
from rgat_bench.runtime.result import RunResult
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.tuned import with_tuned
from rgat_bench.submission import audits
from rgat_bench.submission.inputs import checked_inputs
from rgat_bench.submission.rounds import CURRENT
from rgat_bench.submission.steps import Steps, steps_in

REQUIRED_TESTS, OPTIONAL_TESTS = ("TEST01",), ("TEST04",)
_TEST04_REMEDY = "TEST04 is not required of R-GAT, and only --sampling disjoint can expect to pass"
_FIXED_REMEDY = "with --sampling disjoint an answer does not depend on its batch"
_FRESH_REMEDY = "fresh draws can differ that much by chance, and only another --seed changes them"


def run_tests(run: RunSettings, wanted: Sequence[str] | None, folder: Path) -> list[Check]:
    """Unless the user names the tests, one that R-GAT does not need gives only a note."""
    deciding, noted = (wanted, ()) if wanted else (REQUIRED_TESTS, OPTIONAL_TESTS)
    with steps_in(folder, checked_inputs(with_tuned(run))) as steps:
        plain = steps.performance()
        if not plain.valid:
            steps.redo_next_time(PERFORMANCE)
            reasons = " ".join(plain.invalid_reasons)
            return [Check("performance", False, f"INVALID, so no test can pass: {reasons}")]
        checks = [
            check for test in dict.fromkeys(deciding) for check in run_test(test, steps, plain)
        ]
        notes = (check for test in noted for check in run_test(test, steps, plain))
        return checks + [note._replace(passed=note.passed or None) for note in notes]


def run_test(test: str, steps: Steps, plain: RunResult) -> list[Check]:
    """Makes the audited run, and writes the files that MLPerf's checker reads."""
    if test == "TEST01":
        steps.accuracy()
    folder = steps.folder / test
    audit = audits.audit_conf(test, CURRENT)
    steps.run(test, test / PERFORMANCE, None, audit, **_targets_of(plain))
    summaries = [SummaryLog.read(place / PERFORMANCE) for place in (steps.folder, folder)]
    if missing := audits.unapplied(test, CURRENT, summaries[1]):
        steps.redo_next_time(test / PERFORMANCE)
        raise RunError(f"LoadGen did not apply {test}'s {', '.join(missing)}: see {folder}")
    with writing(folder):
        checks = [_verify_performance(test, folder, *summaries)]
        if test == "TEST01":
            checks.append(_verify_accuracy(folder, steps, plain))
    if plain.valid and not all(check.passed for check in checks):
        steps.redo_next_time(test / PERFORMANCE)
        if test == "TEST01" and not checks[0].passed:  # either run may have been disturbed
            steps.redo_next_time(PERFORMANCE)
    return checks


def _targets_of(plain: RunResult) -> dict[str, float]:
    """Returns the plain run's targets, so that the audited run gets the same load."""
    scenario = plain.args["scenario"]
    used = plain.loadgen
    if scenario == "Offline":
        return {"qps": used["target_qps"]}
    if scenario == "Server":
        return {"qps": used["target_qps"], "max_latency": used["target_latency_ns"] / 1e9}
    return {"max_latency": 1 / used["target_qps"]}


def _verify_performance(test: str, folder: Path, plain: SummaryLog, audited: SummaryLog) -> Check:
    passed, detail = audits.compare_speed(test, plain, audited)
    if not passed:
        detail += f"; {_TEST04_REMEDY if test == 'TEST04' else 'run again on a quiet machine'}"
    elif not (plain.is_valid and audited.is_valid):
        passed = False
        detail = f"{detail}, but a run is INVALID"
    scores = f"Reference score = {plain.score}", f"Test score = {audited.score}"
    _write_verdict(folder / audits.VERIFY_PERFORMANCE, ["Verifying performance.", *scores], passed)
    return Check(f"{test} performance", passed, detail)


def _verify_accuracy(folder: Path, steps: Steps, plain: RunResult) -> Check:
    logged = folder / PERFORMANCE / ACCURACY_LOG
    shutil.rmtree(kept := folder / ACCURACY, ignore_errors=True)  # only copies are there
    kept.mkdir()
    shutil.copy(logged, kept)
    (kept / ACCURACY_TEXT).write_text(f"{hash_line(logged)}\n")

    outputs = plain.logged_outputs
    all_indices, all_answers = read_answers(
        steps.folder / ACCURACY / ACCURACY_LOG, plain.logged_type, outputs
    )
    indices, found = read_answers(logged, plain.logged_type, outputs)
    distinct, first, places = np.unique(all_indices, return_index=True, return_inverse=True)
    expected = all_answers[first]  # by index, since every sample was answered
    differing = _count_differing(found, expected[indices])
    counts = {
        "acc_log_entries": len(all_indices),
        "acc_log_duplicate_keys": len(all_indices) - len(distinct),
        "acc_log_data_mismatch": _count_differing(all_answers, expected[places]),
        "perf_log_entries": len(indices),
        "perf_log_qsl_idx_match": len(indices),
        "perf_log_data_mismatch": differing,
        "missing_qsl_idxs": 0,
    }
    lines = ["Verifying accuracy.", *(f"num_{name} = {count}" for name, count in counts.items())]
    _write_verdict(folder / audits.VERIFY_ACCURACY, lines, not differing)
    if not differing:
        return Check("TEST01 accuracy", True, f"all {len(indices):,} logged answers are the same")

    given = steps.inputs.options  # the dataset may have moved since a reused run was made
    names = {*LabelSettings.options(), *OF_THE_TASK}
    options = {name: given.get(name) or plain.args.get(name) for name in names}
    task = TaskSettings.of({name: value for name, value in options.items() if value is not None})
    labels = task.data
    dataset = open_with_task(labels, task, plain.graph.classes if plain.graph else None)
    answers = [expected[indices], found]
    if outputs:
        dataset = dataset.for_outputs(outputs)
    scoring = Scoring.of(dataset, outputs, labels.metric)
    figures = list(_write_fallback(kept, scoring, indices, answers))
    if audits.accuracies_agree(*figures):
        # MLPerf scores each sample's first answer, which would hide a system that cheats later.
        figures = [
            _figure(scoring, scores_of(scoring, dataset.task.query_nodes[indices], each))
            for each in answers
        ]
    passed = audits.accuracies_agree(*figures)
    baseline, audited = figures
    name, unit = ("", "%") if scoring.metric == "accuracy" else (f"{scoring.metric} ", "")
    detail = (
        f"{differing:,} of {len(indices):,} logged answers differ, so the fallback applies: "
        f"{name}{audited}{unit} on those samples against {baseline}{unit} (within 1% passes)"
    )
    remedy = _FRESH_REMEDY if plain.args.get("draws") == "fresh" else _FIXED_REMEDY
    return Check("TEST01 accuracy", passed, detail + ("" if passed else f"; {remedy}"))


def _count_differing(answers: np.ndarray, others: np.ndarray) -> int:
    return int((answers != others).reshape(len(answers), -1).any(1).sum())


def _write_fallback(
    folder: Path, scoring: Scoring, indices: np.ndarray, answers: Sequence[np.ndarray]
) -> Iterator[float]:
    """Writes both scores, and yields the figure of each."""
    for name, own in zip(audits.FALLBACK_FILES, answers, strict=True):
        score = PostProcessIGBH(scoring).score(indices, own)
        (folder / name).write_text(f"{score.line}\n")
        yield _figure(scoring, score.model_dump())


def _figure(scoring: Scoring, scores: dict[str, float | None]) -> float:
    """Returns the task's first score. An accuracy is a percentage, as the checker will read it."""
    value = scores.get(scoring.metric.replace("-", "_")) or 0
    return round(100 * value, 3) if scoring.metric == "accuracy" else float(f"{value:.6g}")


def _write_verdict(file: Path, lines: list[str], passed: bool) -> None:
    file.write_text("\n".join([*lines, "TEST PASS" if passed else "TEST FAIL", ""]))
