"""Holds one worker's part of the features, and fetches a batch's other rows from other shards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Graph, Ranking
from rgat_bench.machine import require_memory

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
        self._shards, self._partitions, self.tables = shards, {}, {}
        self.fetched_bytes = 0
        total = sum(graph.node_counts.values())
        for name, hot in graph.most_read(round(hot_share * total), ranking).items():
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
            table, places = self.tables[name], self._partitions[name].held.searchsorted(wanted)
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
            first, cuts = len(held) + slot * slot_rows, missing.searchsorted(bounds)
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
