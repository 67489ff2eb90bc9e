"""From a run's settings to its dataset and its backend's workload, with every choice made."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from rgat_bench import __version__
from rgat_bench.backends.base import Backend, Choices, Workload, only_rgat
from rgat_bench.backends.registry import check_choices, find_backend
from rgat_bench.datasets.igbh.reader import IGBH
from rgat_bench.datasets.registry import DEFAULT_DATASET, open_dataset
from rgat_bench.errors import InputError
from rgat_bench.files.disk import md5_of
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.paging import use_huge_pages
from rgat_bench.harness.settings import PROFILES, FixedShapeSettings, RunSettings
from rgat_bench.models.checkpoint import checkpoint_file, load_checkpoint
from rgat_bench.models.defaults import DEFAULTS
from rgat_bench.models.registry import Model, check_relations, name_of, random_model
from rgat_bench.models.rgat import Shape
from rgat_bench.progress import log
from rgat_bench.runtime.demo import demo_options
from rgat_bench.runtime.hardware import choose_device
from rgat_bench.runtime.memory import return_freed_memory
from rgat_bench.sampling.reach import times_reached
from rgat_bench.sampling.registry import find_sampler
from rgat_bench.settings import USUAL_BATCH, flag, usable_cores

_MULTI_STREAM_SAMPLES = 8
_MOST_CONCURRENCY = 1024
_FRAMEWORKS = {"dgl": "dgl", "graphbolt": "dgl", "pyg": "pyg"}


@dataclass(frozen=True)
class Setup:
    """The checks that need no graph have passed; `workload` loads it."""

    settings: RunSettings
    dataset: Dataset
    checkpoint: Model | None

    def with_settings(self, changes: dict[str, Any]) -> "Setup":
        return replace(self, settings=self.settings.model_copy(update=changes))

    def checkpoint_md5(self) -> str | None:
        return md5_of(self.settings.model_path) if self.settings.model_path else None

    def identity(self) -> dict[str, str | None]:
        """Tells apart what lies at the same paths on another machine, or at another time."""
        held = {"dataset": self.dataset.digest(), "checkpoint": self.checkpoint_md5()}
        return held | {"version of rgat-bench": __version__}

    def workload(self, is_sharded: bool = False) -> Workload:
        settings, dataset = self.settings, self.dataset
        assert settings.fanouts
        log.info("Loading the graph.")
        name, graph = settings.model_name, dataset.graph
        sizes = DEFAULTS[name].hidden, DEFAULTS[name].heads, len(settings.fanouts)
        shape = Shape(dataset.feature_width, dataset.class_count, *sizes)
        model = self.checkpoint or random_model(name, graph, shape, settings.seed)
        check_relations(model, graph, settings.model_path)
        if settings.dtype == "fp16":
            dataset.require_fit("fp16")
        disjoint, fresh = settings.sampling == "disjoint", settings.draws == "fresh"
        sampler = find_sampler(settings.sampler)(
            graph, dataset.seed_type, settings.fanouts, disjoint, settings.seed, fresh
        )
        ranking = None
        if settings.placement == "training":
            ranking = partial(times_reached, sampler, dataset.train_nodes)
        return Workload(
            sampler=sampler,
            features=self._features(is_sharded),
            model=model,
            ranking=ranking,
            **vars(_choices(settings)),
        )

    def backend(self, workload: Workload) -> Backend:
        name = backend_name(self.settings)
        backend = find_backend(name)(workload)
        if not 1 <= backend.concurrency <= _MOST_CONCURRENCY:
            raise InputError(f"a backend's concurrency must be 1 to {_MOST_CONCURRENCY:,}")
        if name == "fused" and workload.device == "cpu":
            workload.model.to("meta")  # it has packed weights of its own
            return_freed_memory()
        return backend

    def _features(self, is_sharded: bool) -> dict[str, FeatureTable]:
        tables, choice = self.dataset.features, self.settings.read_ahead
        exceed_memory = sum(t.bytes for t in tables.values()) > psutil.virtual_memory().available
        is_mapped = not (self.settings.in_memory or self.settings.store)
        if choice == "on" or (choice == "auto" and is_mapped and exceed_memory):
            log.info("Each batch's features will be read ahead from disk.")
            return {name: table.on_disk() for name, table in tables.items()}
        fit = self.settings.store or not exceed_memory
        if fit and self.settings.device == "cpu" and not is_sharded:  # a shard copies its own part
            use_huge_pages([table.rows for table in tables.values()])
        return tables


def backend_name(settings: RunSettings) -> str:
    framework = _FRAMEWORKS.get(settings.sampler)
    usual = "dgl" if settings.profile else "fused" if settings.model_name == "rgat" else "pyg"
    if framework and settings.backend not in (None, framework):
        raise InputError(f"--sampler {settings.sampler} needs --backend {framework}")
    return settings.backend or framework or usual


def set_up(given: RunSettings, runs_backend: bool = True) -> Setup:
    """With `runs_backend`, it first refuses what the backend cannot do on this machine."""
    given.require_inputs()
    backend = backend_name(given)
    find_sampler(given.sampler)
    _check_own_options(given, backend)
    device = _claim_device(given, backend)
    threads = given.threads or usable_cores()
    if runs_backend:
        check_choices(
            backend, _choices(given.model_copy(update={"device": device, "threads": threads}))
        )
    torch.set_num_threads(threads)
    name = given.dataset or PROFILES.get(
        given.profile or "", None if given.store else DEFAULT_DATASET
    )
    settings = given.model_copy(update=demo_options(given) if given.is_demo else {"dataset": name})

    file = settings.model_path and checkpoint_file(settings.model_path)
    checkpoint = load_checkpoint(file) if file else None
    if checkpoint and (held := name_of(checkpoint)) != settings.model_name:
        raise InputError(f"{file} needs --model-name {held}")
    dataset = open_dataset(settings, checkpoint.shape.classes if checkpoint else None)
    layers = checkpoint.shape.layers if checkpoint else None
    fanouts = settings.fanouts or DEFAULTS[settings.model_name].fanouts[:layers]
    if checkpoint:
        whose = "the demo, which runs without --dataset-path," if given.is_demo else "the dataset"
        check_fit(checkpoint.shape, file, dataset, whose)
        if len(fanouts) != layers:
            raise InputError(f"{file} has {layers} layers, so --fanouts needs as many")
    chosen = {
        "backend": backend,
        "model_path": file,
        "device": device,
        "threads": threads,
        "fanouts": fanouts,
        "num_classes": dataset.class_count if isinstance(dataset, IGBH) else None,
        "max_batchsize": given.max_batchsize or _usual_batch(given, len(dataset.query_nodes)),
    }
    return Setup(settings.model_copy(update=chosen), dataset, checkpoint)


def _claim_device(given: RunSettings, backend: str) -> str:
    wanted = given.device or {"null": "cpu", "poptorch": "ipu"}.get(backend)
    if wanted == "ipu" or (wanted and given.ray_address):  # a driver needs no GPU of its own
        device = {"gpu": "cuda"}.get(wanted, wanted)
    else:
        device = choose_device(wanted)
    if given.gpu_memory and device != "cuda":
        raise InputError("--gpu-memory needs --device cuda")
    if given.gpu_memory and not given.has_workers:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, 1e9 * given.gpu_memory / total))
    return device


def _usual_batch(given: RunSettings, sample_count: int) -> int:
    streams = {"SingleStream": 1, "MultiStream": given.samples_per_query or _MULTI_STREAM_SAMPLES}
    # One larger than the dataset would hold a sample twice, and time less work than it seems to.
    return min(streams.get(given.scenario, USUAL_BATCH), USUAL_BATCH, sample_count)


def _choices(settings: RunSettings) -> Choices:
    assert settings.device
    assert settings.threads
    return Choices(
        device=settings.device,
        dtype=settings.dtype,
        feature_dtype=settings.feature_dtype,
        max_batchsize=settings.max_batchsize or USUAL_BATCH,
        threads=settings.threads,
        gpu_memory=round(1e9 * settings.gpu_memory) if settings.gpu_memory else None,
        options=_own_options(settings),
    )


def _own_options(settings: RunSettings) -> dict[str, Any]:
    return {name: v for name in FixedShapeSettings.model_fields if (v := getattr(settings, name))}


def _check_own_options(settings: RunSettings, backend: str) -> None:
    if settings.shard_features and backend not in ("fused", "pyg"):
        raise InputError("--shard-features needs --backend fused or pyg")
    if settings.shard_features and settings.device not in (None, "cpu"):
        raise InputError("--shard-features needs --device cpu")
    if settings.model_name != "rgat" and backend in ("fused", "static", "poptorch"):
        raise only_rgat(backend)
    if settings.model_name != "rgat" and settings.shard_features:
        raise InputError("--shard-features is only for R-GAT")
    owners = {"pack_seeds": ["static", "poptorch"], "compile": ["static"]}
    for name in _own_options(settings):
        if backend not in (takers := owners.get(name, ["poptorch"])):
            raise InputError(f"{flag(name)} needs --backend {' or '.join(takers)}")


def check_fit(shape: Shape, file: Path | None, dataset: Dataset, whose: str) -> None:
    if (shape.features, shape.classes) != (dataset.feature_width, dataset.class_count):
        raise InputError(
            f"{file} is for {shape.features:,} features and {shape.classes:,} classes; "
            f"{whose} has {dataset.feature_width:,} and {dataset.class_count:,}"
        )
