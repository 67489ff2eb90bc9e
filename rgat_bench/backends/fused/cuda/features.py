"""Gives one pipeline's kernels the feature rows of its batch, from one card's own tables."""

import torch

from rgat_bench.backends.base import Workload
from rgat_bench.backends.fused.cuda.buffers import Buffers
from rgat_bench.backends.fused.cuda.launches import DeviceRows
from rgat_bench.backends.fused.cuda.sampler import GpuSampler
from rgat_bench.backends.placement import (
    PlacedTable,
    describe_placement,
    place_features,
    placement_of,
)
from rgat_bench.records.results import Optimisation
from rgat_bench.sampling.kernels import ID_MASK


class BatchFeatures:
    rows: dict[str, DeviceRows]
    fetches = False
    """Says whether the host has work to do between sampling and inferring."""

    def fetch(self) -> bool:
        """Does that work. Returns False if the batch is too large for it."""
        return True

    def locate(self) -> None:
        """Queues what the GPU itself must do before the layers can read the rows."""


class ResidentTables:
    """Holds the hot rows, and then each pipeline's spare rows."""

    def __init__(
        self,
        workload: Workload,
        width: int,
        dtype: torch.dtype,
        hot_rows: int,
        spare_rows: dict[str, int],
        pipelines: int,
    ) -> None:
        all_spare = {name: pipelines * count for name, count in spare_rows.items()}
        self._tables = place_features(workload, width, dtype, hot_rows, all_spare)
        self._spare_rows = spare_rows

    def for_pipeline(self, number: int, sampler: GpuSampler, buffers: Buffers) -> BatchFeatures:
        spare_rows = {
            name: range(start := table.hot_count + number * count, start + count)
            for name, count in self._spare_rows.items()
            if (table := self._tables[name]).places is not None
        }
        return _ResidentFeatures(sampler, self._tables, spare_rows)

    def optimisations(self) -> list[Optimisation]:
        return placement_of(self._tables)

    def describe(self) -> dict[str, str]:
        return {"features": describe_placement(self._tables)}


class _ResidentFeatures(BatchFeatures):
    def __init__(
        self, sampler: GpuSampler, tables: dict[str, PlacedTable], spare_rows: dict[str, range]
    ) -> None:
        """`spare_rows` are this pipeline's own, in each table that has cold rows."""
        self._sampler = sampler
        self._tables = tables
        self._spare_rows = spare_rows
        self.fetches = bool(spare_rows)
        self.rows = {
            name: DeviceRows(table.resident.rows, table.resident.scales, sampler.nodes[name].keys)
            for name, table in tables.items()
        }

    def fetch(self) -> bool:
        """Loads the cold rows, and replaces each node's key with its row of the GPU's table."""
        reached = self._sampler.all_reached()
        for node_type, spare in self._spare_rows.items():
            table = self._tables[node_type]
            keys = self._sampler.nodes[node_type].keys
            assert table.places is not None
            ids = keys[: reached[node_type][-1]] & ID_MASK
            rows = table.places[ids].long()
            cold = (rows < 0).nonzero()[:, 0]
            wanted, places = ids[cold].unique(return_inverse=True)  # ascending, for disk locality
            if len(wanted) > len(spare):
                return False
            table.load(wanted.cpu(), table.resident, spare.start)
            keys[: len(ids)] = rows.index_copy_(0, cold, spare.start + places)
        return True
