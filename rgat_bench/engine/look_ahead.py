"""Refuses to answer from a graph with times, if nothing says whether a seed may see its future."""

from collections.abc import Iterable

import numpy as np

from rgat_bench.datasets.registry import NO_TIME
from rgat_bench.errors import InputError
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.topology import Attribute
from rgat_bench.models.base import Model

TIME_NAMES = "time", "edge_time"
REMEDY = (
    "If the model was trained to see only the past, give --time-attribute with the attribute's "
    f"name, and otherwise give --time-attribute {NO_TIME}"
)


def unread_times(source: GraphSource, models: Iterable[Model]) -> dict[Attribute, np.ndarray]:
    """Returns nothing if the models read any of the times, which they then handle themselves."""
    if any(key.name in TIME_NAMES for model in models for key in model.attributes):
        return {}
    return {
        key: values.reshape(-1)
        for key, values in source.attributes.items()
        if key.name in TIME_NAMES and values.shape[1:] in ((), (1,))
    }


def require_no_look_ahead(source: GraphSource, model: Model) -> None:
    """Checks the nodes that have times of their own, for one of the user's modules."""
    times = unread_times(source, [model])
    seed_type = model.schema.seed_type
    own = times.get(Attribute(seed_type, "time"))
    if own is None or not len(own):
        return
    latest = _latest_within_reach(source, times, len(model.fanouts), seed_type)
    if not model.is_local:
        latest = np.fmax.reduce(np.concatenate(list(times.values())))
    if len(early := np.flatnonzero(own < latest)):
        raise InputError(
            f"the graph has {' and '.join(sorted({key.name for key in times}))}, which the model "
            f"does not read, and {seed_type} {early[0]} would see its future. {REMEDY}"
        )


def require_no_sample_times(dataset: Dataset, models: Iterable[Model]) -> None:
    """Pairs may have times, unless the graph has some too that the models do not read."""
    has_times = dataset.task.times is not None
    if has_times and (not dataset.task.wanted or unread_times(dataset, models)):
        raise InputError(f"the samples have times. {REMEDY}")


def _latest_within_reach(
    source: GraphSource, times: dict[Attribute, np.ndarray], hops: int, seed_type: str
) -> np.ndarray:
    kind = np.result_type(*times.values())
    never = -np.inf if kind.kind == "f" else np.iinfo(np.int64).min
    latest = {name: np.full(count, never) for name, count in source.node_counts.items()}
    for key in (key for key in times if not key.is_of_edges):
        latest[str(key.owner)] = np.fmax(latest[str(key.owner)], times[key])
    of_edges = {key: source.stored_attribute(key).reshape(-1) for key in times if key.is_of_edges}
    for _ in range(hops):
        further = {name: values.copy() for name, values in latest.items()}
        for relation, (offsets, sources) in source.graph.adjacency.items():
            own = (values for key, values in of_edges.items() if key.owner == relation)
            sent = np.fmax.reduce([latest[relation.source][sources], *own])
            if len(targets := np.flatnonzero(np.diff(offsets))):
                received = np.fmax.reduceat(sent, offsets[targets])
                further[relation.target][targets] = np.fmax(
                    further[relation.target][targets], received
                )
        latest = further
    return latest[seed_type]
