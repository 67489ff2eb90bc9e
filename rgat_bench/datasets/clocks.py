"""Finds the attribute that has a dataset's times."""

import numpy as np

from rgat_bench.datasets.registry import TimeSettings
from rgat_bench.errors import InputError
from rgat_bench.graph.clock import Clock
from rgat_bench.graph.dates import unit_of
from rgat_bench.graph.source import GraphSource

_LARGEST = np.iinfo(np.int64).max


def clock_for(dataset: GraphSource, settings: TimeSettings) -> Clock | None:
    if not (name := settings.attribute):
        return None
    found = {key: values for key, values in dataset.attributes.items() if key.name == name}
    if not found:
        known = ", ".join(sorted({key.name for key in dataset.attributes})) or "none"
        raise InputError(
            f"--time-attribute {name}: the graph has no such attribute with a number for each node "
            f"or edge; it has {known}"
        )
    if len({key.is_of_edges for key in found}) > 1:
        raise InputError(f"--time-attribute {name} must be of the nodes or of the edges, not both")
    for key, values in found.items():
        is_too_large = values.dtype == np.uint64 and values.max(initial=0) > _LARGEST
        if values.shape[1:] not in ((), (1,)) or values.dtype.kind not in "iuf" or is_too_large:
            raise InputError(
                f"{key} must be one int64 or float64 for each, not {values.dtype} "
                f"{list(values.shape)}"
            )
    if len({values.dtype.kind == "f" for values in found.values()}) > 1:
        raise InputError(f"the graph's {name} must be integers everywhere, or floats everywhere")
    latest = max(float(values[np.isfinite(values)].max(initial=0)) for values in found.values())
    return Clock(
        attribute=name,
        owners=frozenset(key.owner for key in found),
        dtype=np.result_type(*found.values()),
        takes_latest=settings.temporal_strategy == "last",
        unit=settings.time_unit or unit_of(latest),
        keeps_loops=dataset.has_self_loops,
    )
