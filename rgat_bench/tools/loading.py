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
from rgat_bench.models.checkpoint import load_checkpoint
from rgat_bench.models.rgat import RGAT, Shape, random_rgat
from rgat_bench.progress import log
from rgat_bench.sampling.sampler import OFFICIAL_FANOUTS, NeighbourSampler
from rgat_bench.settings import usable_cores
from rgat_bench.tools.demo import demo_options
from rgat_bench.tools.devices import choose_device

_BATCH_SIZE = 1024


@dataclass(frozen=True)
class Setup:
    """The checks that need no graph have passed; `workload` loads it."""

    settings: RunSettings
    dataset: Dataset
    checkpoint: RGAT | None

    def workload(self) -> Workload:
        settings, dataset = self.settings, self.dataset
        assert settings.device
        assert settings.fanouts
        assert settings.max_batchsize
        assert settings.threads
        log.info("Loading the graph.")
        names = [relation.name for relation in dataset.graph.adjacency]
        shape = Shape(dataset.feature_width, dataset.class_count, layers=len(settings.fanouts))
        model = self.checkpoint or random_rgat(names, shape, settings.seed)
        if odd := sorted(set(names) ^ set(model.relation_names)):
            raise InputError(
                f"{settings.model_path} and the dataset differ in the relations {', '.join(odd)}"
            )
        disjoint = settings.sampling == "disjoint"
        return Workload(
            sampler=NeighbourSampler(
                dataset.graph, dataset.seed_type, settings.fanouts, disjoint, settings.seed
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
    return settings.backend or ("dgl" if settings.profile else "fused")


def set_up(given: RunSettings) -> Setup:
    backend = backend_name(given)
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

    checkpoint = load_checkpoint(settings.model_path) if settings.model_path else None
    dataset = open_dataset(settings, checkpoint.shape.classes if checkpoint else None)
    layers = checkpoint.shape.layers if checkpoint else len(OFFICIAL_FANOUTS)
    fanouts = settings.fanouts or OFFICIAL_FANOUTS[:layers]
    if checkpoint:
        check_fit(checkpoint.shape, settings.model_path, dataset)
        if len(fanouts) != layers:
            raise InputError(
                f"{settings.model_path} has {layers} layers, so --fanouts needs as many"
            )
    chosen = {
        "backend": backend,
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
