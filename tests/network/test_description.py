"""A description that kernels would misread is refused, and any sound one runs alike everywhere."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from rgat_bench import InputError
from rgat_bench.graph.topology import Relation, Schema
from rgat_bench.network.description import Aggregator, Network, Term, Update
from rgat_bench.network.rowwise import RowOperation
from tests.support import checked_backend, logits_of, mixed_case, plain_logits

LINK, BACK = Relation("b", "to", "a"), Relation("a", "to", "b")
SCHEMA = Schema({"a": 3, "b": 5}, (LINK, BACK), "a")
MEAN = Term(Aggregator.MEAN, torch.ones(4, 5), LINK)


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
    ],
)
def test_a_term_that_does_not_fit_is_refused(terms, message):
    layer = {"a": Update(terms, torch.zeros(4)), "b": Update([], torch.zeros(4))}
    with pytest.raises(InputError, match=f"layer 0 of the model, for a: .*{message}"):
        Network([layer]).check(SCHEMA, classes=4)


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
