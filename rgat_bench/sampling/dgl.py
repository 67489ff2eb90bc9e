"""Samples with DGL's `sample_neighbors`, called on the nodes that are new at each hop."""

from functools import cached_property

import numpy as np
import torch

from rgat_bench.graph.features import tensor_over
from rgat_bench.graph.topology import Relation
from rgat_bench.sampling.kernels import ID_MASK
from rgat_bench.sampling.registry import importing_dgl
from rgat_bench.sampling.sampler import NeighbourSampler

with importing_dgl():
    import dgl


class DglSampler(NeighbourSampler):
    def draw(
        self, relation: Relation, targets: np.ndarray, hop: int
    ) -> tuple[np.ndarray, np.ndarray]:
        graph = self._graphs[relation]
        ids = targets & ID_MASK
        nodes = {"target": torch.from_numpy(ids).to(graph.idtype)}
        drawn = graph.sample_neighbors(nodes, self.fanouts[hop], copy_ndata=False, copy_edata=False)
        offsets = self.graph.adjacency[relation].offsets
        counts = np.minimum(offsets[ids + 1] - offsets[ids], self.fanouts[hop])
        return counts, np.repeat(targets - ids, counts) | drawn.edges()[0].numpy()

    @cached_property
    def _graphs(self) -> dict[Relation, dgl.DGLGraph]:
        """Builds one graph per relation, so that those with 32-bit offsets need no copy."""
        dgl.seed(self.seed % 2**31)
        graphs = {}
        counts = self.graph.node_counts
        for relation, (offsets, sources) in self.graph.adjacency.items():
            idtype = torch.int32 if len(sources) < 2**31 else torch.int64
            csc = [tensor_over(array).to(idtype) for array in (offsets, sources, sources[:0])]
            graphs[relation] = dgl.heterograph(
                {("source", "edge", "target"): ("csc", tuple(csc))},
                {"source": counts[relation.source], "target": counts[relation.target]},
            )
        return graphs
