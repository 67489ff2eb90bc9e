"""The default backend: R-GAT with its products reordered, in our own kernels."""

from importlib.util import find_spec

import torch

from rgat_bench.backends.base import Backend, Choices, Workload
from rgat_bench.errors import InputError


def check(choices: Choices) -> None:
    choices.require("fused", device=["cpu", "cuda"])
    if choices.device == "cuda":
        check_cuda(choices)
    else:
        from rgat_bench.backends.fused.cpu.backend import check_cpu

        check_cpu(choices)


def check_cuda(choices: Choices) -> None:
    choices.require("fused", dtype=["fp32", "fp16", "bf16"])
    if not find_spec("triton"):
        raise InputError("fused on cuda needs Triton: pip install triton")
    if choices.device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        raise InputError("fused needs an Ampere or later GPU; --backend pyg runs on any")


def create(workload: Workload) -> Backend:
    check(workload)
    if workload.device == "cpu":
        from rgat_bench.backends.fused.cpu.backend import FusedCpuBackend

        return FusedCpuBackend(workload)
    from rgat_bench.backends.fused.cuda.backend import FusedCudaBackend

    return FusedCudaBackend(workload)
