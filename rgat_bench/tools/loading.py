"""From a run's settings to its dataset and its backend's workload, with every choice made."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rgat_bench.backends.base import Workload
from rgat_bench.datasets.catalog import DEFAULT_DATASET, open_dataset
from rgat_bench.datasets.dataset import Dataset
from rgat_bench.datasets.features import FeatureTable
from rgat_bench.datasets.igbh import IGBH
from rgat_bench.errors import InputError
from rgat_bench.harness.settings import PROFILES, RunSettings
from rgat_bench.models.catalog import DEFAULTS, Model, check_relations, name_of, random_model
from rgat_bench.models.checkpoint import checkpoint_file, load_checkpoint
from rgat_bench.models.rgat import Shape
from rgat_bench.progress import log
from rgat_bench.sampling.catalog import find_sampler
from rgat_bench.settings import usable_cores
from rgat_bench.tools.demo import demo_options
from rgat_bench.tools.devices import choose_device

_BATCH_SIZE = 1024
_FRAMEWORKS = {"dgl": "dgl", "graphbolt": "dgl", "pyg": "pyg"}


@dataclass(frozen=True)
class Setup:
    """The checks that need no graph have passed; `workload` loads it."""

    settings: RunSettings
    dataset: Dataset
    checkpoint: Model | None

    def workload(self) -> Workload:
        settings, dataset = self.settings, self.dataset
        assert settings.device
        assert settings.fanouts
        assert settings.max_batchsize
        assert settings.threads
        log.info("Loading the graph.")
        name, graph = settings.model_name, dataset.graph
        sizes = DEFAULTS[name].hidden, DEFAULTS[name].heads, len(settings.fanouts)
        shape = Shape(dataset.feature_width, dataset.class_count, *sizes)
        model = self.checkpoint or random_model(name, graph, shape, settings.seed)
        check_relations(model, graph, settings.model_path)
        disjoint = settings.sampling == "disjoint"
        return Workload(
            sampler=find_sampler(settings.sampler)(
                graph, dataset.seed_type, settings.fanouts, disjoint, settings.seed
            ),
            features=self._features(),
            model=model,
            device=settings.device,
            dtype=settings.dtype,
            feature_dtype=settings.feature_dtype,
            max_batchsize=settings.max_batchsize,
            threads=settings.threads,
            gpu_memory=round(1e9 * settings.gpu_memory) if settings.gpu_memory else None,
        )

    def _features(self) -> dict[str, FeatureTable]:
        tables, choice = self.dataset.features, self.settings.read_ahead
        exceed_memory = sum(t.bytes for t in tables.values()) > psutil.virtual_memory().available
        is_mapped = not (self.settings.in_memory or self.settings.store)
        if choice == "on" or (choice == "auto" and is_mapped and exceed_memory):
            log.info("Each batch's features will be read ahead from disk.")
            return {name: table.on_disk() for name, table in tables.items()}
        return tables


def backend_name(settings: RunSettings) -> str:
    framework = _FRAMEWORKS.get(settings.sampler)
    usual = "dgl" if settings.profile else "fused" if settings.model_name == "rgat" else "pyg"
    if framework and settings.backend not in (None, framework):
        raise InputError(f"--sampler {settings.sampler} needs --backend {framework}")
    return settings.backend or framework or usual


def set_up(given: RunSettings) -> Setup:
    backend = backend_name(given)
    find_sampler(given.sampler)
    device = choose_device(given.device or ("cpu" if backend == "null" else None))
    if given.gpu_memory and device != "cuda":
        raise InputError("--gpu-memory needs --device cuda")
    if given.gpu_memory:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, 1e9 * given.gpu_memory / total))
    threads = given.threads or usable_cores()
    torch.set_num_threads(threads)
    name = given.dataset or PROFILES.get(
        given.profile or "", None if given.store else DEFAULT_DATASET
    )
    settings = given.model_copy(update=demo_options(given) if given.is_demo else {"dataset": name})
    if not (settings.model_path or settings.random_weights or backend == "null"):
        raise InputError("give a checkpoint with --model-path, or --random-weights to time only")

    file = settings.model_path and checkpoint_file(settings.model_path)
    checkpoint = load_checkpoint(file) if file else None
    if checkpoint and (held := name_of(checkpoint)) != settings.model_name:
        raise InputError(f"{file} needs --model-name {held}")
    dataset = open_dataset(settings, checkpoint.shape.classes if checkpoint else None)
    layers = checkpoint.shape.layers if checkpoint else None
    fanouts = settings.fanouts or DEFAULTS[settings.model_name].fanouts[:layers]
    if checkpoint:
        check_fit(checkpoint.shape, file, dataset)
        if len(fanouts) != layers:
            raise InputError(f"{file} has {layers} layers, so --fanouts needs as many")
    chosen = {
        "backend": backend,
        "model_path": file,
        "device": device,
        "threads": threads,
        "fanouts": fanouts,
        "num_classes": dataset.class_count if isinstance(dataset, IGBH) else None,
        # A larger batch would hold a sample twice, and time less work than it seems to.
        "max_batchsize": given.max_batchsize or min(_BATCH_SIZE, len(dataset.query_nodes)),
    }
    return Setup(settings.model_copy(update=chosen), dataset, checkpoint)


def check_fit(shape: Shape, file: Path | None, dataset: Dataset) -> None:
    if (shape.features, shape.classes) != (dataset.feature_width, dataset.class_count):
        raise InputError(
            f"{file} is for {shape.features:,} features and {shape.classes:,} classes; "
            f"the dataset has {dataset.feature_width:,} and {dataset.class_count:,}"
        )
