"""Describes what ran: the options, the graph, the model, and what keeps it from being submitted."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import to_jsonable_python

from rgat_bench.backends.registry import NULL_BACKEND
from rgat_bench.engine.resolve import Choices
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.links import BestTargets
from rgat_bench.harness.loadgen import lg
from rgat_bench.harness.official import CHECKPOINT_MD5, CLASSES, SAMPLES, SECONDS, is_official
from rgat_bench.models.base import Model
from rgat_bench.models.registry import MODELS, OFFICIAL_MODEL, ModelSettings
from rgat_bench.options.settings import OFFICIAL_FANOUTS
from rgat_bench.runtime.result import EMBEDDED_AHEAD, GENERATED, GraphFacts, ModelFacts
from rgat_bench.runtime.settings import RunSettings


def run_args(settings: RunSettings, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the value of every option, as `results.json` records it and `run` takes it."""
    model = settings.model
    chosen = options | {"model_name": str(model.module or model.model_name)}
    if settings.is_demo:  # with its folder named, a repeat would no longer be the demo
        chosen |= {"dataset": None, "dataset_path": None, "model_path": model.model_path}
    return to_jsonable_python(settings.flat() | chosen, serialize_unknown=True)


def graph_facts(dataset: Dataset, outputs: int) -> GraphFacts:
    return GraphFacts(
        node_type=dataset.task.node_type,
        classes=outputs,
        nodes=sum(dataset.graph.node_counts.values()),
        edges=sum(len(sources) for _, sources in dataset.graph.adjacency.values()),
        widths=dataset.schema.widths,
        digest=dataset.digest(),
        samples_digest=dataset.task.samples_digest(),
        is_users=dataset.is_users,
        sample_name=str(dataset.task) if dataset.task.wanted else None,
    )


def model_facts(given: ModelSettings, model: Model) -> ModelFacts:
    return ModelFacts(
        name=str(given.module) if given.module else MODELS[given.model_name].title,
        convolutions=model.convolution_names,
        digest=model.weights_digest,
    )


def model_obstacles(choices: Choices, checkpoint_md5: str | None) -> Iterator[str]:
    model = choices.given.model
    if model.conf_name != OFFICIAL_MODEL:
        yield "the model is not R-GAT"
    elif choices.backend_name == NULL_BACKEND:
        yield "the null backend computes nothing"
    elif model.random_weights:
        yield "the weights are random"
    elif checkpoint_md5 != CHECKPOINT_MD5:
        yield "the checkpoint is not MLCommons' RGAT.pt"
    if choices.inputs.fanouts != OFFICIAL_FANOUTS:
        yield "the fan-outs are not 15,10,5"


def obstacles(dataset: Dataset, of_system: list[str], test: lg.TestSettings) -> Iterator[str]:
    """Yields each reason why the run could not be submitted in the closed division."""
    if dataset.generated:
        yield GENERATED
    elif not is_official(dataset):
        yield f"the dataset is not IGBH-full with {CLASSES:,} classes and {SAMPLES:,} samples"
    yield from of_system
    if isinstance(dataset.task.wanted, BestTargets):
        yield EMBEDDED_AHEAD
    if test.scenario != lg.TestScenario.Offline:
        yield "only Offline can be submitted"
    if test.mode == lg.TestMode.AccuracyOnly:
        if test.accuracy_sample_count_override < len(dataset.task.query_nodes):
            yield "some samples are left out"
        return
    if test.min_duration_ms < 1e3 * SECONDS:
        yield f"the minimum duration is below {SECONDS} s"
    if test.min_query_count < SAMPLES:
        yield f"the minimum sample count is below {SAMPLES:,}"
    if test.performance_sample_count_override < len(dataset.task.query_nodes):
        yield "some samples are not loaded"
    if not test.sample_concatenate_permutation:
        yield "samples are not issued equally often"
    if test.performance_issue_same or test.performance_issue_unique:
        yield "a conf file chooses the samples"
