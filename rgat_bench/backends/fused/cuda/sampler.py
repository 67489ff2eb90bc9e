"""Samples and relabels neighbours on the GPU, into buffers at fixed addresses."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from rgat_bench.backends.fused.cuda.buffers import BLOCK, Buffers, Capacity
from rgat_bench.backends.fused.cuda.graphs import DeviceGraph
from rgat_bench.backends.fused.cuda.kernels import draws
from rgat_bench.backends.fused.cuda.kernels.edges import weigh_edges
from rgat_bench.backends.streams import pinned
from rgat_bench.graph.topology import Relation
from rgat_bench.network.description import Aggregator
from rgat_bench.sampling.sampler import NeighbourSampler

_MAX_IDS_PER_NODE = 8  # above this many ids per reachable node, slots come from a hash table


class SampledNodes(NamedTuple):
    keys: Tensor
    """Is indexed by node number. The low half of a key is the node's id."""
    table: Tensor | None
    numbers: Tensor
    """Maps each slot to its node's number."""


class SampledEdges(NamedTuple):
    """The sources of target `v` are the nodes `senders[places[v, : degrees[v]]]`."""

    degrees: Tensor
    places: Tensor
    senders: Tensor


class GpuSampler:
    """Numbers nodes hop by hop, as `Subgraph` does, but in any order within a hop."""

    def __init__(
        self, sampler: NeighbourSampler, graph: DeviceGraph, capacity: Capacity, buffers: Buffers
    ) -> None:
        self._sampler = sampler
        self._graph = graph
        self._buffers = buffers
        self.capacity = capacity
        self.hops = len(sampler.fanouts)
        self.max_fanout = max(sampler.fanouts)
        self._columns = {name: i for i, name in enumerate([*capacity.nodes, *capacity.senders])}
        # Row h + 1 is for h hops. Four values per count give every count the same alignment.
        self._counts = buffers.new(torch.int32, self.hops + 2, len(self._columns), 4)
        self._salt = buffers.new(torch.int64, 1)  # an argument would be fixed in the CUDA graph
        self.nodes = {name: self._new_nodes(name) for name in capacity.nodes}
        self.edges: dict[Relation, SampledEdges] = {}
        self._sender_numbers: dict[Relation, Tensor] = {}
        for relation, senders in capacity.senders.items():
            targets = capacity.nodes[relation.target][-2]
            self.edges[relation] = SampledEdges(
                buffers.new(torch.int32, targets),
                buffers.new(torch.int32, targets, self.max_fanout),
                buffers.new(torch.int32, senders[-1]),
            )
            slots = len(self.nodes[relation.source].numbers)
            self._sender_numbers[relation] = buffers.new(torch.int32, slots)

    def reached(self, node_type: str, hops: int) -> Tensor:
        return self._counts[hops + 1, self._columns[node_type], :1]

    def sender_count(self, relation: Relation, hops: int) -> Tensor:
        """Counts the senders to targets within `hops` hops, which come first in `senders`."""
        return self._counts[hops + 2, self._columns[relation], :1]

    def all_reached(self) -> dict[str, list[int]]:
        """Waits for sampling to finish, and counts each type's nodes as `Subgraph.reached` does."""
        return dict(zip(self.nodes, self._counts[1:, : len(self.nodes), 0].T.tolist(), strict=True))

    def set_seeds(self, seeds: np.ndarray) -> None:
        seed_type = self._sampler.seed_type
        keys = pinned(self._sampler.seed_keys(seeds), self._buffers.device)
        self.nodes[seed_type].keys[: len(keys)].copy_(keys, non_blocking=True)
        self.reached(seed_type, 0).fill_(len(keys))
        if self._sampler.fresh:
            self._salt.fill_(self._sampler.salt())

    def sample(self) -> None:
        for nodes in self.nodes.values():
            nodes.numbers.fill_(draws.VACANT.value)
            if nodes.table is not None:
                nodes.table.fill_(draws.VACANT.value)
        for numbers in self._sender_numbers.values():
            numbers.fill_(draws.VACANT.value)
        seed_type = self._sampler.seed_type
        keys, table, numbers = self.nodes[seed_type]
        draws.enter_seeds[(cdiv(self.capacity.nodes[seed_type][0], BLOCK),)](
            keys, self.reached(seed_type, 0), table, len(numbers), numbers, BLOCK
        )
        for hop in range(self.hops):
            self._counts[hop + 2] = self._counts[hop + 1]
            for relation in self.edges:
                if self.capacity.nodes[relation.target][hop]:
                    self._draw(relation, hop)
        for relation in self.edges:
            self._resolve(relation)

    def weigh_edges(self, relation: Relation, aggregator: Aggregator, out: Tensor) -> None:
        """Gives `out`, which is laid out as the relation's `places`, each edge's weight."""
        edges = self.edges[relation]
        grid, shape = self._buffers.edge_grid(len(edges.degrees), self.max_fanout)
        weigh_edges[grid](
            *edges, self.reached(relation.target, self.hops - 1), self.nodes[relation.target].keys,
            self._graph[relation][0], out, aggregator.value, self.max_fanout, *shape,
        )  # fmt: skip

    def _new_nodes(self, node_type: str) -> SampledNodes:
        max_nodes = self.capacity.nodes[node_type][-1]
        slots = self._sampler.graph.node_counts[node_type]
        table = None
        if self._sampler.disjoint or slots > _MAX_IDS_PER_NODE * max_nodes:
            slots = next_power_of_2(max_nodes + max_nodes // 2 + 1)
            table = self._buffers.new(torch.int64, slots)
        return SampledNodes(
            self._buffers.new(torch.int64, max_nodes), table, self._buffers.new(torch.int32, slots)
        )

    def _draw(self, relation: Relation, hop: int) -> None:
        source, _, target = relation
        fanout = self._sampler.fanouts[hop]
        edges = self.edges[relation]
        keys, table, numbers = self.nodes[source]
        grid, shape = self._buffers.edge_grid(self.capacity.nodes[target][hop], fanout)
        draws.draw[grid](
            *self._graph[relation],
            self.nodes[target].keys, self.reached(target, hop - 1), self.reached(target, hop),
            self._sampler.stream(relation, hop), self._salt, fanout, edges.degrees, edges.places,
            table, len(numbers), numbers, keys, self.reached(source, hop + 1),
            self._sender_numbers[relation], self.sender_count(relation, hop),
            self.max_fanout, *shape,
        )  # fmt: skip

    def _resolve(self, relation: Relation) -> None:
        edges = self.edges[relation]
        grid, shape = self._buffers.edge_grid(len(edges.degrees), self.max_fanout)
        draws.resolve[grid](
            edges.degrees, edges.places, self.reached(relation.target, self.hops - 1),
            self.nodes[relation.source].numbers, self._sender_numbers[relation], edges.senders,
            self.max_fanout, *shape,
        )  # fmt: skip
