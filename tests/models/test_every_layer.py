"""Every layer of PyG that takes features and edges alone gives its own forward pass."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch_geometric import nn as pyg

from tests.users import SUBGRAPH, WHOLE_GRAPH, assert_own_answer, awkward_graph, whole_graph_output

pytestmark = pytest.mark.usefixtures("checked_kernels")

W = 8


def mlp(inputs=W):
    return nn.Sequential(nn.Linear(inputs, W), nn.Tanh(), nn.Linear(W, W))


class Aggregating(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)


def aggregating(make):
    return lambda: Aggregating(make())


def sized(*names, **options):
    return {name: lambda name=name: getattr(pyg, name)(W, W, **options) for name in names}


def unsized(*names):
    return {name: lambda name=name: getattr(pyg, name)() for name in names}


class Adapted(nn.Module):
    """Calls a layer that takes the features twice, or takes no edges."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x, edge_index):
        return self.call(self.layer, x, edge_index)


def norm(name, *sizes, **options):
    return lambda: Adapted(getattr(pyg, name)(*sizes, **options), lambda f, x, e: f(x))


def twice(make):
    return lambda: Adapted(make(), lambda f, x, e: f(x, x, e))


DEGREES = torch.tensor([3, 9, 5, 2])
LOCAL = {
    **sized("GCNConv", "SAGEConv", "GraphConv", "ResGatedGraphConv", "TAGConv", "ARMAConv"),
    **sized("SGConv", "MFConv", "FeaStConv", "LEConv", "ClusterGCNConv", "GENConv", "FiLMConv"),
    **sized("SuperGATConv", "GeneralConv", "MixHopConv"),
    **sized("GATConv", "GATv2Conv", "TransformerConv", heads=2, concat=False),
    **unsized("SimpleConv", "AGNNConv", "WLConvContinuous", "LGConv"),
    "GatedGraphConv": lambda: pyg.GatedGraphConv(W, 2),
    "GINConv": lambda: pyg.GINConv(mlp()),
    "EdgeConv": lambda: pyg.EdgeConv(mlp(2 * W)),
    "SSGConv": lambda: pyg.SSGConv(W, W, 0.1, 2),
    "APPNP": lambda: pyg.APPNP(3, 0.1),
    "CGConv": lambda: pyg.CGConv(W, batch_norm=True),
    "EGConv": lambda: pyg.EGConv(W, W, ["symnorm", "max", "std"], num_heads=2),
    "PNAConv": lambda: pyg.PNAConv(W, W, ["mean", "std"], ["amplification"], DEGREES, towers=2),
    "AntiSymmetricConv": lambda: pyg.AntiSymmetricConv(W, num_iters=2),
    "DNAConv": lambda: Adapted(pyg.DNAConv(W, 2), lambda f, x, e: f(torch.stack([x, -x], 1), e)),
    "GCN2Conv": twice(lambda: pyg.GCN2Conv(W, 0.1)),
    "FAConv": twice(lambda: pyg.FAConv(W)),
    "PointNetConv": twice(lambda: pyg.PointNetConv(mlp(2 * W))),
    "PointTransformerConv": twice(lambda: pyg.PointTransformerConv(W, W, mlp())),
    "PointGNNConv": twice(lambda: pyg.PointGNNConv(mlp(), mlp(2 * W), mlp())),
    "SignedConv": lambda: Adapted(pyg.SignedConv(W, W // 2, True), lambda f, x, e: f(x, e, e)),
    "BatchNorm": norm("BatchNorm", W),
    "LayerNorm of each node": norm("LayerNorm", W, mode="node"),
    "DiffGroupNorm": norm("DiffGroupNorm", W, 3),
    "HeteroLayerNorm": lambda: Adapted(
        pyg.HeteroLayerNorm(W, 2), lambda f, x, e: f(x, (x[:, 0] > 0).long())
    ),
    "MessageNorm": lambda: Adapted(pyg.MessageNorm(), lambda f, x, e: f(x, x.sin())),
    **{
        name: aggregating(make)
        for name, make in {
            **unsized(*(f"{k}Aggregation" for k in ("Sum", "Mean", "Max", "Min", "Mul", "Var"))),
            **unsized("StdAggregation", "SoftmaxAggregation", "VariancePreservingAggregation"),
            "PowerMeanAggregation": lambda: pyg.PowerMeanAggregation(2.0),
            "MultiAggregation": lambda: pyg.MultiAggregation(["min", "mean", "std"]),
            "DegreeScalerAggregation": lambda: pyg.DegreeScalerAggregation(
                "sum", "linear", DEGREES
            ),
            "AttentionalAggregation": lambda: pyg.AttentionalAggregation(nn.Linear(W, 1), mlp()),
            "DeepSetsAggregation": lambda: pyg.DeepSetsAggregation(mlp(), mlp()),
            "Set2Set": lambda: pyg.Set2Set(W, 2),
        }.items()
    },
}
NOT_LOCAL = {
    "ChebConv": lambda: pyg.ChebConv(W, W, 2),
    "DirGNNConv": lambda: pyg.DirGNNConv(pyg.SAGEConv(W, W)),
    "GPSConv": lambda: pyg.GPSConv(W, pyg.SAGEConv(W, W), heads=2),
    "HypergraphConv": lambda: pyg.HypergraphConv(W, W),
    "WLConv": lambda: Adapted(pyg.WLConv(), lambda f, x, e: x * f(x.argmax(1), e)[:, None].sin()),
    "GCNConv against the edges": lambda: pyg.GCNConv(W, W, flow="target_to_source"),
    **{name: norm(name, W) for name in ("InstanceNorm", "LayerNorm", "GraphNorm")},
    **{name: norm(name) for name in ("GraphSizeNorm", "PairNorm", "MeanSubtractionNorm")},
    "BatchNorm without running statistics": norm("BatchNorm", W, track_running_stats=False),
    "HeteroBatchNorm": lambda: Adapted(
        pyg.HeteroBatchNorm(W, 2, track_running_stats=False),
        lambda f, x, e: f(x, (x[:, 0] > 0).long()),
    ),
    **{
        name: aggregating(make)
        for name, make in {
            **sized("LSTMAggregation", "GRUAggregation", "LCMAggregation"),
            **unsized("MedianAggregation"),
            "QuantileAggregation": lambda: pyg.QuantileAggregation(0.3),
            "SortAggregation": lambda: pyg.SortAggregation(2),
            "GraphMultisetTransformer": lambda: pyg.GraphMultisetTransformer(W, 2),
            "SetTransformerAggregation": lambda: pyg.SetTransformerAggregation(W),
            "MLPAggregation": lambda: pyg.MLPAggregation(W, W, 4, num_layers=1),
            "EquilibriumAggregation": lambda: pyg.EquilibriumAggregation(W, W, [4], grad_iter=2),
            "PatchTransformerAggregation": lambda: pyg.PatchTransformerAggregation(W, W, 2, W),
        }.items()
    },
}
NEEDS_MORE = {
    "base classes": "MessagePassing Aggregation",
    "attributes of edges or nodes": """
        GINEConv RGCNConv FastRGCNConv RGATConv GMMConv SplineConv NNConv PDNConv HEATConv PPFConv
    """,
    "a mesh": "MeshCNNConv",
    "another package": """
        CuGraphSAGEConv CuGraphGATConv CuGraphRGCNConv FusedGATConv GravNetConv DynamicEdgeConv
        XConv PANConv
    """,
    "node types, which test_plans.py has": "HeteroConv HGTConv HANConv",
}
LAYERS = LOCAL | NOT_LOCAL
QUICK = ("TransformerConv", "GINConv", "SGConv", "ChebConv", "GraphNorm", "LSTMAggregation")


class Stack(nn.Module):
    def __init__(self, names, functions=()):
        super().__init__()
        self.functions = functions or [torch.tanh] * len(names)
        self.layers = nn.ModuleList(LAYERS[name]() for name in names)
        self.linears = nn.ModuleList(nn.LazyLinear(W) for _ in names)
        self.first, self.last = nn.Linear(12, W), pyg.SAGEConv(W, 5)

    def forward(self, x, edge_index):
        x = self.first(x)
        for layer, linear, function in zip(self.layers, self.linears, self.functions, strict=True):
            x = function(linear(layer(x, edge_index)))
        return self.last(x, edge_index)


def is_in_this_pyg(name):
    return hasattr(pyg, name.split()[0])


def test_the_sweep_leaves_out_only_layers_that_need_more():
    listed = {name.split()[0] for name in LAYERS} | set(" ".join(NEEDS_MORE.values()).split())
    names = (name for kind in (pyg.conv, pyg.norm, pyg.aggr) for name in kind.__all__)
    assert not {name for name in names if inspect.isclass(getattr(pyg, name))} - listed


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in LAYERS]
)
def test_each_layer_gives_its_own_forward_pass(name):
    if not is_in_this_pyg(name):
        pytest.skip("this PyG does not have the layer")
    data, module = awkward_graph(), Stack([name])
    if whole_graph_output(module.eval(), data).isnan().all():
        pytest.skip("in this PyG, the layer gives NaN for a node without edges")
    assert_own_answer(module, data, SUBGRAPH if name in LOCAL else WHOLE_GRAPH)


ROW_WISE = [
    *(torch.nan_to_num, torch.sin, functional.mish, functional.softplus, functional.hardswish),
    lambda h: h * h.sigmoid(),
    lambda h: h / (1 + h.norm(dim=1, keepdim=True)),
    lambda h: h.clamp(-0.5, 0.5).flip(1),
    lambda h: torch.where(h > 0, h, h.exp() - 1),
    lambda h: h.view(h.size(0), 2, -1).softmax(2).flatten(1),
    lambda h: h.sort(1).values.cumsum(1) / W,
    lambda h: torch.cat([h[:, 3:], h[:, :3].square()], 1).tanh(),
    lambda h: (h - h.mean(1, keepdim=True)) / (1 + h.std(1, keepdim=True)),
]


@pytest.mark.parametrize("examples", [3, pytest.param(25, marks=pytest.mark.slow)])
def test_any_stack_gives_its_own_forward_pass(examples):
    local, others = ([*filter(is_in_this_pyg, names)] for names in (LOCAL, NOT_LOCAL))
    layer = st.sampled_from(local * 3 + [name for name in others if name != "WLConv"])

    @settings(max_examples=examples)
    @given(
        st.lists(st.tuples(layer, st.sampled_from(ROW_WISE)), min_size=1, max_size=3),
        st.integers(0, 99),
    )
    def check(drawn, seed):
        data, (names, functions) = awkward_graph(seed), zip(*drawn, strict=True)
        plan = SUBGRAPH if LOCAL.keys() >= set(names) else WHOLE_GRAPH
        assert_own_answer(Stack(names, functions), data, plan)

    check()
