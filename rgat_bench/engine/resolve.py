"""Makes every choice that an engine's settings leave open."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from rgat_bench import __version__
from rgat_bench.backends.capabilities import BackendConfig, Capabilities
from rgat_bench.backends.declarations import Declaration
from rgat_bench.datasets.igbh.reader import IGBH
from rgat_bench.datasets.link_tasks import LinkTask
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.engine.affinities import Affinity
from rgat_bench.engine.choice import BackendChoice, choose_backend, fall_back
from rgat_bench.engine.inputs import Inputs, open_inputs
from rgat_bench.engine.look_ahead import require_no_look_ahead
from rgat_bench.engine.settings import AUTO, EngineSettings
from rgat_bench.engine.worker_choice import local_workers
from rgat_bench.errors import InputError
from rgat_bench.files.disk import md5_of
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.scoring import Scoring
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.versions import GraphVersion
from rgat_bench.host.code import package_digest
from rgat_bench.host.devices import hide_other_gpus, is_gpu, kind_of
from rgat_bench.host.forks import cached_property
from rgat_bench.host.limits import limit_private_memory
from rgat_bench.host.memory import return_freed_memory
from rgat_bench.host.precision import TRUE_FP32
from rgat_bench.models.base import WHOLE_GRAPH, Model
from rgat_bench.models.links import Links
from rgat_bench.models.locks import MODEL_MAKING
from rgat_bench.options.pickling import PickledOption
from rgat_bench.records.progress import log
from rgat_bench.sampling.registry import find_sampler
from rgat_bench.sampling.sampler import drops_edges


@dataclass(frozen=True)
class Choices:
    """Every check that needs no graph has passed. The graph is loaded when a backend starts."""

    given: EngineSettings
    backend_name: str | PickledOption
    device: str
    config: BackendConfig
    inputs: Inputs
    owns_process: bool
    """The process exists for this engine, which may then take over its threads, GPU and memory."""
    fallback_reason: str | None = None
    affinities: Sequence[Affinity] = ()
    """Has an entry for each worker on this machine."""

    @property
    def has_workers(self) -> bool:
        return bool(self.affinities or self.given.scale.ray_address)

    def fallen_back(self, cause: str) -> "Choices":
        choice = fall_back(self.given, self.inputs if self.given.model.module else None, cause)
        return combined(self.given, choice, self.inputs, self.owns_process)

    def for_type(
        self, node_type: str, version: GraphVersion, model: Model | None = None
    ) -> "Choices":
        """Chooses for another type of the same model, whose layers may need another backend.

        An encoder of links has been imported already, and is given as `model`.
        """
        if not model:
            with MODEL_MAKING, TRUE_FP32:
                model = self.model.for_type(node_type, version)
            if not self.given.times.time_attribute:
                require_no_look_ahead(self.dataset, model)
        inputs = self.inputs.with_model(model)._replace(version=version)
        return combined(self.given, choose_backend(self.given, inputs), inputs, self.owns_process)

    def on_changed(self, version: GraphVersion, model: Model) -> "Choices":
        return replace(self, inputs=self.inputs._replace(model=model, version=version))

    @property
    def dataset(self) -> Dataset:
        return self.inputs.dataset

    @property
    def source(self) -> GraphSource:
        """A backend's answers are checked against this graph as it opens."""
        return self.inputs.version or self.dataset

    @cached_property
    def node_count(self) -> int:
        return self.source.node_counts[self.model.schema.seed_type]

    @cached_property
    def keeps_every_edge(self) -> bool:
        return not drops_edges(self.source.graph, self.model.schema.seed_type, self.inputs.fanouts)

    @cached_property
    def keeps_output(self) -> bool:
        """Says whether one pass over the whole graph serves every caller until the next update."""
        return self.model.plan == WHOLE_GRAPH and self.backend_name == "pyg"

    @property
    def model(self) -> Model:
        return self.inputs.model

    @property
    def links(self) -> Links:
        """Refuses if the model cannot score pairs."""
        if isinstance(links := self.inputs.links, str):
            raise InputError(links)
        return links

    @property
    def capabilities(self) -> Capabilities:
        """A backend that declares nothing has the defaults."""
        return Declaration.of(self.backend_name).on(self.config.device) or Capabilities()

    @property
    def compiles_for_the_device(self) -> bool:
        return self.capabilities.is_checked_when_opened or self.given.backend.sampler == "gpu"

    def scoring(self) -> Scoring:
        return Scoring.of(self.dataset, self.inputs.outputs, self.inputs.data.metric)

    def chosen_options(self) -> dict[str, Any]:
        """Returns the options that, added to the given ones, leave nothing to choose."""
        is_cut = self.given.outputs.layer is not None
        return (
            self.config.options
            | chosen_data_options(self.inputs.data, self.dataset)
            | {
                "model_path": self.inputs.model_path,
                "fanouts": self.given.sampling.fanouts if is_cut else self.inputs.fanouts,
                "backend": self.backend_name,
                "device": self.device,
                "threads": self.given.machine.threads if self.has_workers else self.config.threads,
                "workers": self.given.scale.workers or (AUTO if self.affinities else None),
                "max_batchsize": self.config.max_batchsize,
            }
        )

    def checkpoint_md5(self) -> str | None:
        return md5_of(self.inputs.model_path) if self.inputs.model_path else None

    def identity(self) -> dict[str, str | None]:
        """Identifies the dataset, checkpoint and version, to compare between machines or runs."""
        held = {"dataset": self.dataset.digest(), "checkpoint": self.checkpoint_md5()}
        if self.model.weights_digest:
            held["weights"] = self.model.weights_digest
        return held | {"version of rgat-bench": f"{__version__} {package_digest()}"}


def chosen_data_options(data: DataSettings, dataset: Dataset) -> dict[str, Any]:
    return {
        "dataset": data.dataset,
        "dataset_path": data.dataset_path,
        "node_features": data.node_features,
        **({"link": tuple(dataset.task.relation)} if isinstance(dataset.task, LinkTask) else {}),
        "num_classes": dataset.task.class_count if isinstance(dataset, IGBH) else None,
    }


def resolve(
    settings: EngineSettings, owns_process: bool = False, is_lasting: bool = False
) -> Choices:
    """For our own models, the backend is checked before any data is read.

    In a user's process it changes nothing, and keeps the features as they are now. An engine
    that `is_lasting`, as a server's is, keeps them too.
    """
    settings.require_inputs()
    if owns_process:
        _claim_gpu(settings)
        if settings.memory_limit:
            return_freed_memory()
            limit_private_memory(round(1e9 * settings.memory_limit))
    opened = partial(open_inputs, settings, copies_borrowed=is_lasting or not owns_process)
    own = opened() if settings.model.module or settings.outputs.layer is not None else None
    choice = choose_backend(settings, own)
    find_sampler(settings.backend.sampler)  # fails if its framework is missing
    choices = combined(settings, choice, own or opened(), owns_process)
    if choices.affinities:  # they get one copy between them
        choices.dataset.leave_features_in_place()
    if owns_process:
        _limit_resources(choices)
    places_rows = is_gpu(choice.device) or settings.scale.shard_features
    if settings.machine.placement != "degree" and not places_rows:
        log.info("No rows are placed in this run, so --placement makes no difference.")
    return choices


def combined(
    settings: EngineSettings, choice: BackendChoice, inputs: Inputs, owns_process: bool
) -> Choices:
    # A `Predictor` gives its own size, and so needs no samples.
    size = settings.max_batchsize or settings.batch_size_for(len(inputs.dataset.task.query_nodes))
    config = replace(choice.config, max_batchsize=size)
    return Choices(
        settings,
        choice.backend_name,
        choice.device,
        config,
        inputs,
        owns_process,
        choice.fallback_reason,
        local_workers(settings, choice, inputs),
    )


def _claim_gpu(settings: EngineSettings) -> None:
    device = settings.machine.device
    if device and device != kind_of(device) and settings.scale.ray_address:
        raise InputError(f"Ray chooses each worker's GPU, so give --device cuda, not {device}")
    hide_other_gpus(device)


def _limit_resources(choices: Choices) -> None:
    torch.set_num_threads(choices.config.threads)
    if (limit := choices.config.gpu_memory) and not choices.has_workers:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total))
