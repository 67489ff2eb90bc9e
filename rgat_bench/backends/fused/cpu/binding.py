"""Describes a graph, its features and a subgraph to compiled code, by their addresses."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rgat_bench.backends.fused.cpu.pointers import address_of, records
from rgat_bench.backends.fused.cpu.records import (
    CACHED_BYTES,
    Edges,
    Nodes,
    Rows,
    StoredGraph,
    StoredRelation,
)
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Adjacency, Attribute
from rgat_bench.network.description import FEATURES, Table
from rgat_bench.network.edges import as_rows
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph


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
        return Edges(
            offsets=self.array(adjacency.offsets),
            sources=self.array(adjacency.sources, np.int32),
            places=0 if places is None else self.array(places),
        )


class BoundGraph(Bindings):
    def __init__(
        self,
        sampler: NeighbourSampler,
        features: Mapping[str, FeatureTable],
        attributes: Mapping[Table, Attribute],
    ) -> None:
        super().__init__()
        graph = sampler.graph
        hops = range(len(sampler.fanouts))
        self.types = list(graph.node_counts)
        self.relations = list(graph.adjacency)
        self.node_counts = graph.node_counts
        self.features = {name: _contiguous(features[name]) for name in self.types}
        self.inputs = {Table(FEATURES, name): table for name, table in self.features.items()}
        for table, attribute in attributes.items():
            values = np.ascontiguousarray(as_rows(graph.attributes[attribute]), np.float32)
            self.inputs[table] = FeatureTable.over(values)
        self.rows = [rows_of(table) for table in self.inputs.values()]
        relations = [
            StoredRelation(
                offsets=self.array(adjacency.offsets),
                sources=self.array(adjacency.sources, np.int32),
                edge_count=len(adjacency.sources),
                source_type=self.types.index(relation.source),
                target_type=self.types.index(relation.target),
                streams=self.array([sampler.stream(relation, hop) for hop in hops]),
                has_data=relation in graph.relations_with_data,
                has_times=relation in graph.times,
                times=self.array(graph.times_of(relation)[0]),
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
            takes_latest=bool(graph.clock and graph.clock.takes_latest),
        )
        self.address = self.records(StoredGraph, [stored])


class BoundSubgraph(Bindings):
    def __init__(self, subgraph: Subgraph, graph: BoundGraph) -> None:
        super().__init__()
        nodes = [
            Nodes(
                ids=self.array(subgraph.nodes[name]),
                reached=self.array(subgraph.reached[name]),
                keys=self.array(subgraph.keys_of(name)) if subgraph.groups else 0,
            )
            for name in graph.types
        ]
        self.node_records = self.records(Nodes, nodes)
        edges = [self.edges(subgraph.edges[r], subgraph.places.get(r)) for r in graph.relations]
        self.edge_records = self.records(Edges, edges)


def _contiguous(table: FeatureTable) -> FeatureTable:
    """Makes a table contiguous. A dataset's tables already are, so they are not copied."""
    scales = None if table.scales is None else table.scales.float().contiguous()
    return replace(table, rows=table.rows.contiguous(), scales=scales)


def rows_of(table: FeatureTable) -> Rows:
    return Rows(
        address=table.rows.data_ptr(),
        width=table.width,
        row_bytes=table.width * table.rows.itemsize,
        scales=0 if table.scales is None else table.scales.data_ptr(),
        is_large=table.bytes > CACHED_BYTES,
    )
