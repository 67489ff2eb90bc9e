"""With its keys folded into its queries, attention still gives the module's own output."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.data import Data, HeteroData

from rgat_bench import Predictor
from rgat_bench.network.folding import with_folded_keys
from rgat_bench.network.interpreter import run_on_subgraph
from rgat_bench.runtime.work import _operations
from tests.models.known_layers import assert_near, trained

NODES, DEGREE, BATCH = 3000, 12, 8
IDS = [1, 2, 2, *range(100, 160)]


def edges_with_a_silent_hub(sources=NODES):
    """Only node 0 loses edges to the fan-outs, and it sends none. Each tenth node gets none."""
    targets = torch.arange(NODES).repeat_interleave(DEGREE)
    targets = targets[(torch.rand(len(targets)) < 0.9) & (targets % 10 != 1)]
    targets = torch.cat([targets, torch.zeros(DEGREE + 1, dtype=torch.long)])
    return torch.stack([torch.randint(1, sources, targets.shape), targets])


def graph(width):
    torch.manual_seed(0)
    return Data(torch.randn(NODES, width), edges_with_a_silent_hub())


class Transformer(nn.Module):
    """Its heads fill neither a group nor a panel, so the second layer's keys have gaps."""

    def __init__(self, width, **options):
        super().__init__()
        self.first = pyg.TransformerConv(width, 28, 5, **options)
        self.second = pyg.TransformerConv(140 if self.first.concat else 28, 30, **options)

    def forward(self, x, edge_index):
        return self.second(3 * self.first(x, edge_index).tanh(), edge_index)


def opened(data, module, **options):
    sampling = {"fanouts": [DEGREE] * 2, "max_batchsize": BATCH}
    return Predictor(
        dataset=data, model=module, backend="fused", device="cpu", **sampling | options
    )


def backend_of(predictor):
    return predictor._engine.backend_for().backend


def folded_terms(predictor):
    terms = backend_of(predictor)._program._terms
    return sum(bool(term.matcher.kernel and term.product.kernel) for term in terms)


@pytest.mark.parametrize(
    ("width", "options"),
    [
        (70, {}),
        pytest.param(12, {"beta": True, "concat": False}, marks=pytest.mark.slow),
        pytest.param(64, {"bias": False, "root_weight": False}, marks=pytest.mark.slow),
    ],
)
def test_the_kernels_and_the_interpreter_give_the_modules_output(width, options):
    data = graph(width)
    module, expected = trained(Transformer(width, **options), data.x, data.edge_index)
    with opened(data, module) as predictor:
        assert folded_terms(predictor) == 2
        assert_near(predictor.predict(IDS), expected[IDS], 1e-5)
        workload = backend_of(predictor)._workload
    subgraph = workload.sampler.sample(np.array(IDS[:BATCH]))
    network = with_folded_keys(workload.model.frozen_network(), "node", lambda: subgraph, 0)
    assert any(t.has_folded_keys for u in network.updates("node").values() for t in u.terms)
    features = {"node": data.x[subgraph.nodes["node"]]}
    assert_near(run_on_subgraph(network, subgraph, features, "node"), expected[IDS[:BATCH]], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "share"), [("bf16", 0.02), ("int8", 0.06)])
def test_balanced_rows_in_a_narrow_format_stay_close(dtype, share):
    data = graph(70)
    module, expected = trained(Transformer(70), data.x, data.edge_index)
    spreads, centres = 10 ** (3 * torch.rand(70)), 1000 * torch.randn(70)
    with torch.no_grad():  # the first layer undoes the columns' new ranges
        for name in "key", "query", "value", "skip":
            linear = getattr(module.first, f"lin_{name}")
            linear.weight /= spreads
            linear.bias -= linear.weight @ centres
    data.x = data.x * spreads + centres
    with opened(data, module, dtype=dtype, feature_dtype=dtype) as predictor:
        assert folded_terms(predictor)
        assert backend_of(predictor)._program._columns[-1, "node"]
        assert_near(predictor.predict(IDS), expected[IDS], share)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There exist node types")
def test_each_relation_has_its_own_softmax_and_widths():
    torch.manual_seed(0)
    data = HeteroData()
    data["user"].x, data["item"].x = torch.randn(NODES, 20), torch.randn(2000, 90)
    data["user", "follows", "user"].edge_index = edges_with_a_silent_hub()
    data["item", "to", "user"].edge_index = edges_with_a_silent_hub(2000)
    layer = pyg.HeteroConv({r: pyg.TransformerConv((-1, -1), 32, 2) for r in data.edge_types})
    module, expected = trained(layer, data.x_dict, data.edge_index_dict)
    with opened(data, module, fanouts=[DEGREE], node_type="user") as predictor:
        assert folded_terms(predictor) == 2
        assert_near(predictor.predict(IDS), expected["user"][IDS], 1e-5)


class ReadsItTwice(Transformer):
    def forward(self, x, edge_index):
        h = self.first(x, edge_index)
        return h.relu() + h.tanh()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [(ReadsItTwice, {"fanouts": [DEGREE]}), (Transformer, {"max_batchsize": NODES})],
)
def test_nothing_is_folded_where_that_would_be_wrong_or_more_work(kind, options):
    data = graph(70)
    module, expected = trained(kind(70), data.x, data.edge_index)
    with opened(data, module, **options) as predictor:
        assert not folded_terms(predictor)
        assert_near(predictor.predict(IDS), expected[IDS], 1e-5)


@pytest.mark.slow
def test_the_work_of_a_sample_counts_the_folded_products():
    data = graph(70)
    with opened(data, pyg.TransformerConv(70, 32, 2), fanouts=[DEGREE]) as predictor:
        workload = backend_of(predictor)._workload
    subgraph = workload.sampler.sample(np.array([2]))
    queries, values, own_rows = 2 * 70, 64, 64
    found = _operations(workload.model.frozen_network(), "node", subgraph)
    assert found == 2 * 70 * (queries + values + own_rows)
