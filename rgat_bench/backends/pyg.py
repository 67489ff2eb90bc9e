"""Stock `HeteroConv` and `GATConv`, or `GCNConv` for GCN: the readable baseline."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise

import numpy as np
import torch
import torch_geometric
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, relu
from torch_geometric.nn import GATConv, GCNConv, HeteroConv

from rgat_bench.backends.base import Choices, SubgraphBackend, Workload
from rgat_bench.backends.placement import (
    PlacedTable,
    describe_placement,
    index_bytes,
    memory_budget,
    place_features,
)
from rgat_bench.backends.streams import Lane, Pool, pinned
from rgat_bench.errors import RunError
from rgat_bench.graph.features import DTYPES, FeatureTable, row_bytes
from rgat_bench.graph.topology import Graph, Relation
from rgat_bench.models.checkpoint import PYG_NAMES
from rgat_bench.models.gcn import GCN, weighted_edges
from rgat_bench.models.rgat import ACTIVATION_SLOPE, ATTENTION_SLOPE, RGAT
from rgat_bench.sampling.subgraph import Subgraph

_Edges = dict[Relation, Tensor]
_LANES = 2  # one copies while the other computes
_MOST_GPU_THREADS = 8  # the others sample meanwhile, on the CPU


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
        self, subgraph: Subgraph, x: dict[str, Tensor], edge_index: _Edges, seed_type: str
    ) -> Tensor:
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
        return self.lin(x[seed_type])


class PygGCN(nn.Module):
    def __init__(self, model: GCN) -> None:
        super().__init__()
        self.convs = nn.ModuleList(GCNConv(*p, normalize=False) for p in pairwise(model.widths))
        self.load_state_dict(model.state_dict())

    def forward(
        self, subgraph: Subgraph, features: dict[str, Tensor], _: _Edges, seed_type: str
    ) -> Tensor:
        x = features[seed_type]
        for hops, conv in zip(reversed(range(len(self.convs))), self.convs, strict=True):
            x = conv(x, *weighted_edges(subgraph, hops, x))[: subgraph.reached[seed_type][hops]]
            x = relu(x) if hops else x
        return x


def check(choices: Choices) -> None:
    choices.require("pyg", device=["cpu", "cuda"], dtype=["fp32", "fp16", "bf16"])


class PygBackend(SubgraphBackend):
    def __init__(self, workload: Workload) -> None:
        check(workload)
        self._workload = workload
        self._dtype, self.reads_in_place = DTYPES[workload.dtype], workload.device == "cpu"
        given, graph = workload.model, workload.sampler.graph
        model = PygGCN(given) if isinstance(given, GCN) else PygRGAT(given, graph)
        self._model = model.to(workload.device, self._dtype).eval()
        self._description = {"torch_geometric": torch_geometric.__version__}
        self._features: Mapping[str, FeatureTable | PlacedTable]
        if workload.device == "cuda":
            self._features = placed = _place(workload)
            self._description["features"] = describe_placement(placed)
            self._description["feature_dtype"] = workload.feature_dtype or workload.dtype
            self.concurrency = min(workload.threads, _MOST_GPU_THREADS)
        else:
            self._features = workload.stored_features()
        self._lanes = Pool(Lane(workload.device, workload.stopwatch) for _ in range(_LANES))

    def predict(self, seeds: np.ndarray) -> Tensor:
        if (logits := self._logits_if_they_fit(seeds)) is not None:
            return logits
        size = len(seeds) // 2
        while size and self._logits_if_they_fit(seeds[:size]) is None:
            size //= 2
        remedy = (
            f"--max-batchsize {max(1, size // _LANES)} would" if size else "nor does one sample"
        )
        raise RunError(f"a batch of {len(seeds):,} does not fit in GPU memory; {remedy}")

    def describe(self) -> dict[str, str]:
        return self._description

    def _logits_if_they_fit(self, seeds: np.ndarray) -> Tensor | None:
        with self._workload.stopwatch("sample"):
            subgraph = self._workload.sampler.sample(seeds)
        with suppress(torch.cuda.OutOfMemoryError):
            return self.infer(subgraph)
        return None

    @torch.inference_mode()
    def infer(self, subgraph: Subgraph) -> Tensor:
        sampler, device = self._workload.sampler, self._workload.device
        with self._workload.stopwatch("sample"):
            edges = {r: pinned(e.edge_index(), device) for r, e in subgraph.edges.items()}
            nodes = {name: pinned(ids, device) for name, ids in subgraph.nodes.items()}
        with self._lanes.take() as lane, lane.batch():
            with lane.stage("fetch"):
                edge_index = {r: e.to(device, non_blocking=True) for r, e in edges.items()}
                x = {
                    name: self._features[name].read(ids.to(device, non_blocking=True), self._dtype)
                    for name, ids in nodes.items()
                }
            with lane.stage("infer"):
                return self._model(subgraph, x, edge_index, sampler.seed_type)


def _place(workload: Workload) -> dict[str, PlacedTable]:
    """Half of the GPU's memory is left for PyG's activations."""
    width, dtype = workload.model.shape.features, DTYPES[workload.feature_dtype or workload.dtype]
    room = memory_budget(workload) // 2 - index_bytes(workload.sampler.graph)
    return place_features(workload, width, dtype, room // row_bytes(width, dtype), {})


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
