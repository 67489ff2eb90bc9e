"""Samples around seed nodes and pads each subgraph. It needs neither pyg-lib nor torch-sparse."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rgat_bench.datasets.graph import Graph, Relation, compress
from rgat_bench.errors import InputError
from rgat_bench.sampling.fixed.attributes import find_attributes
from rgat_bench.sampling.fixed.collater import FixedSizeCollater, Oversize
from rgat_bench.sampling.fixed.size import AnyData, FixedSize, Part, stores_of
from rgat_bench.sampling.sampler import NeighbourSampler


class FixedSizeNeighbourLoader:
    """A batch has the nodes' attributes, their ids in `n_id`, and the edges but no edge attributes.

    The seeds come first. Their store has their number in `batch_size`, and in `input_id` their
    positions in `input_nodes`, padded with -1.
    """

    def __init__(
        self,
        data: AnyData,
        fanouts: Sequence[int],
        input_nodes: Tensor | None = None,
        *,
        input_type: str | None = None,
        batch_size: int = 1,
        size: FixedSize | None = None,
        oversize: Oversize = "error",
        shuffle: bool = False,
        seed: int = 0,
    ) -> None:
        """`input_nodes` is ids or a mask. With no `size`, a pass over the batches gives one."""
        self._data, self._stores = data, stores_of(data)
        self._seed_part = Part("nodes", input_type)
        if self._seed_part not in self._stores:
            raise InputError(f"input_type is {input_type!r}, which is not a node type of the data")
        if min(batch_size, *fanouts) < 1:
            raise InputError("batch_size and the fan-outs must be at least 1")
        every_node = torch.arange(self._stores[self._seed_part].num_nodes)
        self._seeds = every_node if input_nodes is None else every_node[input_nodes]
        self._attributes = find_attributes([data], ())
        self._graph, self._fanouts = _graph_of(data), tuple(fanouts)
        self._batch_size, self._shuffle = batch_size, shuffle
        self._rng = np.random.default_rng(seed)
        first_pass = self._subgraphs(copy.deepcopy(self._rng))
        self.size = size or FixedSize.from_loader(graph for graph, _ in first_pass)
        self._collate = FixedSizeCollater(self.size, oversize)

    def __iter__(self) -> Iterator[AnyData]:
        for graph, positions in self._subgraphs(self._rng):
            if (padded := self._collate([graph])) is not None:
                batch = type(graph).from_dict(padded.to_dict())  # a Batch has its own batch_size
                store = stores_of(batch)[self._seed_part]
                store.batch_size = len(positions)
                store.input_id = pad(positions, (0, self._batch_size - len(positions)), value=-1)
                yield batch

    def _subgraphs(self, rng: np.random.Generator) -> Iterator[tuple[AnyData, Tensor]]:
        count, seed_type = len(self._seeds), str(self._seed_part.type)
        order = torch.from_numpy(rng.permutation(count) if self._shuffle else np.arange(count))
        sampler = NeighbourSampler(
            self._graph, seed_type, self._fanouts, seed=int(rng.integers(2**62))
        )
        for positions in order.split(self._batch_size):
            subgraph, graph = sampler.sample(self._seeds[positions].numpy()), type(self._data)()
            for part, whole in self._stores.items():
                store = graph if part.type is None else graph[part.type]
                if part.level == "edges":
                    edges = subgraph.edges[_relation_of(part)]
                    store.edge_index = torch.from_numpy(edges.edge_index())
                    continue
                ids = torch.from_numpy(subgraph.nodes[str(part.type)])
                for name, dim in self._attributes[part].items():
                    store[name] = whole[name].index_select(dim, ids)
                store.n_id, store.num_nodes = ids, len(ids)
            stores_of(graph)[self._seed_part].batch_size = len(positions)
            yield graph, positions


def _graph_of(data: AnyData) -> Graph:
    data.validate()
    stores = stores_of(data)
    counts = {str(p.type): store.num_nodes for p, store in stores.items() if p.level == "nodes"}
    edges = {_relation_of(p): s.edge_index.numpy() for p, s in stores.items() if p.level == "edges"}
    return Graph(counts, {r: compress([(u, v)], counts[r.target]) for r, (u, v) in edges.items()})


def _relation_of(edges: Part) -> Relation:
    source, target = edges.ends()
    return Relation(str(source.type), str(edges.type), str(target.type))
