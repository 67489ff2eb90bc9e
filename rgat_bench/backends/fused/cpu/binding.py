"""Describes a graph, its features and a subgraph to compiled code, by their addresses."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from rgat_bench.backends.fused.cpu.pointers import address_of, records
from rgat_bench.backends.fused.cpu.records import (
    Edges,
    Nodes,
    Rows,
    StoredGraph,
    StoredRelation,
)
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Adjacency, Attribute
from rgat_bench.network.description import FEATURES, Table
from rgat_bench.network.edges import as_rows
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

_MIN_DEGREE = 4095  # a tile has room for this many edges, whatever the fan-outs


class Bindings:
    """Keeps the arrays whose addresses it has given out."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    def array(self, values: object, dtype: type = np.int64) -> int:
        """An array that is contiguous and of this type is not copied."""
        self._arrays.append(np.ascontiguousarray(values, dtype))
        return address_of(self._arrays[-1])

    def records(self, kind: type, items: list) -> int:
        self._arrays.append(records(kind, items))
        return address_of(self._arrays[-1])

    def edges(self, adjacency: Adjacency, places: np.ndarray | None = None) -> Edges:
        ends = self.array(adjacency.offsets), self.array(adjacency.sources, np.int32)
        return Edges(*ends, 0 if places is None else self.array(places))


class BoundGraph(Bindings):
    def __init__(
        self,
        sampler: NeighbourSampler,
        features: Mapping[str, FeatureTable],
        attributes: Mapping[Table, Attribute],
    ) -> None:
        super().__init__()
        self.max_degree = max(*sampler.fanouts, _MIN_DEGREE)
        graph, hops = sampler.graph, range(len(sampler.fanouts))
        self.types, self.relations = list(graph.node_counts), list(graph.adjacency)
        self.node_counts = graph.node_counts
        self.features = {name: _contiguous(features[name]) for name in self.types}
        self.inputs = {Table(FEATURES, name): table for name, table in self.features.items()}
        for table, attribute in attributes.items():
            values = np.ascontiguousarray(as_rows(graph.attributes[attribute]), np.float32)
            self.inputs[table] = FeatureTable.over(values)
        self.rows = [_rows_of(table) for table in self.inputs.values()]
        relations = [
            StoredRelation(
                *self.edges(adjacency)[:2],
                edge_count=len(adjacency.sources),
                source_type=self.types.index(relation.source),
                target_type=self.types.index(relation.target),
                streams=self.array([sampler.stream(relation, hop) for hop in hops]),
                has_data=relation in graph.relations_with_data,
            )
            for relation, adjacency in graph.adjacency.items()
        ]
        stored = StoredGraph(
            node_counts=self.array(list(graph.node_counts.values())),
            inputs=self.records(Rows, self.rows),
            input_types=self.array([self.types.index(table.node_type) for table in self.inputs]),
            input_count=len(self.inputs),
            type_count=len(self.types),
            relations=self.records(StoredRelation, relations),
            relation_count=len(relations),
            seed_type=self.types.index(sampler.seed_type),
            fanouts=self.array(sampler.limits),
            hops=len(hops),
            max_degree=self.max_degree,
        )
        self.address = self.records(StoredGraph, [stored])


class BoundSubgraph(Bindings):
    def __init__(self, subgraph: Subgraph, graph: BoundGraph) -> None:
        super().__init__()
        nodes = [
            Nodes(self.array(subgraph.nodes[name]), self.array(subgraph.reached[name]))
            for name in graph.types
        ]
        self.node_records = self.records(Nodes, nodes)
        edges = [self.edges(subgraph.edges[r], subgraph.places.get(r)) for r in graph.relations]
        self.edge_records = self.records(Edges, edges)


class BoundGrowth:
    """Lists the words of each type's `NewRows`, and then those of each relation's `Patch`."""

    def __init__(self, additions: Additions, graph: BoundGraph) -> None:
        self._kept: list[object] = [additions]
        self.words: list[int] = []
        for name, table in graph.features.items():
            rows = additions.rows.get(name)
            length, address, scales = (0, 0, 0) if rows is None else self._encoded(rows, table)
            self.words += graph.node_counts[name], length, address, scales
        for edges in map(additions.edges.get, graph.relations):
            self.words += (
                (0, 0, 0, 0) if edges is None else (address_of(edges), edges.shape[1], 0, 0)
            )

    def _encoded(self, rows: np.ndarray, like: FeatureTable) -> tuple[int, int, int]:
        if like.rows.dtype is torch.float32 and not like.columns:
            self._kept.append(plain := np.ascontiguousarray(rows, np.float32))
            return len(rows), address_of(plain), 0
        self._kept.append(table := like.encoded(torch.tensor(rows, dtype=torch.float32)))
        stored = _rows_of(table)
        return len(rows), stored.address, stored.scales


def _contiguous(table: FeatureTable) -> FeatureTable:
    """Makes a table contiguous. A dataset's tables already are, so they are not copied."""
    scales = None if table.scales is None else table.scales.float().contiguous()
    return replace(table, rows=table.rows.contiguous(), scales=scales)


def _rows_of(table: FeatureTable) -> Rows:
    scales = 0 if table.scales is None else table.scales.data_ptr()
    return Rows(table.rows.data_ptr(), table.width, table.width * table.rows.itemsize, scales)
