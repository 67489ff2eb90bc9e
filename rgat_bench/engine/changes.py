"""Answers on a graph that one call has grown, and replaces features for all later calls."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.base import Workload
from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.balancing import PlainView
from rgat_bench.graph.features import FeatureTable, with_new_rows
from rgat_bench.host.machine import require_memory


@torch.no_grad()
def on_grown_graph(workload: Workload, ids: np.ndarray, additions: Additions) -> Tensor:
    """Runs the plain model on the CPU, for a backend that cannot take additions."""
    graph, model = workload.sampler.graph, workload.model.on_grown(additions)
    sampler = workload.sampler.on_grown(additions.applied_to(graph))
    if (
        sampler.disjoint
        and len(ids) > 1
        and not (model.depends_only_on_reach or model.whole_graph_reason)
    ):
        return torch.cat([on_grown_graph(workload, one, additions) for one in ids[:, None]])
    readers = {name: table.reader() for name, table in workload.features.items()}
    for name, new in additions.rows.items():
        readers[name] = with_new_rows(readers[name], graph.node_counts[name], new)
    subgraph = sampler.sample(ids)
    rows = {name: readers[name](nodes) for name, nodes in subgraph.nodes.items()}
    try:
        return model(subgraph, rows, sampler.seed_type)
    except (IndexError, RuntimeError, ValueError) as error:  # as an embedding for each node does
        cause = str(error).partition("\n")[0]
        raise InputError(f"the model fails on the graph with the additions: {cause}") from error


def prepared_update(
    features: dict[str, FeatureTable], node_type: str, ids: np.ndarray, rows: np.ndarray
) -> Callable[[], bool]:
    """Does all that can fail. The function that it returns says whether the table has moved."""
    given = features[node_type]
    table = given.balanced if isinstance(given, PlainView) else given
    encoded, moves = table.encoded(torch.tensor(rows, dtype=torch.float32)), not table.is_private
    if moves:
        require_memory(table.bytes, f"a copy of {node_type}'s features that can be changed")
        table = table.copied()

    def apply() -> bool:
        table.put(ids, encoded)
        features[node_type] = PlainView(table) if isinstance(given, PlainView) else table
        return moves

    return apply
