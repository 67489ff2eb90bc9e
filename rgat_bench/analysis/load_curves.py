"""Measures one configuration's latency against load. This runs in a process of its own."""

import os
from contextlib import closing

from rgat_bench.analysis.bench_result import LoadCurve
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.harness.load_sweep import LoadSweep
from rgat_bench.runtime.confs import read_confs, rules_for
from rgat_bench.runtime.resolve import resolve
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.starting import runner_for, start_backend


def measure_curve(
    options: dict[str, object], bound: float, rates: list[float] | None, seconds: float
) -> LoadCurve:
    files = {"user_conf": os.devnull, "audit_conf": os.devnull}
    run, stopwatch = resolve(RunSettings.of(options | files | {"scenario": "Server"})), Stopwatch()
    rules = rules_for(run, read_confs(run.given))
    with closing(start_backend(run, stopwatch)) as backend:
        backend.check_formats()
        sweep = LoadSweep(runner_for(run, backend, stopwatch), rules, bound, seconds)
        points, report = sweep.points(rates), backend.report()
    return LoadCurve(
        backend=str(run.backend_name),
        dtype=report.dtype,
        feature_dtype=run.data.feature_dtype,
        threads=run.given.machine.threads,
        batch=run.request.max_batchsize,
        bound=bound,
        capacity=sweep.capacity,
        points=points,
    )
