"""Chooses, for a relation in a layer, whether to project its rows before or after aggregating them.

Both orders give the same sum. Projecting first multiplies each distinct source once, and
aggregating first multiplies each target that has an edge once.
"""

from typing import NamedTuple

import numpy as np

from rgat_bench.graph.topology import Adjacency

# The operations that tensor cores do while memory moves one byte, keyed by bytes per value.
_OPERATIONS_PER_BYTE = {1: 400, 2: 200, 4: 35}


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
    senders = np.count_nonzero(np.bincount(sources))
    targets = len(offsets) - 1
    product = 2 * sizes.inputs * sizes.hidden / _OPERATIONS_PER_BYTE[sizes.value_bytes]
    projected = sizes.hidden * max(2, sizes.value_bytes)  # 8-bit products are written in 16
    sums = sizes.heads * sizes.inputs * sizes.value_bytes
    project_first = senders * max(product, sizes.row_bytes + projected) + len(sources) * projected
    aggregate_first = len(sources) * sizes.row_bytes + targets * (
        sums + max(product, sums + 8 * sizes.hidden)
    )
    return bool(project_first <= aggregate_first)
