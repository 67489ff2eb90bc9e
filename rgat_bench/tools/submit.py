"""The `submit` job: from the inputs to a checked tree."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rgat_bench.errors import InputError
from rgat_bench.harness.conf import Conf
from rgat_bench.harness.official import SECONDS
from rgat_bench.harness.result import Check, RunResult
from rgat_bench.harness.settings import RunSettings
from rgat_bench.progress import log
from rgat_bench.runtime.tuned import with_tuned
from rgat_bench.settings import as_typed, flag
from rgat_bench.submission import system
from rgat_bench.submission.checker import check_result
from rgat_bench.submission.folders import MODEL, PERFORMANCE, find_results
from rgat_bench.submission.inputs import checked_inputs
from rgat_bench.submission.rounds import CURRENT
from rgat_bench.submission.steps import Steps, steps_in
from rgat_bench.submission.tree import write_tree
from rgat_bench.tools.compliance import run_test
from rgat_bench.tools.settings import SubmitSettings


class Submission(NamedTuple):
    tree: Path
    runs: Path
    """Holds the whole logs, outside the tree."""
    checks: list[Check]
    is_rehearsal: bool


def submit(**options: Any) -> Submission:
    settings = SubmitSettings.of(options)
    if is_closed := settings.division == "closed":
        settings = _for_closed(settings)
    run = with_tuned(settings)
    if run.scenario != "Offline":
        raise InputError("MLPerf accepts only --scenario Offline for R-GAT")
    if run.model_name != "rgat":
        raise InputError("MLPerf has no benchmark of GCN")
    if run.backend == "null":
        raise InputError("the null backend computes nothing, so it cannot be submitted")
    who = {"submitter": settings.submitter, "division": settings.division}
    overrides = system.read_overrides(settings.system_json, **who) if settings.system_json else {}
    inputs = checked_inputs(run, closed=is_closed)
    if is_closed:
        _require_ecc(run, inputs.system, overrides)
    is_rehearsal = settings.quick or run.is_demo
    if inputs.unmet and not is_rehearsal:
        log.warning("This tree will fail: every division needs %s.", ", and ".join(inputs.unmet))

    name = settings.system or system.default_name(inputs.system)
    tree = settings.output / settings.division / settings.submitter
    with steps_in(settings.output / "runs" / name, inputs) as steps:
        if is_rehearsal:
            steps = _rehearsing(steps)
        result = steps.performance()
        if not (result.valid or is_rehearsal):
            steps.redo_next_time(PERFORMANCE)
            return _stopped(tree, steps, result)
        if not (accuracy := steps.accuracy()).valid and is_closed:
            return _stopped(tree, steps, accuracy)
        _, answers = run_test("TEST01", steps, result)
        # A run that an earlier version made has fewer facts about the same machine.
        result = result.model_copy(update={"system": inputs.system | result.system})
        fields = system.describe(result) | {"system_name": name} | overrides | who
        write_tree(tree, steps, result, name, fields, _command(settings))
    place = Path(name, MODEL, "Offline")
    ours = next(found for found in find_results(tree) if found.place == place)
    checks = check_result(ours, CURRENT, tree, is_rehearsal)
    if not answers.passed:  # it saw every answer, and the tree has only each sample's first
        checks.append(answers._replace(passed=False if is_closed else None))
    return Submission(tree, steps.folder, checks, is_rehearsal)


def _for_closed(settings: SubmitSettings) -> SubmitSettings:
    """Chooses the settings that are closest to the reference, over defaults and tuned ones."""
    if "draws" in settings.model_fields_set and settings.draws != "fresh":
        raise InputError(
            "the closed division needs --draws fresh, since the reference draws at every call; "
            "--division open allows --draws fixed"
        )
    if "placement" in settings.model_fields_set and settings.placement != "training":
        raise InputError(
            "the closed division needs --placement training, since only the training set may "
            "order the rows; --division open allows --placement degree"
        )
    return settings.model_copy(update={"draws": "fresh", "placement": "training"})


def _require_ecc(run: RunSettings, facts: dict[str, str], overrides: dict[str, Any]) -> None:
    """A Ray cluster's nodes are known only after a run, and `check` then fails them."""
    fields = system.ecc_fields([] if run.ray_address else [facts], run.device) | overrides
    for name in (system.HOST_ECC, system.ACCELERATOR_ECC):
        if fields.get(name) == "no":
            raise InputError(f'the memory has no ECC ("{name}" is "no"); {system.ECC_REMEDY}')


def _rehearsing(steps: Steps) -> Steps:
    """MLPerf's checker wants 600 s configured, so a rehearsal is cut short by a low target."""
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


def _command(settings: SubmitSettings) -> str:
    words = ["rgat-bench", "submit"]
    for name, value in settings.model_dump(mode="json", exclude_unset=True).items():
        if value is True:
            words.append(flag(name))
        elif value is not None and value is not False:
            words += [flag(name), as_typed(value)]
    return shlex.join(words)
