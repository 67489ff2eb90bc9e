"""Opens the system that a run measures, which is an engine or an endpoint, and describes it."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rgat_bench.backends.declarations import UNKNOWN_DTYPE
from rgat_bench.backends.registry import HTTP_BACKEND, NULL_BACKEND
from rgat_bench.datasets.generated.demo import DEMO_CLASSES
from rgat_bench.datasets.opening import open_with_task
from rgat_bench.endpoints.client import EndpointClient
from rgat_bench.engine.choice import checked_config
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.inputs import data_settings
from rgat_bench.engine.local_backend import Description
from rgat_bench.engine.resolve import Choices, chosen_data_options, resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.formats import FORMATS
from rgat_bench.graph.scoring import Scoring
from rgat_bench.harness.endpoint import Endpoint
from rgat_bench.harness.runner import Runner
from rgat_bench.host import numa
from rgat_bench.host.devices import CPU, IPU, is_gpu
from rgat_bench.records.progress import log
from rgat_bench.runtime.facts import model_facts, model_obstacles
from rgat_bench.runtime.peaks import Peaks
from rgat_bench.runtime.result import ModelFacts, PeakRates
from rgat_bench.runtime.trace import trace_backend, write_trace
from rgat_bench.runtime.work import needed_work

_PEAK_SECONDS, _PEAK_BYTES = 0.05, 1 << 28  # small, since a finished run is at stake
ENDPOINT_MODEL = ModelFacts(name="Endpoint", convolutions=(), digest=None)


class SystemFacts(NamedTuple):
    options: dict[str, Any]
    """Added to the given options, these leave nothing to choose."""
    device: str
    obstacles: list[str]
    """Says why this system's result could not be submitted."""
    fields: dict[str, Any]
    """Has the fields of `RunResult` that only the system knows."""


class MeasuredSystem(ABC):
    """Making one refuses what cannot work, and reads only the labels. `start` does the rest."""

    dataset: Dataset
    name: str
    """Is the backend's name, as results give it."""

    @abstractmethod
    def start(self, needs_labels: bool = False) -> Runner: ...

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def write_trace(self, runner: Runner, overlaps: bool, folder: Path) -> None: ...

    @abstractmethod
    def facts(self, runner: Runner, is_timed: bool, measures_peaks: bool) -> SystemFacts:
        """Is called after `close`, so that its measurements have the machine to themselves."""

    @abstractmethod
    def close(self) -> None:
        """Follows a `start` that has succeeded."""


def open_system(settings: EngineSettings) -> MeasuredSystem:
    if settings.backend.backend == HTTP_BACKEND:
        return _MeasuredEndpoint(settings)
    return _MeasuredEngine(settings)


class _MeasuredEngine(MeasuredSystem):
    def __init__(self, settings: EngineSettings) -> None:
        self._choices = resolve(settings, owns_process=True)
        self.dataset = self._choices.dataset

    def start(self, needs_labels: bool = False) -> Runner:
        scoring = self._choices.scoring()
        if needs_labels:
            scoring.require_labels("an accuracy run")
        self._machine_facts = _memory_facts(self._choices) | _idle_gpu_facts(self._choices)
        self._engine = Engine(self._choices)
        self._choices = self._engine.choices  # it may have fallen back
        self.name = str(self._choices.backend_name)
        moments = self._choices.inputs.sample_moments()
        return Runner(self._engine, scoring, moments, self._choices.given.scale.response_thread)

    def describe(self) -> Description:
        self._description = self._engine.describe()
        facts = self._description.facts | {"concurrency": str(self._engine.concurrency)}
        return self._description._replace(facts=facts | self._machine_facts)

    def write_trace(self, runner: Runner, overlaps: bool, folder: Path) -> None:
        write_trace(self._engine.call(trace_backend, runner.first_batches, overlaps), folder)

    def facts(self, runner: Runner, is_timed: bool, measures_peaks: bool) -> SystemFacts:
        choices = self._choices
        md5 = choices.checkpoint_md5()
        fields: dict[str, Any] = {
            "model": model_facts(choices.given.model, choices.model),
            "fallback_reason": choices.fallback_reason,
            "plan": choices.model.plan,
            "plan_reason": choices.model.plan_reason,
            "checkpoint_md5": md5,
        }
        if is_timed:
            sampling = choices.given.sampling
            fields["work"] = needed_work(choices.inputs, sampling, runner.first_batches)
        if measures_peaks:
            fields["peak_rates"] = self._peak_rates()
        obstacles = list(model_obstacles(choices, md5))
        return SystemFacts(choices.chosen_options(), choices.config.device, obstacles, fields)

    def close(self) -> None:
        self._engine.close()

    def _peak_rates(self) -> PeakRates | None:
        """Is None where one process on this machine's CPU or GPU did not do the work."""
        choices = self._choices
        dtype = self._description.dtype
        is_here = choices.config.device != IPU and not choices.has_workers
        if not is_here or choices.backend_name == NULL_BACKEND or dtype not in FORMATS:
            return None
        peaks = Peaks(choices.config.device, choices.config.threads, _PEAK_SECONDS, _PEAK_BYTES)
        try:
            return PeakRates(
                operations_per_second=peaks.operations_per_second(dtype),
                bytes_per_second=peaks.bytes_per_second(),
            )
        except torch.cuda.OutOfMemoryError:  # the backend has filled the card
            return None


class _MeasuredEndpoint(MeasuredSystem):
    name = HTTP_BACKEND

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._config = checked_config(settings, HTTP_BACKEND, settings.machine.device or CPU)
        self._data = data_settings(settings)
        self.dataset = dataset_for_endpoint(settings)
        if settings.scale.asks_for_workers:
            log.warning("One process asks an endpoint, so workers make no difference.")

    def start(self, needs_labels: bool = False) -> Runner:
        settings = self._settings
        client = EndpointClient(self._config.options, self.dataset.task.wanted)
        if client.outputs and not self.dataset.task.wanted:
            self._require_outputs(client.outputs)
            self.dataset = self.dataset.for_outputs(client.outputs)
        scoring = Scoring.of(self.dataset, client.outputs, self._data.metric)
        if needs_labels:
            scoring.require_labels("an accuracy run")
        samples = len(self.dataset.task.query_nodes)
        self._endpoint = Endpoint(client, settings.batch_size_for(samples))
        has_response_thread = settings.scale.response_thread
        return Runner(self._endpoint, scoring, None, has_response_thread, client.take_client_limit)

    def describe(self) -> Description:
        return Description(self._endpoint.client.describe(), UNKNOWN_DTYPE, None, None)

    def write_trace(self, runner: Runner, overlaps: bool, folder: Path) -> None:
        log.warning("An endpoint's work cannot be seen from here, so there is no trace.")

    def facts(self, runner: Runner, is_timed: bool, measures_peaks: bool) -> SystemFacts:
        options = self._config.options | chosen_data_options(self._data, self.dataset)
        options |= {
            "device": self._config.device,
            "threads": self._config.threads,
            "max_batchsize": self._endpoint.max_batchsize,
        }
        fields: dict[str, Any] = {"model": ENDPOINT_MODEL, "checkpoint_md5": None}
        if is_timed:
            fields["client_limit"] = runner.client_limit
        obstacle = "an endpoint answered, whose model and machine are not known here"
        return SystemFacts(options, self._config.device, [obstacle], fields)

    def close(self) -> None:
        self._endpoint.close()

    def _require_outputs(self, outputs: int) -> None:
        """A model may know classes that no node has."""
        task = self.dataset.task
        if outputs == task.class_count:
            return
        is_igbh = self.dataset.is_igbh
        has_classes = outputs > 1 and task.has_labels(task.query_nodes)
        if is_igbh or (has_classes and outputs < task.class_count):
            hint = "; --num-classes chooses IGBH's label set" if is_igbh else ""
            raise InputError(
                f"the endpoint gives {outputs:,} outputs, and the dataset has "
                f"{task.class_count:,} classes{hint}"
            )


def _memory_facts(choices: Choices) -> dict[str, str]:
    """Says how the features lie on a machine of several NUMA nodes, and warns if that is chance."""
    nodes = numa.shared_nodes()
    if len(nodes) < 2 or choices.given.scale.ray_address or choices.config.device != CPU:
        return {}
    if not (obstacle := numa.obstacle()):
        return {"memory_policy": f"interleaved over {len(nodes)} NUMA nodes"}
    if obstacle == numa.FORBIDDEN:
        log.warning("The features may fill one NUMA node, because %s; %s.", obstacle, numa.REMEDY)
    return {"memory_policy": f"none was set, because {obstacle}"}


def _idle_gpu_facts(choices: Choices) -> dict[str, str]:
    if not is_gpu(choices.device) or choices.given.scale.ray_address:
        return {}
    count = torch.cuda.device_count()
    if (idle := count - max(1, len(choices.affinities))) <= 0:
        return {}
    log.warning("This run leaves %d of %d GPUs idle; --workers auto uses them all.", idle, count)
    return {"idle_gpus": str(idle)}


def dataset_for_endpoint(settings: EngineSettings) -> Dataset:
    """Gives only the samples and their labels, so no self-loops are added."""
    data = data_settings(settings)
    classes = DEMO_CLASSES if settings.is_demo else None
    self_loops = None if data.store or classes else False
    return open_with_task(data, settings, classes, self_loops)
