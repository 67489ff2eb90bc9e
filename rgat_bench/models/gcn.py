"""GCN (Kipf and Welling, ICLR 2017) on a sampled subgraph of a graph with one relation."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, relu

from rgat_bench.models.rgat import Shape
from rgat_bench.sampling.subgraph import Subgraph

DROPOUT = 0.5


class Convolution(nn.Module):
    """The parameters have the names of PyG's `GCNConv`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin = nn.Linear(inputs, outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))
        nn.init.xavier_uniform_(self.lin.weight)

    def forward(self, h: Tensor, edge_index: Tensor, weights: Tensor, targets: int) -> Tensor:
        u, v = edge_index
        messages = weights[:, None] * self.lin(h)[u]
        return messages.new_zeros(targets, len(self.bias)).index_add(0, v, messages) + self.bias


class GCN(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape._replace(heads=1)
        self.widths = [shape.features, *[shape.hidden] * (shape.layers - 1), shape.classes]
        self.convs = nn.ModuleList(Convolution(*pair) for pair in pairwise(self.widths))

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        h = features[seed_type]
        for hops, conv in zip(reversed(range(len(self.convs))), self.convs, strict=True):
            edges = weighted_edges(subgraph, hops, h)
            h = conv(dropout(h, DROPOUT, self.training), *edges, subgraph.reached[seed_type][hops])
            h = relu(h) if hops else h
        return h


def weighted_edges(subgraph: Subgraph, hops: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """A layer's edges, each weighing 1 / sqrt(d_u d_v) by the whole graph's degrees.

    A target that drew k of its d edges scales them by d / k, so its sum is right on average.
    """
    ((relation, whole),) = subgraph.graph.adjacency.items()
    ids = subgraph.nodes[relation.target]
    degrees = np.maximum(whole.offsets[ids + 1] - whole.offsets[ids], 1)
    u, v = edge_index = subgraph.edge_index(relation, hops)
    weights = np.sqrt(degrees[v] / degrees[u]) / np.diff(subgraph.edges[relation].offsets)[v]
    return torch.from_numpy(edge_index).to(like.device), torch.from_numpy(weights).to(like)
