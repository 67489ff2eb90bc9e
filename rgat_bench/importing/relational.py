"""Makes `RGCNConv` do on every subgraph what it does on the whole graph.

Where pyg-lib is installed, PyG multiplies by segments if the graph's largest relation is large.
It then aggregates once over all relations, and otherwise once for each, which differs for a mean.
"""

from functools import partial
from typing import Any

import numpy as np
import torch_geometric.backend
import torch_geometric.typing
from torch import Tensor
from torch_geometric.nn import RGCNConv

from rgat_bench.graph.source import GraphSource
from rgat_bench.importing.calling import Call, Caller, CallStack
from rgat_bench.importing.probes import FITTING_NODES


def settle_aggregations(caller: Caller, dataset: GraphSource) -> str | None:
    """Changes the module's layers. Names one whose choice only the whole graph can show."""
    layers = {name: each for name, each in caller.module.named_modules() if _has_a_choice(each)}
    edge_count = sum(len(edges.sources) for edges in dataset.graph.adjacency.values())
    if not any(_aggregates_once(layer, edge_count) for layer in layers.values()):
        return None
    trial = caller.converted()
    probe = caller.probe(dataset, FITTING_NODES)
    with (calls := _EdgeTypes()).watching(trial.module):
        trial.on(probe)
    for name, given in calls.given.items():
        keys = (key for key, rows in probe.attributes.items() if all(map(rows.equal, given)))
        if (key := next(keys, None)) is None:
            return f"{name} (RGCNConv) aggregates in a way that depends on the graph's size"
        if _aggregates_once(layers[name], int(np.bincount(caller.attributes[key]).max())):
            layers[name].forward = partial(_over_all_relations, layers[name])
    return None


class _EdgeTypes(CallStack):
    def __init__(self) -> None:
        super().__init__()
        self.given: dict[str, list[Tensor]] = {}

    def entered(self, call: Call) -> None:
        if _has_a_choice(call.layer):
            arguments = dict(zip(("x", "edge_index", "edge_type"), call.arguments, strict=False))
            arguments |= call.named
            rows = arguments["x"][0] if isinstance(arguments["x"], tuple) else arguments["x"]
            is_plain = isinstance(rows, Tensor) and rows.is_floating_point()
            if is_plain and isinstance(arguments["edge_index"], Tensor):
                self.given.setdefault(call.name, []).append(arguments["edge_type"])


def _has_a_choice(layer: Any) -> bool:
    if not (torch_geometric.typing.WITH_SEGMM and type(layer).forward is RGCNConv.forward):
        return False
    is_decomposed = layer.num_bases is not None or layer.num_blocks is not None
    return not is_decomposed and layer.aggr not in ("add", "sum") and "forward" not in vars(layer)


def _aggregates_once(layer: Any, largest_relation: int) -> bool:
    """PyG's heuristic only grows with the relation, so a subgraph never says yes alone."""
    if (chosen := torch_geometric.backend.use_segment_matmul) is not None:
        return chosen
    sizes = layer.num_relations, largest_relation, *layer.weight.shape[1:]
    return torch_geometric.backend.use_segment_matmul_heuristic(*sizes)


def _over_all_relations(layer: Any, x: Any, edge_index: Tensor, edge_type: Tensor) -> Tensor:
    senders, receivers = x if isinstance(x, tuple) else (x, x)
    sources, targets = edge_index if layer.flow == "source_to_target" else edge_index.flip(0)
    messages = senders.new_empty(sources.size(0), layer.out_channels)
    for number, weights in enumerate(layer.weight):
        is_own = edge_type == number
        messages[is_own] = senders[sources[is_own]] @ weights
    out = layer.aggr_module(messages, targets, dim_size=receivers.size(0))
    if layer.root is not None:
        out = out + receivers @ layer.root
    return out if layer.bias is None else out + layer.bias
