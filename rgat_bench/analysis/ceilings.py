"""Measures peak matrix throughput and memory bandwidth, and how much of each a sample needs."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from rgat_bench.analysis.bench_result import Ceilings
from rgat_bench.backends.base import Stopwatch, Workload
from rgat_bench.backends.fused.cpu.engines import cpu_features
from rgat_bench.backends.fused.cpu.selection import PlainProduct, choose_engine
from rgat_bench.devices import choose_device, hide_other_gpus, is_gpu
from rgat_bench.graph.features import DTYPES
from rgat_bench.harness.official import imitates_igbh
from rgat_bench.harness.sut import SAMPLES_KEPT
from rgat_bench.runtime.choice import Choice, request_for
from rgat_bench.runtime.inputs import open_inputs
from rgat_bench.runtime.resolve import combined
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.work import needed_work
from rgat_bench.runtime.workload import load_workload

_SECONDS = 0.7
_MEMORY_BYTES = 1 << 30  # larger than any cache


def measure_ceilings(settings: RunSettings, dtypes: list[str], batches: list[int]) -> Ceilings:
    settings.require_inputs()
    hide_other_gpus(settings.machine.device)
    device = choose_device(settings.machine.device)
    choice = Choice("no backend", device, request_for(settings, device, None))
    run = combined(settings, choice, open_inputs(settings))
    torch.set_num_threads(run.request.threads)
    workload = load_workload(run, Stopwatch())
    values = torch.ones(_MEMORY_BYTES // 4, device=workload.device)
    nodes, imitates = run.dataset.query_nodes, imitates_igbh(run.dataset)
    seeds = {size: np.resize(nodes, (-(-SAMPLES_KEPT // size), size)) for size in batches}
    return Ceilings(
        operations_per_second={dtype: _matrix_rate(workload, dtype) for dtype in dtypes},
        bytes_per_second=_MEMORY_BYTES / _best_seconds(values.sum, workload.device),
        work={size: needed_work(workload, list(seeds[size]), imitates) for size in batches},
    )


def _matrix_rate(workload: Workload, dtype: str) -> float:
    """Returns the best operations/s of torch on large matrices and our CPU kernel on one tile."""
    device = workload.device
    size = 8192 if is_gpu(device) else 1024
    a, b = (torch.randn(size, size, device=device).mul(20).to(DTYPES[dtype]) for _ in range(2))
    multiply: Callable = _int8_product() if dtype == "int8" else torch.mm
    rate = 2 * size**3 / _best_seconds(lambda: multiply(a, b.T), device)
    if not is_gpu(device):
        return max(rate, _cpu_kernel_rate(dtype, workload.threads))
    if dtype == "fp32":  # `fused` multiplies fp32 as three TF32 products
        torch.backends.cuda.matmul.allow_tf32 = True
        return max(rate, 2 * size**3 / _best_seconds(lambda: a @ b.T, device) / 3)
    return rate


def _int8_product() -> Callable[[Tensor, Tensor], Tensor]:
    """Chooses an int8 product. torch's needs 2.4 on a CPU, and is very slow without VNNI."""
    if torch.__version__ >= "2.4" and "avx512vnni" in cpu_features():
        return torch._int_mm
    return lambda a, b: a.float() @ b.float()


def _cpu_kernel_rate(dtype: str, threads: int) -> float:
    """Sums each thread's best operations/s, measured while all the threads multiply."""
    engine, rows, weights = choose_engine(dtype), torch.ones(96, 1024), torch.randn(128, 1024)
    products = [PlainProduct(engine, rows, weights) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        seconds = pool.map(lambda product: _best_seconds(product.run, "cpu"), products)
    return sum(2 * len(rows) * weights.numel() / best for best in seconds)


def _best_seconds(work: Callable[[], object], device: str) -> float:
    work()
    seconds: list[float] = []
    while sum(seconds) < _SECONDS:
        start = time.perf_counter()
        work()
        if is_gpu(device):
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds[1:] or seconds)
