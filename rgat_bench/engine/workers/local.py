"""Runs workers on this machine, each pinned to its own cores and, on cuda, its own GPU."""

import math
import os
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import LifoQueue
from tempfile import gettempdir, mkdtemp
from typing import Any

import numpy as np
import torch

from rgat_bench.backends.peers import Member
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.resolve import Choices
from rgat_bench.engine.sharding import PeerSharding
from rgat_bench.engine.workers.pool import RemoteWorker, WorkerPool
from rgat_bench.engine.workers.worker import MAX_BATCHES, Worker
from rgat_bench.errors import InputError
from rgat_bench.host.devices import environment_for_gpu, is_gpu
from rgat_bench.host.isolation import Isolated
from rgat_bench.host.machine import allowed_cpus, usable_cores

_CPUS = Path("/sys/devices/system/cpu")


def local_pool(choices: Choices, stopwatch: Stopwatch) -> WorkerPool:
    count = choices.given.scale.workers or 1
    threads = choices.given.machine.threads
    groups = core_groups(allowed_cpus(), count)
    if threads and threads > len(groups[-1]):
        raise InputError(f"--threads is for each worker, and each has {len(groups[-1])} cores")
    on_gpus = is_gpu(choices.device)
    scale = choices.given.scale
    gpus = min(count, torch.cuda.device_count()) if on_gpus else count
    if count > gpus and not scale.shard_features:  # shards may share a card, to try them out
        raise InputError(f"--workers {count} needs as many GPUs, and there are {gpus}")
    workers = [
        _LocalWorker(number, cores, environment_for_gpu(number % gpus) if on_gpus else {})
        for number, cores in enumerate(groups)
    ]
    shardings = []
    if scale.shard_features:
        shared = count, Path(mkdtemp(), "meeting"), scale.hot_share, math.ceil(count / gpus)
        shardings = [PeerSharding(Member(number, *shared)) for number in range(count)]
    quota = math.ceil(usable_cores() / count)
    thread_counts = [threads or min(len(cores), quota) for cores in groups]
    return WorkerPool(workers, choices, thread_counts, stopwatch, shardings, gpus)


def core_groups(cpus: list[int], count: int, root: Path = _CPUS) -> list[list[int]]:
    """Splits the CPUs equally, keeping a NUMA node's cores and a core's threads together."""
    if count > len(cpus):
        raise InputError(f"--workers {count} is more than the {len(cpus)} cores available")

    def place(cpu: int) -> tuple[list[int], list[int]]:
        folder = root / f"cpu{cpu}"
        nodes = [int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")]
        files = [*folder.glob("topology/physical_package_id"), *folder.glob("topology/core_id")]
        return nodes, [int(file.read_text()) for file in files]

    return [group.tolist() for group in np.array_split(sorted(cpus, key=place), count)]


class _LocalWorker(RemoteWorker):
    def __init__(self, number: int, cores: list[int], environment: dict[str, str]) -> None:
        pipes = [Pipe() for _ in range(MAX_BATCHES)]
        inherited = [theirs.fileno() for _, theirs in pipes]
        self._process = Isolated(Path(gettempdir()), inherited, environment)
        if hasattr(os, "sched_setaffinity"):  # macOS cannot pin a process
            os.sched_setaffinity(self._process.pid, cores)  # before torch and Numba count them
        self._end = ThreadPoolExecutor(1).submit(
            self._process.call, f"{__name__}:_serve", inherited
        )
        self._connections: LifoQueue[Connection] = LifoQueue()
        for ours, theirs in pipes:
            theirs.close()
            self._connections.put(ours)
        self.name = f"worker {number} (process {self._process.pid})"

    def call(self, method: str, *arguments: object) -> Any:
        connection = self._connections.get()
        try:
            connection.send((method, arguments))
            return connection.recv()
        except (EOFError, ConnectionError):
            return self._end.result()  # raises the cause
        finally:
            self._connections.put(connection)

    def kill(self) -> None:
        self._process.kill()


def _serve(descriptors: list[int]) -> None:
    """Serves calls to one `Worker` on every connection, until one of them raises."""
    worker = Worker()

    def answer(connection: Connection) -> None:
        while True:
            method, arguments = connection.recv()
            connection.send(getattr(worker, method)(*arguments))

    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    threads = ThreadPoolExecutor(len(descriptors))
    servers = [threads.submit(answer, Connection(descriptor)) for descriptor in descriptors]
    wait(servers, return_when=FIRST_COMPLETED).done.pop().result()
