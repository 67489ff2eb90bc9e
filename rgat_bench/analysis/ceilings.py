"""Measures peak matrix throughput and memory bandwidth, and how much of each a sample needs."""

from typing import Any

import numpy as np
import torch

from rgat_bench.analysis.bench_result import Ceilings
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.devices import choose_device, hide_other_gpus
from rgat_bench.harness.official import imitates_igbh
from rgat_bench.harness.sut import SAMPLES_KEPT
from rgat_bench.runtime.choice import Choice, request_for
from rgat_bench.runtime.facts import graph_facts, model_facts
from rgat_bench.runtime.hardware import describe_system
from rgat_bench.runtime.inputs import open_inputs
from rgat_bench.runtime.peaks import Peaks
from rgat_bench.runtime.resolve import combined
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.work import needed_work
from rgat_bench.runtime.workload import load_workload


def measure_ceilings(
    settings: RunSettings, dtypes: list[str], batches: list[int]
) -> tuple[Ceilings, dict[str, Any]]:
    """Also returns the facts about the machine, graph and model that `bench` records."""
    settings.require_inputs()
    hide_other_gpus(settings.machine.device)
    device = choose_device(settings.machine.device)
    choice = Choice("no backend", device, request_for(settings, device, None))
    run = combined(settings, choice, open_inputs(settings))
    torch.set_num_threads(run.request.threads)
    workload = load_workload(run, Stopwatch())
    peaks = Peaks(workload.device, workload.threads)
    nodes, imitates = run.dataset.query_nodes, imitates_igbh(run.dataset)
    seeds = {size: np.resize(nodes, (-(-SAMPLES_KEPT // size), size)) for size in batches}
    ceilings = Ceilings(
        operations_per_second={dtype: peaks.operations_per_second(dtype) for dtype in dtypes},
        bytes_per_second=peaks.bytes_per_second(),
        work={size: needed_work(workload, list(seeds[size]), imitates) for size in batches},
    )
    system = describe_system(workload.device)
    return ceilings, {
        "system": system,
        "graph": graph_facts(run.dataset),
        "model": model_facts(run),
    }
