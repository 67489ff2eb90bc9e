"""Builds the models of `benchmarks/own_models.py`. Each has two hops, and takes the graph."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_geometric import nn as pyg
from torch_geometric.data import Data

WIDTH, CLASSES, EDGE_WIDTH, TYPES = 256, 47, 8, 4


class Stack(nn.Module):
    """Gives each layer the edges and one of their attributes, with a ReLU between two layers."""

    def __init__(self, *layers: nn.Module, attribute: str | None = None) -> None:
        super().__init__()
        self.layers, self.attribute = nn.ModuleList(layers), attribute

    def forward(self, data: Data) -> Tensor:
        x, more = data.x, [data[self.attribute]] if self.attribute else []
        for number, layer in enumerate(self.layers):
            x = x.relu() if number and not isinstance(layer, pyg.APPNP) else x
            x = layer(x) if isinstance(layer, nn.Linear) else layer(x, data.edge_index, *more)
        return x


class Gcn2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.convs = nn.ModuleList(pyg.GCN2Conv(WIDTH, 0.1, 0.5, number) for number in (1, 2))

    def forward(self, data: Data) -> Tensor:
        x = first = self.first(data.x).relu()
        for conv in self.convs:
            x = conv(x, first, data.edge_index).relu()
        return self.last(x)


def two(kind: type, attribute: str | None = None, **options: object) -> Callable[[], nn.Module]:
    return lambda: Stack(
        kind(WIDTH, WIDTH, **options), kind(WIDTH, CLASSES, **options), attribute=attribute
    )


def attending(
    kind: type, attribute: str | None = None, **options: object
) -> Callable[[], nn.Module]:
    return lambda: Stack(
        kind(WIDTH, WIDTH // 4, 4, **options), kind(WIDTH, CLASSES, **options), attribute=attribute
    )


def with_edge_data(data: Data) -> Data:
    count = data.num_edges
    data.edge_weight, data.edge_attr = torch.rand(count), torch.randn(count, EDGE_WIDTH)
    data.edge_type = torch.randint(TYPES, [count])
    return data


MODELS: dict[str, Callable[[], nn.Module]] = {
    "GCNConv, weighted": two(pyg.GCNConv, "edge_weight"),
    "GraphConv, weighted": two(pyg.GraphConv, "edge_weight"),
    "GINConv": lambda: Stack(pyg.GIN(WIDTH, WIDTH, 2, CLASSES)),
    "GATv2Conv": attending(pyg.GATv2Conv),
    "GATConv, edge features": attending(pyg.GATConv, "edge_attr", edge_dim=EDGE_WIDTH),
    "TransformerConv": attending(pyg.TransformerConv),
    "RGCNConv, bases": two(pyg.RGCNConv, "edge_type", num_relations=TYPES, num_bases=2),
    "SAGEConv, max": two(pyg.SAGEConv, aggr="max"),
    "Jumping knowledge, max": lambda: Stack(pyg.GraphSAGE(WIDTH, WIDTH, 2, CLASSES, jk="max")),
    "SGConv": lambda: Stack(pyg.SGConv(WIDTH, CLASSES, K=2)),
    "APPNP": lambda: Stack(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES), pyg.APPNP(2, 0.1)),
    "TAGConv": lambda: Stack(pyg.TAGConv(WIDTH, WIDTH, K=2), nn.Linear(WIDTH, CLASSES)),
    "GCN2Conv": Gcn2,
}
