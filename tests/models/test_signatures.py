"""A module is called as its author calls it, or else the user is told what to choose."""

import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric import transforms
from torch_geometric.data import Data
from torch_geometric.utils import to_torch_csr_tensor, trim_to_layer

from rgat_bench import InputError, Predictor
from rgat_bench.models.registry import ModelSettings
from tests.models.known_layers import (
    W,
    assert_exact_on_fused,
    assert_near,
    graph_with_data,
    trained,
)
from tests.users import typed_graph

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

data = graph_with_data()
"""One module below reads this, as the models in many of PyG's examples do."""


class Two(nn.Module):
    def __init__(self, kind=pyg.GCNConv):
        super().__init__()
        self.first, self.second = kind(W, 8), kind(8, 5)

    def both(self, x, *edges):
        return self.second(self.first(x, *edges).relu(), *edges)


class OnAMatrix(Two):
    def forward(self, x, adj_t):
        return self.both(x, adj_t)


class InAnotherOrder(Two):
    def forward(self, edge_index, x, *, edge_weight, scale=2.0):
        return self.both(x, edge_index, edge_weight) * scale


class WithOtherNames(Two):
    def forward(self, h, e, w):
        return self.both(h, e, w)


class Returning(Two):
    def forward(self, x, edge_index):
        hidden = self.first(x, edge_index).relu()
        return hidden.sum(), hidden, self.second(hidden, edge_index)

    def encode(self, x, edge_index):
        return self(x, edge_index)[1] * 2


class Trimming(Two):
    def forward(self, x, edge_index, num_sampled_nodes_per_hop, num_sampled_edges_per_hop):
        for number, conv in enumerate((self.first, self.second)):
            counts = num_sampled_nodes_per_hop, num_sampled_edges_per_hop
            x = conv(*trim_to_layer(number, *counts, x, edge_index)[:2]).relu()
        return x


class OnItsScriptsGraph(Two):
    def __init__(self):
        super().__init__()
        self.width = data.num_features

    def forward(self):
        return self.both(data.x, data.edge_index, data.edge_weight)


def test_arguments_are_filled_by_name_or_as_the_user_says():
    module = InAnotherOrder().eval()
    assert_exact_on_fused(
        module, module(data.edge_index, data.x, edge_weight=data.edge_weight), data
    )
    module, expected = trained(WithOtherNames(), data.x, data.edge_index, data.edge_weight)
    with pytest.raises(InputError, match=r"needs w, .* `model_inputs` can name .* edge_weight"):
        Predictor(dataset=data, model=module)
    assert_exact_on_fused(module, expected, data, model_inputs={"w": "edge_weight"})


def test_a_module_that_trims_its_layers_is_told_to_trim_nothing():
    module = Trimming(pyg.SAGEConv).eval()
    assert_exact_on_fused(module, module.both(data.x, data.edge_index).relu(), data)


def test_a_forward_that_takes_nothing_gets_the_graph_in_place_of_its_scripts():
    assert_exact_on_fused(*trained(OnItsScriptsGraph()), data)


def test_a_tuple_gives_the_item_that_fits_the_labels_and_any_method_can_be_called():
    module, (_, hidden, logits) = trained(Returning(), data.x, data.edge_index)
    assert_exact_on_fused(module, logits, data)
    assert_exact_on_fused(module, hidden, data, model_output=1)
    assert_exact_on_fused(module, 2 * hidden, data, method="encode")


@pytest.mark.parametrize(
    ("make", "argument", "name"),
    [
        (lambda: pyg.GCN(W, 8, 2, 5), "edge_weight", "edge_weight"),
        (lambda: pyg.GAT(W, 8, 2, 5, edge_dim=3), "edge_attr", "edge_attr"),
    ],
)
def test_an_optional_argument_is_refused_until_the_user_chooses(make, argument, name):
    own = data.clone()
    del own.edge_type, own["edge_attr" if name == "edge_weight" else "edge_weight"]
    own.strength, module = own.pop(name), make().eval()
    with pytest.raises(InputError, match=f"pair {argument} with strength in .* `ignore_edge"):
        Predictor(dataset=own, model=module)
    expected = module(own.x, own.edge_index, **{argument: own.strength})
    assert_exact_on_fused(module, expected, own, model_inputs={argument: "strength"})
    assert_exact_on_fused(module, module(own.x, own.edge_index), own, ignore_edge_attributes=True)


def test_an_attribute_that_the_module_cannot_take_is_no_obstacle():
    assert_exact_on_fused(*trained(pyg.GraphSAGE(W, 8, 2, 5), data.x, data.edge_index), data)


def test_an_optional_argument_that_it_cannot_do_without_is_filled():
    assert_exact_on_fused(
        *trained(pyg.RGCNConv(W, 5, 4), data.x, data.edge_index, data.edge_type), data
    )


@pytest.mark.parametrize(
    ("kind", "layout", "values"),
    [
        (pyg.GCNConv, torch.sparse_csr, "edge_weight"),
        *(
            pytest.param(kind, layout, values, marks=pytest.mark.slow)
            for kind, layout, values in [
                (pyg.GCNConv, torch.sparse_csr, None),
                (pyg.SAGEConv, torch.sparse_csr, "edge_weight"),
                (pyg.GraphConv, torch.sparse_coo, "edge_weight"),
            ]
        ),
        *(
            pytest.param(k, None, v, marks=pytest.mark.dgl)
            for k in (pyg.GCNConv, pyg.SAGEConv)
            for v in ("edge_weight", None)
        ),
    ],
)
def test_a_graph_with_a_matrix_gives_the_module_that_matrix(kind, layout, values):
    """The DGL environment has torch-sparse, whose `SparseTensor` is the default layout."""
    own = transforms.ToSparseTensor(values, layout=layout)(data.clone())
    del own.edge_attr, own.edge_type, own.edge_weight
    assert_exact_on_fused(*trained(OnAMatrix(kind), own.x, own.adj_t), own)


class Multiplying(Two):
    def forward(self, x, adj_t):
        return torch.sparse.mm(adj_t, self.first.lin(x))


def test_a_matrix_is_made_for_a_module_that_needs_one():
    own = transforms.RemoveDuplicatedEdges("edge_weight")(data.clone())
    del own.edge_attr, own.edge_type
    matrix = to_torch_csr_tensor(own.edge_index.flip(0), own.edge_weight, size=300)
    module, expected = trained(Multiplying(), own.x, matrix)
    with Predictor(dataset=own, model=module, device="cpu") as predictor:
        assert_near(predictor.predict(), expected)


@pytest.mark.parametrize("layout", [torch.Tensor.to_sparse_csr, torch.Tensor.to_dense])
def test_a_matrix_that_differs_from_the_edge_index_is_refused_only_if_it_is_taken(layout):
    own = data.clone()
    own.adj_t = layout(torch.eye(300))
    with pytest.raises(InputError, match="is dense or has other edges"):
        Predictor(dataset=own, model=OnAMatrix())
    assert_exact_on_fused(*trained(pyg.GraphSAGE(W, 8, 1), own.x, own.edge_index), own)


def with_forward(forward, kind=pyg.GCNConv):
    return type("Own", (Two,), {"forward": forward})(kind).eval()


def graph_with(**values):
    return Data(x=data.x, edge_index=data.edge_index, y=data.y, **values)


OFFSETS, EDGE_MASK = torch.randn(300, W), torch.rand(data.num_edges) > 0.5
READERS = {
    "get": lambda m, g: m.both(g.x, g.edge_index, g.get("edge_weight")),
    "to_dict": lambda m, g: m.both(g.x + g.to_dict().get("pe", 0), g.edge_index),
    "presence": lambda m, g: m.both(g.x * (1 + ("pe" in g)), g.edge_index),
    "edge mask": lambda m, g: m.both(g.x, g.edge_index[:, g.get("edge_mask", slice(None))]),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", READERS)
def test_a_module_gets_what_it_looks_for_in_the_graph(way):
    own = graph_with(
        edge_weight=data.edge_weight, pe=OFFSETS, edge_mask=EDGE_MASK, big=[2**70] * 300
    )
    module = with_forward(READERS[way])
    with Predictor(dataset=own, model=module, device="cpu") as predictor:
        assert_near(predictor.predict(), module(own).detach())


def _scaled_by_the_graph(module, graph):
    return module.both(graph.x, graph.edge_index) / getattr(graph, "temperature", 1)


def _scripts_edges():
    return data.edge_index


@pytest.mark.parametrize(
    ("forward", "values", "message"),
    [
        (_scaled_by_the_graph, {"temperature": 4}, "reads the graph's temperature"),
        (lambda m: m.both(data.x, _scripts_edges()), {}, "_scripts_edges reads the script's data"),
        (lambda m, h, e: m.both(h, e), {"h": OFFSETS}, "could take the graph's x or its h"),
        (
            lambda m, x, adj: m.both(x, adj),
            {"adj_t": to_torch_csr_tensor(data.edge_index.flip(0), data.edge_weight, 300)},
            "could take the graph's edge_index or its adj_t",
        ),
    ],
)
def test_what_would_be_a_guess_is_refused(forward, values, message):
    own = graph_with(**values)
    if "adj_t" in own:
        own.edge_index = own.adj_t.to_sparse_coo().indices().flip(0)
    with pytest.raises(InputError, match=message):
        Predictor(dataset=own, model=with_forward(forward))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "pairs"),
    [
        (lambda m, x, e, pe=0: m.both(x + pe, e), {"pe": "pe"}),
        (lambda m, *args: m.both(*args), {"args": "edge_weight"}),
        (
            lambda m, x, e, pe=None, edge_weight=None: m.both(
                x if pe is None else x + pe * edge_weight[0], e
            ),
            {"pe": "pe", "edge_weight": "edge_weight"},
        ),
    ],
)
def test_any_kind_of_optional_argument_is_the_users_choice(forward, pairs):
    own, module = graph_with(pe=OFFSETS, edge_weight=data.edge_weight + 1), with_forward(forward)
    with pytest.raises(InputError, match=f"optional {next(iter(pairs))}"):
        Predictor(dataset=own, model=module)
    with Predictor(dataset=own, model=module, model_inputs=pairs, device="cpu") as predictor:
        expected = module(own.x, own.edge_index, *(own[name] for name in pairs.values()))
        assert_near(predictor.predict(), expected.detach())


def test_a_first_argument_gets_the_features_before_an_attribute_of_its_name():
    module = with_forward(lambda m, y, edge_index: m.both(y, edge_index))
    assert_exact_on_fused(module, module(data.x, data.edge_index), graph_with())


def test_a_dict_of_outputs_gives_the_one_that_has_a_logit_for_each_label():
    own = graph_with()
    own.y = own.y % 2
    module = with_forward(lambda m, x, e: {"hidden": m.first(x, e), "logit": m.both(x, e)[:, :1]})
    assert_exact_on_fused(module, module(own.x, own.edge_index)["logit"], own)


class ByRelation(nn.Module):
    def __init__(self, relations):
        super().__init__()
        self.conv = pyg.HeteroConv({r: pyg.GraphConv((-1, -1), 5) for r in relations}, aggr="max")

    def forward(self, x_dict, edge_index_dict, edge_weight_dict):
        return self.conv(x_dict, edge_index_dict, edge_weight_dict)["user"]


class OnTheGraph(ByRelation):
    def forward(self, batch):
        return super().forward(batch.x_dict, batch.edge_index_dict, batch.edge_weight_dict)


@pytest.mark.parametrize("kind", [ByRelation, OnTheGraph])
def test_dicts_hold_the_relations_that_have_the_attribute(kind):
    own = typed_graph()
    for edges in own.edge_stores[1:]:
        edges.edge_weight = torch.rand(edges.num_edges)
    arguments = (
        [own] if kind is OnTheGraph else [own.x_dict, own.edge_index_dict, own.edge_weight_dict]
    )
    assert_exact_on_fused(*trained(kind(own.edge_types), *arguments), own)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "decode"}, "has no method 'decode'"),
        (
            {"model_inputs": {"weight": "edge_weight"}},
            "names weight, and the model's forward takes x, edge_index",
        ),
        ({"model_inputs": {"x": "pos"}}, "names the attribute pos, and the graph has edge_attr"),
        ({"model_output": 3}, "returns 3 items"),
        ({"model_inputs": "edge_weight"}, "give pairs such as"),
    ],
)
def test_a_wrong_choice_is_named(options, message):
    with pytest.raises(InputError, match=message):
        Predictor(dataset=data, model=Returning(), **options)


def test_the_flag_is_a_list_of_pairs():
    given = ModelSettings.of(
        {"model_name": "a:b", "model_inputs": "edge_weight=weight, edge_attr="}
    )
    assert given.model_inputs == {"edge_weight": "weight", "edge_attr": None}
