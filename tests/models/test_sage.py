"""GraphSAGE, on node types of different widths and relations that share a name."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch_geometric.nn import HeteroConv, SAGEConv

from rgat_bench import InputError, run, store, train
from rgat_bench.models.base import Shape
from rgat_bench.sampling.sampler import NeighbourSampler
from tests.support import checked_backend, logits_of, random_graph, random_workload


@pytest.fixture(scope="module")
def workload():
    """The nine hubs are few enough to be projected first, and the other types are not."""
    rng = np.random.default_rng(0)
    ends = [("a", "a"), ("b", "a"), ("hub", "a"), ("a", "b"), ("a", "hub")]
    graph = random_graph(rng, {"a": 200, "b": 900, "hub": 9}, [(e, 500) for e in ends], "to")
    sampler, widths = NeighbourSampler(graph, "a", (999, 999)), {"b": 130, "hub": 1}
    return random_workload(rng, sampler, Shape(70, 5, 24, 1, 2), "sage", widths)


@torch.no_grad()
def pygs_logits(workload):
    """Runs stock `SAGEConv` over the whole graph. A type's first relation holds its root weight."""
    model, graph = workload.model, workload.sampler.graph
    state, x = model.state_dict(), {name: table.rows for name, table in workload.features.items()}
    edges = {tuple(r): torch.from_numpy(a.edge_index()) for r, a in graph.adjacency.items()}
    for layer in range(2):
        convolutions, has_root = {}, set()
        for source, name, target in edges:
            is_first, root = target not in has_root, f"roots.{layer}/{target}"
            sizes = x[source].shape[1], x[target].shape[1]
            convolution = SAGEConv(sizes, 24, root_weight=is_first, bias=is_first)
            own = {"lin_r.weight": state[f"{root}.weight"], "lin_l.bias": state[f"{root}.bias"]}
            mean = {"lin_l.weight": state[f"neighbours.{layer}/{source}__{name}__{target}.weight"]}
            convolution.load_state_dict(mean | own if is_first else mean)
            convolutions[source, name, target] = convolution
            has_root.add(target)
        x = {name: h.relu() for name, h in HeteroConv(convolutions)(x, edges).items()}
    return model.linear(x["a"])


@pytest.mark.parametrize(
    "backend", [None, "fused", "pyg", pytest.param("dgl", marks=pytest.mark.dgl)]
)
def test_with_every_edge_it_is_pygs_model_on_the_whole_graph(workload, backend):
    seeds = np.arange(150)
    if backend:
        logits = logits_of(checked_backend(backend, workload), seeds)
    else:
        subgraph = workload.sampler.sample(seeds)
        rows = {name: workload.features[name].rows[ids] for name, ids in subgraph.nodes.items()}
        logits = workload.model(subgraph, rows, "a").detach()
    assert_allclose(logits, pygs_logits(workload)[seeds], atol=1e-4)


@pytest.mark.slow
def test_it_learns_and_fused_serves_what_it_learnt(small, tmp_path, monkeypatch):
    data, sage = {"dataset_path": small["dataset_path"]}, {"model_name": "sage", "device": "cpu"}
    training = {"hidden": 32, "epochs": 4, "num_classes": 19, "learning_rate": 0.01}
    trained = train(**data, **sage, **training, eval_fanouts="999,999", output="sage.pt")
    assert trained.validation > 0.9
    served = sage | {"model_path": "sage.pt", "fanouts": "999,999", "accuracy": True}
    result = run(**data, **served)
    assert (result.runtime, result.accuracy_results.accuracy) == ("fused", trained.validation)
    answers = Path("output/accuracy.txt").read_text().splitlines()[0]

    monkeypatch.setenv("RGAT_BENCH_SHM", str(tmp_path / "shm"))
    store(action="publish", name="for-rgat", **data, num_classes=19)
    with pytest.raises(InputError, match="published with added self-loops"):
        run(store="for-rgat", **served)
    store(action="publish", name="for-sage", **data, num_classes=19, model_name="sage")
    run(store="for-sage", **served)
    assert Path("output/accuracy.txt").read_text().splitlines()[0] == answers
