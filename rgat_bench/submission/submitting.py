"""Turns a run's settings into a checked submission tree."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rgat_bench.analysis.trials import verified
from rgat_bench.analysis.verify_result import VERIFY_FILE
from rgat_bench.backends.registry import BUILT_IN, HTTP_BACKEND, NULL_BACKEND
from rgat_bench.errors import InputError
from rgat_bench.harness.conf import Conf
from rgat_bench.harness.official import SECONDS
from rgat_bench.models.registry import MODELS, OFFICIAL_MODEL
from rgat_bench.options.pickling import objects_among
from rgat_bench.options.settings import flag
from rgat_bench.records.progress import log
from rgat_bench.records.results import Check
from rgat_bench.runtime.folders import MODEL, PERFORMANCE, find_results
from rgat_bench.runtime.output import publish_texts
from rgat_bench.runtime.result import RunResult
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.tuned import with_tuned
from rgat_bench.submission import system
from rgat_bench.submission.checker import check_result
from rgat_bench.submission.compliance import run_test
from rgat_bench.submission.inputs import checked_inputs
from rgat_bench.submission.rounds import CURRENT
from rgat_bench.submission.steps import Steps, steps_in
from rgat_bench.submission.tree import write_tree


class Entrant(NamedTuple):
    """Says who submits the result, in which division, and for which system."""

    submitter: str
    division: str
    system: str | None
    system_json: Path | None


class Submission(NamedTuple):
    tree: Path
    runs: Path
    """This folder holds the untruncated logs, outside the tree."""
    checks: list[Check]
    is_rehearsal: bool


def make_submission(
    given: RunSettings, entrant: Entrant, output: Path, command: str, tolerance: float | None
) -> Submission:
    run = with_tuned(given)
    is_closed = entrant.division == "closed"
    if run.load.scenario != "Offline":
        raise InputError("MLPerf accepts only --scenario Offline for R-GAT")
    if objects := objects_among(run.given()):
        raise InputError(
            f"a submission must be repeatable from its command, so {flag(objects[0])} cannot be "
            "an object"
        )
    if run.model.module:
        raise InputError("MLPerf has no benchmark of your own model")
    if run.model.model_name != OFFICIAL_MODEL:
        raise InputError(f"MLPerf has no benchmark of {MODELS[run.model.model_name].title}")
    if run.backend.backend == NULL_BACKEND:
        raise InputError("the null backend computes nothing, so it cannot be submitted")
    if run.backend.backend == HTTP_BACKEND:
        raise InputError("nothing is known here of an endpoint's system, so it cannot be submitted")
    who = {"submitter": entrant.submitter, "division": entrant.division}
    overrides = system.read_overrides(entrant.system_json, **who) if entrant.system_json else {}
    inputs = checked_inputs(run, closed=is_closed)
    if is_closed:
        _require_ecc(run, inputs.system, overrides)
    is_rehearsal = run.load.quick or run.is_demo
    if inputs.unmet and not is_rehearsal:
        log.warning("This tree will fail: every division needs %s.", ", and ".join(inputs.unmet))

    name = entrant.system or system.default_name(inputs.system)
    tree = output / entrant.division / entrant.submitter
    with steps_in(output / "runs" / name, inputs) as steps:
        if not (answers_check := _verify(run, steps.folder, tolerance)).passed:
            return Submission(tree, steps.folder, [answers_check], False)
        if is_rehearsal:
            steps = _rehearsing(steps)
        result = steps.performance()
        if not (result.valid or is_rehearsal):
            steps.redo_next_time(PERFORMANCE)
            return _stopped(tree, steps, result)
        if not (accuracy := steps.accuracy()).valid and is_closed:
            return _stopped(tree, steps, accuracy)
        _, answers = run_test("TEST01", steps, result)
        fields = system.describe(result) | {"system_name": name} | overrides | who
        write_tree(tree, steps, result, name, fields, command)
    place = Path(name, MODEL, "Offline")
    ours = next(found for found in find_results(tree) if found.place == place)
    checks = [answers_check, *check_result(ours, CURRENT, tree, is_rehearsal)]
    if not answers.passed:  # it scored every answer; the tree scores each sample's first
        checks.append(answers._replace(passed=False if is_closed else None))
    if (backend := run.backend.backend) and backend not in BUILT_IN:
        detail = f"the tree lacks the code of {backend}, unless you have copied it here"
        checks.append(Check(str(CURRENT.source), None, detail))
    return Submission(tree, steps.folder, checks, is_rehearsal)


def _verify(run: RunSettings, folder: Path, tolerance: float | None) -> Check:
    """MLPerf's own tests would pass a backend that is wrong in the same way every time."""
    log.info("Verifying the backend's answers.")
    result = verified(run, tolerance)
    publish_texts({VERIFY_FILE: result.model_dump_json(indent=2)}, folder)
    check = result.as_check()
    remedy = " No run was made; if the backend approximates on purpose, raise --tolerance"
    return check if check.passed else check._replace(detail=check.detail + remedy)


def _require_ecc(run: RunSettings, facts: dict[str, str], overrides: dict[str, Any]) -> None:
    """Refuses memory without ECC. A Ray cluster's nodes are checked only after the run."""
    fields = (
        system.ecc_fields([] if run.scale.ray_address else [facts], run.machine.device) | overrides
    )
    for name in (system.HOST_ECC, system.ACCELERATOR_ECC):
        if fields.get(name) == "no":
            raise InputError(f'the memory has no ECC ("{name}" is "no"); {system.ECC_REMEDY}')


def _rehearsing(steps: Steps) -> Steps:
    """Shortens the runs with a low target, since MLPerf's checker requires a 600 s setting."""
    samples = steps.run("target", Path("target")).loadgen["samples_per_query"]
    short = {
        "min_duration": 1000 * SECONDS,
        "target_qps": samples / SECONDS / 1.1,
        "min_query_count": 1,
        "sample_concatenate_permutation": 0,
    }
    conf = Conf({("rgat", "Offline", key): value for key, value in short.items()})
    options = steps.inputs.options | {"quick": False, "time": None, "count": None, "qps": None}
    return replace(steps, inputs=steps.inputs._replace(options=options, user_conf=conf))


def _stopped(tree: Path, steps: Steps, failed: RunResult) -> Submission:
    detail = f"{' '.join(failed.invalid_reasons)} No tree was written."
    return Submission(tree, steps.folder, [Check(failed.args["output"], False, detail)], False)
