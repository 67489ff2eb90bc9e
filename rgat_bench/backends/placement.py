"""Places features on the GPU. If they do not fit, the hot (most read) rows go there.

The other rows are cold, and stay on the host until a batch needs them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from rgat_bench.backends.base import Workload
from rgat_bench.backends.widths import widened
from rgat_bench.graph.features import Columns, FeatureTable
from rgat_bench.graph.topology import Graph
from rgat_bench.host.devices import is_gpu
from rgat_bench.host.limits import free_memory
from rgat_bench.records.progress import report_progress
from rgat_bench.records.results import Optimisation

_PIECE_ROWS = 16_384
_USABLE_SHARE = 0.9  # the rest is for CUDA's libraries, logits and pieces in transit


@dataclass(frozen=True)
class PlacedTable:
    host: FeatureTable
    resident: FeatureTable
    """Holds the hot rows, and then spare rows into which a batch's cold rows may be loaded."""
    hot_count: int
    places: Tensor | None
    """Maps each node to its row of `resident`, or to -1. None means that node `i` is row `i`."""

    def load(self, ids: Tensor, table: FeatureTable, start: int) -> None:
        """Copies the host's rows `ids` into `table`, on the GPU, from `start` on."""
        copy_rows(self.host, ids, table, start, table.rows.device.type)

    def read(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the decoded rows on the GPU, where `ids` must also be."""
        if self.places is None:
            return self.resident.read(ids, dtype)[:, : self.host.width]
        places = self.places[ids].long()
        rows = self.resident.read(places.clamp_min(0), dtype)
        cold = (places < 0).nonzero()[:, 0]
        loaded = FeatureTable.empty(len(cold), self.resident.width, dtype, ids.device)
        self.load(ids[cold].cpu(), loaded, 0)
        return rows.index_copy_(0, cold, loaded.rows)[:, : self.host.width]


def copy_rows(
    host: FeatureTable, ids: Tensor, table: FeatureTable, start: int, device: str
) -> None:
    """Converts rows on `device` wherever `table` is, so that every copy of a row is the same."""
    for first in range(0, len(ids), _PIECE_ROWS):
        piece = host.select(ids[first : first + _PIECE_ROWS], pinned=is_gpu(device))
        table.write(start + first, widened(piece.to(device).decoded(), table.width))


def memory_budget(workload: Workload) -> int:
    if on_gpu := is_gpu(workload.device):
        torch.cuda.empty_cache()  # CUDA counts the blocks that torch keeps as used
    free = torch.cuda.mem_get_info()[0] if on_gpu else free_memory()
    return int(_USABLE_SHARE * min(free, workload.gpu_memory or free))


def index_bytes(graph: Graph) -> int:
    """Returns the size of the `places` indices, which are needed when some rows are cold."""
    return 4 * sum(graph.node_counts.values())


def place_features(
    workload: Workload,
    width: int,
    dtype: torch.dtype,
    hot_rows: int,
    spare_rows: dict[str, int],
    keeps_balance: bool = False,
) -> dict[str, PlacedTable]:
    """Places `hot_rows` rows, over all node types together, padded with zeros to `width`.

    Only a caller that reads them through `read` may keep their columns balanced.
    """
    device = workload.device
    placed = {}
    hot_ids = workload.sampler.graph.most_read(hot_rows, workload.ranking)
    for node_type, host in workload.features.items():
        hot = torch.from_numpy(hot_ids[node_type])
        places = None
        count = len(host)
        if len(hot) < len(host):
            places = torch.full([len(host)], -1, dtype=torch.int32, device=device)
            places[hot.to(device)] = torch.arange(len(hot), dtype=torch.int32, device=device)
            count = max(1, len(hot) + spare_rows.get(node_type, 0))
        columns = host.columns if keeps_balance else None
        if columns:
            spreads = pad(columns.spreads, (0, width - host.width), value=1)
            columns = Columns(widened(columns.centres, width), spreads)
        resident = FeatureTable.empty(count, width, dtype, device, columns)
        placed[node_type] = PlacedTable(host, resident, len(hot), places)
        placed[node_type].load(hot, resident, 0)
        report_progress("Placing features", len(placed) / len(workload.features))
    return placed


def describe_placement(tables: dict[str, PlacedTable]) -> str:
    hot = sum(table.hot_count for table in tables.values())
    return f"{hot:,} of {sum(len(table.host) for table in tables.values()):,} rows on the GPU"


def placement_of(tables: dict[str, PlacedTable]) -> list[Optimisation]:
    hot = sum(table.hot_count for table in tables.values())
    return ranked_rows("The GPU holds", hot, sum(len(table.host) for table in tables.values()))


def ranked_rows(holder: str, count: int, total: int) -> list[Optimisation]:
    """Holding no rows or all of them needs no ranking, and so nothing is declared."""
    text = f"{holder} the {count:,} highest-ranked of the {total:,} feature rows."
    declared = Optimisation(title="Placement of rows", description=text, kind="placement")
    return [declared] if 0 < count < total else []
