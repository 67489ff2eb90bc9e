"""How fast this machine multiplies and reads, and how much of each a sample needs."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from rgat_bench.analysis.bench_result import Ceilings
from rgat_bench.backends.base import Workload
from rgat_bench.backends.fused.cpu.engines import cpu_features
from rgat_bench.backends.fused.cpu.selection import PlainProduct, choose_engine
from rgat_bench.graph.features import DTYPES
from rgat_bench.harness.official import is_official
from rgat_bench.harness.settings import RunSettings
from rgat_bench.harness.sut import SAMPLES_KEPT
from rgat_bench.runtime.resolve import set_up
from rgat_bench.runtime.work import needed_work

_SECONDS = 0.7
_MEMORY_BYTES = 1 << 30  # beyond any cache


def measure_ceilings(settings: RunSettings, dtypes: list[str], batches: list[int]) -> Ceilings:
    setup = set_up(settings, runs_backend=False)
    workload = setup.workload()
    values = torch.ones(_MEMORY_BYTES // 4, device=workload.device)
    nodes, official = setup.dataset.query_nodes, is_official(setup.dataset)
    seeds = {size: np.resize(nodes, (-(-SAMPLES_KEPT // size), size)) for size in batches}
    return Ceilings(
        operations_per_second={dtype: _matrix_rate(workload, dtype) for dtype in dtypes},
        bytes_per_second=_MEMORY_BYTES / _least_seconds(values.sum, workload.device),
        work={size: needed_work(workload, list(seeds[size]), official) for size in batches},
    )


def _matrix_rate(workload: Workload, dtype: str) -> float:
    """The faster of torch on large matrices and, on a CPU, our own product on a cached tile."""
    device = workload.device
    size = 8192 if device == "cuda" else 1024
    a, b = (torch.randn(size, size, device=device).mul(20).to(DTYPES[dtype]) for _ in range(2))
    multiply: Callable = _int8_product() if dtype == "int8" else torch.mm
    rate = 2 * size**3 / _least_seconds(lambda: multiply(a, b.T), device)
    if device == "cpu":
        return max(rate, _own_rate(dtype, workload.threads))
    if dtype == "fp32":  # `fused` multiplies fp32 as three TF32 products
        torch.backends.cuda.matmul.allow_tf32 = True
        return max(rate, 2 * size**3 / _least_seconds(lambda: a @ b.T, device) / 3)
    return rate


def _int8_product() -> Callable[[Tensor, Tensor], Tensor]:
    """torch's integer product came to CPUs in 2.4, and is very slow without VNNI."""
    if torch.__version__ >= "2.4" and "avx512vnni" in cpu_features():
        return torch._int_mm
    return lambda a, b: a.float() @ b.float()


def _own_rate(dtype: str, threads: int) -> float:
    """The sum of every thread's best rate, while all of them multiply."""
    engine, rows, weights = choose_engine(dtype), torch.ones(96, 1024), torch.randn(128, 1024)
    products = [PlainProduct(engine, rows, weights) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        seconds = pool.map(lambda product: _least_seconds(product.run, "cpu"), products)
    return sum(2 * len(rows) * weights.numel() / least for least in seconds)


def _least_seconds(work: Callable[[], object], device: str) -> float:
    work()
    seconds: list[float] = []
    while sum(seconds) < _SECONDS:
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds[1:] or seconds)
