"""A backend is given a description only if it reads all of its operations."""

import pytest
import torch
from torch import nn
from torch.nn.functional import leaky_relu
from torch_geometric import nn as pyg

from rgat_bench import Backend, Capabilities, InputError, Predictor
from rgat_bench.network.description import ALL_OPERATIONS
from rgat_bench.network.interpreter import run_on_subgraph
from tests.users import Around, as_if_trained, assert_own_answer, awkward_graph, sage


class WrittenForTheFirstRelease(Backend):
    """Reads sums, means and own rows from the description, as the manual of 0.1.0 showed."""

    def __init__(self, workload):
        self.work, self.network = workload, workload.model.frozen_network()

    def predict(self, seeds):
        subgraph = self.work.sampler.sample(seeds)
        h = self.work.features["node"].read(torch.from_numpy(subgraph.nodes["node"]))
        for number, layer in enumerate(self.network.layers):
            hops = len(self.network.layers) - 1 - number
            h = self.updated(layer["node"], h, subgraph, hops)
        return self.updated(last, h, subgraph, 0) if (last := self.network.classifier) else h

    def updated(self, update, h, subgraph, hops):
        out = update.bias.repeat(subgraph.reached["node"][hops], 1)
        for term in update.terms:
            rows = h[: len(out)]
            if term.relation:
                u, v = torch.from_numpy(subgraph.edge_index(term.relation, hops))
                rows = torch.zeros_like(rows).index_add(0, v, h[u])
                if term.aggregator.name == "MEAN":
                    rows /= v.bincount(minlength=len(out)).clamp_min(1)[:, None]
            out += rows @ term.weights.T
        return leaky_relu(out, update.slope)


class AsksFirst(WrittenForTheFirstRelease):
    capabilities = Capabilities(module_obstacle=lambda m, _: None if m.has_network else "not plain")


class ReadsEverything(Backend):
    capabilities = Capabilities(operations=ALL_OPERATIONS, needs_network=True)

    def __init__(self, workload):
        self.work, self.network = workload, workload.model.frozen_network()

    def predict(self, seeds):
        subgraph = self.work.sampler.sample(seeds)
        rows = {"node": self.work.features["node"].read(torch.from_numpy(subgraph.nodes["node"]))}
        return run_on_subgraph(self.network, subgraph, rows, "node")


BEYOND_THE_BASICS = {
    "layer_norm": lambda: Around(sage(), after=nn.LayerNorm(5)),
    "self_loops": lambda: pyg.GCN(12, 8, 2, 5),
    "skip_connections": lambda: sage(jk="cat"),
    "uneven_layers": lambda: Around(sage(), nn.Sequential(nn.Linear(12, 12), nn.ReLU())),
}


@pytest.mark.parametrize("make", [sage, lambda: sage(aggr="sum", jk="last")])
@pytest.mark.parametrize("backend", [WrittenForTheFirstRelease, AsksFirst])
def test_a_plugin_of_the_first_release_runs_a_plain_module(backend, make):
    assert_own_answer(make(), awkward_graph(), backend=backend)


@pytest.mark.parametrize("operation", BEYOND_THE_BASICS)
def test_it_never_skips_an_operation_that_it_does_not_know(operation):
    mine = {"dataset": awkward_graph(), "model": BEYOND_THE_BASICS[operation](), "device": "cpu"}
    with pytest.raises(InputError, match=f"does not read .*{operation}"):
        Predictor(**mine, backend=WrittenForTheFirstRelease)
    with pytest.raises(InputError, match="not plain"):
        Predictor(**mine, backend=AsksFirst)


@pytest.mark.parametrize("backend", [ReadsEverything, pytest.param("dgl", marks=pytest.mark.dgl)])
@pytest.mark.parametrize("operation", BEYOND_THE_BASICS)
def test_a_backend_that_declares_them_gains_every_imported_model(operation, backend):
    data = awkward_graph()
    assert_own_answer(as_if_trained(BEYOND_THE_BASICS[operation](), data), data, backend=backend)
