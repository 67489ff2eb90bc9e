"""Chooses, for a relation in a layer, whether to project its rows before or after aggregating them.

Both orders give the same sum. Projecting first multiplies each distinct source once, and
aggregating first multiplies each target that has an edge once.
"""

from typing import NamedTuple

import numpy as np

from rgat_bench.files.compiled import kept_kernel
from rgat_bench.graph.topology import Adjacency

# On a CPU, projecting first stores rows and reads them again, so it must save this much.
_MIN_SAVED_SHARE = 0.25
MIN_SAVED_ROWS = 32
# The operations that tensor cores do while memory moves one byte, keyed by bytes per value.
_OPERATIONS_PER_BYTE = {1: 400, 2: 200, 4: 35}


def fewest_projected_rows(edges: Adjacency) -> int:
    """Counts the rows that the cheaper of the two orders multiplies."""
    return min(len(np.unique(edges.sources)), int(np.count_nonzero(np.diff(edges.offsets))))


@kept_kernel()
def sources_to_project_first(
    offsets: np.ndarray, sources: np.ndarray, target_count: int, source_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Chooses the order for one batch on a CPU, where the products dominate the cost.

    Returns the distinct sources and their indices in that list, or empty arrays to aggregate first.
    """
    live_targets = 0  # those that have an edge
    for target in range(target_count):
        live_targets += offsets[target + 1] > offsets[target]
    max_sources = max(0, live_targets - max(int(_MIN_SAVED_SHARE * live_targets), MIN_SAVED_ROWS))
    nodes, is_listed, count = np.empty(max_sources, np.int64), np.zeros(source_count, np.bool_), 0
    for source in sources[: offsets[target_count]]:
        if not is_listed[source]:
            if count == max_sources:
                return np.empty(0, np.int64), np.empty(0, np.int64)
            nodes[count], is_listed[source] = source, True
            count += 1
    places = np.empty(source_count, np.int64)
    for place in range(count):
        places[nodes[place]] = place
    return nodes[:count], places


class LayerSizes(NamedTuple):
    """The padded sizes of one layer on a GPU."""

    inputs: int
    heads: int
    hidden: int
    row_bytes: int
    value_bytes: int


def gpu_projects_first(edges: Adjacency, sizes: LayerSizes) -> bool:
    """Chooses the order once, from a typical batch, on a GPU, where memory traffic dominates."""
    offsets, sources = edges
    senders, targets = np.count_nonzero(np.bincount(sources)), len(offsets) - 1
    product = 2 * sizes.inputs * sizes.hidden / _OPERATIONS_PER_BYTE[sizes.value_bytes]
    projected = sizes.hidden * max(2, sizes.value_bytes)  # 8-bit products are written in 16
    sums = sizes.heads * sizes.inputs * sizes.value_bytes
    project_first = senders * max(product, sizes.row_bytes + projected) + len(sources) * projected
    aggregate_first = len(sources) * sizes.row_bytes + targets * (
        sums + max(product, sums + 8 * sizes.hidden)
    )
    return bool(project_first <= aggregate_first)
