"""Stock `HeteroConv` and `GATConv` on the built-in sampler: the readable baseline."""

import numpy as np
import torch
import torch_geometric
from torch import Tensor, nn
from torch.nn.functional import leaky_relu
from torch_geometric.nn import GATConv, HeteroConv

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.datasets.features import DTYPES
from rgat_bench.datasets.graph import Graph, Relation
from rgat_bench.models.checkpoint import PYG_NAMES
from rgat_bench.models.rgat import ACTIVATION_SLOPE, ATTENTION_SLOPE, RGAT
from rgat_bench.sampling.subgraph import Subgraph


class PygRGAT(nn.Module):
    def __init__(self, model: RGAT, graph: Graph) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            HeteroConv({tuple(r): _gat_conv(model, layer, r) for r in graph.adjacency}, aggr="sum")
            for layer in range(model.shape.layers)
        )
        self.lin = nn.Linear(model.shape.hidden, model.shape.classes)
        self.lin.load_state_dict(model.linear.state_dict())

    def forward(
        self, subgraph: Subgraph, x: dict[str, Tensor], edge_index: dict[Relation, Tensor]
    ) -> dict[str, Tensor]:
        for hops, conv in zip(reversed(range(len(self.convs))), self.convs, strict=True):
            # Each layer is trimmed to the nodes and edges that the next one reads.
            counts = {node_type: reached[hops] for node_type, reached in subgraph.reached.items()}
            live = [relation for relation in edge_index if counts[relation.target]]
            out = conv(
                {r: (x[r.source], x[r.target][: counts[r.target]]) for r in live},
                {r: edge_index[r][:, : len(subgraph.edges_within(r, hops).sources)] for r in live},
            )
            for node_type in x.keys() - out.keys():
                out[node_type] = x[node_type].new_zeros(counts[node_type], self.lin.in_features)
            x = {name: leaky_relu(h, ACTIVATION_SLOPE) if hops else h for name, h in out.items()}
        return x


class PygBackend(Backend):
    def __init__(self, workload: Workload) -> None:
        workload.require("pyg", dtype=["fp32", "fp16", "bf16"], feature_dtype=["fp32"])
        self._workload = workload
        self._dtype = DTYPES[workload.dtype]
        self._model = PygRGAT(workload.model, workload.sampler.graph).to(self._dtype).eval()

    @torch.inference_mode()
    def predict(self, seeds: np.ndarray) -> Tensor:
        sampler, stopwatch = self._workload.sampler, self._workload.stopwatch
        with stopwatch("sample"):
            subgraph = sampler.sample(seeds)
            hops = len(sampler.fanouts) - 1
            edge_index = {r: torch.from_numpy(subgraph.edge_index(r, hops)) for r in subgraph.edges}
        with stopwatch("fetch"):
            x = {
                name: self._workload.features[name].read(torch.from_numpy(ids), self._dtype)
                for name, ids in subgraph.nodes.items()
            }
        with stopwatch("infer"):
            return self._model.lin(self._model(subgraph, x, edge_index)[sampler.seed_type])

    def describe(self) -> dict[str, str]:
        return {"torch_geometric": torch_geometric.__version__}


def _gat_conv(model: RGAT, layer: int, relation: Relation) -> GATConv:
    attention = model.attention(layer, relation.name)
    conv = GATConv(
        attention.fc.in_features,
        attention.fc.out_features // attention.heads,
        attention.heads,
        negative_slope=ATTENTION_SLOPE,
        add_self_loops=False,
    )
    state = attention.state_dict()
    conv.load_state_dict({theirs: state[ours] for theirs, ours in PYG_NAMES.items()})
    return conv
