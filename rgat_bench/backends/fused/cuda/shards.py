"""Spreads the feature rows over several workers' cards, whose kernels all read them in place.

The rows of all types are numbered together, and those *positions* are cut into parts: the hot rows,
of which each card has a copy; one part for each card; and the rest, in pinned host memory.
"""

from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.base import Workload
from rgat_bench.backends.fused.cuda.buffers import BLOCK, Buffers
from rgat_bench.backends.fused.cuda.features import BatchFeatures
from rgat_bench.backends.fused.cuda.kernels.rows import START_UNIT, locate
from rgat_bench.backends.fused.cuda.launches import DeviceRows
from rgat_bench.backends.fused.cuda.sampler import GpuSampler
from rgat_bench.backends.peers import Member, Peers, block_size, divided
from rgat_bench.backends.placement import copy_rows, ranked_rows
from rgat_bench.graph.features import FeatureTable, row_bytes
from rgat_bench.records.progress import report_progress
from rgat_bench.records.results import Optimisation


def part_sizes(total: int, rows_per_card: int, member: Member) -> list[int]:
    """Copies hot rows only into room that is left over, as each copy would push out another row."""
    cards = member.worker_count
    spare = max(0, cards * rows_per_card - total) // (cards - 1) if cards > 1 else 0
    hot = min(round(member.hot_share * total), spare)
    spread = min(total - hot, cards * (rows_per_card - hot))
    return [hot, *((spread + card) // cards for card in range(cards)), total - hot - spread]


class Shards:
    def __init__(
        self, workload: Workload, peers: Peers, width: int, dtype: torch.dtype, rows_per_card: int
    ) -> None:
        device = workload.device
        member = peers.member
        graph = workload.sampler.graph
        self._sizes = part_sizes(sum(graph.node_counts.values()), rows_per_card, member)
        hot, *on_cards, cold = self._sizes
        firsts = list(accumulate(self._sizes, initial=0))

        def sizes(count: int) -> dict[str, int]:
            rows = max(1, count) * width * dtype.itemsize  # an empty tensor has no address
            return {"rows": rows, "scales": max(1, count) * row_bytes(0, dtype)}

        blocks = [
            torch.empty(block_size(sizes(hot)), dtype=torch.uint8, device=device),
            *peers.on_every_card(block_size(sizes(max(on_cards)))),
            peers.on_the_host(block_size(sizes(cold)), "a copy of the rows that fit on no GPU"),
        ]
        self.parts = [
            _table_in(divided(block, sizes(count)), width, dtype)
            for block, count in zip(blocks, self._sizes, strict=True)
        ]
        positions = _positions(workload, hot, hot + sum(on_cards))
        cuts = np.linspace(firsts[-2], firsts[-1], member.worker_count + 1).astype(np.int64)
        own = 1 + member.number
        host = len(self.parts) - 1
        shares = {0: firsts[:2], own: firsts[own : own + 2], host: cuts[own - 1 : own + 1].tolist()}
        for done, (part, (start, end)) in enumerate(shares.items(), start=1):
            for name, places in positions.items():
                if len(ids := np.flatnonzero((start <= places) & (places < end))):
                    row = int(places[ids[0]]) - firsts[part]
                    copy_rows(
                        workload.features[name],
                        torch.from_numpy(ids),
                        self.parts[part],
                        row,
                        device,
                    )
            report_progress("Placing features", done / len(shares))
        self.positions = {name: torch.from_numpy(p).to(device) for name, p in positions.items()}
        distances = (_distances(part, self.parts[0]) for part in self.parts)
        directory = [(first, *pair) for first, pair in zip(firsts, distances, strict=False)]
        self.directory = torch.tensor(directory, device=device)
        peers.wait_for_all()

    def for_pipeline(self, number: int, sampler: GpuSampler, buffers: Buffers) -> BatchFeatures:
        return _ShardedFeatures(sampler, self, buffers)

    def optimisations(self) -> list[Optimisation]:
        hot, *on_cards, _ = self._sizes
        total = sum(self._sizes)
        held = ranked_rows("The GPUs hold", hot + sum(on_cards), total)
        return held + ranked_rows("Every GPU holds a copy of", hot, total)

    def describe(self) -> dict[str, str]:
        hot, *on_cards, cold = self._sizes
        on_gpus = hot + sum(on_cards)
        total = sum(self._sizes)
        return {
            "features": f"{on_gpus:,} of {total:,} rows on the GPUs",
            "shard": f"{hot:,} rows copied to every GPU, {max(on_cards):,} more on each, and "
            f"{cold:,} in pinned host memory",
        }


class _ShardedFeatures(BatchFeatures):
    def __init__(self, sampler: GpuSampler, shards: Shards, buffers: Buffers) -> None:
        self._sampler = sampler
        self._shards = shards
        self._buffers = buffers
        first = shards.parts[0]
        self.rows = {}
        for name, nodes in sampler.nodes.items():
            scales = None if first.scales is None else buffers.new(torch.float32, len(nodes.keys))
            starts = buffers.new(torch.int64, len(nodes.keys))
            self.rows[name] = DeviceRows(first.rows, scales, starts=starts)

    def locate(self) -> None:
        sampler = self._sampler
        shards = self._shards
        first = self._shards.parts[0]
        for name, (_, scales, _, starts) in self.rows.items():
            keys = sampler.nodes[name].keys
            count = sampler.reached(name, sampler.hops)
            locate[self._buffers.grid(len(keys), BLOCK)](
                keys, count, shards.positions[name], shards.directory, first.scales,
                starts, scales, first.width, len(shards.parts), BLOCK,
            )  # fmt: skip


def _table_in(pieces: dict[str, Tensor], width: int, dtype: torch.dtype) -> FeatureTable:
    scales = pieces["scales"].view(torch.float32) if len(pieces["scales"]) else None
    return FeatureTable(pieces["rows"].view(dtype).view(-1, width), scales)


def _distances(part: FeatureTable, first: FeatureTable) -> tuple[int, int]:
    """Every card and the host share one space of addresses, so a distance reaches any of them."""
    rows = (part.rows.data_ptr() - first.rows.data_ptr()) // (START_UNIT.value * part.rows.itemsize)
    if part.scales is None or first.scales is None:
        return rows, 0
    return rows, (part.scales.data_ptr() - first.scales.data_ptr()) // part.scales.itemsize


def _positions(workload: Workload, hot: int, on_gpus: int) -> dict[str, np.ndarray]:
    """Numbers the hot rows, then the others on GPUs, then the rest, each by type and id."""
    graph = workload.sampler.graph
    ranking = cache(workload.ranking or graph.degrees)
    total = sum(graph.node_counts.values())
    kind = np.int32 if total < 2**31 else np.int64
    positions = {name: np.full(count, -1, kind) for name, count in graph.node_counts.items()}
    taken = 0
    for count in (hot, on_gpus, total):
        for name, ids in graph.most_read(count, ranking).items():
            new = ids[positions[name][ids] < 0]
            positions[name][new] = np.arange(taken, taken := taken + len(new))
    return positions
