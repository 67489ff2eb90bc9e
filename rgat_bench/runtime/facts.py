"""Describes the graph and the model that ran, so that a result names them truly."""

from rgat_bench.graph.dataset import Dataset
from rgat_bench.models.registry import MODELS
from rgat_bench.runtime.resolve import ResolvedRun
from rgat_bench.runtime.result import GraphFacts, ModelFacts


def graph_facts(dataset: Dataset) -> GraphFacts:
    return GraphFacts(
        node_type=dataset.seed_type,
        classes=dataset.class_count,
        nodes=sum(dataset.graph.node_counts.values()),
        edges=sum(len(sources) for _, sources in dataset.graph.adjacency.values()),
        widths=dataset.schema.widths,
        digest=dataset.digest(),
        samples_digest=dataset.samples_digest(),
        is_users=dataset.is_users,
    )


def model_facts(run: ResolvedRun) -> ModelFacts:
    given = run.given.model
    return ModelFacts(
        name=str(given.module) if given.module else MODELS[given.model_name].title,
        convolutions=run.model.convolution_names,
        digest=run.model.weights_digest,
    )
