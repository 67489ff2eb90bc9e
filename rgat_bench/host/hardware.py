"""Describes the hardware and software that a job runs on, as far as is visible without root."""

import platform
import re
import shutil
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from rgat_bench.host.devices import is_gpu
from rgat_bench.host.machine import Machine, output_of, text_of
from rgat_bench.records.results import Check, counted

_PACKAGES = ("mlcommons-loadgen", "numba", "numpy", "torch")
_CPU_INFO = Path("/proc/cpuinfo")
_EDAC = Path("/sys/devices/system/edac/mc")
_UDEV_DMI = Path("/run/udev/data/+dmi:id")


def describe_system(device: str | None) -> dict[str, str]:
    machine = Machine.read()
    facts = {
        "cpu": _cpu_name(),
        "cores": str(machine.threads),
        "physical_cores": str(len(machine.cores)),
        "sockets": str(machine.sockets),
        "numa_nodes": describe_nodes(machine),
        "memory": f"{machine.memory_bytes / 1e9:.0f} GB",
        "storage": f"{shutil.disk_usage('/').total / 1e9:.0f} GB",
        "network_cards": str(len(list(Path("/sys/class/net").glob("*/device")))),
        "os": _operating_system(),
        "platform": platform.platform(),
        "python": platform.python_version(),
    }
    if is_gpu(device):
        facts |= {
            "gpu": torch.cuda.get_device_name(),
            "gpu_memory": f"{torch.cuda.get_device_properties(0).total_memory / 2**30:.0f} GiB",
            "cuda": str(torch.version.cuda),
        }
    if_known = {
        "caches": describe_caches(machine),
        "huge_pages": machine.huge_pages,
        "shared_memory": (shm := machine.shared_memory) and f"{shm.size_bytes / 1e9:.0f} GB",
        "gpu_numa_nodes": describe_gpu_nodes(machine) if is_gpu(device) else None,
        "ecc": _host_ecc(),
        "gpu_ecc": _gpu_ecc() if is_gpu(device) else None,
        "network_links": _network_links(),
    }
    facts |= {name: fact for name, fact in if_known.items() if fact}
    return facts | {name: version(name) for name in _PACKAGES}


def describe_nodes(machine: Machine) -> str:
    kinds = Counter(
        f"{counted(len(node.cores), 'core')} and {node.memory_bytes / 1e9:.0f} GB"
        for node in machine.nodes
        if node.cores or node.memory_bytes
    )
    return ", ".join(f"{count} of {kind}" for kind, count in kinds.items())


def describe_caches(machine: Machine) -> str:
    return ", ".join(
        f"L{cache.level}: {cache.copies} x {cache.size_bytes >> 10:,} KiB"
        for cache in machine.caches
    )


def describe_gpu_nodes(machine: Machine) -> str:
    return ", ".join("unknown" if gpu.node is None else str(gpu.node) for gpu in machine.gpus)


def ecc_check() -> Check:
    """Reports on ECC memory. It never fails, since only a closed submission needs ECC."""
    found = {"the host": _host_ecc()}
    if torch.cuda.is_available():
        found["the GPU"] = _gpu_ecc()
    states = {"yes": "on", "no": "off", None: "not detected"}
    detail = ", ".join(f"{states[state]} in {place}" for place, state in found.items())
    if set(found.values()) == {"yes"}:
        return Check("ECC memory", True, detail)
    return Check("ECC memory", None, f"{detail}; a closed submission needs it")


def _host_ecc() -> str | None:
    """Asks the kernel's EDAC driver, and then udev's copy of the firmware's memory table."""
    modes = {text_of(file).strip() for file in _EDAC.glob("mc*/*/dimm_edac_mode")}
    if "None" in modes:
        return "no"
    if any("ECD" in mode for mode in modes):  # SECDED, S4ECD4ED and the like
        return "yes"
    table = dict(re.findall(r"^E:MEMORY_ARRAY_(\w+)=(.*)", text_of(_UDEV_DMI), re.MULTILINE))
    kind = table.get("EC_TYPE", "None" if "LOCATION" in table else "")  # udev leaves "None" out
    return "yes" if "ECC" in kind else "no" if kind in ("None", "Parity") else None


def _gpu_ecc() -> str | None:
    listed = output_of("nvidia-smi", "--query-gpu=uuid,ecc.mode.current", "--format=csv,noheader")
    if not listed:
        return None
    ours = str(getattr(torch.cuda.get_device_properties(0), "uuid", ""))  # older torch has none
    modes = {line.rpartition(",")[2].strip(" []") for line in listed.splitlines() if ours in line}
    if modes == {"Enabled"}:
        return "yes"
    return "no" if modes and modes <= {"Disabled", "N/A"} else None


def _network_links() -> str:
    speeds = Counter(
        card.speed
        for name, card in psutil.net_if_stats().items()
        if card.isup and card.speed > 0 and Path("/sys/class/net", name, "device").exists()
    )
    return ", ".join(f"{count} x {speed / 1000:g} Gb/s" for speed, count in sorted(speeds.items()))


def _cpu_name() -> str:
    """py-cpuinfo would spend a second of every run's start on this."""
    if found := re.search(r"^model name\s*: (.+)", text_of(_CPU_INFO), re.MULTILINE):
        return found[1]
    # On Arm, the kernel gives only numbers, which lscpu knows by name. A chip may mix its cores.
    names = re.findall(r"^\s*Model name:\s*(\w.*)", output_of("lscpu"), re.MULTILINE)
    named = " and ".join(names) or output_of("sysctl", "-n", "machdep.cpu.brand_string").strip()
    return named or platform.machine()


def _operating_system() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return f"{platform.system()} {platform.release()}"
