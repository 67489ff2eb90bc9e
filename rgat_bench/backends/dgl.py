"""DGL's stock layers on blocks: `HeteroGraphConv` and `GATConv`, or `GraphConv` for GCN."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, relu

from rgat_bench.backends.base import Backend, Choices, Workload
from rgat_bench.errors import InputError
from rgat_bench.graph.features import DTYPES
from rgat_bench.models.gcn import GCN, weighted_edges
from rgat_bench.models.rgat import ACTIVATION_SLOPE, ATTENTION_SLOPE, RGAT
from rgat_bench.sampling.registry import importing_dgl
from rgat_bench.sampling.subgraph import Subgraph

with importing_dgl():
    import dgl
    from dgl.nn import GATConv, GraphConv, HeteroGraphConv


class DglRGAT(nn.Module):
    def __init__(self, model: RGAT) -> None:
        super().__init__()
        features, classes, hidden, heads, layers = model.shape

        def gat_conv(inputs: int) -> GATConv:
            return GATConv(inputs, hidden // heads, heads, negative_slope=ATTENTION_SLOPE)

        self.layers = nn.ModuleList(
            HeteroGraphConv({name: gat_conv(inputs) for name in model.relation_names})
            for inputs in [features] + [hidden] * (layers - 1)
        )
        self.linear = nn.Linear(hidden, classes)
        self.load_state_dict(model.state_dict())

    def forward(self, subgraph: Subgraph, h: dict[str, Tensor], seed_type: str) -> Tensor:
        for hops, layer in zip(reversed(range(len(self.layers))), self.layers, strict=True):
            block = _block(subgraph, hops).to(self.linear.bias.device)
            out = {name: rows.flatten(1) for name, rows in layer(block, h).items()}
            for name in h.keys() - out.keys():  # no relation ends in this type
                out[name] = h[name].new_zeros(block.num_dst_nodes(name), self.linear.in_features)
            h = {name: leaky_relu(x, ACTIVATION_SLOPE) if hops else x for name, x in out.items()}
        return self.linear(h[seed_type])


class DglGCN(nn.Module):
    def __init__(self, model: GCN) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            GraphConv(*pair, norm="none", allow_zero_in_degree=True)
            for pair in pairwise(model.widths)
        )
        state = model.state_dict().items()
        self.load_state_dict({key.replace("lin.", ""): tensor.t() for key, tensor in state})

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        h = features[seed_type]
        for hops, conv in zip(reversed(range(len(self.convs))), self.convs, strict=True):
            _, weights = weighted_edges(subgraph, hops, h)
            h = conv(_block(subgraph, hops).to(h.device), h, edge_weight=weights)
            h = relu(h) if hops else h
        return h


def check(choices: Choices) -> None:
    on_gpu = choices.device == "cuda"
    choices.require("dgl", device=["cpu", "cuda"], dtype=["fp32", "bf16", *["fp16"] * on_gpu])
    if on_gpu:
        _require_cuda_build()


class DglBackend(Backend):
    def __init__(self, workload: Workload) -> None:
        check(workload)
        self._workload, self._dtype = workload, DTYPES[workload.dtype]
        given = workload.model
        model = DglGCN(given) if isinstance(given, GCN) else DglRGAT(given)
        self._model = model.to(workload.device, self._dtype).eval()
        self._features = workload.stored_features()

    @torch.no_grad()
    def predict(self, seeds: np.ndarray) -> Tensor:
        work = self._workload
        (batch,) = work.sampler.load(seeds, len(seeds), self._features, work.device, work.stopwatch)
        with work.stopwatch("infer"):
            rows = {name: table.decoded(self._dtype) for name, table in batch.features.items()}
            return self._model(batch.subgraph, rows, work.sampler.seed_type).cpu()

    def describe(self) -> dict[str, str]:
        return {"dgl": dgl.__version__}


def _block(subgraph: Subgraph, hops: int) -> dgl.DGLGraph:
    """For the layer that computes the nodes within `hops` hops, over all the edges they drew."""
    return dgl.create_block(
        {tuple(r): tuple(torch.from_numpy(subgraph.edge_index(r, hops))) for r in subgraph.edges},
        num_src_nodes={name: reached[hops + 1] for name, reached in subgraph.reached.items()},
        num_dst_nodes={name: reached[hops] for name, reached in subgraph.reached.items()},
    )


def _require_cuda_build() -> None:
    try:
        dgl.graph(([0], [0])).to("cuda")
    except dgl.DGLError:
        raise InputError("this DGL was built without CUDA; give --device cpu") from None
