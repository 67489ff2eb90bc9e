"""Joins PyG graphs into a batch, padded to a fixed size."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch_geometric.data import Batch

from rgat_bench.errors import InputError
from rgat_bench.sampling.fixed.attributes import Attributes, find_attributes
from rgat_bench.sampling.fixed.size import GRAPHS, AnyData, FixedSize, counts_of, stores_of
from rgat_bench.sampling.fixed.trimming import trim

Oversize = Literal["error", "skip", "trim-nodes", "trim-edges", "trim-both"]
_TRIMMED = {
    "error": (),
    "skip": (),
    "trim-nodes": ("nodes",),
    "trim-edges": ("edges",),
    "trim-both": ("nodes", "edges"),
}


@dataclass(frozen=True)
class FixedSizeCollater:
    """A `collate_fn`. The padding is one more graph, so it never touches a real node."""

    size: FixedSize
    oversize: Oversize = "error"
    """A skipped batch comes out as None."""
    masks: bool = True
    """Adds `nodes_mask`, `edges_mask` and `graphs_mask`, true for what is real."""
    graph_attributes: Collection[str] = ()
    """Names such as "y" that belong to a whole graph, even one that has a single node."""

    def __post_init__(self) -> None:
        if self.oversize not in _TRIMMED:
            raise InputError(f"oversize is {self.oversize!r}, not one of {', '.join(_TRIMMED)}")

    def __call__(self, graphs: Sequence[AnyData]) -> Batch | None:
        if not graphs:
            raise InputError("a batch needs a graph")
        graphs = [_with_node_counts(graph) for graph in graphs]
        attributes = find_attributes(graphs, self.graph_attributes)
        while excess := list(self.size.excess(counts := counts_of(graphs))):
            if self.oversize == "skip":
                return None
            allowed = (e for e in excess if e[0].level in _TRIMMED[self.oversize])
            if not (
                trimmed := next(filter(None, (trim(graphs, *e, attributes) for e in allowed)), None)
            ):
                raise self.size.refusal("a batch", counts)
            graphs = trimmed
        missing = {part: self.size.budget(part) - count for part, count in counts.items()}
        amounts = [missing, *[{}] * missing[GRAPHS]][: missing[GRAPHS]]
        padding = [self._padding(graphs[0], amount, attributes) for amount in amounts]
        batch = Batch.from_data_list([*graphs, *padding])
        for part, store in [*stores_of(batch).items(), (GRAPHS, batch)] * self.masks:
            store[f"{part.level}_mask"] = torch.arange(self.size.budget(part)) < counts[part]
        return batch

    def _padding(self, like: AnyData, amounts: dict, attributes: Attributes) -> AnyData:
        graph = copy.copy(like)
        for store in graph.stores:
            for name, value in list(store.items()):
                store[name] = _blank(value, self.size.graph_pad_value)
        for part, store in stores_of(graph).items():
            count, is_nodes = amounts.get(part, 0), part.level == "nodes"
            value = self.size.node_pad_value if is_nodes else self.size.edge_pad_value
            for name, dim in attributes[part].items():
                shape = list(store[name].shape)
                shape[dim] = count
                store[name] = store[name].new_full(shape, 0 if name == "edge_index" else value)
            if is_nodes:
                store.num_nodes = count
        return graph


def combine(micro_batches: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    """Joins each input on dimension 0, with no offsets, for a device that splits them again."""
    if len({tuple(tensor.shape for tensor in inputs) for inputs in micro_batches}) != 1:
        raise InputError("combine needs one or more micro-batches, all padded to the same shapes")
    return tuple(torch.cat(tensors) for tensors in zip(*micro_batches, strict=True))


def _with_node_counts(graph: AnyData) -> AnyData:
    graph = copy.copy(graph)
    for store in graph.node_stores:
        store.num_nodes = store.num_nodes
    return graph


def _blank(value: Any, pad_value: float) -> Any:
    if isinstance(value, Tensor):
        return torch.full_like(value, pad_value)
    return type(value)(pad_value) if isinstance(value, int | float) else type(value)()
