"""Turns `--workers`, or its default, into the workers of this machine."""

import torch

from rgat_bench.backends.registry import DEFAULT_BACKENDS, NULL_BACKEND
from rgat_bench.engine.affinities import (
    Affinity,
    for_each_gpu,
    for_each_node,
    in_equal_shares,
)
from rgat_bench.engine.choice import BackendChoice
from rgat_bench.engine.inputs import Inputs
from rgat_bench.engine.settings import AUTO, EngineSettings
from rgat_bench.errors import InputError
from rgat_bench.host.devices import CPU, is_gpu
from rgat_bench.host.machine import Machine
from rgat_bench.models.base import WHOLE_GRAPH


def local_workers(
    settings: EngineSettings, choice: BackendChoice, inputs: Inputs
) -> list[Affinity]:
    """Is empty for one process, and on Ray, which places its own workers."""
    scale = settings.scale
    threads = settings.machine.threads
    workers = scale.workers or (AUTO if _suits_workers(settings, choice, inputs) else None)
    if scale.ray_address or not workers:
        return []
    machine = Machine.read()
    gpus = torch.cuda.device_count() if is_gpu(choice.device) else 0
    if isinstance(workers, int):
        affinities = in_equal_shares(machine, workers, threads, gpus)
        if 0 < gpus < workers and not scale.shard_features:  # shards may share a card, as a trial
            raise InputError(f"--workers {workers} needs as many GPUs, and there are {gpus}")
        return affinities
    affinities = for_each_gpu(machine, gpus, threads) if gpus else for_each_node(machine, threads)
    return affinities if len(affinities) > 1 or scale.shard_features else []


def _suits_workers(settings: EngineSettings, choice: BackendChoice, inputs: Inputs) -> bool:
    """Another backend or sampler may copy the graph, and then every worker would."""
    shares_the_graph = (
        inputs.dataset.is_mapped
        and inputs.model.plan != WHOLE_GRAPH
        and not inputs.dataset.clock
        and choice.backend_name in (*DEFAULT_BACKENDS, NULL_BACKEND)
        and settings.backend.sampler == "builtin"
    )
    is_left_open = settings.prefers_workers and not settings.machine.threads
    return is_left_open and choice.device == CPU and shares_the_graph
