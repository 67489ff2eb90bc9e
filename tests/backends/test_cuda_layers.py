"""Every kind of layer, 8-bit products and tuning, on a GPU or else in Triton's interpreter."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

pytest.importorskip("triton")

import triton
import triton.language as tl

from rgat_bench import IGBH, Workload
from rgat_bench.backends.fused.cuda import layers, memory, tilings
from rgat_bench.backends.fused.cuda.backend import FusedCudaBackend
from rgat_bench.backends.fused.cuda.kernels.rows import quantise
from rgat_bench.backends.pyg.backend import PygBackend
from rgat_bench.graph.features import DTYPES, FeatureTable
from rgat_bench.models.base import Shape
from rgat_bench.models.checkpoint import load_checkpoint
from rgat_bench.sampling.sampler import NeighbourSampler
from tests.support import (
    DEVICE,
    Case,
    expected_logits,
    logits_of,
    medium_case,
    mixed_case,
    plain_logits,
    random_graph,
    random_workload,
    with_sampler,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # from NumPy, in the interpreter
]
WAYS = ["project first", layers.TWO_KERNELS, layers.ONE_KERNEL]


@pytest.fixture
def take_way(monkeypatch):
    """Makes every relation go one way, and every kernel take one of its tilings."""

    def take(way, workload, tiling=0):
        monkeypatch.setattr(memory, "projects_first", lambda *_: way == WAYS[0])
        monkeypatch.setattr(layers, "_TARGETS_PER_PASS", 32)
        monkeypatch.setattr(
            tilings, "fastest", lambda *_: layers.TWO_KERNELS if way == WAYS[0] else way
        )
        monkeypatch.setattr(
            tilings, "autotuned", lambda k, all_: triton.autotune([all_[tiling % len(all_)]], [])(k)
        )
        if DEVICE == "cpu":  # nothing is timed, so the trial batch would only take time
            monkeypatch.setattr(
                "rgat_bench.backends.fused.cuda.pipeline.Pipeline.tune", lambda *_: 0
            )
        return FusedCudaBackend(replace(workload, device=DEVICE, options={"autotune": True}))

    return take


def stock_case(model_name, **settings):
    """GCN's graph has sources that nothing points to, and its 200 classes span two tiles."""
    rng = np.random.default_rng(3)
    graph = random_graph(rng, {"a": 300}, [(("a", "a"), 900)])
    sampler = NeighbourSampler(graph, "a", (4, 2))
    workload = random_workload(
        rng, sampler, Shape(70, 200, 24, 1, 2), model_name, max_batchsize=6, **settings
    )
    return Case(workload, np.array([0, 299, 7, 7, 150, 40]))


def relative_error(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model", ["gcn", "sage", "mixed"])
def test_every_aggregator_is_exact_every_way(take_way, model, way):
    workload, seeds = mixed_case() if model == "mixed" else stock_case(model)
    backend = take_way(way, workload)
    for batch in (seeds, seeds[:2] // 2):
        assert_allclose(logits_of(backend, batch), plain_logits(workload, batch), atol=1e-4)


def test_gcn_takes_degrees_from_ids_when_rows_come_from_the_host():
    rng = np.random.default_rng(4)
    sampler = NeighbourSampler(
        random_graph(rng, {"a": 20_000}, [(("a", "a"), 90_000)]), "a", (3, 2)
    )
    settings = {"max_batchsize": 4, "device": DEVICE, "gpu_memory": 3 * 10**6}
    workload = random_workload(rng, sampler, Shape(128, 5, 16, 1, 2), "gcn", **settings)
    backend, seeds = FusedCudaBackend(workload), np.arange(4) * 900
    assert not backend.describe()["features"].startswith("20,000")
    assert_allclose(logits_of(backend, seeds), plain_logits(workload, seeds), atol=1e-4)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("int8", 0.03), ("fp8", 0.1)])
def test_8_bit_products_are_close_every_way_and_hide_no_nan(take_way, dtype, tolerance, way):
    workload, seeds = mixed_case(dtype=dtype, max_batchsize=4)
    for table in workload.features.values():  # so that a wrong scale would show
        table.rows.mul_(torch.rand(len(table), 1, generator=torch.Generator().manual_seed(0)) * 3)
    found = logits_of(take_way(way, workload), seeds)
    assert 1e-3 < relative_error(found, plain_logits(workload, seeds)) < tolerance

    workload.features["b"].rows[workload.sampler.sample(seeds).nodes["b"][0], 3] = np.nan
    spoilt = ~np.isfinite(plain_logits(workload, seeds)).all(1)
    assert spoilt.any()
    assert not np.isfinite(logits_of(take_way(way, workload), seeds)[spoilt]).all(1).any()


@triton.jit
def _quantise_rows(rows, out, scales, WIDTH: tl.constexpr):
    cells = tl.arange(0, 8)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    values, found = quantise(tl.load(rows + cells), out.dtype.element_ty)
    tl.store(out + cells, values)
    tl.store(scales + tl.arange(0, 8)[:, None], found)


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_sums_are_quantised_as_stored_rows_are(dtype):
    rows = (
        torch.randn(8, 256, generator=torch.Generator().manual_seed(0))
        * torch.logspace(-9, 9, 8)[:, None]
    )
    rows[0], expected = 0, FeatureTable.empty(8, 256, DTYPES[dtype])
    expected.write(0, rows)
    found = FeatureTable.empty(8, 256, DTYPES[dtype], DEVICE)
    _quantise_rows[(1,)](rows.to(DEVICE), found.rows, found.scales, 256)
    assert_allclose(found.decoded().cpu(), expected.decoded(), rtol=1e-5)


@pytest.mark.slow
def test_8_bit_products_keep_99_percent_of_a_trained_models_accuracy(small):
    dataset = IGBH(small["dataset_path"])
    model = load_checkpoint(small["model_path"]).model_for(dataset.schema, dataset.task.class_count)
    seeds, sampler = dataset.task.query_nodes, NeighbourSampler(dataset.graph, "paper", (3, 2, 1))
    workload = Workload(
        sampler=sampler,
        features=dataset.features,
        model=model,
        max_batchsize=200,
        device=DEVICE,
    )

    def accuracy(logits):
        return (logits.argmax(1) == dataset.task.labels_of(seeds)).mean()

    exact = accuracy(plain_logits(workload, seeds))
    assert exact > 0.6
    for dtype in ("int8", "fp8"):
        backend = FusedCudaBackend(replace(workload, dtype=dtype))
        assert accuracy(logits_of(backend, seeds)) >= 0.99 * exact


@pytest.mark.parametrize("tiling", [1, 2, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("fp16", 0.004), ("int8", 0.04)])
def test_every_tiling_gives_the_same_logits(take_way, tiling, dtype, tolerance):
    if DEVICE == "cpu" and dtype != ("fp32", "fp16", "int8")[tiling - 1]:
        pytest.skip("Triton's interpreter takes each tiling in one format")
    workload, seeds = medium_case(Shape(128, 7, 256, 2, 2), dtype=dtype, max_batchsize=2)
    expected = expected_logits(workload, seeds)
    for way in WAYS:
        try:
            found = logits_of(take_way(way, workload, tiling), seeds)
        except triton.OutOfResources:
            pytest.skip("the tiling does not fit this GPU's shared memory")
        assert relative_error(found, expected) < tolerance


def test_tuning_times_real_work_once_and_spoils_no_answer(monkeypatch, tmp_path):
    monkeypatch.setenv("RGAT_BENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(memory, "projects_first", lambda *_: False)
    clock, timed = itertools.count(0, -1), []  # whatever is timed last is the fastest

    def time(work, quantiles=None):
        work()
        timed.append(work)
        return [next(clock)] * 3 if quantiles else next(clock)

    if DEVICE == "cpu":
        monkeypatch.setattr(tilings, "_launch_times", time)
    monkeypatch.setattr(tilings, "_replay_time", time)
    tilings.autotuned.cache_clear()
    workload, seeds = stock_case("sage", device=DEVICE, options={"autotune": True})
    backend = FusedCudaBackend(workload)
    assert backend.describe()["tuned"].startswith("2 convolutions")
    timed.clear()
    for each in (backend, FusedCudaBackend(workload)):
        for batch in (seeds, seeds[:3], seeds[::-1].copy()):  # one for each pipeline
            assert_allclose(logits_of(each, batch), plain_logits(workload, batch), atol=1e-4)
    assert not timed
    tilings.autotuned.cache_clear()


@pytest.mark.parametrize("disjoint", [False, True], ids=["shared", "disjoint"])
def test_pyg_with_the_gpus_sampler_follows_the_equations(disjoint):
    workload, seeds = medium_case(disjoint=disjoint, device=DEVICE)
    backend = PygBackend(with_sampler(workload, "gpu"))
    for batch in (seeds, np.array([5, 9, 5]), np.array([299])):
        assert_allclose(logits_of(backend, batch), expected_logits(workload, batch), atol=1e-4)
