"""What a run can be told. Importing this is cheap, for `--help`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, model_validator

from rgat_bench.datasets.registry import DataSettings
from rgat_bench.errors import InputError, reading
from rgat_bench.models.defaults import stated_default
from rgat_bench.settings import USUAL_BATCH, Fanouts, Seed, Settings, option

PROFILES = {
    "debug-dgl": "igbh-dgl-tiny",
    "rgat-dgl-small": "igbh-dgl-small",
    "rgat-dgl-medium": "igbh-dgl-medium",
    "rgat-dgl-large": "igbh-dgl-large",
    "rgat-dgl-full": "igbh-dgl",
}

Scenario = Literal["Offline", "Server", "SingleStream", "MultiStream"]
ModelName = Literal["rgat", "gcn"]
Dtype = Literal["fp32", "bf16", "fp16", "int8"]
BatchSize = Annotated[int, Field(gt=0, le=2**20)]
_Few = Annotated[int, Field(gt=0, le=1024)]
_Count = Annotated[int, Field(gt=0, lt=2**40)]
_Amount = Annotated[float, Field(gt=0, lt=1e9)]


class WorkloadSettings(DataSettings):
    """None means that the run chooses; `results.json` records what it chose."""

    heading = "model and machine"

    model_name: ModelName = option("rgat", "the model, as conf files name it")
    model_path: Path | None = option(None, "a checkpoint, official or from MLPerf Training")
    random_weights: bool = option(False, "run the official size of model with no checkpoint")
    sampling: Literal["shared", "disjoint"] = option(
        "shared", "disjoint makes each answer independent of its batch"
    )
    draws: Literal["fixed", "fresh"] = option(
        "fixed", "fresh draws each batch's edges anew, as the reference does"
    )
    fanouts: Fanouts | None = option(None, f"edges drawn at each hop {stated_default('fanouts')}")
    seed: Seed = option(0, "for the neighbour sampler and random weights")
    device: Literal["cpu", "cuda", "gpu", "ipu"] | None = option(
        None, "default: cuda if there is a GPU"
    )
    read_ahead: Literal["auto", "on", "off"] = option(
        "auto", "request a batch's rows from disk together; auto if the features exceed memory"
    )
    threads: _Few | None = option(
        None, "CPU threads for computing, in each worker (default: every core)"
    )
    placement: Literal["degree", "training"] = option(
        "degree", "what ranks rows for a GPU or shard that cannot hold them all"
    )
    gpu_memory: PositiveFloat | None = option(None, "the most GB of GPU memory to use")


class ScaleSettings(WorkloadSettings):
    heading = "scaling out"

    workers: _Few | None = option(
        None, "processes, one for each NUMA node, group of cores or GPU (on Ray: each node or GPU)"
    )
    ray_address: str | None = option(None, "run the workers on this Ray cluster; local starts one")
    shard_features: bool = option(False, "on Ray, give each worker a part of the features")
    hot_share: Annotated[float, Field(ge=0, le=1)] = option(
        0.05, "the share of rows, the most read, that every shard holds"
    )

    @property
    def has_workers(self) -> bool:
        return bool(self.workers or self.ray_address)

    @model_validator(mode="after")
    def _check_scale(self) -> "ScaleSettings":
        if self.shard_features and not self.ray_address:
            raise InputError("--shard-features needs --ray-address")
        if "hot_share" in self.model_fields_set and not self.shard_features:
            raise InputError("--hot-share needs --shard-features")
        if self.has_workers and self.in_memory:
            raise InputError("--in-memory would give each worker a copy; they can share a --store")
        return self


class FixedShapeSettings(Settings):
    heading = "static and poptorch"

    pack_seeds: _Few | None = option(None, "about how many seeds the shape holds (default: 32)")
    compile: Literal["on", "off"] | None = option(None, "static: torch.compile (default: on cuda)")
    ipu_python: str | None = option(None, "the Poplar SDK's python (default: this one)")
    ipu_iterations: _Few | None = option(None, "packs that an IPU computes in a call (default: 1)")
    ipu_replicas: _Few | None = option(None, "IPUs (default: 1)")
    ipu_cache: Path | None = option(None, "a folder for compiled executables")
    ipu_simulator: bool = option(False, "use Poplar's model of an IPU")


class BackendSettings(FixedShapeSettings, ScaleSettings):
    heading = "backend"

    backend: str | None = option(
        None, "fused (default), pyg, dgl, static, poptorch, null, a plug-in or module:factory"
    )
    sampler: Literal["builtin", "dgl", "graphbolt", "pyg"] = option(
        "builtin", "ours, or one of the backend's own framework"
    )
    dtype: Dtype = option("fp32", "the type of the products")


class LoadSettings(BackendSettings):
    """How a performance run loads the backend."""

    heading = "load"

    max_batchsize: BatchSize | None = option(
        None, f"the most samples in a batch (default: {USUAL_BATCH}, or all if fewer)"
    )
    profile: str | None = option(None, f"a dataset with the dgl backend: {', '.join(PROFILES)}")
    tuned: Path | None = option(None, "a folder that tune wrote; other flags change its settings")
    scenario: Scenario = option("Offline", "LoadGen's scenario")
    quick: bool = option(False, "a run of a few seconds")
    time: _Amount | None = option(None, "run for this many seconds")
    count: _Count | None = option(None, "run this many queries (in Offline and accuracy, samples)")
    qps: _Amount | None = option(None, "Offline's or Server's target rate (default: measured)")
    max_latency: _Amount | None = option(
        None, "seconds: Server's latency bound, or a stream's expected latency"
    )
    samples_per_query: _Count | None = option(None, "MultiStream's query size (default: 8)")
    performance_sample_count: _Count | None = option(
        None, "how many distinct samples a performance run draws on (default: all)"
    )
    user_conf: Path | None = option(None, "LoadGen settings (default: ./user.conf if present)")
    debug: bool = option(False, "write LoadGen's trace, and show tracebacks")

    @property
    def is_demo(self) -> bool:
        return not (self.names_data or self.profile)

    def require_inputs(self) -> None:
        """The commonest slips, which need not wait for torch."""
        if not (self.is_demo or self.model_path or self.random_weights or self.backend == "null"):
            raise InputError(
                "give a checkpoint with --model-path, or --random-weights to time only"
            )
        for path in filter(None, (self.model_path, self.dataset_path)):
            with reading(path, "a path"):
                path.stat()

    @model_validator(mode="after")
    def _check_profile(self) -> "LoadSettings":
        if self.profile is not None and self.profile not in PROFILES:
            raise InputError(f"unknown profile {self.profile!r}; choose from {', '.join(PROFILES)}")
        if self.model_path and self.random_weights:
            raise InputError("give --model-path or --random-weights, not both")
        return self


class RunSettings(LoadSettings):
    accuracy: bool = option(False, "answer every sample once and score the answers")
    find_peak_performance: bool = option(False, "search for the highest rate that Server holds")
    audit_conf: Path | None = option(
        None, "a compliance test's (default: ./audit.config if present)"
    )
    output: Path = option(Path("output"), "the folder for the logs and results.json")

    @model_validator(mode="after")
    def _check_mode(self) -> "RunSettings":
        if self.find_peak_performance and (self.accuracy or self.scenario != "Server"):
            raise InputError("--find-peak-performance needs --scenario Server and no --accuracy")
        return self
