import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rgat_bench import Workload
from rgat_bench.backends.fused_cpu import products, workspace
from rgat_bench.backends.fused_cpu.backend import FusedCpuBackend
from rgat_bench.models.rgat import Shape
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.settings import usable_cores
from tests.support import expected_logits, logits_of, medium_case


@pytest.mark.parametrize("features", [None, {"f16c"}, {"amx-int8"}], ids=["own", "AVX2", "AMX"])
@pytest.mark.parametrize("heads", [4, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("bf16", 0.03), ("int8", 0.04)])
def test_a_batch_of_many_tiles_is_right_on_each_engine(
    features, heads, dtype, tolerance, monkeypatch
):
    monkeypatch.setattr(workspace, "_TILE_BYTES_A_THREAD", 1)
    if features:  # torch then multiplies, with whatever this CPU really has
        monkeypatch.setattr(products, "cpu_features", lambda: features)
    settings = {"dtype": dtype, "max_batchsize": 150, "threads": min(2, usable_cores())}
    case = medium_case(Shape(96, 7, 16 * heads, heads, 2), disjoint=True, **settings)
    expected = expected_logits(*case)
    error = np.abs(logits_of(FusedCpuBackend(case.workload), case.seeds) - expected).max()
    assert error < tolerance * np.abs(expected).max()


def test_the_thread_count_does_not_change_a_logit():
    one, two = (medium_case(max_batchsize=150, threads=n) for n in (1, min(2, usable_cores())))
    logits = [logits_of(FusedCpuBackend(case.workload), case.seeds) for case in (one, two)]
    assert_allclose(*logits, rtol=0, atol=0)


def test_a_slow_type_names_a_better_one(monkeypatch, caplog):
    monkeypatch.setattr(products, "cpu_features", lambda: {"f16c", "avx512bf16"})
    FusedCpuBackend(medium_case(dtype="fp16").workload)
    assert "no fast path for fp16 products; --dtype bf16 or fp32" in caplog.text


@pytest.mark.parametrize(("dtype", "error"), [("fp16", 0.01), ("bf16", 0.05), ("int8", 0.2)])
def test_the_golden_error_is_within_what_the_docs_state(golden, dtype, error):
    sampler = NeighbourSampler(golden.dataset.graph, "paper")
    settings = {"features": golden.dataset.features, "dtype": dtype, "feature_dtype": dtype}
    backend = FusedCpuBackend(Workload(sampler=sampler, model=golden.model, **settings))
    assert_allclose(logits_of(backend, golden.dataset.query_nodes), golden.logits, atol=error)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(
    ("cpu", "features"),
    [("x86-64", "+sse2"), ("haswell", "+avx2,+fma,+f16c")],
    ids=["SSE2", "AVX2"],
)
def test_kernels_compiled_for_an_older_cpu_are_right(cpu, features):
    file = Path(__file__).with_name("test_conformance.py")
    test = f"{file}::test_follows_the_equations_at_the_official_widths[fused-cpu]"
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", test], env=environment, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout
