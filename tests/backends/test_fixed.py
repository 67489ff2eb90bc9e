"""`static` and `poptorch`, beyond the conformance suite."""

import json
import os
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode

from rgat_bench import InputError, RunError, Workload, run
from rgat_bench.backends.fixed.budget import Budget
from rgat_bench.backends.fixed.packed import lay_out
from rgat_bench.backends.fixed.padded_rgat import PaddedRGAT
from rgat_bench.backends.registry import find_backend
from rgat_bench.cli.text import summarise
from rgat_bench.models.base import Shape
from rgat_bench.sampling.bounds import counts_in, max_subgraph_size
from rgat_bench.sampling.sampler import NeighbourSampler
from tests.ipu import poptorch
from tests.support import ROOT, cases, checked_backend, expected_logits, logits_of, medium_case

PYTHON = os.environ.get("IPU_TEST_PYTHON", sys.executable)  # `make test-ipu` gives Python 3.8


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/ipu"))
    monkeypatch.setenv("STAND_IN_IPUS", "2")


def golden_workload(golden, disjoint=False, **settings):
    sampler = NeighbourSampler(golden.dataset.graph, "paper", disjoint=disjoint)
    parts = {"sampler": sampler, "features": golden.dataset.features, "model": golden.model}
    return Workload(**parts, max_batchsize=64, **settings)


def on_ipu(workload, **options):
    options = {"ipu_python": PYTHON} | options
    return closing(checked_backend("poptorch", replace(workload, device="ipu", options=options)))


@given(cases())
@pytest.mark.slow
def test_every_seed_is_packed_once_in_order_and_no_budget_is_passed(case):
    sampler, seeds = case.workload.sampler, np.tile(case.seeds, 5)
    budget, most = Budget.estimate(sampler, 2, 40), max_subgraph_size(sampler, 1)
    packs = list(budget.packs(seeds))
    assert np.hstack([p.nodes["a"][: p.reached["a"][0]] for p in packs]).tolist() == seeds.tolist()
    assert all(n <= budget.limits[key] for pack in packs for key, n in counts_in(pack).items())
    for seed in range(sampler.graph.node_counts["a"]):
        assert all(n <= most[key] for key, n in counts_in(sampler.sample([seed])).items())
    most = max_subgraph_size(sampler, len(seeds))
    assert all(n <= most[key] for key, n in counts_in(sampler.sample(seeds)).items())


@settings(max_examples=40)
@given(cases())
@pytest.mark.slow
def test_neither_padding_nor_splitting_changes_a_logit(case):
    workload = replace(case.workload, sampler=replace(case.workload.sampler, disjoint=True))
    backend = find_backend("static")(replace(workload, options={"pack_seeds": 1}))
    for seeds in (case.seeds, case.seeds[-1:]):  # the second is padded with the first's rows
        assert_allclose(logits_of(backend, seeds), expected_logits(workload, seeds), 1e-4, 1e-4)


@pytest.mark.parametrize("disjoint", [False, True])
def test_static_gives_the_golden_logits_when_it_has_to_split(golden, disjoint):
    workload, seeds = golden_workload(golden, disjoint), golden.dataset.task.query_nodes
    assert len(list(Budget.estimate(workload.sampler, 2, 64).packs(seeds))) > 8
    backend = find_backend("static")(replace(workload, options={"pack_seeds": 2}))
    assert_allclose(logits_of(backend, seeds), golden.logits, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_static_compiles_once_over_100_varied_batches():
    workload, _ = medium_case(Shape(16, 3, 8, 2, 2), disjoint=True, max_batchsize=20)
    backend = find_backend("static")(replace(workload, options={"pack_seeds": 4, "compile": "on"}))
    counters, rng = torch._dynamo.utils.counters, np.random.default_rng(0)
    counters.clear()
    for _ in range(100):
        seeds = rng.integers(300, size=rng.integers(1, 21))
        assert_allclose(logits_of(backend, seeds), expected_logits(workload, seeds), atol=1e-4)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
def test_the_summary_shows_how_much_was_real(small):
    result = run(**small, backend="static", device="cpu", count=400, pack_seeds=8)
    assert 50 < float(result.backend["budget"].partition("%")[0]) < 100
    assert "of padded edges" in summarise(result)


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({}, {}),
        (
            {"pack_seeds": 3, "ipu_iterations": 3, "ipu_replicas": 2},
            {"iterations": 3, "replicas": 2},
        ),
        ({"ipu_simulator": True, "ipu_replicas": 1}, {"simulator": True}),
        ({"ipu_cache": "c"}, {"cache": "c"}),
    ],
)
@pytest.mark.slow
def test_the_ipu_worker_gives_the_golden_logits(stand_in, golden, options, given):
    with on_ipu(golden_workload(golden), **options) as backend:
        logits = logits_of(backend, golden.dataset.task.query_nodes)
        assert_allclose(logits, golden.logits, rtol=0, atol=1e-4)
        if sys.executable != PYTHON:
            assert "Python 3.8." in backend.describe()["poptorch"]
            assert "torch 2.0." in backend.describe()["poptorch"]
    defaults = {"iterations": 1, "replicas": 1, "simulator": False}
    assert json.loads(Path("destroyed.json").read_text()) == defaults | given


@pytest.mark.skipif(sys.executable != PYTHON, reason="torch 2.0 has no fp16 products on a CPU")
@pytest.mark.slow
def test_the_ipu_worker_in_fp16(stand_in, golden):
    with on_ipu(golden_workload(golden, dtype="fp16")) as backend:
        assert_allclose(
            logits_of(backend, golden.dataset.task.query_nodes), golden.logits, atol=0.03
        )
    assert json.loads(Path("destroyed.json").read_text())["partials"] == "torch.float16"


@pytest.mark.slow
def test_an_ipu_accuracy_run_scores_the_golden_case(stand_in, golden):
    result = run(**golden.options, backend="poptorch", ipu_python=PYTHON, accuracy=True)
    assert result.accuracy_results.good == 48


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ipu_replicas": 4}, "4 IPUs are not available"),
        ({"ipu_replicas": 3}, "--ipu-replicas 3 .* power of two"),
        ({"ipu_replicas": 128}, "--ipu-replicas 128 .* up to 64"),
        ({"ipu_simulator": True, "ipu_replicas": 2}, "--ipu-simulator .* --ipu-replicas"),
        ({"ipu_simulator": True, "ipu_cache": "c"}, "--ipu-simulator .* --ipu-cache"),
        ({"ipu_python": "nowhere"}, "cannot run --ipu-python nowhere"),
        ({"pack_seeds": 1024}, r"1024 seeds needs about .* --pack-seeds \d+ would fit"),
    ],
)
@pytest.mark.slow
def test_what_the_ipu_cannot_do_is_refused(stand_in, options, message):
    workload, _ = medium_case(Shape(16384, 3, 8, 2, 2), disjoint=True, max_batchsize=1024)
    with pytest.raises(InputError, match=message):
        on_ipu(workload, **options)


class Scatters(TorchDispatchMode):
    """Records each scatter's output, index and values for one call of the padded model."""

    def __init__(self, layout):
        super().__init__()
        self.calls, self.model = [], PaddedRGAT(layout.plan())
        self.inputs = [torch.zeros(size, dtype=kind) for size, kind in layout.inputs(torch.float32)]
        with torch.no_grad(), self:
            self.model(*self.inputs)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.overloadpacket.__name__.startswith("scatter"):
            self.calls.append((arguments[0], *arguments[2:4]))
        return operation(*arguments, **keywords or {})


def test_each_scatter_has_an_expanded_index_of_its_own_as_the_ipu_needs():
    calls = Scatters(lay_out(medium_case().workload, 8)[1]).calls
    assert len({id(index) for _, index, _ in calls}) == len(calls) > 0
    assert all(index.shape == values.shape and not index.stride(1) for _, index, values in calls)


@pytest.mark.parametrize("shape", [Shape(512, 3, 8, 8, 2), Shape(4, 3, 512, 8, 2)])
def test_the_ipu_estimate_covers_the_scatters_that_poptorch_groups(shape):
    _, layout = lay_out(medium_case(shape, max_batchsize=64).workload, 64)
    scatters, groups = Scatters(layout), Counter()
    for output, _, values in scatters.calls:
        groups[output.shape, values.shape] += output.nbytes + values.nbytes
    resident = sum(tensor.nbytes for tensor in (*scatters.model.parameters(), *scatters.inputs))
    needed = resident + max(groups.values())
    assert needed <= layout.device_bytes(torch.float32) <= 2 * needed


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("static", "fp32"), ("static", "bf16"), ("static", "fp16"), ("poptorch", "fp32")],
    ids=["fp32", "bf16", "fp16", "ipu"],
)
@pytest.mark.slow
def test_a_non_finite_feature_spoils_the_answers_that_it_reaches_and_no_others(
    stand_in, name, dtype
):
    workload, seeds = medium_case(Shape(33, 7, 15, 3, 2), disjoint=True, dtype=dtype)
    sampled = workload.sampler.sample(seeds).nodes
    rows = {kind: table.rows for kind, table in workload.features.items()}
    is_ipu = name == "poptorch"
    with on_ipu(workload) if is_ipu else closing(find_backend(name)(workload)) as backend:
        clean = logits_of(backend, seeds)
        for kind, ids in sampled.items():
            rows[kind][np.setdiff1d(np.arange(len(rows[kind])), ids)] = np.nan
        logits_of(backend, np.arange(8))  # leaves NaN in rows that become padding
        assert_allclose(logits_of(backend, seeds[:1]), clean[:1], atol=1e-6, equal_nan=False)
        assert_allclose(logits_of(backend, seeds), clean, atol=1e-6, equal_nan=False)
        for kind, ids in sampled.items():
            for node, value in zip(ids[::3], cycle([np.nan, np.inf, -np.inf])):
                before, rows[kind][node, 0] = rows[kind][node, 0].item(), value
                is_not_finite = ~np.isfinite(expected_logits(workload, seeds)).all(1)
                logits = logits_of(backend, seeds)
                assert not np.isfinite(logits[is_not_finite]).any()
                assert_allclose(
                    logits[~is_not_finite], clean[~is_not_finite], atol=1e-6, equal_nan=False
                )
                rows[kind][node, 0] = before


def test_with_no_sdk_the_ipu_backend_says_what_to_install():
    with pytest.raises(InputError, match=r"cannot import PopTorch.*Poplar SDK 3\.4.*--ipu-python"):
        on_ipu(medium_case().workload)


@pytest.mark.slow
def test_an_ipu_worker_that_dies_is_an_error(stand_in):
    workload, seeds = medium_case()
    with on_ipu(workload) as backend:
        backend._worker.kill()
        with pytest.raises(RunError, match="status -9"):
            backend.predict(seeds)


@pytest.mark.parametrize(
    "forward", [lambda x: x.index_add(0, x.long(), x), lambda x: x[x.bool()], lambda x: x[0].item()]
)
def test_the_ipu_stand_in_refuses_what_poptorch_would(stand_in, forward):
    model = torch.nn.Module().eval()
    model.forward = forward
    with pytest.raises(RuntimeError, match="does not support"):
        poptorch.inferenceModel(model, poptorch.Options()).compile(torch.zeros(2))


@pytest.mark.poplar
def test_the_real_sdks_simulator_gives_the_golden_logits(golden):
    if not (python := os.environ.get("POPLAR_PYTHON")):
        pytest.skip("set POPLAR_PYTHON to the python that has PopTorch")
    options = {"ipu_python": python, "ipu_simulator": True, "pack_seeds": 2}
    with on_ipu(golden_workload(golden), **options) as backend:
        logits = logits_of(backend, golden.dataset.task.query_nodes)
    assert_allclose(logits, golden.logits, rtol=0, atol=1e-4)
