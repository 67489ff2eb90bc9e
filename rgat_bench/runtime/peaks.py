"""Measures this machine's peak matrix throughput and memory bandwidth."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rgat_bench.backends.fused.cpu.instruction_sets import CPU_FORMATS, cpu_features
from rgat_bench.backends.fused.cpu.selection import PlainProduct, choose_instruction_set
from rgat_bench.graph.features import DTYPES
from rgat_bench.host.devices import FP8_CAPABILITY, GPU, is_gpu
from rgat_bench.host.limits import free_memory
from rgat_bench.host.precision import TRUE_FP32


class Peaks(NamedTuple):
    device: str
    threads: int
    seconds: float = 0.7
    """Each figure is the best that was seen in this long."""
    memory_bytes: int = 1 << 30
    """This much is read, which by default is more than any cache holds."""

    def bytes_per_second(self) -> float:
        free = free_memory()
        if is_gpu(self.device):
            free = torch.cuda.mem_get_info()[0]
        values = torch.ones(min(self.memory_bytes, free // 4) // 4, device=self.device)
        return values.nbytes / self._best_seconds(values.sum)

    def operations_per_second(self, dtype: str) -> float:
        """Takes the better of torch on large matrices and our CPU kernel on one tile."""
        size = 8192 if is_gpu(self.device) else 1024
        a, b = (torch.randn(size, size, device=self.device).mul(20).to(DTYPES[dtype]) for _ in "ab")
        multiply = _gpu_product(dtype) if is_gpu(self.device) else _cpu_product(dtype)
        with TRUE_FP32:
            rate = 2 * size**3 / self._best_seconds(lambda: multiply(a, b.T))
        if not is_gpu(self.device):
            return max(rate, self._cpu_kernel_rate(dtype)) if dtype in CPU_FORMATS else rate
        if dtype == "fp32":  # `fused` multiplies fp32 as three TF32 products
            torch.backends.cuda.matmul.allow_tf32 = True
            return max(rate, 2 * size**3 / self._best_seconds(lambda: a @ b.T) / 3)
        return rate

    def _cpu_kernel_rate(self, dtype: str) -> float:
        """Sums each thread's best operations/s, measured while all the threads multiply."""
        isa = choose_instruction_set(dtype)
        rows = torch.ones(96, 1024)
        weights = torch.randn(128, 1024)
        products = [PlainProduct(isa, rows, weights) for _ in range(self.threads)]
        with ThreadPoolExecutor(self.threads) as pool:
            seconds = pool.map(lambda product: self._best_seconds(product.run), products)
        return sum(2 * len(rows) * weights.numel() / best for best in seconds)

    def _best_seconds(self, work: Callable[[], object]) -> float:
        seconds: list[float] = []
        while len(seconds) < 2 or sum(seconds[1:]) < self.seconds:
            start = time.perf_counter()
            work()
            if is_gpu(self.device):
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        return min(seconds[1:])


def _gpu_product(dtype: str) -> Callable[[Tensor, Tensor], Tensor]:
    if dtype != "fp8":
        return torch._int_mm if dtype == "int8" else torch.mm
    if torch.cuda.get_device_capability() < FP8_CAPABILITY:
        return lambda a, b: a.half() @ b.half()
    one = torch.ones((), device=GPU)
    return partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)


def _cpu_product(dtype: str) -> Callable[[Tensor, Tensor], Tensor]:
    """Avoids torch's narrow products on a CPU that lacks their instructions, where they crawl."""
    if dtype == "int8" and torch.__version__ >= "2.4" and "avx512vnni" in cpu_features():
        return torch._int_mm
    if dtype == "bf16" and "avx512bf16" in cpu_features():
        return torch.mm
    return lambda a, b: a.float() @ b.float()
