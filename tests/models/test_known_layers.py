"""Each layer that `fused` takes over gives its own forward pass, however the engine plans it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.data import Data

from rgat_bench import InputError, Predictor
from tests.models.known_layers import (
    KNOWN,
    TYPES,
    Chain,
    W,
    assert_exact_on_fused,
    assert_near,
    graph_with_data,
    trained,
)
from tests.users import typed_graph

pytestmark = pytest.mark.usefixtures("checked_kernels")

QUICK = ("weighted GCNConv", "GATv2Conv with features", "RGCNConv with bases", "APPNP")
ONE_OF_EACH_KERNEL = [
    ["GraphConv with signed weights", "SAGEConv by max", "GATConv with features"],
    ["SAGEConv by max", "gated TransformerConv", "GATv2Conv with features"],
    ["GCN2Conv", "RGCNConv", "TransformerConv with features"],
]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in KNOWN]
)
def test_each_layer_is_exact_on_features_and_on_hidden_rows(name):
    data = graph_with_data()
    assert_exact_on_fused(*trained(Chain([name, name]), data), data)


@pytest.mark.parametrize("examples", [2, pytest.param(12, marks=pytest.mark.slow)])
def test_any_chain_of_them_is_exact(examples):
    @settings(max_examples=examples)
    @given(
        st.lists(st.sampled_from(list(KNOWN)), min_size=1, max_size=3),
        st.sampled_from(["max", "cat", None]),
        st.integers(0, 99),
    )
    def check(names, jumps, seed):
        data = graph_with_data(seed)
        assert_exact_on_fused(*trained(Chain(names, jumps), data), data)

    check()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "share"), [("bf16", 0.05), ("int8", 0.12)])
@pytest.mark.parametrize("names", ONE_OF_EACH_KERNEL)
def test_narrow_formats_stay_close(names, dtype, share):
    data = graph_with_data()
    assert_exact_on_fused(
        *trained(Chain(names, "max"), data), data, share, dtype=dtype, feature_dtype=dtype
    )


@pytest.mark.parametrize(
    "names",
    [
        ["weighted GCNConv", "RGCNConv"],
        *(pytest.param(n, marks=pytest.mark.slow) for n in ONE_OF_EACH_KERNEL),
    ],
)
def test_sampled_answers_are_the_same_on_every_backend(names):
    data = graph_with_data(nodes=120)
    module, whole = trained(Chain(names), data)
    options, answers = (
        {"dataset": data, "model": module, "device": "cpu", "fanouts": [2] * len(names)},
        [],
    )
    for backend in "fused", "pyg":
        with Predictor(**options, backend=backend) as predictor:
            answers.append(predictor.predict([20, 47, 20, *range(100)]))
    assert_near(*answers)
    assert (answers[0][0] - whole[20]).abs().max() > 1e-3  # the hub has lost edges


def test_sampling_scales_the_drawn_weights_so_that_gcn_is_unbiased():
    data = graph_with_data()
    module, expected = trained(pyg.GCNConv(W, 3), data.x, data.edge_index, data.edge_weight)
    options = {"model_inputs": {"edge_weight": "edge_weight"}, "fanouts": [8], "draws": "fresh"}
    with Predictor(dataset=data, model=module, device="cpu", **options) as predictor:
        draws = torch.cat([predictor.predict([20]) for _ in range(2000)])
    assert ((draws.mean(0) - expected[20]).abs() < 4 * draws.std(0) / 2000**0.5).all()
    assert draws.std(0).min() > 0.01


class Transforming(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.first = pyg.HeteroDictLinear({t: x.shape[1] for t, x in data.x_dict.items()}, 10)
        self.convs = nn.ModuleList(
            pyg.HGTConv(width, 15, data.metadata(), heads=5) for width in (10, 15)
        )

    def forward(self, x_dict, edge_index_dict):
        x_dict = {name: self.first.lins[name](rows).relu() for name, rows in x_dict.items()}
        for conv in self.convs:
            x_dict = conv(x_dict, edge_index_dict)
        return x_dict["user"]


@pytest.mark.slow
def test_hgt_shares_one_softmax_between_relations():
    data = typed_graph()
    assert_exact_on_fused(*trained(Transforming(data), data.x_dict, data.edge_index_dict), data)


@pytest.mark.slow
def test_a_hook_counts_on_a_part_that_has_an_unused_lazy_layer():
    data = typed_graph()
    types, relations = data.metadata()
    module = Transforming(data)
    module.convs[0] = pyg.HGTConv(-1, 15, ([*types, "absent"], relations), heads=5)
    trained(module, data.x_dict, data.edge_index_dict)
    module.convs[0].kqv_lin.register_forward_hook(lambda *_: None)
    with pytest.raises(InputError, match="has a hook or a replaced method in its kqv_lin"):
        Predictor(dataset=data, model=module, backend="fused", device="cpu")


class Embedding(nn.Module):
    def __init__(self, embed):
        super().__init__()
        self.embed, self.conv = embed, pyg.SAGEConv(-1, 5)
        self.categories, self.nodes, self.linear = (
            nn.Embedding(9, 6),
            nn.Embedding(300, 6),
            nn.Linear(2, 6),
        )
        self.labels = pyg.MaskLabel(9, 6)

    def forward(self, data):
        return self.conv(self.embed(self, data).relu(), data.edge_index)


def _integers(*shape):
    return lambda: torch.randint(9, shape)


EMBEDDINGS = {
    "counts": (_integers(300, 3), lambda m, d: d.x.float()),
    "one category": (_integers(300), lambda m, d: m.categories(d.x)),
    "a sum of categories": (_integers(300, 3), lambda m, d: m.categories(d.x).sum(1)),
    "flattened categories": (_integers(300, 3), lambda m, d: m.categories(d.x).flatten(1)),
    "a category among numbers": (
        lambda: torch.cat([torch.randn(300, 2), torch.randint(9, [300, 1])], 1),
        lambda m, d: torch.cat([m.linear(d.x[:, :2]), m.categories(d.x[:, 2].long())], 1),
    ),
    "a table for the nodes": (lambda: None, lambda m, d: m.nodes.weight),
    "a table beside features": (
        lambda: torch.randn(300, 2),
        lambda m, d: m.linear(d.x) + m.nodes.weight,
    ),
    "ids from an attribute": (lambda: None, lambda m, d: m.nodes(d.node_id)),
    "ids that it makes": (
        lambda: torch.randn(300, 2),
        lambda m, d: m.nodes(torch.arange(d.x.size(0))),
    ),
    "known labels": (lambda: torch.randn(300, 6), lambda m, d: m.labels(d.x, d.y, d.train_mask)),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if "among" in n or "beside" in n else pytest.mark.slow)
        for n in EMBEDDINGS
    ],
)
def test_integers_and_embeddings_are_exact(name):
    data, (features, embed) = graph_with_data(), EMBEDDINGS[name]
    data.x, data.num_nodes, data.node_id = features(), 300, torch.randperm(300)
    assert_exact_on_fused(*trained(Embedding(embed), data), data)


def test_a_category_that_the_embedding_lacks_is_refused_in_new_rows():
    data = Data(torch.randint(9, [300]), graph_with_data().edge_index)
    with Predictor(
        dataset=data, model=trained(Embedding(EMBEDDINGS["one category"][1]), data)[0], device="cpu"
    ) as predictor:
        for change in (
            lambda: predictor.update([0], [9]),
            lambda: predictor.predict([300], new_nodes=[-1]),
        ):
            with pytest.raises(InputError, match="category outside 0 to 8"):
                change()


@pytest.mark.parametrize(
    ("make", "call", "named"),
    [
        (
            lambda: pyg.GCNConv(W, W),
            lambda f, x, d: f(x, d.edge_index, d.edge_weight.sqrt()),
            "calls sqrt",
        ),
        (
            lambda: pyg.GCNConv(W, W),
            lambda f, x, d: f(x, d.edge_index, 2 * d.edge_weight),
            "has computed",
        ),
        (
            lambda: pyg.GINEConv(nn.Tanh(), edge_dim=None),
            lambda f, x, d: f(x, d.edge_index, d.edge_attr.repeat(1, 4)),
            "repeat",
        ),
        (
            lambda: pyg.RGATConv(W, W, TYPES, mod="f-scaled"),
            lambda f, x, d: f(x, d.edge_index, d.edge_type),
            "RGATConv",
        ),
        (
            lambda: pyg.NNConv(W, W, nn.Linear(3, W * W)),
            lambda f, x, d: f(x, d.edge_index, d.edge_attr),
            "NNConv",
        ),
    ],
)
@pytest.mark.slow
def test_what_is_left_runs_as_it_is_with_its_edges_data(make, call, named, monkeypatch, caplog):
    monkeypatch.setitem(KNOWN, "other", (make, call))
    data = graph_with_data()
    module, expected = trained(Chain(["other", "other"]), data)
    with Predictor(dataset=data, model=module, device="cpu") as predictor:
        for ids in [5], [20, 7, 47, 20], range(300):
            assert (
                predictor.predict(ids) - expected[ids]
            ).abs().max() < 1e-4 * expected.abs().max()
    assert predictor.backend == "pyg"
    assert named in caplog.text
