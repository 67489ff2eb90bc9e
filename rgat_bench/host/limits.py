"""Finds the cores and the memory that this process may use, within a container's limits."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rgat_bench.errors import InputError

ROOT_VARIABLE = "RGAT_BENCH_TEST_ROOT"
"""Names a folder that stands for /proc and /sys of another machine."""
# The limit, the usage and the prefix of the statistics, in version 2 of cgroups and in version 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_PRIVATE_LIMITS: list[int] = []
_BYTES_PER_CHECKED_VALUE = 64
_RUSAGE_VERSION, _RUSAGE_WORDS, _FOOTPRINT_WORD = 0, 12, 9  # of macOS's `rusage_info_v0`
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def require_supported_system() -> None:
    if sys.platform == "win32":
        raise InputError("rgat-bench needs Linux or macOS; on Windows, run it under WSL 2")


def system_path(name: str) -> Path:
    return Path(os.environ.get(ROOT_VARIABLE, "/"), name)


def allowed_cpus() -> list[int]:
    """Lists the CPUs that this process may run on, whatever its quota of their time."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return min([len(allowed_cpus()), *cpu_quotas()])


def total_memory() -> int:
    import psutil  # --help does not need it

    return min([psutil.virtual_memory().total, *(limit for limit, _ in memory_limits())])


def limit_private_memory(size: int) -> None:
    """Makes `free_memory` count at most this much for the process, beside mapped files."""
    _PRIVATE_LIMITS.append(size)


def private_memory() -> int:
    if sys.platform == "darwin":
        return _physical_footprint()
    import psutil

    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _physical_footprint() -> int:
    """Reads macOS's own count, which leaves out mapped files. psutil does not give it."""
    usage = (ctypes.c_uint64 * _RUSAGE_WORDS)()
    ctypes.CDLL(None).proc_pid_rusage(os.getpid(), _RUSAGE_VERSION, usage)
    return usage[_FOOTPRINT_WORD]


def has_private_limit() -> bool:
    return bool(_PRIVATE_LIMITS)


def free_memory() -> int:
    """Returns what this process may still allocate."""
    own = (max(0, limit - private_memory()) for limit in _PRIVATE_LIMITS)
    return min([room_for_files(), *own])


def affordable_values(wanted: int) -> int:
    """Bounds the values in one tensor of a check, which holds several such tensors in float64."""
    return max(1, min(wanted, free_memory() // _BYTES_PER_CHECKED_VALUE))


def room_for_files() -> int:
    """Counts cached files as free, since the system gives their pages up on demand."""
    import psutil

    left = (max(0, limit - used) for limit, used in memory_limits())
    return min([psutil.virtual_memory().available, *left])


def require_memory(needed: int, what: str, remedy: str = "") -> None:
    if needed > (free := free_memory()):
        from rich.filesize import decimal

        sizes = f"{decimal(needed)} of memory and {decimal(free)} is free"
        raise InputError(f"{what} needs {sizes}{remedy}")


def cpu_quotas() -> Iterator[int]:
    for folder in _groups("cpu"):
        for names in _CPU_FILES:
            with suppress(OSError, ValueError):  # no quota is "max" or -1
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield math.ceil(quota / period)


def memory_limits() -> Iterator[tuple[int, int]]:
    """Yields each limit on this process's memory, and the bytes that count towards it."""
    for folder in _groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit, used = (int((folder / f).read_text()) for f in (limit_file, usage_file))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = (
                    counts.get(f"{prefix}{list_}_file", 0) for list_ in ("active", "inactive")
                )
                yield limit, used - sum(map(int, cached))


def _groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's control group and of those above it."""
    if not (membership := system_path("proc/self/cgroup")).exists():
        return
    root = system_path("sys/fs/cgroup")
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # A container may see its own group at the root, under the name that the host gave it.
            own = Path(group.lstrip("/"))
            yield from (root / controllers / each for each in (own, *own.parents))
