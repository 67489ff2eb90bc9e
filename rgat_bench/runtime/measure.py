"""A run, from inside its own process."""

import math
import time
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

from rgat_bench import __version__
from rgat_bench.backends.base import Backend, Stopwatch, Workload
from rgat_bench.harness.accuracy_log import ACCURACY_LOG, ACCURACY_TEXT, AccuracyLog
from rgat_bench.harness.logs import DetailLog
from rgat_bench.harness.official import is_official, obstacles
from rgat_bench.harness.other_load import OtherLoad
from rgat_bench.harness.plan import check_memory, planned_samples, planned_seconds
from rgat_bench.harness.postprocess import PostProcessIGBH
from rgat_bench.harness.qsl import QSL
from rgat_bench.harness.result import RESULTS_FILE, RunResult
from rgat_bench.harness.rules import Rules
from rgat_bench.harness.runner import Runner
from rgat_bench.harness.settings import RunSettings
from rgat_bench.harness.targets import REPEAT_MARGINS, aim, aim_again
from rgat_bench.progress import log
from rgat_bench.runtime.causes import not_finite_feature
from rgat_bench.runtime.hardware import describe_system
from rgat_bench.runtime.memory import PeakMemory, peak_gpu_memory
from rgat_bench.runtime.output import clear_output
from rgat_bench.runtime.preflight import preflight
from rgat_bench.runtime.resolve import Setup, backend_name
from rgat_bench.runtime.work import needed_work
from rgat_bench.runtime.workers.cluster import ray_pool
from rgat_bench.runtime.workers.local import local_pool
from rgat_bench.runtime.workers.pool import WorkerPool
from rgat_bench.runtime.workers.worker import Report

_LONGEST_SECONDS = 10**13  # that a timedelta holds


def measure(given: RunSettings, folder: Path, finished: Path, command: str) -> RunResult:
    """Writes the logs and `results.json` into `folder`, and `finished` once the logs are whole."""
    memory = PeakMemory()
    setup, rules = preflight(given)
    settings, dataset = setup.settings, setup.dataset

    stopwatch = Stopwatch()
    backend, workload = _start_backend(setup, given.threads, stopwatch)
    with closing(backend):
        clear_output(settings.output)
        qsl, post_process = QSL(dataset.query_nodes), PostProcessIGBH(dataset)
        if workload:
            post_process = PostProcessIGBH(dataset, partial(not_finite_feature, workload))
        workers = backend if isinstance(backend, WorkerPool) else None
        sizes = settings.max_batchsize or 1, len(workers.workers) if workers else 1
        runner = Runner(backend, qsl, post_process, stopwatch, *sizes)
        detail, other_load = _run_test(runner, rules, folder)
        finished.touch()
        report = (
            workers.finish()
            if workers
            else Report(backend.describe(), 0, peak_gpu_memory(settings.device))
        )
        peak_memory = memory.read() + report.peak_memory_bytes  # before counting adds to it
        work, batches = None, (runner.first_batches, is_official(dataset))
        if detail.mode != "accuracy":
            work = (
                workers.needed_work(*batches)
                if workers
                else workload and needed_work(workload, *batches)
            )

    score, invalid_reasons = None, detail.invalid_reasons()
    if detail.mode == "accuracy":
        score = post_process.score_log(
            AccuracyLog.read(folder / ACCURACY_LOG), folder / ACCURACY_TEXT
        )
        if score.target and score.is_complete and not score.passed:
            invalid_reasons.append(f"The accuracy is below the target of {score.target:.4%}.")
    md5 = setup.checkpoint_md5()
    result = RunResult(
        runtime=backend_name(settings),
        version=__version__,
        time=int(time.time()),
        args=settings.model_dump(mode="json"),
        cmdline=command,
        demo=given.is_demo,
        sample_count=len(qsl),
        mode=detail.mode,
        valid=not invalid_reasons,
        invalid_reasons=invalid_reasons,
        not_submittable=list(obstacles(settings, dataset, md5, rules.test_settings())),
        performance=None if score else detail.performance(),
        accuracy_results=score,
        work=work,
        stage_seconds=stopwatch.take(),
        other_load=None if settings.ray_address else other_load,  # Ray's workers would count
        peak_memory_bytes=peak_memory,
        peak_gpu_memory_bytes=report.peak_gpu_memory_bytes,
        loadgen=detail.effective_settings,
        audit=rules.audit_conf.lines() or None,
        checkpoint_md5=md5,
        backend={"feature_dtype": dataset.feature_dtype}
        | {str(name): str(fact) for name, fact in report.description.items()},
        system=describe_system(None if settings.ray_address else settings.device),
        nodes=workers.nodes if workers else [],
    )
    text = result.model_dump_json(indent=2, exclude=None if score else {"accuracy_results"})
    (folder / RESULTS_FILE).write_text(f"{text}\n", encoding="utf-8")
    return result


def _start_backend(
    setup: Setup, threads: int | None, stopwatch: Stopwatch
) -> tuple[Backend, Workload | None]:
    """Workers load their own workloads."""
    settings = setup.settings
    if settings.has_workers:
        log.info("Starting the workers.")
        return (ray_pool if settings.ray_address else local_pool)(setup, threads, stopwatch), None
    workload = replace(setup.workload(), stopwatch=stopwatch)
    log.info("Preparing the %s backend; its first use may compile kernels.", settings.backend)
    return setup.backend(workload), workload


def _run_test(runner: Runner, rules: Rules, folder: Path) -> tuple[DetailLog, float | None]:
    """Also returns the share of the cores that other work took."""
    run, test = rules.run, rules.test_settings()
    warm_up = runner.warm_up(test)
    target_is_ours, rough_rate = aim(test, rules, runner, warm_up), warm_up.samples_per_second
    check_memory(test, rules.sample_count)
    if run.scenario == "Server":
        runner.warm_up_for_bursts(test)
    if not run.find_peak_performance:
        rate = test.offline_expected_qps if target_is_ours and run.scenario == "Offline" else None
        samples = planned_samples(test, rules.sample_count)
        seconds = max(samples / (rate or rough_rate), planned_seconds(test, rules.sample_count))
        log.info(
            "Expect the run to take about %s.",
            timedelta(seconds=math.ceil(min(seconds, _LONGEST_SECONDS))),
        )
    audit = rules.audit_conf if rules.audit_conf.values else None
    attempt = partial(runner.run, test, run.scenario, folder, audit, trace=run.debug)
    load, detail = OtherLoad(), attempt()
    for margin in REPEAT_MARGINS:
        if run.count or not (target_is_ours and detail.ended_early):
            break
        log.info("The run was faster than measured and ended early; running it again.")
        aim_again(test, detail, margin)
        check_memory(test, rules.sample_count)
        load, detail = OtherLoad(), attempt()
    return detail, load.share()
