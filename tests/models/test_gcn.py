from statistics import mean

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from rgat_bench import InputError, Workload, run, train
from rgat_bench.backends.registry import find_backend
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Graph, Relation, compress
from rgat_bench.models.base import Shape
from rgat_bench.network.edges import edges_for
from rgat_bench.sampling.sampler import NeighbourSampler
from tests.support import logits_of, model_for

CITES = Relation("paper", "cites", "paper")
PAPERS = 40
ON_DGL = pytest.mark.dgl


@pytest.fixture(scope="module")
def graph():
    u, v = np.random.default_rng(0).integers(PAPERS, size=(2, 80))
    u, v, papers = u[u != v], v[u != v], np.arange(PAPERS)
    return Graph({"paper": PAPERS}, {CITES: compress([(u, v), (v, u), (papers, papers)], PAPERS)})


def normalised(graph):
    """Kipf and Welling's D^-1/2 A D^-1/2, as a dense matrix."""
    matrix = np.zeros((PAPERS, PAPERS))
    np.add.at(matrix, tuple(graph.adjacency[CITES].edge_index()), 1)
    return matrix / np.sqrt(np.outer(matrix.sum(0), matrix.sum(0)))


@pytest.mark.parametrize("backend", [None, "fused", "pyg", pytest.param("dgl", marks=ON_DGL)])
def test_with_every_edge_it_is_full_batch_gcn(graph, backend):
    x = np.random.default_rng(1).standard_normal((PAPERS, 6), np.float32)
    model, seeds = model_for(graph, Shape(6, 3, 16, 1, 2), "gcn"), np.array([7, 0, 7, 39])
    for conv in model.convs:
        conv.bias.data.normal_()
    b0, w0, b1, w1 = (tensor.numpy() for tensor in model.state_dict().values())
    a = normalised(graph)
    expected = (a @ np.maximum(a @ x @ w0.T + b0, 0) @ w1.T + b1)[seeds]

    sampler = NeighbourSampler(graph, "paper", (99, 99))
    if backend:
        workload = Workload(sampler=sampler, features={"paper": FeatureTable.over(x)}, model=model)
        logits = logits_of(find_backend(backend)(workload), seeds)
    else:
        subgraph = sampler.sample(seeds)
        rows = {"paper": torch.from_numpy(x[subgraph.nodes["paper"]])}
        logits = model(subgraph, rows, "paper").detach()
    assert_allclose(logits, expected, atol=1e-5)


def test_sampled_weights_are_right_on_average(graph):
    total, draws = np.zeros((PAPERS, PAPERS)), 2000
    for seed in range(draws):
        subgraph = NeighbourSampler(graph, "paper", (2,), seed=seed).sample(np.arange(PAPERS))
        edges, weights = edges_for(subgraph, CITES, self_loops=False, is_normalised=True)
        np.add.at(total, tuple(edges.edge_index()), weights)
    assert_allclose(total / draws, normalised(graph), rtol=0.2)


@pytest.mark.parametrize(
    ("backend", "sampler"), [("fused", "builtin"), pytest.param("dgl", "graphbolt", marks=ON_DGL)]
)
@pytest.mark.slow
def test_scores_78_percent_on_cora_over_five_seeds(shared, backend, sampler):
    cora = {"dataset": "cora", "dataset_path": shared / "data/planetoid", "device": "cpu"}
    cora |= {"model_name": "gcn", "sampler": sampler}
    scores = []
    for seed in range(5):
        trained = train(**cora, output=f"{seed}.pt", seed=seed, eval_fanouts="200,200")
        served = run(
            **cora, model_path=f"{seed}.pt", backend=backend, fanouts="200,200", accuracy=True
        )
        assert served.accuracy_results.total == 1000
        assert served.accuracy_results.accuracy == pytest.approx(trained.test, abs=0.0015)
        scores.append(served.accuracy_results.accuracy)
    print(scores)
    assert mean(scores) >= 0.78


def test_what_cannot_run_gcn_says_so(shared, small):
    cora = {"dataset": "cora", "dataset_path": shared / "data/planetoid"}
    train(**cora, model_name="gcn", output="gcn.pt", epochs=1)
    with pytest.raises(InputError, match="needs `model_name` gcn"):
        run(**cora, model_path="gcn.pt")
    with pytest.raises(InputError, match="static on cpu cannot run GCN"):
        run(**cora, model_path="gcn.pt", model_name="gcn", backend="static", device="cpu")
    with pytest.raises(InputError, match="one node type and one relation"):
        train(dataset_path=small["dataset_path"], model_name="gcn", output="other.pt")
