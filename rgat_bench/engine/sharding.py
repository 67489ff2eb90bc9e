"""Runs a backend on one shard of the features, and fetches a batch's other rows beforehand."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.base import Backend, SubgraphBackend, Workload
from rgat_bench.backends.peers import Member, MemberWorkload
from rgat_bench.backends.placement import ranked_rows
from rgat_bench.backends.streams import Pool
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Graph, Ranking
from rgat_bench.host.limits import require_memory
from rgat_bench.records.results import Optimisation
from rgat_bench.sampling.bounds import max_subgraph_size

FETCH_SLOTS = 2  # one batch is fetched while another is computed
_SMALL_TABLE_SHARE = 0.05
_PIECE_BYTES = 30 << 20  # larger replies would fault in fresh memory at every copy

Ids = dict[str, np.ndarray]
Piece = tuple[str, list[np.ndarray]]
"""Holds a node type, and the bytes of the next requested rows and of their scales."""
RequestRows = Callable[[Ids], Iterator[Piece]]
"""Sends a shard one request, whose answer arrives a piece at a time."""


class _Partition(NamedTuple):
    bounds: np.ndarray
    """Shard `i` owns the ids from `bounds[i]` up to `bounds[i + 1]`."""
    held: np.ndarray
    """The sorted ids of the table's first rows: those that the shard owns, and the hot ones."""
    slot_rows: int


class Shard:
    """Each of `tables` holds this shard's rows, and then room for each slot's fetched rows."""

    def __init__(
        self,
        graph: Graph,
        features: dict[str, FeatureTable],
        number: int,
        shards: Sequence[RequestRows],
        hot_share: float,
        max_nodes: dict[str, int],
        ranking: Ranking | None = None,
    ) -> None:
        """`max_nodes` bounds the nodes of each type in one batch."""
        self._shards = shards
        self._partitions = {}
        self.tables = {}
        self.fetched_bytes = 0
        total = sum(graph.node_counts.values())
        self.hot_rows = round(hot_share * total)
        for name, hot in graph.most_read(self.hot_rows, ranking).items():
            count = len(features[name])
            bounds = np.linspace(0, count, len(shards) + 1).astype(np.int64)
            is_small = count < _SMALL_TABLE_SHARE * total
            owned = np.arange(count) if is_small else np.arange(*bounds[number : number + 2])
            held = np.union1d(owned, hot)
            self._partitions[name] = _Partition(
                bounds, held, min(max_nodes[name], count - len(held))
            )
        self.held_bytes = sum(
            len(partition.held) * features[name].between(0, 1).bytes
            for name, partition in self._partitions.items()
        )
        require_memory(self.held_bytes, "this shard of the features")
        for name, (_, held, slot_rows) in self._partitions.items():
            source = features[name]
            table = FeatureTable.empty(
                len(held) + FETCH_SLOTS * slot_rows,
                source.width,
                source.rows.dtype,
                columns=source.columns,
            )
            for span in _spans(source, len(held)):
                _put(table, span.start, _bytes_of(source.select(torch.from_numpy(held[span]))))
            self.tables[name] = table

    def rows(self, ids: Ids) -> Iterator[Piece]:
        """Yields the rows that another shard has requested."""
        for name, wanted in ids.items():
            table = self.tables[name]
            places = self._partitions[name].held.searchsorted(wanted)
            for span in _spans(table, len(places)):
                yield name, [array.take(places[span], 0) for array in _bytes_of(table)]

    def fetch(self, nodes: Ids, slot: int) -> Ids:
        """Fetches rows, and returns each node's row of `tables`, valid until the slot's reuse."""
        places = {}
        requests: list[Ids] = [{} for _ in self._shards]
        starts: list[dict[str, int]] = [{} for _ in self._shards]
        for name, ids in nodes.items():
            bounds, held, slot_rows = self._partitions[name]
            places[name] = held.searchsorted(ids)
            is_missing = places[name] == held.searchsorted(ids, "right")
            missing, order = np.unique(ids[is_missing], return_inverse=True)
            first = len(held) + slot * slot_rows
            cuts = missing.searchsorted(bounds)
            places[name][is_missing] = first + order
            for shard in np.flatnonzero(np.diff(cuts)).tolist():
                requests[shard][name] = missing[cuts[shard] : cuts[shard + 1]]
                starts[shard][name] = first + cuts[shard]
        answers = [ask(ids) if ids else () for ask, ids in zip(self._shards, requests, strict=True)]
        with ThreadPoolExecutor(len(answers)) as threads:
            received = sum(threads.map(self._receive, answers, starts))
        self.fetched_bytes += received
        return places

    def _receive(self, answer: Iterable[Piece], starts: dict[str, int]) -> int:
        received = 0
        for name, arrays in answer:
            _put(self.tables[name], starts[name], arrays)
            starts[name] += len(arrays[0])
            received += sum(array.nbytes for array in arrays)
        return received


def _spans(table: FeatureTable, count: int) -> list[slice]:
    step = max(1, _PIECE_BYTES // (table.width * table.rows.itemsize))
    return [slice(start, start + step) for start in range(0, count, step)]


def _bytes_of(table: FeatureTable) -> list[np.ndarray]:
    """Views a table as bytes, since Ray copies all but NumPy arrays, which lack bf16 and fp8."""
    scales = [] if table.scales is None else [table.scales.numpy()]
    return [table.rows.view(torch.uint8).numpy(), *scales]


def _put(table: FeatureTable, start: int, arrays: list[np.ndarray]) -> None:
    for whole, part in zip(_bytes_of(table), arrays, strict=True):
        whole[start : start + len(part)] = part


class PeerSharding(NamedTuple):
    """Leaves the sharding to a backend that reads the other workers' GPU memory itself."""

    member: Member

    def backend(self, workload: Workload, make: Callable[[Workload], Backend]) -> Backend:
        return make(MemberWorkload(**vars(workload), member=self.member))


class RaySharding(NamedTuple):
    """Identifies one worker's shard."""

    number: int
    shards: Sequence[RequestRows]
    hot_share: float

    def backend(self, workload: Workload, make: Callable[[Workload], Backend]) -> Backend:
        """Loads the shard, and wraps the backend that `make` builds on it."""
        sampler = workload.sampler
        one_seed = max_subgraph_size(workload.sampler, 1)
        max_nodes = {
            name: workload.max_batchsize * one_seed[name, len(sampler.fanouts)]
            for name in workload.features
        }
        shard = Shard(sampler.graph, workload.features, *self, max_nodes, workload.ranking)
        inner = make(replace(workload, features=shard.tables))
        assert isinstance(inner, SubgraphBackend)
        return ShardedBackend(workload, inner, shard)


Sharding = PeerSharding | RaySharding


class ShardedBackend(Backend):
    concurrency = FETCH_SLOTS

    def __init__(self, workload: Workload, inner: SubgraphBackend, shard: Shard) -> None:
        """`inner` was made on the shard's tables."""
        self._workload = workload
        self._inner = inner
        self.shard = shard
        self._slots = Pool(range(FETCH_SLOTS))
        self._samples = 0
        self._fetching, self._computing = Lock(), Lock()  # two at once would only delay the first

    def predict(self, seeds: np.ndarray) -> Tensor:
        timed = self._workload.stopwatch
        with timed("sample"):
            subgraph = self._workload.sampler.sample(seeds)
        with self._slots.take() as slot:
            with self._fetching, timed("fetch"):
                rows = self.shard.fetch(subgraph.nodes, slot)
            with self._computing:
                self._samples += len(seeds)
                return self._inner.infer(replace(subgraph, nodes=rows))

    def optimisations(self) -> list[Optimisation]:
        total = sum(self._workload.sampler.graph.node_counts.values())
        copies = ranked_rows("Every shard holds a copy of", self.shard.hot_rows, total)
        return [*(self._inner.optimisations() or []), *copies]

    def describe(self) -> dict[str, str]:
        held = self.shard.held_bytes
        fetched = self.shard.fetched_bytes / max(1, self._samples)
        shard = f"{held / 1e9:,.3f} GB held, and {fetched / 1e3:,.1f} kB fetched per sample"
        return self._inner.describe() | {"shard": shard}

    def close(self) -> None:
        self._inner.close()
