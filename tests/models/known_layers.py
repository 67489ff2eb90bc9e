"""The layers that `fused` takes over, with their options, and a graph whose edges have data."""

import torch
from torch import nn
from torch.testing import assert_close
from torch_geometric import nn as pyg

from rgat_bench import Predictor
from tests.users import awkward_graph, backend_of

W, TYPES = 12, 4


def graph_with_data(seed=0, nodes=300):
    """Has a hub, isolated nodes, repeated edges, repeated self-loops and weights of zero."""
    data = awkward_graph(seed, nodes)
    extra = torch.tensor([[7, 7, 20, 20, 33, 33, 33], [7, 7, 20, 47, 47, 47, 47]])
    edges = torch.cat([data.edge_index, extra], 1)
    data.edge_index = edges[:, torch.randperm(count := edges.shape[1])]
    data.edge_weight = 3 * torch.rand(count) * (torch.rand(count) > 0.2)
    data.edge_attr, data.edge_type = torch.randn(count, 3), torch.randint(TYPES, [count])
    return data


def mlp():
    return nn.Sequential(nn.Linear(W, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Linear(20, W))


def weighted(make):
    return make, lambda layer, x, data: layer(x, data.edge_index, data.edge_weight)


def plain(make):
    return make, lambda layer, x, data: layer(x, data.edge_index)


def with_features(make):
    return make, lambda layer, x, data: layer(x, data.edge_index, data.edge_attr)


def typed(make):
    return make, lambda layer, x, data: layer(x, data.edge_index, data.edge_type)


def from_the_start(make):
    return make, lambda layer, x, data: layer(x, data.x, data.edge_index, data.edge_weight)


KNOWN = {
    "weighted GCNConv": weighted(lambda: pyg.GCNConv(W, W)),
    "improved GCNConv": weighted(lambda: pyg.GCNConv(W, W, improved=True)),
    "GCNConv without loops": weighted(lambda: pyg.GCNConv(W, W, add_self_loops=False)),
    "GCNConv not normalised": weighted(lambda: pyg.GCNConv(W, W, normalize=False)),
    "weighted GraphConv": weighted(lambda: pyg.GraphConv(W, W, "mean")),
    "GraphConv with signed weights": (
        lambda: pyg.GraphConv(W, W),
        lambda layer, x, data: layer(x, data.edge_index, data.edge_attr[:, 1]),
    ),
    "SAGEConv by max": plain(lambda: pyg.SAGEConv(W, W, "max")),
    "pooling SAGEConv": plain(lambda: pyg.SAGEConv(W, W, "max", project=True)),
    "GINConv": plain(lambda: pyg.GINConv(mlp(), eps=0.3, train_eps=True)),
    "GATConv with features": with_features(lambda: pyg.GATConv(W, 2, 6, edge_dim=3)),
    "GATConv with a fill value": with_features(
        lambda: pyg.GATConv(W, W, 2, False, edge_dim=3, fill_value=0.5)
    ),
    "GATConv with weights as features": weighted(
        lambda: pyg.GATConv(W, W, edge_dim=1, fill_value="add")
    ),
    "GATv2Conv": plain(lambda: pyg.GATv2Conv(W, 2, 6)),
    "GATv2Conv with shared weights": plain(
        lambda: pyg.GATv2Conv(W, W, 2, False, share_weights=True, add_self_loops=False)
    ),
    "GATv2Conv with features": with_features(lambda: pyg.GATv2Conv(W, 4, 3, edge_dim=3)),
    "TransformerConv": plain(lambda: pyg.TransformerConv(W, 2, 6)),
    "gated TransformerConv": plain(lambda: pyg.TransformerConv(W, W, 2, False, beta=True)),
    "TransformerConv with features": with_features(
        lambda: pyg.TransformerConv(W, 2, 6, edge_dim=3, root_weight=False)
    ),
    "lazy TransformerConv": plain(lambda: pyg.TransformerConv(-1, W, root_weight=False)),
    "AGNNConv": plain(pyg.AGNNConv),
    "RGCNConv": typed(lambda: pyg.RGCNConv(W, W, TYPES)),
    "RGCNConv with bases": typed(lambda: pyg.RGCNConv(W, W, TYPES + 1, num_bases=2, aggr="sum")),
    "RGCNConv with blocks": typed(lambda: pyg.RGCNConv(W, W, TYPES, num_blocks=3, aggr="max")),
    "FastRGCNConv": typed(lambda: pyg.FastRGCNConv(W, W, TYPES, root_weight=False)),
    "RGATConv": typed(lambda: pyg.RGATConv(W, 4, TYPES, num_bases=2, heads=3)),
    "RGATConv within relations": typed(
        lambda: pyg.RGATConv(
            W, W, TYPES, attention_mechanism="within-relation", heads=2, concat=False
        )
    ),
    "GroupAddRev": plain(lambda: pyg.GroupAddRev(pyg.SAGEConv(6, 6), num_groups=2, disable=True)),
    "SGConv": plain(lambda: pyg.SGConv(W, W, K=2, cached=True)),
    "SSGConv": weighted(lambda: pyg.SSGConv(W, W, 0.2, K=2)),
    "APPNP": weighted(lambda: pyg.APPNP(3, 0.1, dropout=0.2)),
    "TAGConv": weighted(lambda: pyg.TAGConv(W, W, K=2)),
    "TAGConv not normalised": plain(lambda: pyg.TAGConv(W, W, K=2, normalize=False)),
    "GCN2Conv": from_the_start(lambda: pyg.GCN2Conv(W, 0.1, 0.5, 1)),
    "GCN2Conv with two weights": from_the_start(lambda: pyg.GCN2Conv(W, 0.2, shared_weights=False)),
    "ARMAConv": weighted(lambda: pyg.ARMAConv(W, W, 2, 2)),
    "MixHopConv": plain(lambda: pyg.MixHopConv(W, W // 2, [0, 2])),
    "LGConv": weighted(pyg.LGConv),
    "SimpleConv": weighted(lambda: pyg.SimpleConv("mean", "self_loop")),
}


class Chain(nn.Module):
    """Takes the graph itself, and may join its layers' outputs by jumping knowledge."""

    def __init__(self, names, jumps=None):
        super().__init__()
        self.layers = nn.ModuleList(KNOWN[name][0]() for name in names)
        self.calls = [KNOWN[name][1] for name in names]
        self.jumps, self.last = jumps and pyg.JumpingKnowledge(jumps), nn.LazyLinear(5)

    def forward(self, data):
        outputs = [data.x]
        for layer, call in zip(self.layers, self.calls, strict=True):
            outputs.append(call(layer, outputs[-1], data).tanh())
        return self.last(self.jumps(outputs) if self.jumps else outputs[-1])


@torch.no_grad()
def trained(module, *arguments):
    """Returns the output too. Biases and statistics are moved off their defaults."""
    module.train()(*arguments)
    for parameter in module.parameters():
        if parameter.ndim == 1 and not nn.parameter.is_lazy(parameter):
            parameter += 0.3 * torch.randn_like(parameter)
    for layer in module.modules():
        vars(layer).update(cached=False, _cached_x=None) if isinstance(layer, pyg.SGConv) else None
    return module, module.eval()(*arguments)


def assert_near(found, expected, share=1e-4):
    assert_close(found, expected, rtol=0, atol=share * float(expected.abs().max()))


def assert_exact_on_fused(module, expected, data, share=1e-4, **options):
    """Asks by subgraph, and then layer by layer over the whole graph."""
    with Predictor(
        dataset=data, model=module, **{"backend": "fused", "device": "cpu"} | options
    ) as predictor:
        for max_edges in 10**9, 0:
            backend_of(predictor)._max_edges = max_edges
            for ids in [5], [20, 7, 47, 20, 33], range(len(expected)):
                bound = share * float(expected.abs().max())
                assert_close(predictor.predict(ids), expected[ids], rtol=0, atol=bound)
