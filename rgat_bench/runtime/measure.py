"""Carries out one run inside its own process: resolve, start, measure and record."""

import time
from contextlib import closing
from pathlib import Path

import torch

from rgat_bench import __version__
from rgat_bench.backends.registry import HTTP_BACKEND, NULL_BACKEND
from rgat_bench.backends.stopwatch import StageSeconds
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.resolve import Choices, resolve
from rgat_bench.graph.formats import FORMATS
from rgat_bench.harness.accuracy_log import ACCURACY_LOG, ACCURACY_TEXT, AccuracyLog
from rgat_bench.harness.procedure import run_test
from rgat_bench.harness.runner import Runner
from rgat_bench.harness.sut import RESPOND
from rgat_bench.host.devices import IPU
from rgat_bench.host.hardware import describe_system
from rgat_bench.host.memory import PeakMemory
from rgat_bench.runtime.confs import read_confs, rules_for
from rgat_bench.runtime.facts import graph_facts, model_facts, obstacles, run_args
from rgat_bench.runtime.output import clear_output
from rgat_bench.runtime.peaks import Peaks
from rgat_bench.runtime.result import RESULTS_FILE, PeakRates, RunResult
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.trace import trace_backend, write_trace
from rgat_bench.runtime.work import needed_work

_PEAK_SECONDS, _PEAK_BYTES = 0.05, 1 << 28  # small, since a finished run is at stake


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
    choices = resolve(settings.for_engine(may_fall_back), owns_process=True)
    rules, dataset = rules_for(settings, confs, choices.dataset), choices.dataset
    if rules.is_accuracy_run() and not choices.given.has_remote_model:
        choices.task().require_labels(dataset.query_nodes, "an accuracy run")

    # Start: load the graph and make the backend, here or in workers.
    with closing(Engine(choices)) as engine:
        choices = engine.choices  # it may have fallen back
        if rules.is_accuracy_run() and choices.given.has_remote_model:  # now its outputs are known
            choices.task().require_labels(dataset.query_nodes, "an accuracy run")
        clear_output(settings.output)

        # Measure: LoadGen issues samples, and the engine answers them.
        runner = Runner(engine)
        detail, other_load = run_test(runner, rules, folder)
        finished.touch()
        stages, own_memory = StageSeconds.of(engine.stopwatch.take(), RESPOND), memory.read()
        if settings.trace:
            overlaps = settings.load.scenario in ("Offline", "Server")
            write_trace(engine.call(trace_backend, runner.first_batches, overlaps), folder)
        report = engine.describe()

    # Record: score the answers, and write down what ran.
    score, invalid_reasons = None, detail.invalid_reasons()
    has_outputs = runner.post_process.no_responses.ndim == 2
    if detail.mode == "accuracy":
        answers = AccuracyLog.read(
            folder / ACCURACY_LOG, outputs=dataset.class_count if has_outputs else None
        )
        score = runner.post_process.score_log(answers, folder / ACCURACY_TEXT)
        if score.target and score.is_complete and not score.passed:
            invalid_reasons.append(f"The accuracy is below the target of {score.target:.4%}.")
    md5, is_on_ray = choices.checkpoint_md5(), bool(settings.scale.ray_address)
    result = RunResult(
        runtime=str(choices.backend_name),
        version=__version__,
        time=int(time.time()),
        args=run_args(settings, choices) | confs.args() | {"dtype": report.dtype},
        cmdline=command,
        demo=settings.is_demo,
        graph=graph_facts(dataset),
        model=model_facts(settings.model, choices.model),
        fallback_reason=choices.fallback_reason,
        plan=choices.model.plan,
        plan_reason=choices.model.whole_graph_reason,
        sample_count=len(runner.qsl),
        mode="find-peak" if settings.mode.find_peak_performance else detail.mode,
        valid=not invalid_reasons,
        invalid_reasons=invalid_reasons,
        not_submittable=list(obstacles(choices, md5, rules.test_settings())),
        performance=None if score else detail.performance(),
        accuracy_results=score,
        responses="float32" if has_outputs else "classes",
        work=None
        if score or choices.backend_name == HTTP_BACKEND
        else needed_work(choices.inputs, settings.sampling, runner.first_batches),
        peak_rates=None if score or is_trial else _peak_rates(choices, report.dtype),
        stage_seconds=stages.host,
        gpu_stage_seconds=stages.gpu,
        other_load=None if is_on_ray else other_load,  # Ray's workers would count as other load
        client_limit=None if score else runner.client_limit,
        peak_memory_bytes=own_memory + report.workers_memory_bytes,
        peak_gpu_memory_bytes=report.peak_gpu_memory_bytes,
        loadgen=detail.effective_settings,
        audit=rules.audit_conf.lines() or None,
        checkpoint_md5=md5,
        backend={"feature_dtype": dataset.feature_dtype} | report.facts,
        optimisations=report.optimisations,
        system=describe_system(None if is_on_ray else choices.request.device),
        nodes=list(report.nodes),
    )
    text = result.model_dump_json(indent=2, exclude=None if score else {"accuracy_results"})
    (folder / RESULTS_FILE).write_text(f"{text}\n", encoding="utf-8")
    return result


def _peak_rates(choices: Choices, dtype: str) -> PeakRates | None:
    """Is None where one process on this machine's CPU or GPU did not do the work."""
    is_here = choices.request.device != IPU and not choices.given.scale.has_workers
    if not is_here or choices.backend_name in (NULL_BACKEND, HTTP_BACKEND) or dtype not in FORMATS:
        return None
    peaks = Peaks(choices.request.device, choices.request.threads, _PEAK_SECONDS, _PEAK_BYTES)
    try:
        return PeakRates(
            operations_per_second=peaks.operations_per_second(dtype),
            bytes_per_second=peaks.bytes_per_second(),
        )
    except torch.cuda.OutOfMemoryError:  # the backend has filled the card
        return None
