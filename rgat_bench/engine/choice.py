"""Chooses an engine's backend and device, and refuses what they cannot do."""

import logging
from contextlib import suppress
from typing import Any, NamedTuple

from rgat_bench.backends.capabilities import BackendConfig
from rgat_bench.backends.declarations import Declaration, built_in_options
from rgat_bench.backends.fused.backend import gpu_fanout_obstacle, triton_obstacle
from rgat_bench.backends.registry import DEFAULT_BACKENDS, SAMPLER_BACKENDS
from rgat_bench.engine.inputs import Inputs
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.errors import InputError, KernelError
from rgat_bench.host.devices import GPU, choose_device, is_gpu, kind_of
from rgat_bench.host.isolation import restart_cause
from rgat_bench.host.limits import usable_cores
from rgat_bench.models.base import Model, example_model
from rgat_bench.models.registry import MODELS, find_model
from rgat_bench.options.pickling import PickledOption
from rgat_bench.options.settings import DEFAULT_BATCH_SIZE, flag
from rgat_bench.records.progress import log

REMEDY = "; --backend pyg with its usual sampler runs without these kernels"


class BackendChoice(NamedTuple):
    backend_name: str | PickledOption
    device: str
    """The device as the user would name it, including any GPU number."""
    config: BackendConfig
    fallback_reason: str | None = None


def choose_backend(settings: EngineSettings, own: Inputs | None = None) -> BackendChoice:
    """Chooses and checks the backend. On Ray, the workers check for its framework and device.

    `own` holds a user's module, whose layers are known only once it has met the graph's types.
    """
    if (cause := restart_cause()) and may_fall_back(settings):
        return fall_back(settings, own, cause)
    try:
        return _choose(settings, own, _named_backend(settings))
    except KernelError as error:
        return fall_back(settings, own, str(error))


def may_fall_back(settings: EngineSettings) -> bool:
    return settings.may_fall_back and not _named_backend(settings)


def fall_back(settings: EngineSettings, own: Inputs | None, cause: str) -> BackendChoice:
    """Chooses `pyg` because the GPU's kernels cannot be used, or else refuses with that cause."""
    cause = cause.removesuffix(REMEDY)  # a worker has refused already
    name = DEFAULT_BACKENDS[-1]
    if not may_fall_back(settings):
        raise KernelError(cause + REMEDY) from None
    try:
        choice = _choose(settings, own, name)
    except InputError as error:
        raise InputError(f"{cause}, and {name} cannot take over: {error}") from None
    log.warning("%s. The model runs on %s instead.", cause, name)
    return choice._replace(fallback_reason=cause)


def _choose(
    settings: EngineSettings, own: Inputs | None, name: str | PickledOption | None
) -> BackendChoice:
    model = own.model if own else example_model(find_model(settings.model.model_name))
    is_local = not settings.scale.ray_address
    backend = Declaration.of(name) if name and is_local else _if_loadable(name)
    device = settings.machine.device
    if is_local or not device:
        takes_gpus = not (backend and backend.devices) or GPU in backend.devices
        device = choose_device(
            device or (None if takes_gpus or not backend else backend.devices[0])
        )
    title = "the model" if own else MODELS[settings.model.model_name].title

    def refusal(backend: Declaration, is_named: bool) -> str | None:
        supported = backend.on(kind := kind_of(device))
        if settings.times.attribute and not (supported and supported.takes_times):
            return f"{backend.name} on {kind} cannot honour --time-attribute"
        if not supported:
            return None
        if obstacle := supported.obstacle(model, own.fanouts if own else None):
            return f"{backend.name} on {kind} cannot run {title}: {obstacle}"
        network = model.for_backend(supported.operations).frozen_network
        if not (is_named or supported.is_default_for(network())):
            return f"{backend.name} on {kind} takes such layers only if it is named"
        return None

    if not name:
        name, fallback = DEFAULT_BACKENDS
        if cause := refusal(Declaration.of(name), is_named=False):
            log.log(logging.WARNING if own else logging.INFO, "%s. It runs on %s.", cause, fallback)
            name = fallback
        backend = Declaration.of(name)
    if model.plan_reason:
        log.info("The model runs on the whole graph, because %s.", model.plan_reason)
    config = config_for(settings, device, backend)
    if backend:
        backend.check(config, on_this_machine=is_local)
        if cause := refusal(backend, is_named=True):
            raise InputError(f"{cause}; give --backend pyg")
        if settings.scale.shard_features:
            settings.times.refuse(
                ["time_attribute"] if settings.times.attribute else [], "--shard-features"
            )
            _require_shardable(backend, config.device, model, is_local)
    if settings.backend.sampler == "gpu":
        _check_gpu_sampler(device, model, own.fanouts if own else settings.sampling.fanouts or (1,))
    return BackendChoice(name, device, config)


def checked_config(settings: EngineSettings, name: str, device: str) -> BackendConfig:
    """Checks the settings against what one of our own backends declares."""
    backend = Declaration.of(name)
    config = config_for(settings, device, backend)
    backend.check(config)
    return config


def config_for(settings: EngineSettings, device: str, backend: Declaration | None) -> BackendConfig:
    machine = settings.machine
    if machine.gpu_memory and not is_gpu(device):
        raise InputError("--gpu-memory needs --device cuda")
    return BackendConfig(
        device=kind_of(device),  # the run's process sees only the GPU that was named
        dtype=settings.backend.dtype,
        feature_dtype=settings.data.feature_dtype,
        max_batchsize=settings.max_batchsize or DEFAULT_BATCH_SIZE,
        threads=machine.threads or usable_cores(),
        gpu_memory=round(1e9 * machine.gpu_memory) if machine.gpu_memory else None,
        options=_option_values(settings, backend)
        if backend
        else settings.backend.backend_options(),
    )


def _named_backend(settings: EngineSettings) -> str | PickledOption | None:
    given, sampler = settings.backend.backend, settings.backend.sampler
    framework = SAMPLER_BACKENDS.get(sampler)
    if framework and given not in (None, framework):
        raise InputError(f"--sampler {sampler} needs --backend {framework}")
    return given or framework


def _if_loadable(name: str | PickledOption | None) -> Declaration | None:
    with suppress(InputError):
        return Declaration.of(name) if name else None
    return None


def _option_values(settings: EngineSettings, backend: Declaration) -> dict[str, Any]:
    """Another built-in backend's option may be given unset, as stored results' `args` have them."""
    declared = set(backend.option_fields)
    if clash := declared & {*settings.options(), *settings.clients_options}:
        raise InputError(f"{backend.name} declares {flag(min(clash))}, which every run already has")
    given = dict(settings.backend.backend_options())
    for stray in sorted(given.keys() - declared):
        owners = [name for name, options in built_in_options().items() if stray in options]
        if owners and given.pop(stray):
            raise InputError(f"{flag(stray)} needs --backend {' or '.join(owners)}")
        if not (owners or settings.backend.backend):
            raise InputError(f"there is no option {flag(stray)}")
    return backend.option_values(given)


def _check_gpu_sampler(device: str, model: Model, fanouts: tuple[int, ...]) -> None:
    if not is_gpu(device):
        raise InputError("--sampler gpu needs --device cuda")
    if obstacle := triton_obstacle():
        raise InputError(f"--sampler gpu {obstacle}")
    if model.weighs_by_degree():
        raise InputError("--sampler gpu cannot serve a model that weighs by degree, as GCN does")
    if obstacle := gpu_fanout_obstacle(fanouts):
        raise InputError(f"{obstacle}; leave out --sampler gpu")


def _require_shardable(backend: Declaration, device: str, model: Model, is_local: bool) -> None:
    if is_local:
        if device not in getattr(backend.factory, "peer_devices", ()):
            raise InputError(
                "--shard-features needs --ray-address, or else --backend fused and --device cuda"
            )
        return
    devices = [
        name for each in backend.capabilities if each.shards_features for name in each.devices
    ]
    if not devices:
        raise InputError("--shard-features needs --backend fused or pyg")
    if device not in devices:
        raise InputError(f"on Ray, --shard-features needs --device {' or '.join(devices)}")
    if model.weighs_by_degree():  # a shard renumbers the nodes
        raise InputError("--shard-features cannot run a model that weighs by degree, as GCN does")
    if model.reads_whole_tables():
        raise InputError(
            "--shard-features cannot run a model that needs the whole graph, or that takes its "
            "features as integers or in float64"
        )
