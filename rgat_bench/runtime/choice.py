"""Chooses a run's backend and device, and refuses what they cannot do."""

import logging
from contextlib import suppress
from typing import NamedTuple

from rgat_bench.backends.capabilities import Request
from rgat_bench.backends.declarations import Declaration
from rgat_bench.backends.registry import (
    BUILT_IN,
    DEFAULT_BACKENDS,
    REFERENCE_BACKEND,
    SAMPLER_BACKENDS,
)
from rgat_bench.backends.settings import BackendSettings
from rgat_bench.devices import GPU, choose_device, is_gpu, kind_of
from rgat_bench.errors import InputError
from rgat_bench.machine import usable_cores
from rgat_bench.models.base import example_model
from rgat_bench.models.registry import MODELS, find_model
from rgat_bench.parcels import Parcel
from rgat_bench.progress import log
from rgat_bench.runtime.gpu_choice import check_gpu_sampler, has_tried_layers, warn_of_untried
from rgat_bench.runtime.inputs import Inputs
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.sharding.backend import require_shardable
from rgat_bench.settings import DEFAULT_BATCH_SIZE, flag


class Choice(NamedTuple):
    backend_name: str | Parcel
    device: str
    """The device as the user would name it, including any GPU number."""
    request: Request


def choose_backend(settings: RunSettings, own: Inputs | None = None) -> Choice:
    """Chooses and checks the backend. On Ray, the workers check for its framework and device.

    `own` holds a user's module, whose layers are known only once it has met the graph's types.
    """
    model = own.model if own else example_model(find_model(settings.model.model_name))
    name, is_local = _named_backend(settings), not settings.scale.ray_address
    backend = Declaration.of(name) if name and is_local else _if_loadable(name)
    device = settings.machine.device
    if is_local or not device:
        takes_gpus = not (backend and backend.devices) or GPU in backend.devices
        device = choose_device(
            device or (None if takes_gpus or not backend else backend.devices[0])
        )

    def refusal(backend: Declaration) -> str | None:
        if not (supported := backend.on(kind := kind_of(device))):
            return None
        if own and (obstacle := supported.module_obstacle(model, own.fanouts)):
            return f"{backend.name} on {kind} cannot run the model: {obstacle}"
        if model.has_network and not supported.runs_network(model.frozen_network()):
            title = "the model" if own else MODELS[settings.model.model_name].title
            return f"{backend.name} on {kind} cannot run {title}"
        return None

    if not name:
        name, fallback = DEFAULT_BACKENDS
        cause = refusal(Declaration.of(name))
        if not cause and is_gpu(device) and not has_tried_layers(model):
            cause = (
                "fused has not yet run such layers on a GPU, so it takes them only if it is named"
            )
        if cause:
            log.log(
                logging.WARNING if own else logging.DEBUG, "%s. It runs on %s.", cause, fallback
            )
            name = fallback
        backend = Declaration.of(name)
    if model.whole_graph_reason:
        log.info("The model runs on the whole graph, because %s.", model.whole_graph_reason)
    request = request_for(settings, device, backend)
    if backend:
        backend.check(request, on_this_machine=is_local)
        if cause := refusal(backend):
            raise InputError(f"{cause}; give --backend pyg")
        if settings.scale.shard_features:
            require_shardable(backend, request.device, model, is_local)
    if settings.backend.sampler == "gpu":
        check_gpu_sampler(device, model, own.fanouts if own else settings.sampling.fanouts or (1,))
    warn_of_untried(settings, str(name), request, model)
    return Choice(name, device, request)


def request_for(settings: RunSettings, device: str, backend: Declaration | None) -> Request:
    machine, options = settings.machine, settings.backend.backend_options()
    if machine.gpu_memory and not is_gpu(device):
        raise InputError("--gpu-memory needs --device cuda")
    if backend:
        _check_option_names(backend, set(options))
    return Request(
        device=kind_of(device),  # the run's process sees only the GPU that was named
        dtype=settings.backend.dtype,
        feature_dtype=settings.data.feature_dtype,
        max_batchsize=settings.load.max_batchsize or DEFAULT_BATCH_SIZE,
        threads=machine.threads or usable_cores(),
        gpu_memory=round(1e9 * machine.gpu_memory) if machine.gpu_memory else None,
        options=backend.option_values(options) if backend else options,
    )


def _named_backend(settings: RunSettings) -> str | Parcel | None:
    given, sampler = settings.backend.backend, settings.backend.sampler
    framework = SAMPLER_BACKENDS.get(sampler)
    if framework and given not in (None, framework):
        raise InputError(f"--sampler {sampler} needs --backend {framework}")
    return given or framework or (REFERENCE_BACKEND if settings.presets.profile else None)


def _if_loadable(name: str | Parcel | None) -> Declaration | None:
    with suppress(InputError):
        return Declaration.of(name) if name else None
    return None


def _check_option_names(backend: Declaration, given: set[str]) -> None:
    """Names the built-in backends that would take a stray option, and refuses a name clash."""
    declared = set(backend.options.model_fields) if backend.options else set()
    listed = BackendSettings.options().keys() - BackendSettings.own_options().keys()
    is_listed = backend.options in BackendSettings.groups().values()
    if not is_listed and (clash := declared & RunSettings.options().keys()):
        raise InputError(f"{backend.name} declares {flag(min(clash))}, which every run already has")
    if stray := min((given - declared) & listed, default=None):
        others = filter(None, map(_if_loadable, BUILT_IN))
        owners = [
            each.name for each in others if each.options and stray in each.options.model_fields
        ]
        raise InputError(f"{flag(stray)} needs --backend {' or '.join(owners)}")
