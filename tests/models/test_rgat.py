import numpy as np
import pytest
import torch
from hypothesis import given, settings
from numpy.testing import assert_allclose

from rgat_bench.graph.topology import Schema
from rgat_bench.models.rgat import RGAT
from rgat_bench.sampling.sampler import NeighbourSampler
from tests.support import cases, expected_logits, model_for, random_graph


@torch.no_grad()
def plain_logits(model, sampler, tables, seeds):
    subgraph = sampler.sample(seeds)
    features = {name: tables[name].rows[ids] for name, ids in subgraph.nodes.items()}
    return model(subgraph, features, sampler.seed_type)


def test_reproduces_the_references_logits(golden):
    dataset = golden.dataset
    sampler = NeighbourSampler(dataset.graph, "paper")
    logits = plain_logits(golden.model, sampler, dataset.features, dataset.task.query_nodes)
    assert_allclose(logits, golden.logits, rtol=0, atol=1e-4)


def test_reversed_fanouts_change_the_golden_answer(golden):
    dataset = golden.dataset
    sampler = NeighbourSampler(dataset.graph, "paper", (5, 10, 15))
    logits = plain_logits(golden.model, sampler, dataset.features, dataset.task.query_nodes[-1:])
    assert logits[0].numpy() != pytest.approx(golden.logits[-1], abs=1e-3)


@settings(max_examples=40)
@given(cases())
def test_follows_the_equations(case):
    workload = case.workload
    logits = plain_logits(workload.model, workload.sampler, workload.features, case.seeds)
    assert_allclose(logits, expected_logits(*case), rtol=1e-4, atol=1e-4)


def test_has_the_official_number_of_parameters():
    graph = random_graph(np.random.default_rng(0), {"a": 1}, [(("a", "a"), 1)] * 11)
    model = model_for(graph, RGAT.recipe.shape(Schema({"a": 1024}, (), "a"), classes=2983))
    assert sum(parameter.numel() for parameter in model.parameters()) == 13_115_303
