"""The settings that an engine is opened from. None means that the engine chooses."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import Field, PositiveFloat, ValidationError, WrapValidator, model_validator

from rgat_bench.backends.registry import HTTP_BACKEND, NULL_BACKEND, BackendSettings
from rgat_bench.datasets.registry import TaskSettings
from rgat_bench.errors import InputError, reading
from rgat_bench.host.devices import Device
from rgat_bench.models.registry import ModelSettings
from rgat_bench.options.settings import DEFAULT_BATCH_SIZE, BatchSize, Settings, SmallCount, option
from rgat_bench.sampling.settings import SamplingSettings

AUTO: Final = "auto"
_HOT_SHARE = 0.05


def _count_or_auto(given: object, validate: Callable[[object], object]) -> object:
    try:
        return validate(given)
    except ValidationError:
        raise ValueError("give auto, or a number from 1 to 1024") from None


Workers = Annotated[SmallCount | Literal["auto"], WrapValidator(_count_or_auto)]


class MachineSettings(Settings):
    heading = "machine"

    device: Device | None = option(
        None, "cpu, cuda, cuda:N or ipu (default: a GPU if there is one)"
    )
    threads: SmallCount | None = option(
        None, "CPU threads for computing, in each worker (default: every core)"
    )
    read_ahead: Literal["auto", "on", "off"] = option(
        "auto", "request a batch's rows from disk together; auto does if the features exceed memory"
    )
    placement: Literal["degree", "training"] = option(
        "degree", "how rows are ranked for a GPU or shard that cannot hold them all"
    )
    gpu_memory: PositiveFloat | None = option(None, "the maximum GPU memory to use, in GB")


class ScaleSettings(Settings):
    heading = "scaling out"

    workers: Workers | None = option(
        None,
        "processes that share the cores; auto is one for each NUMA node, GPU or node of Ray "
        "(default: auto for an Offline run on a CPU)",
    )
    ray_address: str | None = option(None, "run the workers on this Ray cluster; local starts one")
    shard_features: bool = option(
        False, "give each worker a part of the features: on Ray, or on the GPUs of one machine"
    )
    hot_share: Annotated[float, Field(ge=0, le=1)] = option(
        _HOT_SHARE, "the share of the most read rows that every shard holds"
    )
    response_thread: bool = option(
        False, "answer LoadGen on a thread of its own, so that the backend's threads never wait"
    )

    @property
    def asks_for_workers(self) -> bool:
        return bool(self.workers or self.ray_address)

    @model_validator(mode="after")
    def _check_shards(self) -> "ScaleSettings":
        if self.shard_features and not self.asks_for_workers:
            raise InputError("--shard-features needs --ray-address, or --workers on cuda")
        if self.hot_share != _HOT_SHARE and not self.shard_features:
            raise InputError("--hot-share needs --shard-features")
        return self


class WorkloadSettings(TaskSettings):
    """Holds the groups of options that all commands that open an engine share."""

    model: ModelSettings
    sampling: SamplingSettings
    machine: MachineSettings
    scale: ScaleSettings

    @property
    def asks_for_links(self) -> bool:
        return bool(
            self.links.link is not None or self.model.decoder or self.recommending.recommend
        )

    @model_validator(mode="after")
    def _check_memory(self) -> "WorkloadSettings":
        if self.data.in_memory and (self.scale.ray_address or self.scale.shard_features):
            raise InputError(
                "--in-memory would give each shard or Ray worker a copy; they can share a --store"
            )
        return self


class OutputSettings(Settings):
    layer: str | None = option(
        None, "give the output of this submodule, such as convs.1, for embeddings"
    )


class EngineSettings(WorkloadSettings):
    backend: BackendSettings
    outputs: OutputSettings
    keeps_outputs: bool = False
    """Has workers send whole outputs. A run seldom needs more than the classes."""
    offers_every_task: bool = False
    """Has the model answer for nodes and for links, as far as it can. A command has one task."""
    may_fall_back: bool = True
    """Lets `pyg` take over if no backend is named, and the GPU's kernels cannot be used."""
    memory_limit: PositiveFloat | None = None
    """Limits each process's private memory, in GB."""
    scratch_folder: Path | None = None
    max_batchsize: BatchSize | None = None
    usual_batchsize: BatchSize = DEFAULT_BATCH_SIZE
    """Applies without `max_batchsize`, unless the dataset has fewer samples."""
    prefers_workers: bool = False
    """Makes `auto` the default of `workers`, where nothing speaks against it."""
    clients_options: frozenset[str] = frozenset()
    """A backend may not declare an option with one of these names."""

    @property
    def is_demo(self) -> bool:
        return not self.data.names_data

    @property
    def has_weights(self) -> bool:
        return bool(self.model.model or self.model.model_path or self.model.random_weights)

    def batch_size_for(self, samples: int) -> int:
        """A batch larger than the dataset would hold a sample twice, and overstate throughput."""
        return self.max_batchsize or min(self.usual_batchsize, samples)

    def require_inputs(self) -> None:
        """Catches the commonest mistakes without waiting for torch to load."""
        if self.model.module and self.is_demo:
            raise InputError(
                "give the graph that your model is for, with --dataset or --dataset-path"
            )
        needs_weights = self.backend.backend not in (NULL_BACKEND, HTTP_BACKEND)
        if needs_weights and not (self.is_demo or self.has_weights):
            raise InputError(
                "give a checkpoint with --model-path, or --random-weights to time only"
            )
        for path in filter(None, (self.model.model_path, self.data.dataset_path)):
            with reading(path, "a path"):
                path.stat()
