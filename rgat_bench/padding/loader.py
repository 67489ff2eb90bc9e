"""Samples around seed nodes and pads each subgraph. It needs neither pyg-lib nor torch-sparse."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch_geometric.data import Batch, Data, HeteroData

from rgat_bench.errors import InputError, reading
from rgat_bench.files.arrays import is_integer_mask
from rgat_bench.graph.topology import Graph, Relation, compress, edge_keys
from rgat_bench.padding.attributes import store_of
from rgat_bench.padding.carrying import AttributeCopier
from rgat_bench.padding.collater import FixedSizeCollater, Oversize
from rgat_bench.padding.dense import dense
from rgat_bench.padding.size import GRAPHS, AnyData, BatchPart, FixedSize, stores_of
from rgat_bench.sampling.sampler import NeighbourSampler


class FixedSizeNeighbourLoader:
    """Yields batches with the graph's attributes, and the original ids in `n_id` and `e_id`.

    The seeds come first. In their store, `batch_size` counts them and `input_id` holds their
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
        """`input_nodes` holds ids or a mask. The default `size` fits every possible batch."""
        stores = stores_of(data := dense(_as_one_graph(data)))
        self._parts = list(stores)
        self._seed_part = BatchPart("nodes", input_type)
        if self._seed_part not in stores:
            raise InputError(f"input_type is {input_type!r}, which is not a node type of the data")
        if min([batch_size, *fanouts]) < 1:
            raise InputError("batch_size and the fan-outs must be at least 1")
        every_node = torch.arange(stores[self._seed_part].num_nodes)
        with reading("input_nodes", f"ids or a mask of the {self._seed_part}"):
            given = torch.as_tensor([] if input_nodes is None else input_nodes).cpu().numpy()
            if given.dtype != np.uint8 and is_integer_mask(given, len(every_node)):
                raise ValueError("it has a 0 or a 1 for each node; give a mask as booleans")
            self._seeds = every_node if input_nodes is None else every_node[input_nodes]
        counts = {str(p.type): s.num_nodes for p, s in stores.items() if p.level == "nodes"}
        edges = {
            _relation_of(part): store.edge_index.cpu().numpy()
            for part, store in stores.items()
            if part.level == "edges"
        }
        adjacency = {r: compress([(u, v)], counts[r.target]) for r, (u, v) in edges.items()}
        self._graph = Graph(counts, adjacency)
        self._fanouts = tuple(fanouts)
        self._edge_ids = {
            r: np.argsort(edge_keys(*ends), kind="stable") for r, ends in edges.items()
        }
        self._batch_size = batch_size
        self._shuffle = shuffle
        self._rng = np.random.default_rng(seed)
        self.size = size or self._worst_case_size()
        self._collate = FixedSizeCollater(self.size, oversize)
        self._copy_attributes = AttributeCopier(data, self.size)

    def __iter__(self) -> Iterator[AnyData]:
        count = len(self._seeds)
        rng = self._rng
        order = torch.from_numpy(rng.permutation(count) if self._shuffle else np.arange(count))
        sampler = NeighbourSampler(
            self._graph, str(self._seed_part.type), self._fanouts, seed=int(rng.integers(2**62))
        )
        for positions in order.split(self._batch_size):
            if (padded := self._collate([self._sample(sampler, positions)])) is not None:
                batch = self._copy_attributes(padded)
                store = store_of(batch, self._seed_part.type)
                store.batch_size = len(positions)
                store.input_id = pad(positions, (0, self._batch_size - len(positions)), value=-1)
                yield batch

    def _worst_case_size(self) -> FixedSize:
        seeds = self._seeds.numpy()
        seed_type = str(self._seed_part.type)
        nodes, edges = max_batch_size(
            self._graph, seed_type, seeds, self._batch_size, self._fanouts
        )
        counts = {
            part: nodes[str(part.type)] if part.level == "nodes" else edges[_relation_of(part)]
            for part in self._parts
        }
        return FixedSize.above(counts | {GRAPHS: 1})

    def _sample(self, sampler: NeighbourSampler, positions: Tensor) -> AnyData:
        """Returns only ids and edges. The attributes are added after trimming and padding."""
        subgraph = sampler.sample(self._seeds[positions].numpy())
        graph = Data() if self._seed_part.type is None else HeteroData()
        for part in self._parts:
            store = store_of(graph, part.type)
            if part.level == "nodes":
                store.n_id = torch.from_numpy(subgraph.nodes[str(part.type)])
                store.num_nodes = len(store.n_id)
                continue
            relation = _relation_of(part)
            places = sampler.edge_places(subgraph, relation)
            store.edge_index = torch.from_numpy(subgraph.edges[relation].edge_index())
            store.e_id = torch.from_numpy(self._edge_ids[relation][places])
        store_of(graph, self._seed_part.type).batch_size = len(positions)
        return graph


def _as_one_graph(data: AnyData) -> AnyData:
    """Joined graphs are one graph here. `Batch` would go on calling their number `batch_size`."""
    if not isinstance(data, Batch):
        return data
    graph = HeteroData() if isinstance(data, HeteroData) else Data()
    for store in data.stores:
        store_of(graph, store._key).update({n: v for n, v in store.items() if n != "ptr"})
    return graph


def _relation_of(edges: BatchPart) -> Relation:
    source, target = edges.ends()
    return Relation(str(source.type), str(edges.type), str(target.type))


def max_batch_size(
    graph: Graph, seed_type: str, seeds: np.ndarray, batch_size: int, fanouts: Sequence[int]
) -> tuple[dict[str, int], dict[Relation, int]]:
    """Returns the maximum node and edge counts, assuming each hop reaches the highest degrees."""
    degrees = {relation: np.diff(edges.offsets) for relation, edges in graph.adjacency.items()}
    frontier = Counter({seed_type: min(batch_size, len(seeds))})
    nodes = frontier.copy()
    edges = Counter[Relation]()
    for hop, fanout in enumerate(fanouts):
        reached = Counter[str]()
        for relation, stored in degrees.items():
            if count := frontier[relation.target]:
                largest = np.sort(stored if hop else stored[seeds])[-count:]
                drawn = int(largest.clip(max=fanout).sum())
                edges[relation] += drawn
                reached[relation.source] += drawn
        frontier = reached & Counter(graph.node_counts)
        nodes += frontier
    # A node appears and is sampled once per batch, unless it is a repeated seed.
    repeats = Counter({seed_type: min(batch_size - 1, len(seeds) - len(np.unique(seeds)))})
    return (
        {
            name: min(nodes[name], total + repeats[name])
            for name, total in graph.node_counts.items()
        },
        {
            r: min(edges[r], int(stored.sum()) + repeats[r.target] * max(fanouts, default=0))
            for r, stored in degrees.items()
        },
    )
