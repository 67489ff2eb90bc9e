"""Measures the ceilings and the load curves of `bench`, each in a process of its own."""

import os
from contextlib import closing
from typing import Any

import numpy as np
import torch

from rgat_bench.analysis.bench_result import Ceilings, LoadCurve
from rgat_bench.engine.choice import request_for
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.inputs import open_inputs
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.harness.load_sweep import LoadSweep
from rgat_bench.harness.runner import Runner
from rgat_bench.harness.sut import SAMPLES_KEPT
from rgat_bench.host.devices import choose_device, hide_other_gpus
from rgat_bench.host.hardware import describe_system
from rgat_bench.runtime.confs import read_confs, rules_for
from rgat_bench.runtime.facts import graph_facts, model_facts
from rgat_bench.runtime.peaks import Peaks
from rgat_bench.runtime.result import GENERATED_CAUTION
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.work import needed_work


def measure_ceilings(
    settings: EngineSettings, dtypes: list[str], batches: list[int]
) -> tuple[Ceilings, dict[str, Any]]:
    """Also returns the facts about the machine, graph and model that `bench` records."""
    settings.require_inputs()
    hide_other_gpus(settings.machine.device)
    device = choose_device(settings.machine.device)
    request, inputs = request_for(settings, device, None), open_inputs(settings)
    torch.set_num_threads(request.threads)
    peaks, nodes = Peaks(request.device, request.threads), inputs.dataset.query_nodes
    seeds = {size: np.resize(nodes, (-(-SAMPLES_KEPT // size), size)) for size in batches}
    ceilings = Ceilings(
        operations_per_second={dtype: peaks.operations_per_second(dtype) for dtype in dtypes},
        bytes_per_second=peaks.bytes_per_second(),
        work={size: needed_work(inputs, settings.sampling, list(seeds[size])) for size in batches},
    )
    system = describe_system(request.device)
    return ceilings, {
        "system": system,
        "cautions": [GENERATED_CAUTION] if inputs.dataset.generated else [],
        "graph": graph_facts(inputs.dataset),
        "model": model_facts(settings.model, inputs.model),
    }


def measure_curve(
    options: dict[str, object], bound: float, rates: list[float] | None, seconds: float
) -> LoadCurve:
    files = {"user_conf": os.devnull, "audit_conf": os.devnull}
    settings = RunSettings.of(options | files | {"scenario": "Server"})
    with closing(Engine.open(settings.for_engine(), owns_process=True)) as engine:
        rules = rules_for(settings, read_confs(settings), engine.choices.dataset)
        sweep = LoadSweep(Runner(engine), rules, bound, seconds)
        points, report = sweep.points(rates), engine.describe()
    return LoadCurve(
        backend=str(engine.choices.backend_name),
        dtype=report.dtype,
        feature_dtype=settings.data.feature_dtype,
        threads=settings.machine.threads,
        batch=engine.max_batchsize,
        bound=bound,
        capacity=sweep.capacity,
        points=points,
        client_limit=sweep.client_limit,
    )
