"""On a GPU where there is one, and otherwise in Triton's interpreter."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

pytest.importorskip("triton")

from rgat_bench import IGBH, InputError, RunError, Workload, generate
from rgat_bench.backends.fused.cuda import layers, memory
from rgat_bench.backends.fused.cuda.backend import FusedCudaBackend
from rgat_bench.backends.fused.cuda.buffers import Buffers, Capacity
from rgat_bench.backends.fused.cuda.sampler import GpuSampler
from rgat_bench.backends.placement import place_features
from rgat_bench.backends.pyg.backend import PygBackend
from rgat_bench.models.base import Shape
from rgat_bench.sampling.sampler import NeighbourSampler
from tests.support import (
    DEVICE,
    expected_logits,
    large_case,
    logits_of,
    medium_case,
    mixed_case,
    model_for,
    plain_logits,
    random_graph,
)


@pytest.mark.parametrize("disjoint", [False, True], ids=["shared", "disjoint"])
@pytest.mark.parametrize("nodes", [60, 200_000], ids=["dense ids", "hashed ids"])
@pytest.mark.slow
def test_draws_the_cpu_samplers_edges(nodes, disjoint):
    rng = np.random.default_rng(1)
    edges = [(("a", "a"), 8 * nodes), (("b", "a"), 3 * nodes), (("a", "b"), 9 * nodes)]
    graph = random_graph(rng, {"a": nodes, "b": nodes}, edges)
    sampler = NeighbourSampler(graph, "a", (15, 3, 2), disjoint, seed=7)
    seeds = np.array([0, 1, 0, *rng.integers(nodes, size=5 if DEVICE == "cpu" else 40)])
    placed = {r: [torch.from_numpy(x).to(DEVICE) for x in a] for r, a in graph.adjacency.items()}
    gpu = GpuSampler(sampler, placed, Capacity.of(sampler, len(seeds)), Buffers(DEVICE))
    for batch in (seeds[::-1] // 2, seeds):  # the first leaves its numbers behind
        gpu.set_seeds(batch)
        gpu.sample()

    cpu = sampler.sample(seeds)
    assert (gpu.nodes["a"].table is not None) == (disjoint or nodes > 60)
    ids = {name: nodes.keys.int().cpu().numpy() for name, nodes in gpu.nodes.items()}
    assert {name: [int(gpu.reached(name, h)) for h in range(4)] for name in ids} == cpu.reached
    for relation, (offsets, sources) in cpu.edges.items():
        degree, places, senders = (tensor.cpu().numpy() for tensor in gpu.edges[relation])
        source, _, target = relation
        targets = range(len(offsets) - 1)
        ours = [(ids[target][v], *ids[source][senders[places[v, : degree[v]]]]) for v in targets]
        theirs = [
            (cpu.nodes[target][v], *cpu.nodes[source][sources[offsets[v] : offsets[v + 1]]])
            for v in targets
        ]
        assert sorted(ours) == sorted(theirs)


@pytest.mark.parametrize(
    "order",
    ["mixed", *(pytest.param(one, marks=pytest.mark.slow) for one in ("project", "aggregate"))],
)
@pytest.mark.parametrize("shape", [Shape(96, 7, 60, 3, 2), Shape(40, 7, 256, 1, 2)])
def test_both_orders_give_the_same_logits(order, shape, monkeypatch):
    def projects_first(trial, hops, sizes, relation):
        return relation.name == "r1" if order == "mixed" else order == "project"

    monkeypatch.setattr(memory, "projects_first", projects_first)
    monkeypatch.setattr(layers, "_TARGETS_PER_PASS", 16)
    case = medium_case(shape, device=DEVICE)
    assert_allclose(
        logits_of(FusedCudaBackend(case.workload), case.seeds), expected_logits(*case), atol=1e-4
    )


@pytest.mark.parametrize(
    ("edges_a_node", "megabytes", "feature_dtype", "graph_on_gpu", "all_rows"),
    [
        (2, 40, "fp32", True, True),
        (2, 8, "fp32", True, False),
        (2, 6, "int8", True, False),
        (40, 5, "fp32", False, False),
        (40, 10, "int8", False, True),
    ],
)
@pytest.mark.slow
def test_what_does_not_fit_stays_on_the_host(
    edges_a_node, megabytes, feature_dtype, graph_on_gpu, all_rows
):
    workload, seeds = large_case(edges_a_node, feature_dtype=feature_dtype)
    backend = FusedCudaBackend(replace(workload, gpu_memory=megabytes * 10**6))
    assert (backend.describe()["graph"] == "on the GPU") == graph_on_gpu
    assert backend.describe()["features"].startswith("40,000 of") == all_rows
    assert any(each.kind == "placement" for each in backend.optimisations()) != all_rows
    roomy = FusedCudaBackend(workload)
    for batch in (seeds, seeds + 1, seeds[:3] + 2, seeds + 3):
        assert_allclose(logits_of(backend, batch), logits_of(roomy, batch), atol=1e-5)


@pytest.mark.slow
def test_a_batch_with_more_cold_rows_than_planned_is_split(monkeypatch):
    monkeypatch.setattr(memory, "_SPARE_MARGIN", 0)
    workload, seeds = large_case(4, gpu_memory=5 * 10**6)
    logits = logits_of(FusedCudaBackend(workload), seeds)
    assert_allclose(logits, expected_logits(workload, seeds), atol=1e-4)


@pytest.mark.slow
def test_pipelines_share_scratch_if_a_batch_fits_no_other_way():
    workload, seeds = mixed_case(max_batchsize=100, device=DEVICE, gpu_memory=3_300_000)
    backend, batches = FusedCudaBackend(workload), [seeds[n : n + 3] for n in range(0, 18, 3)]
    assert "scratch" in backend.describe()
    assert "scratch" not in FusedCudaBackend(replace(workload, gpu_memory=None)).describe()
    with ThreadPoolExecutor(1 if DEVICE == "cpu" else backend.concurrency) as threads:
        for batch, logits in zip(batches, threads.map(backend.predict, batches), strict=True):
            assert_allclose(logits.cpu(), plain_logits(workload, batch), atol=1e-4)


def test_the_rows_of_highest_degree_are_the_hot_ones():
    workload = medium_case(device=DEVICE).workload
    tables = place_features(workload, 96, torch.float32, 100, {})
    hot, cold = [], []
    for name, table in tables.items():
        adjacency = workload.sampler.graph.adjacency
        degrees = sum(np.diff(a.offsets) for r, a in adjacency.items() if r.target == name)
        is_hot = table.places.cpu().numpy() >= 0
        hot.extend(degrees[is_hot])
        cold.extend(degrees[~is_hot])
        ids = torch.arange(len(degrees), device=DEVICE).flip(0)
        assert torch.equal(
            table.read(ids, torch.float32).cpu(), workload.features[name].rows.flip(0)
        )
    assert len(hot) == 100
    assert min(hot) >= max(cold)


def test_too_large_a_batch_is_refused_with_one_that_fits():
    workload, seeds = large_case(4, max_batchsize=4096, gpu_memory=10**7)
    with pytest.raises(InputError, match="does not fit") as refusal:
        FusedCudaBackend(workload)
    fitting = int(re.search(r"--max-batchsize (\d+)", str(refusal.value))[1])
    backend = FusedCudaBackend(replace(workload, max_batchsize=fitting))
    assert_allclose(logits_of(backend, seeds), expected_logits(workload, seeds), atol=1e-4)
    with pytest.raises(InputError):
        FusedCudaBackend(replace(workload, max_batchsize=2 * fitting))


@pytest.mark.gpu
@pytest.mark.slow
def test_full_batches_that_overlap_give_what_they_give_alone():
    """A race within a kernel shows only while other streams' kernels disturb its timing."""
    folder = generate("graph", shape="full", papers=400_000, feature_dtype="int8", parallel=True)
    dataset = IGBH(folder, feature_dtype="int8")
    workload = Workload(
        sampler=NeighbourSampler(dataset.graph, "paper", (15, 10, 5)),
        features=dataset.features,
        model=model_for(dataset.graph, Shape(1024, 19, 512, 4, 3)),
        device="cuda",
        dtype="fp16",
        feature_dtype="int8",
        max_batchsize=4096,
    )
    backend, seeds = FusedCudaBackend(workload), dataset.task.query_nodes[:4096]
    alone = backend.predict(seeds)
    with ThreadPoolExecutor(backend.concurrency) as threads:
        assert all(threads.map(lambda _: torch.equal(backend.predict(seeds), alone), range(300)))


@pytest.mark.gpu
def test_pyg_names_a_batch_that_fits_when_memory_runs_out():
    backend = PygBackend(large_case(4)[0])
    seeds = np.arange(200_000) % 20_000
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 5e8
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(RunError, match="does not fit") as failure:
            backend.predict(seeds)
        fitting = int(re.search(r"--max-batchsize (\d+)", str(failure.value))[1])
        assert len(backend.predict(seeds[:fitting])) == fitting
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.slow
def test_every_kernel_compiles_ahead_of_time(capability):
    script = Path(__file__).with_name("compile_ahead.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, script, str(capability)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    sampling = {"enter_seeds", "draw", "resolve", "weigh_edges", "locate", "list_edges"}
    assert kernels.keys() == sampling | {"project", "aggregate", "aggregate_and_project", "attend"}
    assert max(each["shared"] for each in kernels.values()) <= 99 * 1024  # what every GPU has
    formats = {"tf32", "f16", "bf16", "s8"} | ({"e4m3"} if capability >= 89 else set())
    assert set(kernels["project"]["tensor cores"]) == formats
    assert set(kernels["aggregate_and_project"]["tensor cores"]) == formats
