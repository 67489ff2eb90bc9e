"""Calls a module on a subgraph, in the form that `NeighborLoader(time_attr=...)` gives one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from rgat_bench.errors import InputError
from rgat_bench.graph.clock import LATEST
from rgat_bench.importing.arguments import graph_object
from rgat_bench.importing.calling import Caller
from rgat_bench.importing.probes import Probe
from rgat_bench.importing.signatures import parameters_of
from rgat_bench.sampling.subgraph import Subgraph

OF_THE_SEEDS = "seed_time", "batch", "batch_size"
_TYPE_ARGUMENTS = "entity_table", "node_type", "entity", "target_type", "seed_type"


def seeds_outputs(
    caller: Caller, subgraph: Subgraph, x: Mapping[str, Tensor], latest: int
) -> Tensor:
    """A seed that has no time is told the graph's `latest` moment."""
    data = _batch(caller, subgraph, x, latest)
    output = caller.module(**_arguments(caller, data))
    if isinstance(output, tuple | list):
        output = output[caller.output_place or 0]
    if isinstance(output, Mapping):
        output = output.get(caller.seed_type)
    counts = subgraph.reached[caller.seed_type]
    if not (isinstance(output, Tensor) and output.ndim < 3 and output.shape[:1] >= (counts[0],)):
        raise InputError(
            f"the model must return a row for each seed of the type {caller.seed_type}"
        )
    return output[: counts[0]].reshape(counts[0], -1)


def _batch(
    caller: Caller, subgraph: Subgraph, x: Mapping[str, Tensor], latest: int
) -> Data | HeteroData:
    clock = subgraph.graph.clock
    assert clock
    seed_type = caller.seed_type
    count = subgraph.reached[seed_type][0]

    def on_device(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(x[seed_type].device)

    edges = {relation: on_device(each.edge_index()) for relation, each in subgraph.edges.items()}
    attributes = {key: on_device(subgraph.read(key)) for key in caller.attributes}
    typed = caller.typed(Probe(dict(x), edges, attributes))
    data = graph_object(caller.signature, typed, caller.form)
    is_typed = isinstance(data, HeteroData)
    groups = subgraph.groups[seed_type][:count]
    seed_of_group = np.zeros(groups.max() + 1, np.int64)
    seed_of_group[groups] = np.arange(count)
    for name, ids in subgraph.nodes.items():
        nodes = data[name] if is_typed else data
        nodes.n_id = on_device(ids)
        nodes.batch = on_device(seed_of_group[subgraph.groups[name]])
        nodes.num_sampled_nodes = np.diff(subgraph.reached[name], prepend=0).tolist()
    for relation, each in subgraph.edges.items():
        ends = each.offsets[subgraph.reached[relation.target][:-1]]
        store = data[tuple(relation)] if is_typed else data
        store.num_sampled_edges = np.diff(ends, prepend=0).tolist()
    seeds = data[seed_type] if is_typed else data
    moments = subgraph.moments_of(seed_type)[:count]
    times = clock.times_of(np.where(moments == LATEST, latest, moments))
    seeds.seed_time = on_device(times.astype(clock.dtype) if clock.is_float else times)
    seeds.batch_size = count
    return data


def _arguments(caller: Caller, data: Data | HeteroData) -> dict[str, Any]:
    """A module that takes no edge index takes the whole batch first, as RelBench's do."""
    parameters = [p for p in parameters_of(caller.module) if p.kind != p.VAR_KEYWORD]
    stems = {each.name: each.name.removesuffix("_dict") for each in parameters}
    found: dict[str, Any] = {}
    if "edge_index" not in stems.values():
        found[parameters.pop(0).name] = data
    for each in parameters:
        name = caller.signature.arguments.get(each.name, stems[each.name])
        if (
            value := _value_of(str(name).removesuffix("_per_hop"), data, caller.seed_type)
        ) is not None:
            found[each.name] = value
        elif each.default is each.empty:
            raise InputError(f"the model's forward needs {each.name}, which a batch does not have")
    return found


def _value_of(name: str, data: Data | HeteroData, seed_type: str) -> Any:
    if name in _TYPE_ARGUMENTS:
        return seed_type
    if isinstance(data, Data):
        return data.get(name)
    if name in ("seed_time", "batch_size"):
        return data[seed_type][name]
    return data.collect(name, allow_empty=True) or None
