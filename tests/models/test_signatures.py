"""A module is called as its author calls it, or else the user is told what to choose."""

import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric import transforms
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


def test_a_matrix_that_differs_from_the_edge_index_is_refused_only_if_it_is_taken():
    own = data.clone()
    own.adj_t = torch.eye(300).to_sparse_csr()
    with pytest.raises(InputError, match="whose edges differ"):
        Predictor(dataset=own, model=OnAMatrix())
    assert_exact_on_fused(*trained(pyg.GraphSAGE(W, 8, 1), own.x, own.edge_index), own)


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
