"""How fast this machine multiplies and reads, and how much of each a sample needs."""

import time
from collections.abc import Callable

import numpy as np
import torch

from rgat_bench.backends.base import Workload
from rgat_bench.backends.fused_cpu.products import (
    TILE_MULTIPLE,
    int8_product,
    new_tile,
    projection_for,
)
from rgat_bench.datasets.features import DTYPES
from rgat_bench.harness.settings import RunSettings
from rgat_bench.sampling.subgraph import Subgraph
from rgat_bench.tools.bench_result import Ceilings, Work
from rgat_bench.tools.loading import set_up

_SECONDS = 0.7
_SAMPLES_COUNTED = 256
_MEMORY_BYTES = 1 << 30  # beyond any cache


def measure_ceilings(settings: RunSettings, dtypes: list[str], batches: list[int]) -> Ceilings:
    setup = set_up(settings)
    workload = setup.workload()
    values = torch.ones(_MEMORY_BYTES // 4, device=workload.device)
    return Ceilings(
        operations_per_second={dtype: _matrix_rate(workload, dtype) for dtype in dtypes},
        bytes_per_second=_MEMORY_BYTES / _least_seconds(values.sum, workload.device),
        work={batch: needed_work(workload, setup.dataset.query_nodes, batch) for batch in batches},
    )


def _matrix_rate(workload: Workload, dtype: str) -> float:
    """The faster of torch on large matrices and, on a CPU, our own product on a cached tile."""
    device = workload.device
    size = 8192 if device == "cuda" else 1024
    a, b = (torch.randn(size, size, device=device).mul(20).to(DTYPES[dtype]) for _ in range(2))
    multiply: Callable = int8_product() if dtype == "int8" else torch.mm
    rate = 2 * size**3 / _least_seconds(lambda: multiply(a, b.T), device)
    if device == "cpu":
        return max(rate, _own_rate(dtype, workload.threads))
    if dtype == "fp32":  # `fused` multiplies fp32 as three TF32 products
        torch.backends.cuda.matmul.allow_tf32 = True
        return max(rate, 2 * size**3 / _least_seconds(lambda: a @ b.T, device) / 3)
    return rate


def _own_rate(dtype: str, threads: int) -> float:
    engine, rows, width = projection_for(dtype), 4 * TILE_MULTIPLE, 1024
    weights = torch.randn(8 * threads, 64, width)
    projection = engine(weights, DTYPES[dtype], threads)
    tile = new_tile(rows, width, engine.tile_dtype(DTYPES[dtype]))
    out, places = np.zeros((rows, 512 * threads), np.float32), np.arange(rows)
    seconds = _least_seconds(lambda: projection.apply(tile, 1, out, places, keep=False), "cpu")
    return 2 * rows * weights.numel() / seconds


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


def needed_work(workload: Workload, nodes: np.ndarray, batch: int) -> Work:
    batches = np.resize(nodes, (-(-_SAMPLES_COUNTED // batch), batch))
    subgraphs = [workload.sampler.sample(seeds) for seeds in batches]
    rows = sum(len(np.unique(ids)) for subgraph in subgraphs for ids in subgraph.nodes.values())
    shape = workload.model.shape
    operations = sum(_operations(workload, subgraph) for subgraph in subgraphs) / batches.size
    return Work(
        operations=operations + 2 * shape.hidden * shape.classes,
        feature_values=rows * shape.features / batches.size,
    )


def _operations(workload: Workload, subgraph: Subgraph) -> int:
    """In the layers' matrix products, with the cheaper order for every relation."""
    shape, total = workload.model.shape, 0
    for hops in range(shape.layers):
        inputs = shape.features if hops == shape.layers - 1 else shape.hidden
        for relation in subgraph.edges:
            offsets, sources = subgraph.edges_within(relation, hops)
            rows = min(len(np.unique(sources)), int(np.count_nonzero(np.diff(offsets))))
            total += 2 * rows * inputs * shape.hidden
    return total
