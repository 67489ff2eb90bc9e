"""A lasting change is either kept exactly as it was given, or refused before it can do harm."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.data import Data

from rgat_bench import InputError, Predictor
from tests.times.graphs import BOUGHT, BUYS, NODES, assert_close, one_type, two_types


class LooksUp(nn.Module):
    def __init__(self, is_local):
        super().__init__()
        self.table, self.layer, self.is_local = nn.Embedding(5, 4), pyg.SAGEConv(4, 3), is_local

    def forward(self, x, edge_index):
        rows = self.table(x[:, 0]).sin()
        return self.layer(rows if self.is_local else rows - rows.mean(0), edge_index)


class WeighsEachEdge(nn.Module):
    def __init__(self, edges):
        super().__init__()
        self.weights, self.layer = nn.Parameter(torch.rand(edges)), pyg.GraphConv(6, 3)

    def forward(self, x, edge_index):
        return self.layer(x, edge_index, self.weights)


@pytest.mark.parametrize("is_local", [True, False])
def test_a_category_that_the_module_lacks_is_refused_and_one_that_it_has_is_taken(is_local):
    data = Data(torch.randint(3, (NODES, 1)), one_type("edges").edge_index)
    module = LooksUp(is_local)
    with Predictor(dataset=data, model=module, fanouts=None if not is_local else [-1]) as predictor:
        for bad in (5, -1):
            with pytest.raises(InputError, match="index out of range"):
                predictor.add(new_nodes=[[1], [bad]])
            with pytest.raises(InputError, match="index out of range"):
                predictor.update([3], [[bad]])
        predictor.add(new_nodes=[[4]], new_edges=[[NODES], [0]])
        x = torch.cat([data.x, torch.tensor([[4]])])
        edges = torch.cat([data.edge_index, torch.tensor([[NODES], [0]])], 1)
        assert_close(predictor.predict([0, NODES]), module(x, edges)[[0, NODES]].detach())


def test_a_module_with_a_weight_for_each_edge_refuses_another_number_of_them():
    data = one_type("edges")
    module = WeighsEachEdge(data.num_edges)
    with Predictor(dataset=data, model=module) as predictor:
        with pytest.raises(InputError, match="the change was not made"):
            predictor.add(new_edges=[[1], [2]])
        with pytest.raises(InputError, match="the change was not made"):
            predictor.remove_edges(data.edge_index[:, :1])
        predictor.add(new_nodes=torch.ones(1, 6))
        expected = module(torch.cat([data.x, torch.ones(1, 6)]), data.edge_index).detach()
        assert_close(predictor.predict([0, NODES]), expected[[0, NODES]])


@pytest.mark.parametrize("layer", [pyg.RGCNConv, pyg.FastRGCNConv])
def test_an_edge_type_that_the_layer_lacks_is_refused(layer):
    data = one_type("edges")
    data.edge_type = torch.randint(3, (data.num_edges,))
    with Predictor(dataset=data, model=layer(6, 3, 4)) as predictor:
        for bad in (-1, 4, 10**9):
            with pytest.raises(InputError, match="outside 0 to 3"):
                predictor.add(new_edges=[[1], [2]], new_attributes={"edge_type": [bad]})
        predictor.add(new_edges=[[1], [2]], new_attributes={"edge_type": [3]})


def test_a_time_that_nothing_would_take_is_refused():
    data = two_types("edges")
    module = pyg.to_hetero(pyg.GraphSAGE((-1, -1), 8, 1, 3), data.metadata())
    module(data.x_dict, data.edge_index_dict)
    with Predictor(dataset=data, model=module, time_attribute="when") as predictor:
        for edges, times in [(BUYS, {BOUGHT: [30]}), (("item", "like", "item"), [30])]:
            with pytest.raises(InputError, match="none of the given nodes or edges takes it"):
                predictor.add(
                    new_edges={edges: [[1], [2]]}, new_attributes={"when": times}, add_reverse=True
                )


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_new_edge_whose_time_is_nan_always_counts(dtype):
    data = Data(torch.tensor([[1.0], [2], [4]]), torch.tensor([[0], [1]]))
    data.edge_when = torch.tensor([5], dtype=dtype)
    with Predictor(dataset=data, model=pyg.SimpleConv(), time_attribute="edge_when") as predictor:
        predictor.add(new_edges=[[0, 1], [2, 2]], new_attributes={"edge_when": [np.nan, 7]})
        assert predictor.predict([2, 2], time=[-9, 7]).ravel().tolist() == [1, 3]


def test_an_integer_cannot_be_the_new_id_of_a_type_whose_ids_are_text():
    data = Data(torch.eye(3), torch.tensor([[0], [1]]), key=list("abc"))
    with Predictor(dataset=data, model=pyg.SimpleConv(), id_attribute="key") as predictor:
        with pytest.raises(InputError, match="give new_ids as text"):
            predictor.add(new_nodes=torch.ones(1, 3), new_ids=[1])
        predictor.add(new_nodes=torch.ones(1, 3), new_ids=["1"], new_edges=[["c"], ["1"]])
        assert predictor.predict(["1"]).tolist() == [[0, 0, 1]]
