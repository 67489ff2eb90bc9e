"""Takes one batch through the GPU: it samples, fetches any cold rows from the host, and infers."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from rgat_bench.backends.fused.cuda.launches import DeviceRows
from rgat_bench.backends.fused.cuda.layers import Layers
from rgat_bench.backends.fused.cuda.sampler import GpuSampler
from rgat_bench.backends.placement import PlacedTable
from rgat_bench.backends.streams import BatchStream
from rgat_bench.sampling.kernels import ID_MASK


class Pipeline:
    """If every row is on the GPU, the host synchronises only once per batch."""

    def __init__(
        self,
        stream: BatchStream,
        sampler: GpuSampler,
        layers: Layers,
        classifier: tuple[Tensor, Tensor],
        tables: dict[str, PlacedTable],
        spare_rows: dict[str, range],
    ) -> None:
        """`spare_rows` are this pipeline's own, in each table that has cold rows."""
        self._stream, self._sampler, self._layers = stream, sampler, layers
        self._classifier, self._tables, self._spare_rows = classifier, tables, spare_rows
        features = {
            name: DeviceRows(_as_stored(table.resident.rows), table.resident.scales, nodes.keys)
            for name, table in tables.items()
            for nodes in [sampler.nodes[name]]
        }
        self._sample = stream.recorded(sampler.sample)
        self._infer = stream.recorded(lambda: layers.run(features))

    def logits(self, seeds: np.ndarray) -> Tensor | None:
        """Returns None if the batch needs more cold rows than the spare rows hold."""
        stream = self._stream
        with stream.batch():
            with stream.stage("sample"):
                self._sampler.set_seeds(seeds)
                self._sample()
            if self._spare_rows:
                with stream.stage("fetch"):
                    if not self._fetch():
                        return None
            with stream.stage("infer"):
                self._infer()
                return linear(self._layers.embeddings[: len(seeds)], *self._classifier)

    def _fetch(self) -> bool:
        """Loads the cold rows, and replaces each node's key with its row of the GPU's table."""
        counts = self._sampler.node_counts()
        for node_type, spare in self._spare_rows.items():
            table, keys = self._tables[node_type], self._sampler.nodes[node_type].keys
            assert table.places is not None
            ids = keys[: counts[node_type]] & ID_MASK
            rows = table.places[ids].long()
            cold = (rows < 0).nonzero()[:, 0]
            wanted, places = ids[cold].unique(return_inverse=True)  # ascending, for disk locality
            if len(wanted) > len(spare):
                return False
            table.load(wanted.cpu(), table.resident, spare.start)
            keys[: len(ids)] = rows.index_copy_(0, cold, spare.start + places)
        return True


def _as_stored(rows: Tensor) -> Tensor:
    return rows.view(torch.uint8) if rows.dtype == torch.float8_e4m3fn else rows
