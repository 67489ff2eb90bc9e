"""Runs workers on this machine, each pinned to its own cores and, on cuda, its own GPU."""

import math
import os
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import LifoQueue
from tempfile import gettempdir, mkdtemp
from typing import IO, Any

from rgat_bench.backends.peers import Member
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.affinities import Affinity
from rgat_bench.engine.loading import feature_tables, load_store
from rgat_bench.engine.resolve import Choices
from rgat_bench.engine.sharding import PeerSharding
from rgat_bench.engine.workers.pool import RemoteWorker, WorkerPool
from rgat_bench.engine.workers.worker import Worker, max_batches
from rgat_bench.graph.shared_tables import SharedTables, nameless_memory
from rgat_bench.host import numa
from rgat_bench.host.devices import CPU, environment_for_gpu
from rgat_bench.host.isolation import Isolated


def local_pool(choices: Choices, stopwatch: Stopwatch) -> WorkerPool:
    affinities = choices.affinities
    count = len(affinities)
    gpus = len({each.gpu for each in affinities})
    scale = choices.given.scale
    shardings = []
    if scale.shard_features:
        shared = count, Path(mkdtemp(), "meeting"), scale.hot_share, math.ceil(count / gpus)
        shardings = [PeerSharding(Member(number, *shared)) for number in range(count)]
    with nameless_memory() as memory:
        workers = [_LocalWorker(number, each, memory) for number, each in enumerate(affinities)]
        pool = WorkerPool(workers, choices, stopwatch, gpus)
        pool.start(shardings, _load_for_all(choices, memory))
    return pool


def _load_for_all(choices: Choices, memory: IO[bytes]) -> SharedTables | None:
    """Places the one copy before any worker maps it, since Linux moves no shared page."""
    shared = None
    if choices.inputs.data.in_memory:
        shared = SharedTables.copy_of(feature_tables(choices), memory)
    is_read_in_place = choices.dataset.is_mapped and choices.config.device == CPU
    if is_read_in_place and len(numa.shared_nodes()) > 1:
        load_store(choices, shared=shared)
    return shared


class _LocalWorker(RemoteWorker):
    def __init__(self, number: int, affinity: Affinity, memory: IO[bytes]) -> None:
        self.threads = affinity.threads
        pipes = [Pipe() for _ in range(max_batches(affinity.threads))]
        inherited = [theirs.fileno() for _, theirs in pipes]
        environment = {} if affinity.gpu is None else environment_for_gpu(affinity.gpu)
        self._process = Isolated(Path(gettempdir()), [*inherited, memory.fileno()], environment)
        if hasattr(os, "sched_setaffinity"):  # macOS cannot pin a process
            os.sched_setaffinity(self._process.pid, affinity.cpus)  # before torch counts them
        numa_nodes = numa.shared_nodes()
        self._end = ThreadPoolExecutor(1).submit(
            self._process.call, f"{__name__}:_serve", inherited, affinity.node, numa_nodes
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


def _serve(descriptors: list[int], node: int | None, numa_nodes: list[int]) -> None:
    """Serves calls to one `Worker` on every connection, until one of them raises."""
    numa.spread_over(numa_nodes)
    if node is not None:
        numa.prefer_node(node)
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
