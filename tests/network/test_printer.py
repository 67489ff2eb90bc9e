"""`predictor.network` shows what a model became."""

import torch
from torch_geometric import nn as pyg

from rgat_bench import Predictor
from tests.manual.reading import first_block
from tests.users import plain_graph, sage


def network_of(**options):
    with Predictor(**options, device="cpu") as predictor:
        return predictor.network


def test_graphsage_is_shown_as_the_docs_show_it():
    shown = first_block("docs/own-models.md", "text").strip()
    assert network_of(dataset=plain_graph(), model=sage()) == shown


def test_the_data_of_edges_is_named():
    data = plain_graph()
    data.edge_weight = torch.rand(data.num_edges)
    inputs = {"edge_weight": "edge_weight"}
    assert network_of(dataset=data, model=pyg.GCNConv(12, 5), model_inputs=inputs).splitlines() == [
        "layer 0, for the seeds: 5 outputs",
        "  + degree-normalised sum over the edges, from the features (12 columns), "
        "with self-loops, weighted by edge_weight",
    ]


def test_r_gat_has_its_types_relations_heads_and_classifier(golden):
    text = network_of(**golden.options)
    assert "layer 0, for author nodes within 2 hops" in text
    assert "+ attention over (author, rev_written_by, paper), from layer 1" in text
    assert "in 4 heads" in text
    assert "classifier, for the seeds: 2,983 outputs" in text
    assert "layer 2, for author" not in text  # no logit needs it


def test_the_layer_that_stood_in_the_way_is_named():
    assert "FiLMConv" in network_of(dataset=plain_graph(), model=pyg.FiLMConv(12, 5))
