"""Declares what `fused` can do on each device, and makes that device's backend."""

from importlib.util import find_spec

import torch

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.backends.capabilities import Capabilities, Request
from rgat_bench.backends.fused.cpu.engines import cpu_formats
from rgat_bench.devices import CPU, GPU, is_gpu, usable_cores
from rgat_bench.errors import InputError
from rgat_bench.graph.formats import FEATURE_FORMATS, FLOAT_FORMATS
from rgat_bench.models.base import Model
from rgat_bench.models.folded import can_fold
from rgat_bench.settings import EVERY_EDGE

_MAX_GPU_FANOUT = 256  # the time of its draws grows with the square of the fan-out


def _check_cpu(request: Request) -> None:
    if request.threads > (cores := usable_cores()):
        raise InputError(f"--threads {request.threads} is more than the {cores} cores available")


def _check_gpu(request: Request) -> None:
    if not find_spec("triton"):
        raise InputError("fused on cuda needs Triton: pip install triton")
    if torch.cuda.get_device_capability() < (8, 0):
        raise InputError("fused needs an Ampere or later GPU; --backend pyg runs on any")


def _obstacle_on_gpu(model: Model, fanouts: tuple[int, ...]) -> str | None:
    if model.obstacle:
        return model.obstacle
    if not (model.has_network and can_fold(model.frozen_network())):
        layers = " and ".join(model.convolution_names) or "linear"
        return (
            f"its {layers} layers do not have the form that the GPU's kernels take: GATConv of one "
            "size without self-loops, with at most a ReLU after each, and then one linear layer"
        )
    if EVERY_EDGE in fanouts or max(fanouts) > _MAX_GPU_FANOUT:
        return f"the GPU's sampler is made for fan-outs of 1 to {_MAX_GPU_FANOUT}"
    return None


ON_CPU = Capabilities(
    devices=[CPU],
    dtypes=cpu_formats(),
    feature_dtypes=cpu_formats(),
    module_obstacle=lambda model, fanouts: model.obstacle,
    check=_check_cpu,
    shards_features=True,
)
ON_GPU = Capabilities(
    devices=[GPU],
    dtypes=FLOAT_FORMATS,
    feature_dtypes=FEATURE_FORMATS,
    runs_network=can_fold,
    module_obstacle=_obstacle_on_gpu,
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
