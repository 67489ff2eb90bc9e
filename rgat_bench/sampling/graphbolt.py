"""Samples with a GraphBolt pipeline that, unlike the stock one, expands each node only once."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property

import numpy as np
import torch

from rgat_bench.graph.features import FeatureTable, tensor_over
from rgat_bench.graph.topology import Relation
from rgat_bench.host.devices import is_gpu
from rgat_bench.sampling.kernels import ID_MASK
from rgat_bench.sampling.registry import importing_dgl
from rgat_bench.sampling.sampler import NeighbourSampler, Sampled, Timer

with importing_dgl():
    import dgl.graphbolt as gb


class GraphBoltSampler(NeighbourSampler):
    def draw(
        self, relation: Relation, targets: np.ndarray, hop: int
    ) -> tuple[np.ndarray, np.ndarray]:
        ids = targets & ID_MASK
        fanout = torch.tensor([self.fanouts[hop]])
        drawn = self._graphs[relation].sample_neighbors(torch.from_numpy(ids).int(), fanout)
        counts = drawn.sampled_csc.indptr.diff().numpy()
        return counts, np.repeat(targets - ids, counts) | drawn.sampled_csc.indices.numpy()

    def load(
        self,
        nodes: np.ndarray,
        batch_size: int,
        features: Mapping[str, FeatureTable],
        device: str,
        timed: Timer = nullcontext,
    ) -> Iterator[Sampled]:
        def sample(batch: gb.MiniBatch) -> gb.MiniBatch:
            with timed("sample"):
                batch.subgraph = self.sample(batch.seeds.numpy())
            batch.input_nodes = {n: torch.from_numpy(v) for n, v in batch.subgraph.nodes.items()}
            return batch

        store = gb.BasicFeatureStore(
            {("node", n, "rows"): _Rows(table, device, timed) for n, table in features.items()}
        )
        pipeline = (
            gb.ItemSampler(gb.ItemSet(torch.tensor(nodes), names="seeds"), batch_size)
            .transform(sample)
            .fetch_feature(store, {name: ["rows"] for name in features})
            .copy_to(device)
        )
        for batch in pipeline:
            yield Sampled(batch.subgraph, {n: batch.node_features[n, "rows"] for n in features})

    @cached_property
    def _graphs(self) -> dict[Relation, gb.FusedCSCSamplingGraph]:
        """Builds one graph per relation, so that each uses the prepared store without a copy."""
        gb.seed(self.seed)
        return {
            relation: gb.fused_csc_sampling_graph(*map(tensor_over, adjacency))
            for relation, adjacency in self.graph.adjacency.items()
        }


class _Rows(gb.Feature):
    """Reads rows in their stored format (pinned, for a GPU). They are decoded after the copy."""

    def __init__(self, table: FeatureTable, device: str, timed: Timer) -> None:
        self._table = table
        self._pinned = is_gpu(device)
        self._timed = timed

    def read(self, ids: torch.Tensor) -> FeatureTable:
        with self._timed("fetch"):
            return self._table.select(ids, self._pinned)

    def read_async_num_stages(self, ids_device: torch.device) -> int:
        """DGL 2.4 and later ask this of every feature. With no stages, they call `read`."""
        return 0
