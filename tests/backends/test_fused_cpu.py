"""Any CPU runs every instruction set lowered to plain code, and its own as they really are."""

import gc
import os
import platform
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GraphConv, SAGEConv

from rgat_bench import Predictor, Workload
from rgat_bench.backends.fused.backend import ON_CPU
from rgat_bench.backends.fused.cpu import instruction_sets, selection
from rgat_bench.backends.fused.cpu.backend import FusedCpuBackend
from rgat_bench.backends.fused.cpu.instruction_sets import INSTRUCTION_SETS, cpu_features
from rgat_bench.backends.fused.cpu.selection import PlainProduct, choose_instruction_set
from rgat_bench.graph.features import FeatureTable
from rgat_bench.host.limits import usable_cores
from rgat_bench.models.base import Shape
from rgat_bench.network.description import Aggregator, Network, Term, Update
from rgat_bench.sampling.sampler import NeighbourSampler
from tests import users
from tests.support import (
    ROOT,
    Case,
    expected_logits,
    logits_of,
    medium_case,
    random_graph,
    random_workload,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("checked_kernels")

TOLERANCES = {"fp32": 1e-5, "fp16": 0.004, "bf16": 0.02, "int8": 0.04}
THREADS = min(2, usable_cores())
only_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")


def variants(isa):
    name = f"{isa.name}-{isa.dtype}".replace(" ", "-")
    if isa.needs and (isa.operand != "fp32" or not isa.needs <= cpu_features()):
        yield pytest.param(replace(isa, lowered=True), id=f"{name}-lowered")
    if isa.needs <= cpu_features():
        yield pytest.param(isa, id=name)


@pytest.fixture(params=[variant for isa in INSTRUCTION_SETS for variant in variants(isa)])
def isa(request):
    chosen = request.param
    if chosen.has_tiles and not chosen.lowered and (refusal := selection._request_amx()):
        pytest.skip(refusal)
    return chosen


def relative_error(case, isa=None):
    expected = expected_logits(*case)
    logits = logits_of(FusedCpuBackend(case.workload, isa=isa), case.seeds)
    return np.abs(logits - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("stored", ["fp32", "own"])
@pytest.mark.slow
def test_each_instruction_set_is_right_on_a_batch_of_many_tiles(isa, stored):
    """The rows end within a chunk, and the heads fill neither a quad nor a panel."""
    types = {"dtype": isa.dtype, "feature_dtype": isa.dtype if stored == "own" else stored}
    case = medium_case(Shape(100, 7, 120, 5, 2), True, max_batchsize=150, threads=THREADS, **types)
    assert relative_error(case, isa) < TOLERANCES[isa.dtype]


@pytest.mark.slow
def test_each_instruction_set_is_right_where_hubs_are_projected_first(isa):
    rng = np.random.default_rng(0)
    edges = [(("a", "a"), 900), (("hub", "a"), 900), (("a", "hub"), 300)]
    sampler = NeighbourSampler(random_graph(rng, {"a": 300, "hub": 9}, edges), "a", (4, 3))
    types = {"dtype": isa.dtype, "feature_dtype": isa.dtype}
    workload = random_workload(rng, sampler, Shape(100, 7, 120, 5, 2), max_batchsize=99, **types)
    assert relative_error(Case(workload, np.arange(99)), isa) < TOLERANCES[isa.dtype]


@pytest.mark.slow
def test_each_instruction_set_copies_columns_without_a_product(isa):
    module, data = users.Shuffles(), users.awkward_graph(width=70)
    expected, workload = users.whole_graph_output(module, data), users.workload_of(module, data)
    model = workload.model.for_backend(ON_CPU.operations)
    backend = FusedCpuBackend(replace(workload, model=model, dtype=isa.dtype), isa=isa)
    assert sum(bool(term.product.kernel) for term in backend._program._terms) == 2  # SAGEConv's
    bound = TOLERANCES[isa.dtype] * float(expected.abs().max())
    assert_allclose(backend.predict(np.arange(300)), expected, atol=bound)


@pytest.mark.slow
def test_each_instruction_set_multiplies_the_largest_operands(isa):
    """Two products of 255 and 127 would saturate the 16 bits in which AVX2 adds them."""
    rows = torch.tensor([[127], [-127], [1]]).repeat(5, 128)  # a whole block, and a part of one
    weights = torch.tensor([[127.0], [-127.0]]).expand(2, 128)
    product = PlainProduct(isa, rows, weights)
    product.run()
    assert_allclose(product.sums, rows.float() @ weights.T, rtol=0.01)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize(("width", "heads"), [(1, 1), (63, 2), (64, 4), (65, 9), (1902, 3)])
@pytest.mark.slow
def test_any_width_is_read_in_place(dtype, width, heads):
    workload, seeds = medium_case(Shape(width, 7, 10 * heads, heads, 2), dtype=dtype)
    stored = replace(workload, feature_dtype=dtype).stored_features()
    fused = FusedCpuBackend(replace(workload, features=stored))
    for table in stored.values():  # after the backend was made, so that a copy would be stale
        table.write(0, torch.randn(len(table), width, generator=torch.Generator().manual_seed(0)))
    decoded = {name: FeatureTable(table.decoded()) for name, table in stored.items()}
    expected = expected_logits(replace(workload, features=decoded), seeds)
    assert_allclose(logits_of(fused, seeds), expected, atol=TOLERANCES[dtype] * abs(expected).max())


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_a_target_may_hear_from_a_hundred_thousand_rows(dtype):
    """They all point one way, so that their sum in int32 is as large as it can be."""
    rng = np.random.default_rng(0)
    graph = random_graph(rng, {"a": 1, "b": 50}, [(("b", "a"), 100_000)])
    sampler = NeighbourSampler(graph, "a", (100_000,))
    workload = random_workload(rng, sampler, Shape(8, 3, 8, 2, 1), dtype=dtype, feature_dtype=dtype)
    workload.features["b"].rows.mul_(0.01).add_(3)
    assert relative_error(Case(workload, np.array([0]))) < max(TOLERANCES[dtype], 2e-3)


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
@pytest.mark.parametrize(
    ("kind", "aggregator", "parts"),
    [(SAGEConv, Aggregator.MEAN, "lin_l lin_r"), (GraphConv, Aggregator.SUM, "lin_rel lin_root")],
)
@torch.no_grad()
def test_a_network_described_as_data_gives_pygs_logits(kind, aggregator, parts, dtype):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    graph = random_graph(rng, {"a": 200}, [(("a", "a"), 900)])
    ((relation, adjacency),) = graph.adjacency.items()
    sampler = NeighbourSampler(graph, "a", (999, 999))
    workload = random_workload(rng, sampler, Shape(70, 5, 24, 1, 2), dtype=dtype)
    convolutions, linear = [kind(70, 24), kind(24, 24)], torch.nn.Linear(24, 5)
    h, layers = workload.features["a"].rows, []
    for convolution in convolutions:
        h = convolution(h, torch.from_numpy(adjacency.edge_index())).relu()
        heard, own = (getattr(convolution, name) for name in parts.split())
        terms = [Term(aggregator, heard.weight, relation), Term(Aggregator.OWN, own.weight)]
        layers.append({"a": Update(terms, heard.bias, slope=0)})
    network = Network(layers, Update([Term(Aggregator.OWN, linear.weight)], linear.bias))
    expected = linear(h)[:150]
    workload.model.as_network = lambda: network
    logits = logits_of(FusedCpuBackend(workload), np.arange(150))
    assert_allclose(logits, expected, atol=TOLERANCES[dtype] * expected.abs().max().item())


class Perceptrons(torch.nn.Module):
    """Has linear layers before and after its messages. With `skips`, two layers read one's rows."""

    def __init__(self, classes, skips):
        super().__init__()
        sizes = (70, 100), (100, 40), (40, 24), (24, 24), (24, classes)
        self.linears = torch.nn.ModuleList(torch.nn.Linear(*each) for each in sizes)
        self.conv, self.skip = SAGEConv(24, 24), torch.nn.Linear(100, classes) if skips else None

    def forward(self, x, edge_index):
        a, b, c, d, e = self.linears
        first = a(x).relu()
        out = e(d(self.conv(c(b(first).tanh()).relu(), edge_index).relu()).relu())
        return out + self.skip(first) if self.skip else out


@pytest.mark.parametrize(
    ("dtype", "classes", "skips"), [("fp32", 5, False), ("fp32", 400, True), ("int8", 400, False)]
)
@torch.no_grad()
def test_linear_layers_in_a_row_give_the_modules_output_over_many_tasks(dtype, classes, skips):
    torch.manual_seed(0)
    scales = torch.rand(4000, 1) + 0.2  # so that a row with another's scale would be wrong
    data = Data(scales * torch.randn(4000, 70), torch.randint(4000, (2, 120_000)))
    model = Perceptrons(classes, skips).eval()
    for weights in model.parameters():
        weights *= 3 if weights.ndim == 2 else 0.1
    expected = model(data.x, data.edge_index)
    settings = {"backend": "fused", "device": "cpu", "dtype": dtype, "threads": THREADS}
    with Predictor(dataset=data, model=model, **settings) as predictor:
        # These are one subgraph, some of the nodes layer by layer, and all of them.
        for count in (100, 3000, 4000):
            ids = torch.randperm(4000)[:count]
            error = (predictor.predict(ids) - expected[ids]).abs().max()
            assert error < TOLERANCES[dtype] * expected.abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("attends", [False, True])
@torch.no_grad()
def test_in_int8_one_heavy_edge_does_not_drown_many_light_ones(attends):
    """Rounded to bytes beside the first edge's, the other weights would be zeros."""
    torch.manual_seed(0)
    weights, sources = torch.ones(3000), torch.arange(1, 3001)
    weights[0] = 2000
    data = Data(torch.rand(3001, 64), torch.stack([sources, 0 * sources]))
    if attends:
        model, name = GATConv(64, 16, 2, edge_dim=1).eval(), "edge_attr"
        model.lin_edge.weight[:], model.att_edge[:] = 1, 1 / 16
        data[name] = weights.log()[:, None]
    else:
        model, name = GraphConv(64, 16).eval(), "edge_weight"
        data[name] = weights
    expected = model(data.x, data.edge_index, data[name])[[0]]
    settings = {"device": "cpu", "dtype": "int8", "feature_dtype": "int8"}
    with Predictor(dataset=data, model=model, model_inputs={name: name}, **settings) as predictor:
        error = (predictor.predict([0]) - expected).abs().max()
    assert error < TOLERANCES["int8"] * expected.abs().max()


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_neither_threads_nor_overlapping_batches_change_a_logit(dtype):
    workload, seeds = medium_case(max_batchsize=150, dtype=dtype)
    batches = [seeds[:size] + size for size in (150, 1, 40, 150, 7, 90) * 8]
    one, many = (FusedCpuBackend(replace(workload, threads=threads)) for threads in (1, 128))
    with ThreadPoolExecutor(many.concurrency) as callers:
        outputs = list(callers.map(many.predict, batches))
    many.close()
    for batch, output in zip(batches, outputs, strict=True):
        assert_array_equal(output, one.predict(batch))


def test_a_batch_that_outgrows_its_buffers_and_wide_fanouts_give_the_samplers_answers(monkeypatch):
    monkeypatch.setattr("rgat_bench.backends.fused.cpu.batches._OWN_BYTES", 64)
    rng = np.random.default_rng(0)
    graph = random_graph(rng, {"a": 40, "b": 5000}, [(("b", "a"), 9000), (("a", "b"), 9000)])
    workload = random_workload(rng, NeighbourSampler(graph, "a", (130, 1)), Shape(70, 7, 8, 2, 2))
    assert relative_error(Case(workload, np.arange(30))) < TOLERANCES["fp32"]


def test_closing_or_dropping_the_backend_stops_its_threads():
    workload, _ = medium_case(threads=3)
    for stop in (FusedCpuBackend.close, id):
        fused = FusedCpuBackend(workload)
        threads = (process := psutil.Process()).num_threads()
        stop(fused)
        del fused
        wait_until(lambda: process.num_threads() <= threads - 2)  # noqa: B023


def test_a_subgraph_and_features_may_be_strided_and_a_batch_empty():
    workload, seeds = medium_case()
    subgraph, expected = workload.sampler.sample(seeds), expected_logits(workload, seeds)
    nodes = {name: ids.astype(np.int32).repeat(2)[::2] for name, ids in subgraph.nodes.items()}
    features = {n: FeatureTable(t.rows.T.contiguous().T) for n, t in workload.features.items()}
    fused = FusedCpuBackend(replace(workload, features=features))
    assert_allclose(fused.infer(replace(subgraph, nodes=nodes)), expected, atol=1e-4)
    assert fused.predict(seeds[:0]).shape == (0, 7)


def test_a_batchs_memory_is_freed_without_the_garbage_collector():
    workload, seeds = medium_case()
    fused, subgraph = FusedCpuBackend(workload), workload.sampler.sample(seeds)
    ids = weakref.ref(subgraph.nodes["a"])
    gc.disable()
    try:
        fused.infer(subgraph)
        del subgraph
        assert ids() is None
    finally:
        gc.enable()


@pytest.fixture(params=["int8", "bf16"])
def amx(request, monkeypatch):
    """A CPU whose best instruction set is AMX, and whose next is the portable one."""
    best, *_, portable = (isa for isa in INSTRUCTION_SETS if isa.dtype == request.param)
    choices = [replace(best, lowered=True), portable]
    monkeypatch.setattr(selection, "instruction_sets_for", lambda dtype: choices)
    return choices


def test_amx_is_used_when_its_test_product_is_right(amx, caplog):
    assert choose_instruction_set(amx[0].dtype).name == "AMX"
    assert not caplog.text


def test_amx_is_not_used_when_its_test_product_is_wrong(amx, monkeypatch, caplog):
    def run_with_a_fault(product, run=PlainProduct.run):
        run(product)
        product.sums[-1, -1] += 1

    monkeypatch.setattr(PlainProduct, "run", run_with_a_fault)
    assert choose_instruction_set(amx[0].dtype).name == "portable"
    assert "AMX is not used, because it gave a wrong product" in caplog.text


@pytest.mark.skipif("amx-tile" in cpu_features(), reason="this kernel would permit AMX")
def test_amx_is_not_used_when_linux_refuses_it(amx, caplog):
    amx[0] = replace(amx[0], lowered=False)
    assert choose_instruction_set(amx[0].dtype).name == "portable"
    assert "AMX is not used, because the operating system refused it" in caplog.text


@pytest.mark.skipif("amx-tile" not in cpu_features(), reason="this CPU has no AMX")
@pytest.mark.slow
def test_a_signal_stack_too_small_for_the_tiles_gives_the_next_instruction_set():
    program = """
import ctypes
from rgat_bench.backends.fused.cpu.selection import choose_instruction_set
stack = ctypes.create_string_buffer(8192)
ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None)
print(choose_instruction_set("int8").name)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == "AVX-512 VNNI"
    assert "the operating system refused it" in done.stderr


def test_a_slow_type_names_a_better_one(monkeypatch, caplog):
    monkeypatch.setattr(instruction_sets, "cpu_features", lambda: {"f16c", "avx2", "fma"})
    FusedCpuBackend(medium_case(dtype="bf16").workload)
    assert "no instructions for bf16 products" in caplog.text
    assert "--dtype int8 will be faster" in caplog.text


@pytest.mark.parametrize(("dtype", "error"), [("fp16", 0.0045), ("bf16", 0.0285), ("int8", 0.1635)])
def test_the_golden_error_is_within_what_the_docs_state(golden, dtype, error):
    sampler = NeighbourSampler(golden.dataset.graph, "paper")
    settings = {"features": golden.dataset.features, "dtype": dtype, "feature_dtype": dtype}
    # The docs' figures are for AVX-512, which any CPU runs when it is lowered.
    isa = next(e for e in INSTRUCTION_SETS if (e.name, e.dtype) == ("AVX-512", dtype))
    isa = replace(isa, lowered=not isa.needs <= cpu_features())
    fused = FusedCpuBackend(Workload(sampler=sampler, model=golden.model, **settings), isa)
    assert_allclose(logits_of(fused, golden.dataset.task.query_nodes), golden.logits, atol=error)


def python_for(cpu, features, *arguments):
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@only_x86
@pytest.mark.parametrize(
    ("cpu", "features"),
    [pytest.param("x86-64", "+sse2", marks=pytest.mark.slow), ("haswell", "+avx2,+fma,+f16c")],
    ids=["SSE2", "AVX2"],
)
@pytest.mark.slow
def test_kernels_compiled_for_an_older_cpu_are_right(cpu, features):
    file = Path(__file__).with_name("test_conformance.py")
    test = f"{file}::test_follows_the_equations_at_the_official_widths[fused-cpu]"
    assert "1 passed" in python_for(cpu, features, "-m", "pytest", test)


@only_x86
@pytest.mark.slow
def test_the_newest_instructions_compile_on_any_cpu():
    needs = {feature for isa in INSTRUCTION_SETS for feature in isa.needs} - {"amx-fp16"}
    features = ",".join(f"+{feature}" for feature in sorted(needs))
    listing = python_for("sapphirerapids", features, "-m", "tests.backends.list_cpu_kernels")
    found = dict(re.findall(r"^(.+): (.*)$", listing, re.M))
    for name, instructions in {
        "AMX int8": "ldtilecfg tdpbssd tilestored tilerelease vpdpbusd",
        "AMX bf16": "ldtilecfg tdpbf16ps tilestored tilerelease vcvtne2ps2bf16",
        "AVX-512 VNNI int8": "vpdpbusd",
        "AVX-512 BF16 bf16": "vdpbf16ps",
        "AVX-VNNI int8": "vpdpbusd",
    }.items():
        assert set(instructions.split()) <= set(found[name].split())
