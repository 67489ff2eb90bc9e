"""What every backend must do. Add a new one to BACKENDS."""

from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from numpy.testing import assert_allclose

from rgat_bench import InputError, Workload
from rgat_bench.backends.fused.backend import ON_GPU, check_gpu_formats
from rgat_bench.host.limits import usable_cores
from rgat_bench.models.base import Shape
from rgat_bench.sampling.sampler import BATCH_NUMBER, NeighbourSampler
from tests.support import (
    cases,
    checked_backend,
    expected_logits,
    logits_of,
    medium_case,
    with_sampler,
)

pytestmark = pytest.mark.usefixtures("checked_kernels")

INTERPRETED = "rgat_bench.backends.fused.cuda.backend:FusedCudaBackend"
_HAS_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these kernels")
_GPU, _DGL = pytest.mark.gpu, pytest.mark.dgl
Kind = namedtuple("Kind", "backend device sampler", defaults=["cpu", "builtin"])
OUR_SAMPLERS = "builtin", "gpu"
TRITON = Kind("fused", "cuda"), Kind(INTERPRETED)
BACKENDS = [
    pytest.param(Kind("fused"), id="fused-cpu"),
    pytest.param(Kind("pyg"), id="pyg-cpu"),
    pytest.param(Kind("static"), id="static-cpu"),
    pytest.param(Kind("static", "cuda"), id="static-cuda", marks=_GPU),
    pytest.param(Kind(INTERPRETED), id="fused-interpreted", marks=[_HAS_GPU, pytest.mark.slow]),
    pytest.param(Kind("fused", "cuda"), id="fused-cuda", marks=_GPU),
    pytest.param(Kind("pyg", "cuda"), id="pyg-cuda", marks=_GPU),
    pytest.param(Kind("pyg", "cuda", "gpu"), id="pyg-cuda-gpu", marks=_GPU),
    pytest.param(Kind("pyg", "cpu", "pyg"), id="pyg-cpu-pyg", marks=_DGL),
    *(
        pytest.param(Kind("dgl", device, sampler), id=f"dgl-{device}-{sampler}", marks=marks)
        for device, marks in (("cpu", _DGL), ("cuda", [_DGL, _GPU]))
        for sampler in ("builtin", "dgl", "graphbolt")
    ),
]


@pytest.fixture(params=BACKENDS, scope="module")
def kind(request):
    if request.param.backend == INTERPRETED:
        pytest.importorskip("triton")
    return request.param


def make(kind, workload):
    workload = replace(with_sampler(workload, kind.sampler), device=kind.device)
    if kind.backend == "static":  # compiling takes a minute a shape; test_fixed.py does it once
        workload = replace(workload, options={"compile": "off"})
    if kind.backend == INTERPRETED:  # which runs on the CPU what is declared for the GPU
        workload.require("fused", dtype=ON_GPU.dtypes, feature_dtype=ON_GPU.feature_dtypes)
        check_gpu_formats(workload)
    return checked_backend(kind.backend, workload)


def refuses(kind, dtype, feature_dtype):
    if kind == Kind("fused"):
        return "fp8" in (dtype, feature_dtype)
    if dtype in ("int8", "fp8"):
        return kind not in TRITON or feature_dtype not in (None, dtype)
    return (*kind[:2], dtype) == ("dgl", "cpu", "fp16")


def foreseeable(kind, case):
    """Another sampler's draws, or a split batch's, are known only if every edge is kept."""
    splits = kind.backend == "static" and not case.workload.sampler.disjoint
    if kind.sampler in OUR_SAMPLERS and not splits:
        return case
    fanouts = (1000,) * len(case.workload.sampler.fanouts)
    return case._replace(workload=with_sampler(case.workload, "builtin", fanouts=fanouts))


@pytest.mark.parametrize("batch", [1, 7, 64])
@pytest.mark.parametrize("disjoint", [False, True], ids=["shared", "disjoint"])
def test_reproduces_the_references_logits(kind, golden, batch, disjoint):
    dataset = golden.dataset
    sampler = NeighbourSampler(dataset.graph, "paper", disjoint=disjoint)
    workload = Workload(
        sampler=sampler, features=dataset.features, model=golden.model, max_batchsize=batch
    )
    backend = make(kind, workload)
    # The interpreter takes a second a seed, so it runs all 64 only where they share the work.
    slow = kind.backend == INTERPRETED and (batch < 64 or disjoint)
    wanted = slice(-min(batch + 1, 8) if slow else 0, None)
    seeds = dataset.task.query_nodes[wanted]
    logits = [logits_of(backend, seeds[i : i + batch]) for i in range(0, len(seeds), batch)]
    assert_allclose(np.concatenate(logits), golden.logits[wanted], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_follows_the_equations_on_random_graphs(kind):
    @settings(max_examples=10 if kind in TRITON else 100)  # there each shape costs seconds
    @given(cases())
    def check(case):
        case = foreseeable(kind, case)
        logits = logits_of(make(kind, case.workload), case.seeds)
        assert_allclose(logits, expected_logits(*case), rtol=1e-4, atol=1e-4)

    check()


def test_follows_the_equations_at_the_official_widths(kind):
    case = foreseeable(kind, medium_case(Shape(1024, 2983, 512, 4, 2), max_batchsize=3))
    logits = logits_of(make(kind, case.workload), case.seeds)
    assert_allclose(logits, expected_logits(*case), rtol=0, atol=1e-4)


def test_a_repeated_seed_gets_the_same_answer_twice(kind):
    workload, seeds = foreseeable(kind, medium_case()).workload, np.array([5, 9, 5, 5])
    logits = logits_of(make(kind, workload), seeds)
    assert_allclose(logits, expected_logits(workload, seeds), atol=1e-4)
    assert_allclose(logits[[2, 3]], logits[[0, 0]], atol=1e-6)


def test_a_disjoint_answer_does_not_depend_on_its_batch(kind):
    workload, seeds = foreseeable(kind, medium_case(disjoint=True, max_batchsize=4))
    backend = make(kind, workload)
    alone = np.concatenate([logits_of(backend, [seed]) for seed in seeds])
    assert_allclose(logits_of(backend, seeds), alone, atol=1e-5)


def test_batches_leave_no_trace_on_each_other(kind):
    workload, seeds = foreseeable(kind, medium_case(max_batchsize=4))
    backend = make(kind, workload)
    batches = [seeds, seeds[:1] + 1, seeds + 2, seeds[:2]] * 2
    # The interpreter keeps its program's position in a global.
    with ThreadPoolExecutor(1 if kind.backend == INTERPRETED else backend.concurrency) as pool:
        outputs = list(pool.map(backend.predict, batches))
    for batch, output in zip(batches, outputs, strict=True):
        assert_allclose(torch.as_tensor(output).cpu(), expected_logits(workload, batch), atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "feature_dtype", "tolerance"),
    [
        ("fp16", None, 0.004),
        ("bf16", None, 0.03),
        ("int8", None, 0.04),
        ("fp32", "fp16", 0.002),
        ("fp32", "bf16", 0.01),
        ("fp32", "int8", 0.02),
        ("fp16", "fp32", 0.004),
        ("fp16", "int8", 0.02),
        ("fp16", "fp8", 0.08),
        ("bf16", "bf16", 0.03),
        ("int8", "int8", 0.05),
        ("int8", "fp32", 0.05),
        ("fp8", None, 0.1),
    ],
)
def test_reduced_precision_is_close_or_refused(kind, dtype, feature_dtype, tolerance):
    workload, seeds = foreseeable(
        kind, medium_case(dtype=dtype, feature_dtype=feature_dtype, max_batchsize=4)
    )
    if refuses(kind, dtype, feature_dtype):
        with pytest.raises(InputError, match=r"cannot do --(feature-)?dtype"):
            make(kind, workload)
        return
    expected = expected_logits(workload, seeds)
    error = np.abs(logits_of(make(kind, workload), seeds) - expected).max() / np.abs(expected).max()
    assert 1e-6 < error < tolerance  # no error at all would mean that the setting was ignored


def supported(kind, dtype, feature_dtype, threads):
    if kind.backend == INTERPRETED and threads > 1:
        pytest.skip("Triton's interpreter has one thread")
    if refuses(kind, dtype, feature_dtype) or threads > usable_cores():
        pytest.skip("the backend refuses this")
    types = {"dtype": dtype, "feature_dtype": feature_dtype}
    return foreseeable(kind, medium_case(max_batchsize=4, threads=threads, **types))


def heard_row(workload, seeds):
    """The features of a node that one of the seeds hears from directly."""
    subgraph = workload.sampler.sample(seeds)
    assert subgraph.reached["b"][1]
    return workload.features["b"].rows[subgraph.nodes["b"][0]]


every_format = pytest.mark.parametrize(
    ("dtype", "feature_dtype"),
    [
        *((dtype, stored) for dtype in ("bf16", "fp16", "int8") for stored in ("fp32", dtype)),
        *(("fp32", stored) for stored in ("fp32", "int8", "fp8")),
        ("fp8", "fp8"),
    ],
)
one_and_two_threads = pytest.mark.parametrize("threads", [1, 2])
ERASED_MEMORY = torch.tensor(-1, dtype=torch.int32).view(torch.float32)  # a NaN with every bit set


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy, in Triton's interpreter
@one_and_two_threads
@every_format
def test_a_value_that_is_not_finite_spoils_its_answers(kind, dtype, feature_dtype, threads):
    workload, seeds = supported(kind, dtype, feature_dtype, threads)
    for value in (ERASED_MEMORY, np.inf, -np.inf)[: 1 if kind.backend == INTERPRETED else None]:
        heard_row(workload, seeds)[3] = value
        with np.errstate(invalid="ignore"):
            spoilt = ~np.isfinite(expected_logits(workload, seeds)).all(1)
        logits = logits_of(make(kind, workload), seeds)
        assert spoilt.any()
        assert not np.isfinite(logits[spoilt]).all(1).any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@one_and_two_threads
@every_format
def test_a_value_beyond_fp16_is_right_or_noticed(kind, dtype, feature_dtype, threads):
    workload, seeds = supported(kind, dtype, feature_dtype, threads)
    heard_row(workload, seeds)[3] = 7e4
    converts_on_the_host = kind.device == "cpu" or kind.backend == "static"
    if feature_dtype == "fp16" and converts_on_the_host and kind.backend != INTERPRETED:
        with pytest.raises(InputError, match="bf16 and fp32 hold them"):
            make(kind, workload)
        return
    expected, logits = expected_logits(workload, seeds), logits_of(make(kind, workload), seeds)
    # DGL's softmax gives NaN for such scores in bf16.
    may_overflow = "fp16" in (dtype, feature_dtype) or (kind.backend, dtype) == ("dgl", "bf16")
    if not may_overflow or np.isfinite(logits).all():
        assert_allclose(logits, expected, atol=0.08 * np.abs(expected).max())


@one_and_two_threads
@every_format
def test_a_damaged_edge_is_never_followed(kind, dtype, feature_dtype, threads):
    workload, seeds = supported(kind, dtype, feature_dtype, threads)
    graph = workload.sampler.graph
    for _, sources in graph.adjacency.values():
        sources |= 1 << 30
    damaged = replace(workload, sampler=replace(workload.sampler, graph=replace(graph)))
    with pytest.raises(InputError, match="edges are damaged"):
        make(kind, damaged).predict(seeds)


def test_fresh_draws_differ_by_batch_and_repeat_for_its_number(kind):
    if kind.sampler not in OUR_SAMPLERS:
        pytest.skip("a framework's generator has state of its own")
    workload, seeds = medium_case(disjoint=True, max_batchsize=4)
    workload = with_sampler(workload, "builtin", fresh=True)
    backend = make(kind, workload)

    def logits_in_batch(number):
        BATCH_NUMBER.set(number)
        assert_allclose(
            logits := logits_of(backend, seeds), expected_logits(workload, seeds), atol=1e-4
        )
        return logits

    first, second, again = (copy_context().run(logits_in_batch, number) for number in (0, 1, 0))
    assert np.abs(first - second).max() > 0.01
    assert_allclose(first, again, atol=1e-5)


def test_a_seed_outside_the_graph_is_never_read(kind):
    with pytest.raises(IndexError):
        make(kind, medium_case().workload).predict(np.array([300]))
