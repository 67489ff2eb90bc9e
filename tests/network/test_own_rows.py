"""A node's own row joins a sum only where the answer stays the same."""

import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg

from rgat_bench import Predictor
from rgat_bench.graph.topology import ONLY_RELATION, ONLY_TYPE
from rgat_bench.network.description import FEATURES, Aggregator, Network, Term, Update
from rgat_bench.network.own_rows import with_own_rows_in_sums
from tests.models.known_layers import (
    W,
    assert_exact_on_fused,
    assert_near,
    graph_with_data,
    trained,
)

WEIGHTS = torch.arange(12.0).view(3, 4).sin()
SUM, OWN = Term(Aggregator.SUM, WEIGHTS, ONLY_RELATION), Term(Aggregator.OWN, 1.3 * WEIGHTS)


@pytest.mark.parametrize(
    ("terms", "left"),
    [
        ([OWN, SUM], 1),
        ([SUM, OWN, OWN], 2),
        ([SUM, OWN._replace(weights=-WEIGHTS)], 2),
        ([SUM, OWN._replace(weights=WEIGHTS + 1e-4)], 2),
        ([SUM, OWN._replace(source_layer=FEATURES)], 2),
        ([SUM._replace(aggregator=Aggregator.MEAN), OWN], 2),
        ([SUM._replace(self_loops=True), OWN], 2),
    ],
)
def test_only_a_multiple_of_a_plain_sums_weights_joins_it(terms, left):
    layers = [{}, {ONLY_TYPE: Update(terms, torch.zeros(3))}]
    assert len(with_own_rows_in_sums(Network(layers)).layers[1][ONLY_TYPE].terms) == left


def gin(eps):
    """The second layer narrows its rows, so its product goes into its sum too."""
    layers = [pyg.GINConv(nn.Linear(*sizes), eps) for sizes in [(W, 40), (40, 5)]]
    first, second = ((layer, "x, edge_index -> x") for layer in layers)
    return pyg.Sequential("x, edge_index", [first, nn.Tanh(), second])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("eps", "dtype", "share"), [(-0.7, "fp32", 1e-5), (-2.0, "fp32", 1e-5), (2.5, "int8", 0.05)]
)
def test_gin_gives_its_own_output_with_stored_self_loops(eps, dtype, share):
    data = graph_with_data()
    module, expected = trained(gin(eps), data.x, data.edge_index)
    assert_exact_on_fused(module, expected, data, share, dtype=dtype, feature_dtype=dtype)


@pytest.mark.slow
def test_gin_counts_a_new_self_loop_beside_the_own_row():
    data = graph_with_data()
    rows, edges = torch.randn(1, W), torch.tensor([[300, 300, 7, 5], [300, 7, 7, 300]])
    grown = torch.cat([data.x, rows]), torch.cat([data.edge_index, edges], 1)
    module, expected = trained(gin(0.3), *grown)
    with Predictor(dataset=data, model=module, backend="fused", device="cpu") as predictor:
        assert_near(
            predictor.predict([7, 300], new_nodes=rows, new_edges=edges), expected[[7, 300]]
        )
