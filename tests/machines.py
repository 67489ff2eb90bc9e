"""Writes folders that stand for the /proc and /sys of machines that we do not have."""

import os
from itertools import count
from pathlib import Path

from rgat_bench.host.limits import ROOT_VARIABLE
from rgat_bench.host.machine import Machine

GIB = 1 << 30


def stand_in(monkeypatch, nodes, threads=1, gpus=(), cores_per_cache=None, shm="", **files):
    """Each node is (socket, cores, GiB), and each GPU a node. Second threads are numbered last."""
    root, numbers = Path("machine").resolve(), count()
    total = sum(cores for _, cores, _ in nodes)
    written = {}
    for node, (socket, cores, gigabytes) in enumerate(nodes):
        own = [range(next(numbers), threads * total, total) for _ in range(cores)]
        folder = f"sys/devices/system/node/node{node}"
        written[f"{folder}/cpulist"] = ",".join(f"{t[0]}-{t[-1]}" for t in zip(*own, strict=True))
        written[f"{folder}/meminfo"] = f"Node {node} MemTotal:       {gigabytes << 20} kB"
        for place, siblings in enumerate(own):
            sharing = f"{node},{place // (cores_per_cache or cores)}"
            caches = [
                (1, "Data", "48K", siblings[0]),
                (1, "Instruction", "64K", siblings[0]),
                (3, "Unified", "32768K", sharing),
            ]
            for cpu in siblings:
                folder = f"sys/devices/system/cpu/cpu{cpu}"
                written[f"{folder}/topology/physical_package_id"] = socket
                written[f"{folder}/topology/thread_siblings_list"] = ",".join(map(str, siblings))
            for index, cache in enumerate(caches):
                names = "level", "type", "size", "shared_cpu_list"
                folder = f"sys/devices/system/cpu/cpu{siblings[0]}/cache/index{index}"
                written |= {f"{folder}/{n}": value for n, value in zip(names, cache, strict=True)}
    cpus = files.get("cpus", f"0-{threads * total - 1}")
    mems = files.get("mems", f"0-{len(nodes) - 1}")
    written |= {
        "proc/self/status": f"Cpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{mems}",
        "proc/self/mounts": f"tmpfs /dev/shm tmpfs rw,nosuid{shm} 0 0",
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/cpu.max": files.get("cpu_max", "max 100000"),
        "sys/fs/cgroup/memory.max": files.get("memory_max", "max"),
        "sys/fs/cgroup/memory.current": 0,
        "sys/fs/cgroup/memory.stat": "inactive_file 0",
        "sys/kernel/mm/transparent_hugepage/enabled": files.get("huge", "always [madvise] never"),
        "bin/nvidia-smi": "#!/bin/sh",
    }
    for number, node in enumerate(gpus):
        written[f"sys/bus/pci/devices/0000:{number}b:00.0/numa_node"] = node
        line = f"{number}, GPU-{number}f3a, 00000000:{number}B:00.0, 143771, NVIDIA H200"
        written["bin/nvidia-smi"] += f"\necho '{line}'"
    for name, content in written.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    (root / "bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(root / "bin"), prepend=os.pathsep)
    monkeypatch.setenv(ROOT_VARIABLE, str(root))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Machine.read()


XEON = {"nodes": [(s, cores, 384) for s in (0, 1) for cores in (43, 43, 42)], "threads": 2}
EPYC = {"nodes": [(0, 96, 768), (1, 96, 768)], "threads": 2, "cores_per_cache": 8}
GRAVITON = {"nodes": [(0, 96, 768)]}
EIGHT_GPUS = {"nodes": [(0, 56, 1024), (1, 56, 1024)], "threads": 2, "gpus": 4 * [0] + 4 * [1]}
WITH_CXL = {"nodes": [(0, 32, 512), (1, 32, 512), (0, 0, 2048)]}
CONTAINER = XEON | {
    "cpus": "43-58,299-314",
    "mems": "1",
    "memory_max": 64 * GIB,
    "shm": ",size=65536k",
}
TWO_NODES_OF_ONE_CORE = {"nodes": [(0, 1, 8), (1, 1, 8)]}
"""Has only CPUs that any machine has, so a real run can be pinned to them."""
