"""The default backend: R-GAT with its products reordered, in our own kernels."""

from importlib.util import find_spec

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.errors import InputError


def create(workload: Workload) -> Backend:
    workload.require("fused", device=["cpu", "cuda"])
    if workload.device == "cpu":
        from rgat_bench.backends.fused_cpu.backend import FusedCpuBackend

        return FusedCpuBackend(workload)
    if not find_spec("triton"):
        raise InputError("fused on cuda needs Triton: pip install triton")
    from rgat_bench.backends.fused_cuda.backend import FusedCudaBackend

    return FusedCudaBackend(workload)
