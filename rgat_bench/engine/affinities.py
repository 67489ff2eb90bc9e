"""Decides how many workers this machine gets, and which cores, memory and GPU each has."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rgat_bench.errors import InputError
from rgat_bench.host.machine import Core, Machine, NumaNode


class Affinity(NamedTuple):
    cpus: list[int]
    threads: int
    node: int | None = None
    """The worker's own memory lies on this NUMA node."""
    gpu: int | None = None


def for_each_node(machine: Machine, threads: int | None = None) -> list[Affinity]:
    """Under a quota of CPU time, it takes only as many nodes as that can keep busy."""
    nodes: list[NumaNode] = []
    for node in sorted(machine.computing_nodes, key=lambda node: -len(node.cpus)):
        if sum(len(each.cpus) for each in nodes) < machine.threads:
            nodes.append(node)
    return _on_cores(machine, [node.cores for node in sorted(nodes)], threads)


def for_each_gpu(machine: Machine, count: int, threads: int | None = None) -> list[Affinity]:
    """The GPUs of a node share its cores equally, if every GPU's node is known and has enough."""
    homes = [gpu.node for gpu in machine.gpus]
    cores = {node.number: node.cores for node in machine.nodes}
    sharers = Counter(homes)
    has_room = all(
        home is not None and len(cores.get(home, ())) >= n for home, n in sharers.items()
    )
    if len(homes) != count or not has_room:
        return in_equal_shares(machine, count, threads, gpus=count)
    shares = {home: iter(_split(cores[home or 0], count)) for home, count in sharers.items()}
    affinities = _on_cores(machine, [next(shares[home]) for home in homes], threads)
    return [each._replace(gpu=number) for number, each in enumerate(affinities)]


def in_equal_shares(
    machine: Machine, count: int, threads: int | None = None, gpus: int = 0
) -> list[Affinity]:
    """Splits the CPUs equally, keeping a NUMA node's cores and a core's threads together."""
    if count > len(machine.cpus):
        raise InputError(f"--workers {count} is more than the {len(machine.cpus)} cores available")
    shares = [share.tolist() for share in np.array_split(machine.cpus, count)]
    if threads and threads > len(shares[-1]):
        raise InputError(f"--threads is for each worker, and each has {len(shares[-1])} cores")
    quota = math.ceil(machine.threads / count)
    return [
        Affinity(
            cpus,
            threads or min(len(cpus), quota),
            _node_of(machine, cpus),
            number % gpus if gpus else None,
        )
        for number, cpus in enumerate(shares)
    ]


def _on_cores(
    machine: Machine, shares: Sequence[Sequence[Core]], threads: int | None
) -> list[Affinity]:
    """If no more threads are wanted than the largest share has cores, none shares a core."""
    per_core = 1 if threads and threads <= max(map(len, shares)) else None
    lists = [[cpu for core in cores for cpu in core.cpus[:per_core]] for cores in shares]
    if threads and threads > (most := max(map(len, lists))):
        raise InputError(f"--threads is for each worker, and the largest has {most} cores")
    allowed = machine.threads / sum(map(len, lists))
    return [
        Affinity(
            cpus, min(len(cpus), threads or math.ceil(allowed * len(cpus))), _node_of(machine, cpus)
        )
        for cpus in lists
    ]


def _split(cores: Sequence[Core], count: int) -> list[Sequence[Core]]:
    return [
        cores[len(cores) * part // count : len(cores) * (part + 1) // count]
        for part in range(count)
    ]


def _node_of(machine: Machine, cpus: Sequence[int]) -> int | None:
    homes = (node for node in machine.nodes if node.memory_bytes and set(cpus) <= set(node.cpus))
    return next((node.number for node in homes), None)
