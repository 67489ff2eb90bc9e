"""Turns the settings that were given into a run in which every choice is made."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_jsonable_python

from rgat_bench import __version__
from rgat_bench.backends.capabilities import Request
from rgat_bench.datasets.igbh.reader import IGBH
from rgat_bench.datasets.opening import open_dataset
from rgat_bench.datasets.registry import DEFAULT_DATASET
from rgat_bench.datasets.settings import DataSettings
from rgat_bench.devices import hide_other_gpus, is_gpu, kind_of
from rgat_bench.errors import InputError
from rgat_bench.files.disk import md5_of
from rgat_bench.graph.dataset import Dataset
from rgat_bench.harness.settings import LoadSettings
from rgat_bench.models.base import Model, random_model
from rgat_bench.models.checkpoint import checkpoint_file, load_checkpoint
from rgat_bench.models.registry import find_model
from rgat_bench.progress import log
from rgat_bench.runtime.choice import Choice, choose_backend
from rgat_bench.runtime.demo import built_in_graph, demo_checkpoint
from rgat_bench.runtime.settings import PROFILES, RunSettings
from rgat_bench.sampling.registry import find_sampler
from rgat_bench.settings import DEFAULT_BATCH_SIZE

_MULTI_STREAM_SAMPLES = 8


@dataclass(frozen=True)
class ResolvedRun:
    """Every check that needs no graph has passed. The graph is loaded when a backend starts."""

    given: RunSettings
    backend_name: str
    device: str
    request: Request
    data: DataSettings
    dataset: Dataset
    model: Model
    model_path: Path | None
    fanouts: tuple[int, ...]

    def chosen_options(self) -> dict[str, Any]:
        """Returns the options that, added to the given ones, leave nothing to choose."""
        return self.request.options | {
            "dataset": self.data.dataset,
            "dataset_path": self.data.dataset_path,
            "num_classes": self.dataset.class_count if isinstance(self.dataset, IGBH) else None,
            "model_path": self.model_path,
            "fanouts": self.fanouts,
            "backend": self.backend_name,
            "device": self.device,
            "threads": self.request.threads,
            "max_batchsize": self.request.max_batchsize,
        }

    def args(self) -> dict[str, Any]:
        """Returns the value of every option, as `results.json` records it."""
        return to_jsonable_python(self.given.flat() | self.chosen_options(), serialize_unknown=True)

    def checkpoint_md5(self) -> str | None:
        return md5_of(self.model_path) if self.model_path else None

    def identity(self) -> dict[str, str | None]:
        """Identifies the dataset, checkpoint and version, to compare between machines or runs."""
        held = {"dataset": self.dataset.digest(), "checkpoint": self.checkpoint_md5()}
        return held | {"version of rgat-bench": __version__}


def resolve(settings: RunSettings) -> ResolvedRun:
    """Call this once, in a process of its own, since it claims the device and the threads."""
    settings.require_inputs()
    _claim_gpu(settings)
    choice = choose_backend(settings)
    find_sampler(settings.backend.sampler)  # fails if its framework is missing
    _limit_resources(settings, choice)
    if settings.machine.placement != "degree" and not (
        is_gpu(choice.device) or settings.scale.shard_features
    ):
        log.info("No rows are placed in this run, so --placement makes no difference.")
    return resolve_inputs(settings, choice)


def resolve_inputs(settings: RunSettings, choice: Choice) -> ResolvedRun:
    """Opens the dataset and the checkpoint, and checks that they fit each other."""
    name = settings.model.model_name
    kind, data, file = find_model(name), _data_settings(settings), _checkpoint_path(settings)
    checkpoint = load_checkpoint(file) if file else None
    if checkpoint and checkpoint.model_name != name:
        raise InputError(f"{file} needs --model-name {checkpoint.model_name}")
    dataset = open_dataset(
        data, checkpoint.shape.classes if checkpoint else None, kind.needs_self_loops
    )
    layers = checkpoint.shape.layers if checkpoint else None
    fanouts = settings.sampling.fanouts or kind.recipe.fanouts[:layers]
    if checkpoint:
        whose = (
            "the demo, which runs without --dataset-path," if settings.is_demo else "the dataset"
        )
        model = checkpoint.model_for(dataset.schema, dataset.class_count, whose)
        if len(fanouts) != layers:
            raise InputError(f"{file} has {layers} layers, so --fanouts needs as many")
    else:
        shape = kind.recipe._replace(fanouts=fanouts).shape(dataset.schema, dataset.class_count)
        model = random_model(kind, dataset.schema, shape, settings.sampling.seed)
    request = replace(choice.request, max_batchsize=_batch_size(settings.load, dataset))
    backend = choice.backend_name, choice.device, request
    return ResolvedRun(settings, *backend, data, dataset, model, file, fanouts)


def _claim_gpu(settings: RunSettings) -> None:
    device = settings.machine.device
    if device and device != kind_of(device) and settings.scale.ray_address:
        raise InputError(f"Ray chooses each worker's GPU, so give --device cuda, not {device}")
    hide_other_gpus(device)


def _limit_resources(settings: RunSettings, choice: Choice) -> None:
    torch.set_num_threads(choice.request.threads)
    if (limit := choice.request.gpu_memory) and not settings.scale.has_workers:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total))


def _data_settings(settings: RunSettings) -> DataSettings:
    data = settings.data
    if settings.is_demo:
        return data.model_copy(update={"dataset_path": built_in_graph("demo")})
    default = PROFILES.get(settings.presets.profile or "", None if data.store else DEFAULT_DATASET)
    return data.model_copy(update={"dataset": data.dataset or default})


def _checkpoint_path(settings: RunSettings) -> Path | None:
    model = settings.model
    if model.model_path:
        return checkpoint_file(model.model_path)
    return (
        demo_checkpoint(model.model_name) if settings.is_demo and not model.random_weights else None
    )


def _batch_size(load: LoadSettings, dataset: Dataset) -> int:
    streams = {"SingleStream": 1, "MultiStream": load.samples_per_query or _MULTI_STREAM_SAMPLES}
    # A batch larger than the dataset would hold a sample twice, and so overstate the throughput.
    default = min(streams.get(load.scenario, DEFAULT_BATCH_SIZE), DEFAULT_BATCH_SIZE)
    return load.max_batchsize or min(default, len(dataset.query_nodes))
