"""A description that kernels would misread is refused, and any sound one runs alike everywhere."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from rgat_bench import InputError, Predictor
from rgat_bench.graph.topology import Attribute, Relation, Schema
from rgat_bench.importing import importer
from rgat_bench.network.description import (
    Aggregator,
    Attention,
    Column,
    EdgeFeatures,
    EdgeRules,
    Matching,
    Network,
    Term,
    Update,
)
from rgat_bench.network.rowwise import RowOperation
from rgat_bench.network.verifier import verify_network
from tests.support import checked_backend, logits_of, mixed_case, plain_logits
from tests.users import assert_own_answer, plain_graph, sage, typed_graph, typed_sage

LINK, BACK = Relation("b", "to", "a"), Relation("a", "to", "b")
SCHEMA = Schema({"a": 3, "b": 5}, (LINK, BACK), "a")
MEAN = Term(Aggregator.MEAN, torch.ones(4, 5), LINK)
MATCHING = MEAN._replace(aggregator=Aggregator.MATCHING, matching=Matching(1))
VECTORS = Attention(torch.ones(1, 4), torch.ones(1, 4), 0.2, target_weights=torch.ones(4, 3))
ATTENTION = MEAN._replace(aggregator=Aggregator.ATTENTION, attention=VECTORS)
EDGE_SIZES = EdgeFeatures("size", torch.ones(4, 2))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([MEAN._replace(weights=torch.ones(4, 3))], r"shape \[4, 3\], not \[4, 5\]"),
        ([MEAN._replace(aggregator="mean")], "takes an `Aggregator`"),
        ([MEAN._replace(source_layer=0)], "only an earlier layer"),
        ([MEAN._replace(self_loops=True)], "within one node type"),
        ([MEAN._replace(relation=BACK)], "not a relation into this type"),
        ([MEAN._replace(relation=None)], "needs a relation"),
        ([MEAN._replace(aggregator=Aggregator.NORMALISED)], "within one node type"),
        ([MEAN._replace(aggregator=Aggregator.ATTENTION)], "needs attention vectors"),
        ([MEAN._replace(source_layer=-2)], "or a node's attribute"),
        ([MEAN._replace(edges=EdgeRules(Column("weight")))], "no attribute weight"),
        ([MEAN._replace(edges=EdgeRules(types=Column("size", 2)))], "size with a column 2"),
        ([MEAN._replace(edges=EdgeRules(features=EDGE_SIZES))], "only attention reads"),
        ([Term(Aggregator.LOOKUP, torch.ones(4, 9), column=3)], "in column 3 of 3"),
        ([Term(Aggregator.TIMES, torch.ones(4, 3), LINK)], "TIMES takes no relation"),
        ([MEAN._replace(aggregator=Aggregator.MATCHING)], "needs a `Matching`"),
        ([MATCHING], "keys of 4 columns do not fit queries of 3"),
        ([MATCHING._replace(matching=Matching(2))], "has 2 heads, and its update has 1"),
        ([ATTENTION._replace(edges=EdgeRules(features=EDGE_SIZES))], r"\[4, 2\], not \[1, 2\]"),
    ],
)
def test_a_term_that_does_not_fit_is_refused(terms, message):
    layer = {"a": Update(terms, torch.zeros(4)), "b": Update([], torch.zeros(4))}
    with pytest.raises(InputError, match=f"layer 0 of the model, for a: .*{message}"):
        verify_network(Network([layer]), SCHEMA, {Attribute(LINK, "size"): np.ones((9, 2))}, 4)


def test_a_rewriting_that_does_not_fit_never_reaches_the_kernels(monkeypatch):
    def dropping_a_column(network):
        return network.map(lambda tensor: tensor[:, 1:] if tensor.ndim == 2 else tensor)

    monkeypatch.setattr(
        "rgat_bench.backends.fused.cpu.backend.with_own_rows_in_sums", dropping_a_column
    )
    with pytest.raises(InputError, match="has the shape"):
        Predictor(dataset=plain_graph(), model=sage(), backend="fused", device="cpu")


def test_a_module_whose_description_does_not_fit_runs_as_it_is(monkeypatch):
    def with_unread_junk(*arguments, trace=importer.trace):
        traced = trace(*arguments)
        traced["user"].layers[-1]["shop"] = Update([MEAN], torch.zeros(4))
        return traced

    monkeypatch.setattr(importer, "trace", with_unread_junk)
    predictor = assert_own_answer(typed_sage(data := typed_graph()), data)
    assert predictor.backend == "pyg"
    assert "is not a relation into this type" in predictor.network


@pytest.mark.parametrize("backend", ["fused", "pyg", pytest.param("dgl", marks=pytest.mark.dgl)])
def test_our_kernels_and_the_frameworks_agree_with_plain_torch_on_a_mixed_network(backend):
    workload, seeds = mixed_case(max_batchsize=100)
    logits = logits_of(checked_backend(backend, workload), seeds)
    assert_allclose(logits, plain_logits(workload, seeds), atol=1e-4)
    assert np.ptp(logits) > 1


def test_elu_has_a_gradient_for_large_values_and_clamp_takes_mixed_constants():
    x = torch.tensor([[100.0, -1.0]], requires_grad=True)
    RowOperation("elu", 1.0, 1.0)(x).sum().backward()
    assert_allclose(x.grad, [[1, np.exp(-1)]], rtol=1e-6)
    assert RowOperation("clamp", torch.zeros(2), 6.0)(x).tolist() == [[6, 0]]
