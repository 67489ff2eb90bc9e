"""Joins PyG graphs into a batch, padded to a fixed size."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from torch_geometric.data import Batch

from rgat_bench.errors import InputError
from rgat_bench.padding.attributes import BatchConformer, Owners, store_of
from rgat_bench.padding.dense import dense
from rgat_bench.padding.size import GRAPHS, AnyData, BatchPart, FixedSize, counts_of, stores_of
from rgat_bench.padding.trimming import trim
from rgat_bench.padding.values import Attribute, attributes_of

Oversize = Literal["error", "skip", "trim-nodes", "trim-edges", "trim-both"]
_TRIMMED = {
    "error": (),
    "skip": (),
    "trim-nodes": ("nodes",),
    "trim-edges": ("edges",),
    "trim-both": ("nodes", "edges"),
}
# These index the source graph, so the user's pad value could be out of range.
_ID_PAD_VALUES = {"n_id": 0, "e_id": 0, "input_id": -1}


@dataclass(frozen=True)
class FixedSizeCollater:
    """Serves as a `collate_fn`. The padding is an extra graph, so it never touches a real node."""

    size: FixedSize
    oversize: Oversize = "error"
    """A skipped batch comes out as None."""
    masks: bool = True
    """Adds `nodes_mask`, `edges_mask` and `graphs_mask`, true for what is real."""
    graph_attributes: Collection[str] = ()
    """These attributes, such as "y", are graph-level even in a graph with a single node."""
    examples: Sequence[AnyData] = ()
    """Every batch gets the types of these graphs, even if none of its own graphs has them."""

    def __post_init__(self) -> None:
        if self.oversize not in _TRIMMED:
            raise InputError(f"oversize is {self.oversize!r}, not one of {', '.join(_TRIMMED)}")

    @cached_property
    def _conformer(self) -> BatchConformer:
        return BatchConformer(self.graph_attributes)

    def __call__(self, graphs: Sequence[AnyData]) -> Batch | None:
        if not graphs:
            raise InputError("a batch needs a graph")
        graphs, owners = self._conformer.conform([dense(g) for g in (*self.examples, *graphs)])
        graphs = graphs[len(self.examples) :]
        while excess := list(self.size.excess(counts := counts_of(graphs))):
            if self.oversize == "skip":
                return None
            allowed = (e for e in excess if e[0].level in _TRIMMED[self.oversize])
            if not (
                trimmed := next(filter(None, (trim(graphs, *e, owners) for e in allowed)), None)
            ):
                raise self.size.refusal("a batch", counts)
            graphs = trimmed
        missing = {part: self.size.budget(part) - count for part, count in counts.items()}
        padding = [self._padding(graphs[0], missing, owners)] if missing[GRAPHS] else []
        if missing[GRAPHS] > 1:
            padding += [self._padding(graphs[0], {}, owners)] * (missing[GRAPHS] - 1)
        batch = Batch.from_data_list([*graphs, *padding])
        for part, store in [*stores_of(batch).items(), (GRAPHS, batch)] * self.masks:
            store[f"{part.level}_mask"] = torch.arange(self.size.budget(part)) < counts[part]
        return batch

    def _padding(self, like: AnyData, amounts: Mapping[BatchPart, int], owners: Owners) -> AnyData:
        graph, probe = copy.copy(like), copy.copy(like)
        for store, probed in zip(graph.node_stores, probe.node_stores, strict=True):
            store.num_nodes = amounts.get(BatchPart("nodes", store._key), 0)
            probed.num_nodes = 1  # so that its ids have an increment, even if `like` has no nodes
        for source in attributes_of(probe):
            owner = owners.get((source.store._key, source.name), GRAPHS)
            target = Attribute(graph, store_of(graph, source.store._key), source.name)
            length = None if owner == GRAPHS else amounts.get(owner, 0)
            pad_value = _ID_PAD_VALUES.get(source.name, self.size.pad_value(owner))
            target.store[target.name] = _blank(source, target, pad_value, length)
        return graph


def combine(micro_batches: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    """Joins each input on dimension 0, with no offsets, for a device that splits them again."""
    if len({tuple(tensor.shape for tensor in inputs) for inputs in micro_batches}) != 1:
        raise InputError("combine needs one or more micro-batches, all padded to the same shapes")
    return tuple(torch.cat(tensors) for tensors in zip(*micro_batches, strict=True))


def _blank(source: Attribute, target: Attribute, pad_value: float, length: int | None) -> Any:
    def blank(name: str, leaf: Any) -> Any:
        if not source.increment(name, leaf).any():
            return source.blank(name, leaf, pad_value, length)
        # Ids name the padding graph's first node or, if it has none, the node before it.
        zeros = source.blank(name, leaf, 0, length)
        first = target.increment(name, zeros).clamp(max=1) - 1
        return zeros + (first.to(zeros) if isinstance(zeros, Tensor) else int(first))

    return source.mapped(blank)
