"""Measures the ceilings and the load curves of `bench`, each in a process of its own."""

import os
from contextlib import closing
from typing import Any

import torch

from rgat_bench.analysis.bench_result import Ceilings, LoadCurve
from rgat_bench.backends.registry import HTTP_BACKEND
from rgat_bench.engine.choice import config_for
from rgat_bench.engine.inputs import Inputs, open_inputs
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.graph.scoring import Scoring
from rgat_bench.harness.load_sweep import LoadSweep
from rgat_bench.harness.sut import SAMPLES_KEPT
from rgat_bench.host.devices import choose_device, hide_other_gpus
from rgat_bench.host.hardware import describe_system
from rgat_bench.runtime.confs import read_confs, rules_for
from rgat_bench.runtime.facts import graph_facts, model_facts
from rgat_bench.runtime.peaks import Peaks
from rgat_bench.runtime.result import GENERATED_CAUTION, Work
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.systems import (
    ENDPOINT_MODEL,
    dataset_for_endpoint,
    open_system,
    require_replayable,
)
from rgat_bench.runtime.work import needed_work


def measure_ceilings(
    settings: EngineSettings, dtypes: list[str], batches: list[int]
) -> tuple[Ceilings, dict[str, Any]]:
    """Also returns the facts about the machine, graph and model that `bench` records."""
    settings.require_inputs()
    hide_other_gpus(settings.machine.device)
    device = choose_device(settings.machine.device)
    config = config_for(settings, device, None)
    dataset = None
    model = ENDPOINT_MODEL
    outputs = 0
    work = {}
    if settings.backend.replayed:
        require_replayable(settings)
    elif settings.backend.backend == HTTP_BACKEND:
        dataset = dataset_for_endpoint(settings)
        outputs = dataset.task.class_count
    else:
        inputs = open_inputs(settings)
        dataset = inputs.dataset
        outputs = Scoring.of(dataset, inputs.outputs).outputs
        model = model_facts(settings.model, inputs.model)
        work = {size: _work_in_batches_of(size, inputs, settings) for size in batches}
    torch.set_num_threads(config.threads)
    peaks = Peaks(config.device, config.threads)
    ceilings = Ceilings(
        operations_per_second={dtype: peaks.operations_per_second(dtype) for dtype in dtypes},
        bytes_per_second=peaks.bytes_per_second(),
        work=work,
    )
    system = describe_system(config.device)
    return ceilings, {
        "system": system,
        "cautions": [GENERATED_CAUTION] if dataset and dataset.generated else [],
        "graph": graph_facts(dataset, outputs) if dataset else None,
        "model": model,
    }


def _work_in_batches_of(size: int, inputs: Inputs, settings: EngineSettings) -> Work:
    batches = inputs.dataset.task.in_batches(-(-SAMPLES_KEPT // size), size)
    return needed_work(inputs, settings.sampling, list(inputs.dataset.task.samples[batches]))


def measure_curve(
    options: dict[str, object], bound: float, rates: list[float] | None, seconds: float
) -> LoadCurve:
    files = {"user_conf": os.devnull, "audit_conf": os.devnull}
    settings = RunSettings.of(options | files | {"scenario": "Server"})
    system = open_system(settings.for_engine())
    runner = system.start()
    with closing(system):
        rules = rules_for(settings, read_confs(settings), system.sample_count)
        sweep = LoadSweep(runner, rules, bound, seconds)
        points = sweep.points(rates)
        report = system.describe()
    return LoadCurve(
        backend=system.name,
        dtype=report.dtype,
        feature_dtype=settings.data.feature_dtype,
        threads=settings.machine.threads,
        batch=runner.system.max_batchsize,
        bound=bound,
        capacity=sweep.capacity,
        points=points,
        client_limit=sweep.client_limit,
    )
