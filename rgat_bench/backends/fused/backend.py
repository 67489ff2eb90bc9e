"""Declares what `fused` can do on each device, and makes that device's backend."""

import torch
from packaging.version import Version

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.backends.capabilities import BackendConfig, Capabilities
from rgat_bench.backends.fixed.inputs import can_fold
from rgat_bench.backends.fused.cpu.instruction_sets import cpu_formats
from rgat_bench.backends.fused.cpu.kernels.rowwise import ROW_KERNELS
from rgat_bench.backends.fused.cpu.tiles import AGGREGATORS
from rgat_bench.errors import InputError, KernelError
from rgat_bench.graph.formats import FEATURE_FORMATS, FLOAT_FORMATS
from rgat_bench.host.devices import CPU, FP8_CAPABILITY, GPU, is_gpu
from rgat_bench.host.limits import allowed_cpus
from rgat_bench.network.copies import COPY
from rgat_bench.network.description import DATA_OPERATIONS, NO_ACTIVATION, WIRINGS, Network, Update
from rgat_bench.options.settings import EVERY_EDGE, Settings, option

OLDEST_TRITON = "3.4"
_MAX_GPU_FANOUT = 256  # the time of its draws grows with the square of the fan-out
_CPU_OPERATIONS = {
    *(each.name.lower() for each in AGGREGATORS),
    *WIRINGS,
    *DATA_OPERATIONS,
    *ROW_KERNELS,
    COPY,
}


class FusedOptions(Settings):
    autotune: bool = option(
        False,
        "on cuda, time each kernel's tilings once, and keep the fastest",
    )


def _check_cpu(config: BackendConfig) -> None:
    if config.threads > (cores := len(allowed_cpus())):
        raise InputError(f"--threads {config.threads} is more than the {cores} cores available")
    if config.options.get("autotune"):
        raise InputError("--autotune needs --device cuda; on a CPU, `tune` finds the best settings")


def triton_obstacle() -> str | None:
    """Says what the Triton kernels need, and this machine lacks."""
    if torch.version.hip:
        return "needs an NVIDIA GPU, and this torch is for ROCm"
    try:
        import triton
    except ImportError:
        return "needs Triton, which CUDA builds of torch bring on Linux"
    if Version(triton.__version__).release < Version(OLDEST_TRITON).release:
        return f"needs Triton {OLDEST_TRITON} or later, and finds {triton.__version__}"
    return None


def _check_gpu(config: BackendConfig) -> None:
    if obstacle := triton_obstacle():
        raise KernelError(f"fused on cuda {obstacle}")
    if (capability := torch.cuda.get_device_capability()) < (8, 0):
        raise KernelError("fused on cuda needs an Ampere or later GPU")
    if config.dtype == "fp8" and capability < FP8_CAPABILITY:
        raise InputError("--dtype fp8 needs an Ada, Hopper or later GPU; int8 runs on this one")
    check_gpu_formats(config)


def check_gpu_formats(config: BackendConfig) -> None:
    """The tensor cores multiply stored 8-bit rows as they are."""
    if config.dtype not in FLOAT_FORMATS:
        config.require(f"fused in {config.dtype}", feature_dtype=[config.dtype])


def _runs_on_gpu(network: Network) -> bool:
    def has_one_slope(update: Update) -> bool:
        """The kernels take the larger of a score and its multiple."""
        slopes = {term.attention.slope for term in update.terms if term.attention}
        return len(slopes) <= 1 and all(0 < slope <= 1 for slope in slopes)

    last = network.classifier
    return all(has_one_slope(update) for layer in network.layers for update in layer.values()) and (
        last is None or (len(last.terms), last.slope) == (1, NO_ACTIVATION)
    )


def gpu_fanout_obstacle(fanouts: tuple[int, ...]) -> str | None:
    if EVERY_EDGE in fanouts or max(fanouts) > _MAX_GPU_FANOUT:
        return f"the GPU's sampler is made for fan-outs of 1 to {_MAX_GPU_FANOUT}"
    return None


ON_CPU = Capabilities(
    devices=[CPU],
    dtypes=cpu_formats(),
    feature_dtypes=cpu_formats(),
    operations=_CPU_OPERATIONS,
    needs_network=True,
    options=FusedOptions,
    check=_check_cpu,
    shards_features=True,
    takes_times=True,
)
ON_GPU = Capabilities(
    devices=[GPU],
    dtypes=FEATURE_FORMATS,
    feature_dtypes=FEATURE_FORMATS,
    options=FusedOptions,
    needs_network=True,
    runs_network=_runs_on_gpu,
    module_obstacle=lambda model, fanouts: gpu_fanout_obstacle(fanouts),
    check=_check_gpu,
    is_default_for=can_fold,
    is_checked_when_opened=True,
)


def create(workload: Workload) -> Backend:
    """Imports only one device's kernels, since the GPU's need Triton."""
    if is_gpu(workload.device):
        if obstacle := gpu_fanout_obstacle(workload.sampler.fanouts):  # a checkpoint may have them
            raise KernelError(obstacle)
        from rgat_bench.backends.fused.cuda.backend import FusedCudaBackend

        return FusedCudaBackend(workload)
    from rgat_bench.backends.fused.cpu.backend import FusedCpuBackend

    return FusedCpuBackend(workload)


create.capabilities = ON_CPU, ON_GPU  # type: ignore[attr-defined]
create.peer_devices = [GPU]  # type: ignore[attr-defined]
