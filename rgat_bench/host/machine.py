"""Knows the layout of this machine, as far as a container lets this process use it."""

import os
import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rgat_bench.host.devices import VISIBLE_GPUS
from rgat_bench.host.limits import (
    allowed_cpus,
    cpu_quotas,
    memory_limits,
    system_path,
    total_memory,
)

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


class Core(NamedTuple):
    socket: int
    cpus: tuple[int, ...]
    """Has one CPU for each of the core's threads."""


class NumaNode(NamedTuple):
    number: int
    cores: tuple[Core, ...]
    memory_bytes: int
    """Is 0 if the node has no memory, or none that this process may use."""

    @property
    def cpus(self) -> list[int]:
        return [cpu for core in self.cores for cpu in core.cpus]


class Gpu(NamedTuple):
    name: str
    memory_bytes: int
    node: int | None


class Cache(NamedTuple):
    level: int
    size_bytes: int
    copies: int


class SharedMemory(NamedTuple):
    """Describes /dev/shm."""

    size_bytes: int
    huge_pages: str
    """Is the mount's own setting: never, advise, within_size or always."""


@dataclass(frozen=True)
class Machine:
    """Without Linux's files, as on macOS, it is one node whose cores have a thread each."""

    nodes: tuple[NumaNode, ...]
    """Also has the nodes whose cores are missing or out of reach."""

    @classmethod
    def read(cls) -> "Machine":
        status = text_of(system_path("proc/self/status"))
        cpus = set(_listed(_field(status, "Cpus_allowed_list")) or allowed_cpus())
        with_memory = _listed(_field(status, "Mems_allowed_list"))
        nodes = []
        for folder in system_path("sys/devices/system/node").glob("node[0-9]*"):
            number = int(folder.name.removeprefix("node"))
            cores = _cores_among(cpus.intersection(_listed(text_of(folder / "cpulist"))))
            size = _bytes(_field(text_of(folder / "meminfo"), r"Node \d+ MemTotal"))
            is_allowed = number in with_memory or not with_memory
            nodes.append(NumaNode(number, cores, size if is_allowed else 0))
        if not any(node.cores for node in nodes):
            nodes = [NumaNode(0, _cores_among(cpus), total_memory())]
        return cls(tuple(sorted(nodes)))

    @property
    def computing_nodes(self) -> list[NumaNode]:
        return [node for node in self.nodes if node.cores]

    @property
    def interleaved_nodes(self) -> list[int]:
        """Leaves out memory that has no cores, such as CXL's or a GPU's, since it is slower."""
        return [node.number for node in self.computing_nodes if node.memory_bytes]

    @property
    def cores(self) -> list[Core]:
        return [core for node in self.nodes for core in node.cores]

    @property
    def cpus(self) -> list[int]:
        """Lists a node's CPUs together, and a core's."""
        return [cpu for core in self.cores for cpu in core.cpus]

    @property
    def sockets(self) -> int:
        return len({core.socket for core in self.cores})

    @cached_property
    def threads(self) -> int:
        """This many can compute at once, within any quota of CPU time."""
        return min([len(self.cpus), *cpu_quotas()])

    @cached_property
    def memory_bytes(self) -> int:
        installed = sum(node.memory_bytes for node in self.nodes) or total_memory()
        return min([installed, *(limit for limit, _ in memory_limits())])

    @cached_property
    def caches(self) -> list[Cache]:
        """Lists the caches of data. A chip that mixes its cores has several sizes of a level."""
        found = set()
        for core in self.cores:
            for folder in _cpu_folder(core.cpus[0]).glob("cache/index[0-9]*"):
                level, kind, size, sharers = (
                    text_of(folder / name).strip()
                    for name in ("level", "type", "size", "shared_cpu_list")
                )
                if level and size and kind != "Instruction":
                    found.add((int(level), _bytes(size), sharers))
        counts = Counter((level, size) for level, size, _ in found)
        return sorted(Cache(*kind, copies) for kind, copies in counts.items())

    @property
    def huge_pages(self) -> str | None:
        """Says when private memory gets transparent huge pages: always, madvise or never."""
        setting = text_of(system_path("sys/kernel/mm/transparent_hugepage/enabled"))
        return found[1] if (found := re.search(r"\[(\w+)\]", setting)) else None

    @property
    def shared_memory(self) -> SharedMemory | None:
        mounts = text_of(system_path("proc/self/mounts"))
        if not (found := re.findall(r"(?m)^\S+ /dev/shm tmpfs (\S+)", mounts)):
            return None
        options = dict(re.findall(r"(\w+)=(\w+)", found[-1]))
        usual = sum(node.memory_bytes for node in self.nodes) // 2
        size = _bytes(options["size"]) if "size" in options else usual
        return SharedMemory(size or self.memory_bytes, options.get("huge", "never"))

    @cached_property
    def gpus(self) -> list[Gpu]:
        """Lists the visible GPUs in CUDA's order, without initialising CUDA."""
        query = "--query-gpu=index,uuid,pci.bus_id,memory.total,name"
        lines = output_of("nvidia-smi", query, "--format=csv,noheader,nounits").splitlines()
        rows = [row for line in lines if len(row := line.split(", ", 4)) == 5]
        if (visible := os.environ.get(VISIBLE_GPUS)) is not None:
            names = filter(None, map(str.strip, visible.split(",")))
            rows = [
                row
                for name in names
                for row in rows
                if name == row[0] or name in row[1][: len(name)]
            ]
        return [
            Gpu(name, _bytes(f"{size}m"), _node_of_device(address))
            for _, _, address, size, name in rows
        ]


def text_of(file: Path) -> str:
    """Is empty where the system has no such file."""
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""


def output_of(*command: str) -> str:
    """Is empty where the program is missing."""
    english = os.environ | {"LC_ALL": "C"}
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=20, env=english
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _cores_among(cpus: set[int]) -> tuple[Core, ...]:
    cores = set()
    for cpu in cpus:
        topology = _cpu_folder(cpu) / "topology"
        siblings = cpus.intersection(_listed(text_of(topology / "thread_siblings_list")))
        socket = int(text_of(topology / "physical_package_id") or 0)
        cores.add(Core(socket, tuple(sorted(siblings | {cpu}))))
    return tuple(sorted(cores))


def _cpu_folder(cpu: int) -> Path:
    return system_path(f"sys/devices/system/cpu/cpu{cpu}")


def _node_of_device(address: str) -> int | None:
    """nvidia-smi gives eight digits of the PCI domain, and Linux at least four."""
    domain, _, rest = address.lower().partition(":")
    folder = system_path(f"sys/bus/pci/devices/{domain.lstrip('0'):0>4}:{rest}")
    node = int(text_of(folder / "numa_node") or -1)
    return node if node >= 0 else None


def _field(text: str, name: str) -> str:
    return found[1] if (found := re.search(rf"(?m)^{name}:[ \t]*(.*)", text)) else ""


def _listed(text: str) -> list[int]:
    """Reads a list such as 0-3,8."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [each for first, last in ranges for each in range(int(first), int(last or first) + 1)]


def _bytes(text: str) -> int:
    """Reads a size such as 48K or 1024 kB. It is 0 if there is no number."""
    found = re.match(r"(\d+) ?([kmg]?)", text.lower())
    return int(found[1]) * _UNITS[found[2]] if found else 0
