"""Decides which attributes are per-node or per-edge, and gives all graphs the same types."""

import copy
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from torch_geometric.data import HeteroData

from rgat_bench.errors import InputError
from rgat_bench.padding.size import AnyData, BatchPart, counts_of, stores_of
from rgat_bench.padding.values import NO_MEMBERS, Attribute, attributes_of

Owners = dict[tuple[Any, str], BatchPart]
"""Maps (type, name) to the nodes or edges that own an attribute. The rest are graph-level."""


class BatchConformer:
    """Remembers the types and shapes of earlier batches, and refuses a batch that differs."""

    def __init__(self, graph_attributes: Collection[str] = ()) -> None:
        self._graph_attributes = graph_attributes
        self._parts: list[BatchPart] = []
        self._earlier: dict[tuple, Any] = {}

    def conform(self, graphs: Sequence[AnyData]) -> tuple[list[AnyData], Owners]:
        """Gives `dense` graphs the same types, adding empty ones, and finds attribute owners."""
        if len({isinstance(graph, HeteroData) for graph in graphs}) > 1:
            raise InputError("a batch cannot mix Data and HeteroData")
        counts = [counts_of([graph]) for graph in graphs]
        parts = self._same_parts(graphs)
        graphs = [_with_parts(graph, parts) for graph in graphs]
        holders = defaultdict[tuple[Any, str], dict[int, Attribute]](dict)
        for number, graph in enumerate(graphs):
            for attribute in attributes_of(graph):
                holders[attribute.store._key, attribute.name][number] = attribute
        owners: Owners = {}
        for (key, name), held in holders.items():
            lengths = {number: attribute.length() for number, attribute in held.items()}
            fitting = [
                part
                for part in parts
                if part.type == key and (name not in self._graph_attributes or name == "edge_index")
                if all(lengths.get(number, 0) == n[part] for number, n in enumerate(counts))
            ]
            if owner := self._owner(list(held.values()), fitting, len(held) == len(graphs)):
                owners[key, name] = owner
                example = held[max(held, key=lambda number: lengths[number] or 0)]
                _same_shape([a for number, a in held.items() if lengths[number]], any_length=True)
                for graph in (g for g, n in zip(graphs, counts, strict=True) if not n[owner]):
                    store_of(graph, key)[name] = example.selected(NO_MEMBERS)
        return graphs, owners

    def _same_parts(self, graphs: Sequence[AnyData]) -> list[BatchPart]:
        parts = dict.fromkeys(part for graph in graphs for part in stores_of(graph))
        if parts.keys().isdisjoint(self._parts):
            self._parts = list(parts)
        if differing := sorted(map(str, parts.keys() ^ self._parts)):
            raise InputError(
                f"only some batches have {', '.join(differing)}; give the collater `examples`, "
                "a few graphs that have every type between them"
            )
        return self._parts

    def _owner(
        self, held: list[Attribute], fitting: list[BatchPart], in_all: bool
    ) -> BatchPart | None:
        """Picks an attribute's owner. If several fit, an earlier batch decides, then the name."""
        first = held[0]
        wanted = "edges" if "edge" in first.name or first.name.startswith("e_") else "nodes"
        choices: list[Any] = sorted(fitting, key=lambda part: part.level != wanted)
        if not fitting and not in_all:
            raise InputError(f"only some graphs of the batch have {first}")
        if not fitting:
            _same_shape(held)
        if in_all and all(other.shape() == first.shape() for other in held):
            choices.append(first.shape())
        choice = choices[0]
        if any(isinstance(leaf, Tensor) for _, leaf in first.leaves()):
            key = type(first.graph), first.store._key, first.name
            if (choice := self._earlier.setdefault(key, choice)) not in choices:
                was = (
                    f"a value for each of the {choice}" if isinstance(choice, BatchPart) else choice
                )
                raise InputError(
                    f"{first} has the shape {first.shape()}, and had {was} in an earlier batch; "
                    "give the collater `examples` or `graph_attributes`, or pad or delete it"
                )
        return choice if isinstance(choice, BatchPart) else None


def store_of(graph: AnyData, key: Any) -> Any:
    """Returns a type's store, creating it if needed. The key None gives the graph-level store."""
    return graph.stores[0] if key is None else graph[key]


def _with_parts(graph: AnyData, parts: Sequence[BatchPart]) -> AnyData:
    graph = copy.copy(graph)
    for part in parts:
        values = dict(store_of(graph, part.type))
        if part.type is not None:
            del graph[part.type]  # and added again, so that every batch has the types in one order
        store_of(graph, part.type).update(
            {"num_nodes": 0} | values if part.level == "nodes" else values
        )
    return graph


def _same_shape(held: list[Attribute], any_length: bool = False) -> None:
    shapes = [attribute.shape(any_length) for attribute in held]
    if others := [shape for shape in shapes if shape != shapes[0]]:
        raise InputError(
            f"{held[0]} has the shapes {shapes[0]} and {others[0]}, which no budget makes equal; "
            "pad or delete it"
        )
