"""Checks what a run asks of a GPU, and says which of it has not yet run on one."""

from importlib.util import find_spec

from rgat_bench.backends.capabilities import Request
from rgat_bench.backends.fused.backend import gpu_fanout_obstacle
from rgat_bench.devices import is_gpu
from rgat_bench.errors import InputError
from rgat_bench.graph.formats import FLOAT_FORMATS
from rgat_bench.models.base import Model
from rgat_bench.models.folded import can_fold
from rgat_bench.progress import log
from rgat_bench.runtime.settings import RunSettings


def has_tried_layers(model: Model) -> bool:
    """Only layers of R-GAT's form have run in `fused` on a GPU."""
    return model.has_network and can_fold(model.frozen_network())


def check_gpu_sampler(device: str, model: Model, fanouts: tuple[int, ...]) -> None:
    if not is_gpu(device):
        raise InputError("--sampler gpu needs --device cuda")
    if not find_spec("triton"):
        raise InputError("--sampler gpu needs Triton: pip install triton")
    if model.weighs_by_degree():
        raise InputError("--sampler gpu cannot serve a model that weighs by degree, as GCN does")
    if obstacle := gpu_fanout_obstacle(fanouts):
        raise InputError(f"{obstacle}; leave out --sampler gpu")


def warn_of_untried(settings: RunSettings, backend: str, request: Request, model: Model) -> None:
    is_fused = backend == "fused"
    paths = {
        f"products in {request.dtype}": is_fused and request.dtype not in FLOAT_FORMATS,
        "this model's layers in fused": is_fused and not has_tried_layers(model),
        "autotuning": is_fused and request.options.get("autotune"),
        "sharded features": settings.scale.shard_features,
        "the GPU's sampler for pyg": settings.backend.sampler == "gpu",
    }
    if is_gpu(request.device) and (used := [path for path, is_used in paths.items() if is_used]):
        log.warning(
            "This run uses code that has been tested only without a GPU: %s. Check its answers "
            "with `verify` and the same options.",
            ", ".join(used),
        )
