"""Carries out one run inside its own process: resolve, start, measure and record."""

import time
from contextlib import closing
from pathlib import Path
from typing import Literal

from rgat_bench import __version__
from rgat_bench.backends.stopwatch import StageSeconds
from rgat_bench.harness.accuracy_log import ACCURACY_LOG, ACCURACY_TEXT, AccuracyLog
from rgat_bench.harness.postprocess import PostProcessIGBH
from rgat_bench.harness.procedure import run_test
from rgat_bench.harness.sut import RESPOND
from rgat_bench.host.hardware import describe_system
from rgat_bench.host.memory import PeakMemory
from rgat_bench.runtime.confs import read_confs, rules_for
from rgat_bench.runtime.facts import graph_facts, obstacles, run_args
from rgat_bench.runtime.output import clear_output
from rgat_bench.runtime.result import RESULTS_FILE, RunResult
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.systems import open_system


def measure(
    settings: RunSettings,
    folder: Path,
    finished: Path,
    command: str,
    is_trial: bool,
    may_fall_back: bool,
) -> RunResult:
    """Writes the logs and `results.json` into `folder`. Creates `finished` once the test ends."""
    memory = PeakMemory()

    # Resolve: make every choice, and refuse what cannot work, before the graph is loaded.
    confs = read_confs(settings)
    system = open_system(settings.for_engine(may_fall_back))
    rules = rules_for(settings, confs, system.sample_count)

    # Start: load the graph and make the backend, here or in workers, or else reach the endpoint.
    runner = system.start(needs_labels=rules.is_accuracy_run())
    with closing(system):
        clear_output(settings.output)

        # Measure: LoadGen issues samples, and the system answers them.
        detail, other_load = run_test(runner, rules, folder)
        finished.touch()
        stages = StageSeconds.of(runner.system.stopwatch.take(), RESPOND)
        own_memory = memory.read()
        if settings.trace:
            overlaps = settings.load.scenario in ("Offline", "Server")
            system.write_trace(runner, overlaps, folder)
        report = system.describe()

    # Record: score the answers, and write down what ran.
    score = None
    invalid_reasons = detail.invalid_reasons()
    dataset = system.dataset
    graph = None
    responses: Literal["classes", "float32", "int32"] = "classes"
    if isinstance(scorer := runner.post_process, PostProcessIGBH):
        scoring = scorer.scoring
        graph = graph_facts(scoring.dataset, scoring.outputs)
        if has_outputs := scorer.no_responses.ndim == 2:
            responses = scoring.row_type
        if detail.mode == "accuracy":
            form = (scoring.row_type, scoring.outputs) if has_outputs else ()
            answers = AccuracyLog.read(folder / ACCURACY_LOG, *form)
            score = scorer.score_log(answers, folder / ACCURACY_TEXT)
    if score and score.target and score.is_complete and not score.passed:
        invalid_reasons.append(f"The accuracy is below the target of {score.target:.4%}.")
    facts = system.facts(runner, is_timed=not score, measures_peaks=not (score or is_trial))
    reasons = facts.obstacles
    if dataset:
        reasons = list(obstacles(dataset, reasons, rules.test_settings()))
    is_on_ray = bool(settings.scale.ray_address)
    result = RunResult(
        **facts.fields,
        runtime=system.name,
        version=__version__,
        time=int(time.time()),
        args=run_args(settings, facts.options) | confs.args() | {"dtype": report.dtype},
        cmdline=command,
        demo=settings.is_demo,
        graph=graph,
        sample_count=len(runner.qsl),
        mode="find-peak" if settings.mode.find_peak_performance else detail.mode,
        valid=not invalid_reasons,
        invalid_reasons=invalid_reasons,
        not_submittable=reasons,
        performance=None if score else detail.performance(),
        accuracy_results=score,
        responses=responses,
        stage_seconds=stages.host,
        gpu_stage_seconds=stages.gpu,
        other_load=None if is_on_ray else other_load,  # Ray's workers would count as other load
        peak_memory_bytes=own_memory + report.workers_memory_bytes,
        peak_gpu_memory_bytes=report.peak_gpu_memory_bytes,
        loadgen=detail.effective_settings,
        audit=rules.audit_conf.lines() or None,
        backend=({"feature_dtype": dataset.feature_dtype} if dataset else {}) | report.facts,
        optimisations=report.optimisations,
        system=describe_system(None if is_on_ray else facts.device),
        nodes=list(report.nodes),
    )
    text = result.model_dump_json(indent=2, exclude=None if score else {"accuracy_results"})
    (folder / RESULTS_FILE).write_text(f"{text}\n", encoding="utf-8")
    return result
