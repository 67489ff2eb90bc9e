"""Turns the settings that were given into a run in which every choice is made."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_jsonable_python

from rgat_bench import __version__
from rgat_bench.backends.capabilities import Request
from rgat_bench.datasets.igbh.reader import IGBH
from rgat_bench.datasets.settings import DataSettings
from rgat_bench.devices import hide_other_gpus, is_gpu, kind_of
from rgat_bench.errors import InputError
from rgat_bench.files.disk import md5_of
from rgat_bench.graph.dataset import Dataset
from rgat_bench.harness.settings import LoadSettings
from rgat_bench.models.base import Model
from rgat_bench.parcels import Parcel
from rgat_bench.progress import log
from rgat_bench.runtime.choice import Choice, choose_backend
from rgat_bench.runtime.code import package_digest
from rgat_bench.runtime.inputs import Inputs, open_inputs
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.sampling.registry import find_sampler
from rgat_bench.settings import DEFAULT_BATCH_SIZE

_MULTI_STREAM_SAMPLES = 8


@dataclass(frozen=True)
class ResolvedRun:
    """Every check that needs no graph has passed. The graph is loaded when a backend starts."""

    given: RunSettings
    backend_name: str | Parcel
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
            "node_features": self.data.node_features,
            "num_classes": self.dataset.label_set if isinstance(self.dataset, IGBH) else None,
            "model_path": self.model_path,
            "fanouts": self.fanouts,
            "backend": self.backend_name,
            "device": self.device,
            "threads": self.request.threads,
            "max_batchsize": self.request.max_batchsize,
        }

    def args(self) -> dict[str, Any]:
        """Returns the value of every option, as `results.json` records it and `run` takes it."""
        given = self.given.model
        named = {"model_name": str(given.module or given.model_name)}
        chosen = self.chosen_options()
        if self.given.is_demo:  # with its folder named, a repeat would no longer be the demo
            chosen |= {"dataset": None, "dataset_path": None, "model_path": given.model_path}
        if self.given.scale.has_workers:  # each worker takes its share of the cores
            chosen["threads"] = self.given.machine.threads
        return to_jsonable_python(self.given.flat() | chosen | named, serialize_unknown=True)

    def checkpoint_md5(self) -> str | None:
        return md5_of(self.model_path) if self.model_path else None

    def identity(self) -> dict[str, str | None]:
        """Identifies the dataset, checkpoint and version, to compare between machines or runs."""
        held = {"dataset": self.dataset.digest(), "checkpoint": self.checkpoint_md5()}
        if self.model.weights_digest:
            held["weights"] = self.model.weights_digest
        return held | {"version of rgat-bench": f"{__version__} {package_digest()}"}


def resolve(settings: RunSettings) -> ResolvedRun:
    """Call this once, in a process of its own, since it claims the device and the threads."""
    settings.require_inputs()
    _claim_gpu(settings)
    run = make_choices(settings)
    _limit_resources(run)
    if settings.machine.placement != "degree" and not (
        is_gpu(run.device) or settings.scale.shard_features
    ):
        log.info("No rows are placed in this run, so --placement makes no difference.")
    return run


def make_choices(settings: RunSettings, copies_borrowed: bool = False) -> ResolvedRun:
    """Changes nothing in this process. For our own models, the backend is checked before data."""
    own = open_inputs(settings, copies_borrowed) if settings.model.module else None
    choice = choose_backend(settings, own)
    find_sampler(settings.backend.sampler)  # fails if its framework is missing
    return combined(settings, choice, own or open_inputs(settings, copies_borrowed))


def combined(settings: RunSettings, choice: Choice, inputs: Inputs) -> ResolvedRun:
    request = replace(choice.request, max_batchsize=_batch_size(settings.load, inputs.dataset))
    return ResolvedRun(settings, choice.backend_name, choice.device, request, *inputs)


def _claim_gpu(settings: RunSettings) -> None:
    device = settings.machine.device
    if device and device != kind_of(device) and settings.scale.ray_address:
        raise InputError(f"Ray chooses each worker's GPU, so give --device cuda, not {device}")
    hide_other_gpus(device)


def _limit_resources(run: ResolvedRun) -> None:
    torch.set_num_threads(run.request.threads)
    if (limit := run.request.gpu_memory) and not run.given.scale.has_workers:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total))


def _batch_size(load: LoadSettings, dataset: Dataset) -> int:
    streams = {"SingleStream": 1, "MultiStream": load.samples_per_query or _MULTI_STREAM_SAMPLES}
    # A batch larger than the dataset would hold a sample twice, and so overstate the throughput.
    default = min(streams.get(load.scenario, DEFAULT_BATCH_SIZE), DEFAULT_BATCH_SIZE)
    return load.max_batchsize or min(default, len(dataset.query_nodes))
