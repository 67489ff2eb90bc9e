"""With every edge kept, subgraphs and one pass over the layers give the same answers."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from numpy.testing import assert_allclose
from torch.testing import assert_close
from torch_geometric import nn as pyg
from torch_geometric.data import Data

from rgat_bench import Predictor, bench, report, run
from rgat_bench.backends.fused.backend import ON_CPU
from rgat_bench.backends.fused.cpu import backend as fused
from rgat_bench.backends.fused.cpu import layerwise
from rgat_bench.backends.pyg import whole_pass
from rgat_bench.backends.pyg.backend import PygBackend
from rgat_bench.cli.text import bench_table
from rgat_bench.models.base import Shape
from rgat_bench.sampling.sampler import BATCH_NUMBER, NeighbourSampler
from tests.support import cases, expected_logits, logits_of, random_graph, random_workload
from tests.users import (
    as_if_trained,
    awkward_graph,
    backend_of,
    plain_graph,
    sage,
    typed_graph,
    typed_sage,
    whole_graph_output,
)

pytestmark = pytest.mark.usefixtures("checked_kernels")


@pytest.fixture
def passes(monkeypatch):
    """Lists the number of seeds in each pass over the layers."""
    seen, steps = [], layerwise.LayerwisePass.steps
    monkeypatch.setattr(
        layerwise.LayerwisePass,
        "steps",
        lambda self: (seen.append(len(self.logits)), steps(self))[1],
    )
    return seen


def with_every_edge(workload):
    given = workload.sampler
    sampler = NeighbourSampler(given.graph, given.seed_type, (-1,) * len(given.fanouts))
    return replace(workload, sampler=sampler)


def by_layers(backend, seeds):
    return backend._layer_by_layer(np.asarray(seeds, np.int64))


@given(cases())
def test_both_plans_follow_the_equations_on_any_graph(case):
    backend = fused.FusedCpuBackend(workload := with_every_edge(case.workload))
    expected = expected_logits(workload, case.seeds)
    assert_allclose(logits_of(backend, case.seeds), expected, atol=1e-4)
    assert_allclose(by_layers(backend, case.seeds), expected, atol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("int8", 0.04)])
@pytest.mark.parametrize("name", ["rgat", "sage"])
@pytest.mark.parametrize("seeds", [np.arange(700), np.array([5, 699, 5, 17])], ids=["all", "some"])
def test_both_plans_agree_on_several_types_with_hubs(name, dtype, tolerance, seeds):
    """A hub has more edges than a tile holds, and few enough senders to project them first."""
    rng = np.random.default_rng(0)
    edges = [(("a", "a"), 4000), (("hub", "a"), 3000), (("a", "hub"), 15_000), (("b", "a"), 90)]
    graph = random_graph(rng, {"a": 700, "hub": 3, "b": 900}, edges)
    sampler, types = (
        NeighbourSampler(graph, "a", (-1, -1)),
        {"dtype": dtype, "feature_dtype": dtype},
    )
    workload = random_workload(rng, sampler, Shape(70, 7, 40, 5, 2), name, threads=2, **types)
    backend = fused.FusedCpuBackend(workload)
    subgraph = sampler.sample(seeds)
    rows = {t: workload.features[t].read(torch.from_numpy(i)) for t, i in subgraph.nodes.items()}
    expected = workload.model(subgraph, rows, "a").detach().numpy()
    for found in (backend.infer(subgraph), by_layers(backend, seeds)):
        assert_allclose(found, expected, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyg.GraphSAGE(12, 128, 3, 5),
        lambda: pyg.GCN(12, 128, 3, 5, norm="batch_norm"),
        lambda: pyg.GCN(12, 16, 2, 5, add_self_loops=False),
        lambda: pyg.GAT(12, 96, 3, 5, heads=6),
        lambda: pyg.GraphSAGE(12, 16, 3, 500, jk="cat"),
    ],
    ids=["sage", "gcn", "gcn without loops", "gat", "skips"],
)
def test_a_large_call_is_one_pass_and_gives_the_modules_own_output(make, passes, monkeypatch):
    monkeypatch.setattr(fused, "_PASS_EDGES", 0)
    data = awkward_graph()
    expected = whole_graph_output(module := as_if_trained(make(), data), data)
    ids = np.random.default_rng(0).integers(200, size=5000)
    with Predictor(dataset=data, model=module, device="cpu", max_batchsize=64) as predictor:
        assert predictor.backend == "fused"
        for asked in (range(300), ids, ids[:60]):
            assert_close(
                predictor.predict(asked), expected[asked], rtol=0, atol=1e-4 * expected.abs().max()
            )
    assert passes[:2] == [300, 200]  # a repeated id is computed once


def ring(nodes, degree):
    targets = torch.arange(nodes).repeat_interleave(degree)
    sources = (targets + torch.arange(degree).repeat(nodes) + 1) % nodes
    return Data(torch.randn(nodes, 12), torch.stack([sources, targets]))


def test_the_work_decides_the_plan_and_a_pass_that_does_not_fit_gives_way(passes, monkeypatch):
    expected = whole_graph_output(module := sage(), data := ring(40_000, 8))
    with Predictor(dataset=data, model=module, device="cpu", max_batchsize=64) as predictor:
        assert_close(predictor.predict(range(200)), expected[:200])
        assert not passes
        assert_close(predictor.predict(range(40_000)), expected)
        assert passes == [40_000]
        monkeypatch.setattr(fused, "_SURELY_FREE_BYTES", 0)
        monkeypatch.setattr(fused, "free_memory", lambda: 1 << 20)
        assert_close(predictor.predict(range(40_000)), expected)
        assert passes == [40_000]


def test_a_pass_holds_two_layers_of_rows_and_nothing_for_an_edge():
    def peak(degree, layers):
        module, graph = pyg.GCN(12, 128, layers, 5), ring(4_000, degree)
        with Predictor(dataset=graph, model=module, device="cpu") as predictor:
            backend, seen = backend_of(predictor), []
            by_layers(backend, np.arange(4_000))
            tracemalloc.start()
            backend._layer_by_layer(
                np.arange(4_000),
                lambda _: seen.append(tracemalloc.get_traced_memory()[0]),
            )
            tracemalloc.stop()
        return seen[0], seen[-1]

    (sparse, _), (dense, _), (_, deep_at_last) = peak(40, 3), peak(400, 3), peak(40, 8)
    assert dense - sparse < 0.1 * 4_000 * 360  # a tenth of a byte for each further edge
    assert deep_at_last < 3 * 4_000 * 128 * 4


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("kind", ["plain", "typed"])
def test_a_module_that_is_not_taken_over_makes_one_pass_if_that_fits(kind, fits, monkeypatch):
    data = typed_graph() if kind == "typed" else awkward_graph()
    module = typed_sage(data) if kind == "typed" else pyg.EdgeCNN(12, 8, 2, 5).eval()
    expected, batches, logits = whole_graph_output(module, data), [], PygBackend._logits
    monkeypatch.setattr(PygBackend, "_logits", lambda *a: (batches.append(1), logits(*a))[1])
    if not fits:
        edges = data.num_edges * whole_pass._BYTES_PER_EDGE  # the graph fits, and its rows do not
        monkeypatch.setattr(whole_pass, "free_memory", iter([edges, edges, *[9] * 99]).__next__)
    with Predictor(
        dataset=data, model=module, backend="pyg", device="cpu", max_batchsize=32
    ) as predictor:
        data.to("meta")
        ids = np.arange(len(expected))[::-1]
        for _ in range(2):
            assert_close(predictor.predict(ids), expected.flip(0))
    assert bool(batches) != fits


class Counting(fused.FusedCpuBackend):
    """Reports the sizes of its timed batches, and how many of them were passes over the layers."""

    capabilities = ON_CPU

    def __init__(self, workload):
        super().__init__(workload)
        self.sizes, self.passes, self.concurrency = [], 0, 1

    def answer_batch(self, batch):
        if BATCH_NUMBER.get() >= 0:  # warming up has negative numbers
            self.sizes.append(len(batch.ids))
        return super().answer_batch(batch)

    def _layer_by_layer(self, seeds, after_step=None):
        is_the_pass = (np.diff(seeds) > 0).all()  # otherwise it sorts them, and calls itself
        self.passes += bool(is_the_pass and BATCH_NUMBER.get() >= 0)
        return super()._layer_by_layer(seeds, after_step)

    def prefers_one_pass(self, ids):
        raise AssertionError

    def describe(self):
        return {"passes": self.passes, "batches": self.sizes}


@pytest.mark.parametrize("sampling", ["shared", "disjoint"])
@pytest.mark.slow
def test_under_loadgen_twice_the_samples_take_twice_the_work(sampling):
    """Each batch reaches the whole graph, and must compute it again."""
    mine = {"dataset": ring(400, 200), "model": pyg.GraphSAGE(12, 8, 2, 5), "backend": Counting}
    options = mine | {"device": "cpu", "max_batchsize": 50, "sampling": sampling}
    for batches in (2, 4):
        facts = run(**options, count=50 * batches).backend
        assert facts["batches"] == str([50] * batches)
        assert int(facts["passes"]) == (batches if sampling == "shared" else 0)


@pytest.mark.slow
def test_bench_and_its_report_put_the_modules_own_forward_pass_first():
    mine = {"dataset": plain_graph(), "model": sage(), "device": "cpu", "batch_sizes": 16}
    result = bench(**mine, time=0.05, repeats=2, output="bench")
    (every_node,) = result.every_node
    assert (every_node.backend, every_node.nodes, len(every_node.seconds)) == ("fused", 150, 2)
    text = " ".join(bench_table(result).split())
    assert text.index(every_node.headline()) < text.index("samples/s")
    page = report("bench")
    assert "own forward pass" in page.with_suffix(".md").read_text()
    assert not bench(**mine, fanouts=[1, 1], backends="fused", time=0.05, repeats=1).every_node
