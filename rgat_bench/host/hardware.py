"""Describes the hardware and software that a job runs on, as far as is visible without root."""

import os
import platform
import re
import shutil
import subprocess
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from rgat_bench.host.devices import is_gpu
from rgat_bench.host.machine import total_memory, usable_cores
from rgat_bench.records.results import Check

_PACKAGES = ("mlcommons-loadgen", "numba", "numpy", "torch")
_CPU_INFO = Path("/proc/cpuinfo")
_EDAC = Path("/sys/devices/system/edac/mc")
_UDEV_DMI = Path("/run/udev/data/+dmi:id")


def describe_system(device: str | None) -> dict[str, str]:
    packages = Path("/sys/devices/system/cpu").glob("cpu*/topology/physical_package_id")
    facts = {
        "cpu": _cpu_name(),
        "cores": str(usable_cores()),
        "physical_cores": str(psutil.cpu_count(logical=False) or usable_cores()),
        "sockets": str(len({file.read_text() for file in packages}) or 1),
        "memory": f"{total_memory() / 1e9:.0f} GB",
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
        "ecc": _host_ecc(),
        "gpu_ecc": _gpu_ecc() if is_gpu(device) else None,
        "network_links": _network_links(),
    }
    facts |= {name: fact for name, fact in if_known.items() if fact}
    return facts | {name: version(name) for name in _PACKAGES}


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
    modes = {_text(file).strip() for file in _EDAC.glob("mc*/*/dimm_edac_mode")}
    if "None" in modes:
        return "no"
    if any("ECD" in mode for mode in modes):  # SECDED, S4ECD4ED and the like
        return "yes"
    table = dict(re.findall(r"^E:MEMORY_ARRAY_(\w+)=(.*)", _text(_UDEV_DMI), re.MULTILINE))
    kind = table.get("EC_TYPE", "None" if "LOCATION" in table else "")  # udev leaves "None" out
    return "yes" if "ECC" in kind else "no" if kind in ("None", "Parity") else None


def _gpu_ecc() -> str | None:
    listed = _output_of("nvidia-smi", "--query-gpu=uuid,ecc.mode.current", "--format=csv,noheader")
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


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""


def _cpu_name() -> str:
    """py-cpuinfo would spend a second of every run's start on this."""
    if found := re.search(r"^model name\s*: (.+)", _text(_CPU_INFO), re.MULTILINE):
        return found[1]
    # On Arm, the kernel gives only numbers, which lscpu knows by name. A chip may mix its cores.
    names = re.findall(r"^\s*Model name:\s*(\w.*)", _output_of("lscpu"), re.MULTILINE)
    named = " and ".join(names) or _output_of("sysctl", "-n", "machdep.cpu.brand_string").strip()
    return named or platform.machine()


def _output_of(*command: str) -> str:
    """Is empty where the program is missing."""
    english = os.environ | {"LC_ALL": "C"}
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=20, env=english
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _operating_system() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return f"{platform.system()} {platform.release()}"
