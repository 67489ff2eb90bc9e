"""Opens the system that a run measures, which is an engine or an endpoint, and describes it."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rgat_bench.backends.registry import HTTP_BACKEND, NULL_BACKEND
from rgat_bench.datasets.generated.demo import DEMO_CLASSES
from rgat_bench.datasets.link_tasks import LinkTask
from rgat_bench.datasets.opening import open_with_task, take_listed_nodes
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.datasets.registry import TaskSettings
from rgat_bench.endpoints.client import EndpointClient
from rgat_bench.endpoints.client_questions import GraphQuestions, Subject
from rgat_bench.endpoints.client_replay import ReplayedQuestions, RequestFile
from rgat_bench.engine.choice import checked_config
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.inputs import data_settings
from rgat_bench.engine.local_backend import Description
from rgat_bench.engine.look_ahead import require_no_sample_times
from rgat_bench.engine.resolve import Choices, chosen_data_options, resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.formats import FORMATS
from rgat_bench.graph.scoring import Scoring
from rgat_bench.harness.endpoint import Endpoint
from rgat_bench.harness.postprocess import Unscored
from rgat_bench.harness.runner import Runner
from rgat_bench.harness.sut import QSL
from rgat_bench.host import numa
from rgat_bench.host.devices import CPU, IPU, is_gpu
from rgat_bench.records.progress import log
from rgat_bench.records.results import UNKNOWN_DTYPE
from rgat_bench.runtime.facts import model_facts, model_obstacles
from rgat_bench.runtime.peaks import Peaks
from rgat_bench.runtime.result import REQUESTS_DIGEST, ModelFacts, PeakRates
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

    dataset: Dataset | None
    """Is None if the samples are a file's requests."""
    sample_count: int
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
    if settings.backend.replayed:
        return _EndpointOnRequests(settings)
    if settings.backend.backend == HTTP_BACKEND:
        return _EndpointOnGraph(settings)
    return _MeasuredEngine(settings)


class _MeasuredEngine(MeasuredSystem):
    def __init__(self, settings: EngineSettings) -> None:
        self._choices = resolve(settings, owns_process=True)
        self.dataset = self._choices.dataset
        self.sample_count = len(self.dataset.task.query_nodes)

    def start(self, needs_labels: bool = False) -> Runner:
        scoring = self._choices.scoring()
        if needs_labels:
            scoring.require_labels("an accuracy run")
        self._machine_facts = _memory_facts(self._choices) | _idle_gpu_facts(self._choices)
        self._engine = Engine(self._choices)
        self._choices = self._engine.choices  # it may have fallen back
        self.name = str(self._choices.backend_name)
        has_response_thread = self._choices.given.scale.response_thread
        return Runner.for_task(self._engine, scoring, has_response_thread=has_response_thread)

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
    _endpoint: Endpoint

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._config = checked_config(settings, HTTP_BACKEND, settings.machine.device or CPU)
        if settings.scale.asks_for_workers:
            log.warning("One process asks an endpoint, so workers make no difference.")

    def describe(self) -> Description:
        return Description(self._endpoint.client.describe(), UNKNOWN_DTYPE, None, None)

    def write_trace(self, runner: Runner, overlaps: bool, folder: Path) -> None:
        log.warning("An endpoint's work cannot be seen from here, so there is no trace.")

    def facts(self, runner: Runner, is_timed: bool, measures_peaks: bool) -> SystemFacts:
        options = self._config.options | {
            "device": self._config.device,
            "threads": self._config.threads,
            "max_batchsize": self._endpoint.max_batchsize,
        }
        if self.dataset:
            options |= chosen_data_options(data_settings(self._settings), self.dataset)
        fields: dict[str, Any] = {"model": ENDPOINT_MODEL, "checkpoint_md5": None}
        if is_timed:
            fields["client_limit"] = runner.client_limit
        obstacle = "an endpoint answered, whose model and machine are not known here"
        return SystemFacts(options, self._config.device, [obstacle], fields)

    def close(self) -> None:
        self._endpoint.close()

    def _runner_options(self) -> dict[str, Any]:
        return {
            "has_response_thread": self._settings.scale.response_thread,
            "take_client_limit": self._endpoint.load.take_limit,
        }


class _EndpointOnRequests(_MeasuredEndpoint):
    dataset = None

    def __init__(self, settings: EngineSettings) -> None:
        require_replayable(settings)
        super().__init__(settings)
        self._file = RequestFile(self._config.options["requests"])
        self.sample_count = len(self._file.bodies)

    def start(self, needs_labels: bool = False) -> Runner:
        if needs_labels:
            raise InputError("--requests has no labels, and a conf file asks for an accuracy run")
        client = EndpointClient(self._config.options)
        self._endpoint = Endpoint(client, ReplayedQuestions(client, self._file), max_batchsize=1)
        lines = QSL(np.array(list(self._file.bodies)))
        return Runner(self._endpoint, lines, Unscored(), **self._runner_options())

    def describe(self) -> Description:
        description = super().describe()
        description.facts[REQUESTS_DIGEST] = self._file.digest()
        return description


class _EndpointOnGraph(_MeasuredEndpoint):
    dataset: Dataset

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.dataset = dataset_for_endpoint(settings)
        self.sample_count = len(self.dataset.task.query_nodes)
        if not settings.times.time_attribute:
            require_no_sample_times(self.dataset, models=())

    def start(self, needs_labels: bool = False) -> Runner:
        settings = self._settings
        subject = self._subject()
        client = EndpointClient(self._config.options)
        questions = GraphQuestions(client, subject)
        if questions.outputs and not subject.wanted:
            self._require_outputs(questions.outputs)
            if (fitting := self.dataset.for_outputs(questions.outputs)) is not self.dataset:
                take_listed_nodes(fitting, settings)
                self.dataset = fitting
        scoring = Scoring.of(self.dataset, questions.outputs, settings.data.metric)
        if needs_labels:
            scoring.require_labels("an accuracy run")
        samples = len(self.dataset.task.query_nodes)
        self._endpoint = Endpoint(client, questions, settings.batch_size_for(samples))
        return Runner.for_task(self._endpoint, scoring, **self._runner_options())

    def _subject(self) -> Subject:
        task = self.dataset.task
        node_types: tuple[str, ...] = (task.node_type,)
        if isinstance(task, LinkTask):
            node_types = task.relation.source, task.relation.target
        own_ids = OwnIds(self.dataset, self._settings.ids.id_attribute, node_types)
        return Subject(node_types, own_ids, self.dataset.clock, task.wanted)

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


def require_replayable(settings: EngineSettings) -> None:
    """Refuses the options that would have no effect on a file of requests."""
    unused = [*TaskSettings.options(), *settings.model.options(), *settings.sampling.options()]
    settings.refuse(unused, "--requests, whose lines are sent as they are")
    if (settings.max_batchsize or 1) > 1:
        raise InputError("each line of --requests is one request, so the batch size must be 1")


def dataset_for_endpoint(settings: EngineSettings) -> Dataset:
    """Gives only the samples and their labels, so no self-loops are added."""
    data = data_settings(settings)
    classes = DEMO_CLASSES if settings.is_demo else None
    self_loops = None if data.store or classes else False
    return open_with_task(data, settings, classes, self_loops)
