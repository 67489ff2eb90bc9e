"""Declares what `fused` can do on each device, and makes that device's backend."""

from importlib.util import find_spec

import torch

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.backends.capabilities import Capabilities, Request
from rgat_bench.backends.fused.cpu.engines import cpu_formats
from rgat_bench.devices import CPU, GPU, is_gpu, usable_cores
from rgat_bench.errors import InputError
from rgat_bench.graph.formats import FEATURE_FORMATS, FLOAT_FORMATS
from rgat_bench.models.folded import can_fold


def _check_cpu(request: Request) -> None:
    if request.threads > (cores := usable_cores()):
        raise InputError(f"--threads {request.threads} is more than the {cores} cores available")


def _check_gpu(request: Request) -> None:
    if not find_spec("triton"):
        raise InputError("fused on cuda needs Triton: pip install triton")
    if torch.cuda.get_device_capability() < (8, 0):
        raise InputError("fused needs an Ampere or later GPU; --backend pyg runs on any")


ON_CPU = Capabilities(
    devices=[CPU],
    dtypes=cpu_formats(),
    feature_dtypes=cpu_formats(),
    check=_check_cpu,
    shards_features=True,
)
ON_GPU = Capabilities(
    devices=[GPU],
    dtypes=FLOAT_FORMATS,
    feature_dtypes=FEATURE_FORMATS,
    runs_network=can_fold,
    check=_check_gpu,
)


def create(workload: Workload) -> Backend:
    """Imports only one device's kernels, since the GPU's need Triton."""
    if is_gpu(workload.device):
        from rgat_bench.backends.fused.cuda.backend import FusedCudaBackend

        return FusedCudaBackend(workload)
    from rgat_bench.backends.fused.cpu.backend import FusedCpuBackend

    return FusedCpuBackend(workload)


create.capabilities = ON_CPU, ON_GPU  # type: ignore[attr-defined]
