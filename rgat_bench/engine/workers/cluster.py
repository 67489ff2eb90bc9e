"""Runs workers as Ray actors. Ray handles placement, transport and failure detection."""

import logging
import math
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.resolve import Choices
from rgat_bench.engine.sharding import Ids, Piece, RaySharding
from rgat_bench.engine.workers.pool import RemoteWorker, WorkerPool
from rgat_bench.engine.workers.worker import Worker, max_batches
from rgat_bench.errors import InputError, RunError
from rgat_bench.host.devices import is_gpu
from rgat_bench.host.limits import usable_cores
from rgat_bench.host.versions import install_command

_PLACEMENT_SECONDS = 20
_PIECES_AHEAD = 2  # bounds the space that one reply takes in Ray's object store


def ray_pool(choices: Choices, stopwatch: Stopwatch) -> WorkerPool:
    settings = choices.given.scale
    threads = choices.given.machine.threads
    ray = _connect(settings.ray_address or "")
    on_gpus = is_gpu(choices.device)
    offered = (node["Resources"] for node in ray.nodes() if node["Alive"])
    if not (nodes := [node for node in offered if node.get("GPU" if on_gpus else "CPU")]):
        raise InputError(f"no node of the Ray cluster offers a {'GPU' if on_gpus else 'CPU'}")
    usual = sum(int(node["GPU"]) if on_gpus else 1 for node in nodes)
    count = settings.workers if isinstance(settings.workers, int) else usual
    min_cpus = min(int(node.get("CPU", 0)) for node in nodes)
    cpus = threads or max(1, min_cpus // math.ceil(count / len(nodes)))
    group = ray.util.placement_group([{"CPU": cpus, "GPU": int(on_gpus)}] * count, "SPREAD")
    if count * cpus > sum(node.get("CPU", 0) for node in nodes) or not group.wait(
        _PLACEMENT_SECONDS
    ):
        free = ray.available_resources()
        gpu = " and a GPU" if on_gpus else ""
        raise InputError(
            f"Ray cannot place {count} workers of {cpus} CPUs{gpu} each; "
            f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs are free"
        )
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    workers = []
    for number, node in sorted(ray.util.placement_group_table(group)["bundles_to_node_id"].items()):
        actor = ray.remote(Worker).options(
            num_cpus=cpus,
            num_gpus=int(on_gpus),
            max_concurrency=max_batches(cpus) + 2 * count,  # batches, and other shards' requests
            scheduling_strategy=ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
                group, number
            ),
        )
        name = f"worker {number} (node {addresses[node]}, {node[:8]})"
        workers.append(_RayWorker(actor.remote(), name, node, cpus))
    shards = [partial(_request_rows, w.actor, w.name) for w in workers if settings.shard_features]
    shardings = [RaySharding(number, shards, settings.hot_share) for number in range(len(shards))]
    pool = WorkerPool(workers, choices, stopwatch)
    pool.start(shardings)
    return pool


def _connect(address: str) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")  # Ray colours its notices even in a pipe
    embedded: dict[str, Any] = {}
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray's switch for loopback only
        # Without a token, any user of this machine could run code in the cluster.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        embedded = {"include_dashboard": False, "num_cpus": usable_cores()}
    try:
        import ray
    except ImportError:
        raise InputError(f"--ray-address needs Ray: {install_command('ray')}") from None
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **embedded)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot connect to Ray at {address}: {error}") from error
    return ray


class _RayWorker(RemoteWorker):
    def __init__(self, actor: Any, name: str, node: str, threads: int) -> None:
        self.threads = threads
        self.actor = actor
        self.name = name
        self.node = node

    def call(self, method: str, *arguments: object) -> Any:
        return _result(getattr(self.actor, method).remote(*arguments))

    def kill(self) -> None:
        import ray

        with suppress(ray.exceptions.RayError):
            ray.kill(self.actor)


def _request_rows(actor: Any, name: str, ids: Ids) -> Iterator[Piece]:
    pieces = actor.rows.options(_generator_backpressure_num_objects=_PIECES_AHEAD).remote(ids)
    return (_result(piece, f"its shard on {name}: ") for piece in pieces)


def _result(reference: Any, whose: str = "") -> Any:
    import ray

    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(cause := error.cause, InputError | RunError):
            raise cause from None
        raise RunError(f"{whose}{type(cause).__name__}: {cause}") from error
    except ray.exceptions.RayError as error:
        raise RunError(f"{whose}{str(error).strip().splitlines()[-1]}") from error
