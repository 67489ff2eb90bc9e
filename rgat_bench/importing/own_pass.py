"""Calls a user's module on the user's own `Data` or `HeteroData`, as their script would.

This is the answer that all others are held to, so it shares no code with `arguments.py`, which
rebuilds a graph from our tables. It reads the object only through PyG's own accessors.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from rgat_bench.graph.topology import ONLY_TYPE
from rgat_bench.importing.allocations import Allocations
from rgat_bench.importing.calling import Caller, ModuleError, users_code
from rgat_bench.importing.signatures import Source
from rgat_bench.importing.whole_graph import require_room
from rgat_bench.options.settings import MAX_HOPS


def own_output(caller: Caller, given: Data | HeteroData, reason: str) -> Tensor | None:
    """Returns None if the module cannot take the object as it is, or cannot run on it.

    That is so where we convert the edges to another form, or where the object is only a part.
    """
    signature = caller.signature
    caller = caller.converted()
    if signature.takes_dicts != isinstance(given, HeteroData):
        return None
    allocations = Allocations(lambda size: require_room(size, "one step of the model", reason))
    try:
        with users_code(), allocations:  # the object's accessors may be the user's own too
            data = _in_the_modules_types(caller, given)
            named = {name: _read(data, source) for name, source in signature.arguments.items()}
            first = [named.pop(name) for name in list(named)[: signature.positional]]
            nodes = {name: range(store.num_nodes) for name, store in _node_stores(data).items()}
            return caller.output_of(lambda: caller.module(*first, **named), nodes)
    except ModuleError:
        return None


def _node_stores(data: Data | HeteroData) -> dict[str, Any]:
    if isinstance(data, Data):
        return {ONLY_TYPE: data}
    return {name: store for name, store in data.node_items() if len(store)}


def _in_the_modules_types(caller: Caller, given: Data | HeteroData) -> Data | HeteroData:
    """Returns a copy on the CPU, since a module may change its arguments in place."""

    def converted(values: Tensor) -> Tensor:
        dtype = caller.float_type or (torch.float32 if values.dtype == torch.bfloat16 else None)
        return values.detach().to("cpu", dtype if values.is_floating_point() else None, copy=True)

    data = copy.copy(given)
    for store in data.stores:
        store.update({key: converted(v) for key, v in store.items() if isinstance(v, Tensor)})
    for name, store in _node_stores(data).items():
        if name not in caller.form.featureless:
            store.x = torch.as_tensor(store.x).to(caller.examples[name].dtype)
    return data


def _read(data: Data | HeteroData, source: Source | str) -> Any:
    is_typed = isinstance(data, HeteroData)
    if source in (Source.GRAPH, Source.NOTHING):
        return data if source == Source.GRAPH else None
    if source in (Source.NODES_TO_TRIM, Source.EDGES_TO_TRIM):
        if not is_typed:
            return [0] * MAX_HOPS
        owners = data.node_types if source == Source.NODES_TO_TRIM else data.edge_types
        return {owner: [0] * MAX_HOPS for owner in owners}
    name = source if isinstance(source, str) else str(source.value)
    if is_typed:
        return data.collect(name, allow_empty=name == "x")
    return data.x if name == "x" else data[name]
