"""A description that kernels would misread is refused, and any sound one runs alike everywhere."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from rgat_bench import InputError
from rgat_bench.graph.topology import Relation, Schema
from rgat_bench.models.base import Model, Shape
from rgat_bench.models.layers import Aggregator, Attention, Network, Term, Update
from tests.support import checked_backend, logits_of, medium_case

LINK, BACK = Relation("b", "to", "a"), Relation("a", "to", "b")
SCHEMA = Schema({"a": 3, "b": 5}, (LINK, BACK), "a")
MEAN = Term(Aggregator.MEAN, torch.ones(4, 5), LINK)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([MEAN._replace(weights=torch.ones(4, 3))], r"shape \[4, 3\], not \[4, 5\]"),
        ([MEAN._replace(aggregator="mean")], "takes an `Aggregator`"),
        ([MEAN, MEAN], "used twice"),
        ([MEAN._replace(relation=BACK)], "not a relation into this type"),
        ([MEAN._replace(relation=None)], "needs a relation"),
        ([MEAN._replace(aggregator=Aggregator.NORMALISED)], "within one node type"),
        ([MEAN._replace(aggregator=Aggregator.ATTENTION)], "needs attention vectors"),
    ],
)
def test_a_term_that_does_not_fit_is_refused(terms, message):
    layer = {"a": Update(terms, torch.zeros(4)), "b": Update([], torch.zeros(4))}
    with pytest.raises(InputError, match=f"layer 0 of the model, for a: .*{message}"):
        Network([layer]).check(SCHEMA, hops=1, classes=4)


class Mixed(Model):
    """Has every aggregator, a width for each type, and heads in a last layer with no classifier."""

    def as_network(self):
        generator, widths, layers = torch.Generator().manual_seed(0), self.schema.widths, []

        def random(*shape):
            return torch.randn(shape, generator=generator) / shape[-1] ** 0.5

        kinds = Aggregator.NORMALISED, Aggregator.ATTENTION, Aggregator.MEAN, Aggregator.SUM
        for sizes, slope in (({"a": 40, "b": 70}, 0.3), ({"a": 6, "b": 2}, 1.0)):
            layer = {
                n: Update([Term(Aggregator.OWN, random(size, widths[n]))], random(size), slope, 2)
                for n, size in sizes.items()
            }
            for relation, kind in zip(self.schema.relations, kinds, strict=True):
                size, attention = sizes[relation.target], None
                if kind == Aggregator.ATTENTION:
                    vectors = random(2, size // 2), random(2, size // 2)
                    attention = Attention(*vectors, 0.1, random(size, widths[relation.target]))
                term = Term(kind, random(size, widths[relation.source]), relation, attention)
                layer[relation.target].terms.append(term)
            layers.append(layer)
            widths = sizes
        return Network(layers)


@pytest.mark.parametrize("backend", ["fused", "pyg", pytest.param("dgl", marks=pytest.mark.dgl)])
def test_our_kernels_and_the_frameworks_agree_with_plain_torch_on_a_mixed_network(backend):
    workload, seeds = medium_case(max_batchsize=100)
    model = Mixed(workload.model.schema, Shape(96, 6, 40, 2, 2)).eval()
    subgraph = workload.sampler.sample(seeds)
    rows = {name: workload.features[name].rows[ids] for name, ids in subgraph.nodes.items()}
    logits = logits_of(checked_backend(backend, replace(workload, model=model)), seeds)
    assert_allclose(logits, model(subgraph, rows, "a"), atol=1e-4)
    assert np.ptp(logits) > 1
