"""The hardware and software that a job runs on, as far as it shows without root."""

import platform
import re
import shutil
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from rgat_bench.errors import InputError
from rgat_bench.settings import usable_cores

_PACKAGES = ("mlcommons-loadgen", "numba", "numpy", "torch")


def choose_device(wanted: str | None) -> str:
    """The best device present, unless one is wanted."""
    if wanted == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if wanted:
        cause = "torch finds no GPU" if torch.version.cuda else "this torch was built without CUDA"
        raise InputError(f"--device {wanted} needs an NVIDIA GPU, and {cause}")
    return "cpu"


def describe_system(device: str | None) -> dict[str, str]:
    packages = Path("/sys/devices/system/cpu").glob("cpu*/topology/physical_package_id")
    facts = {
        "cpu": _cpu_name(),
        "cores": str(usable_cores()),
        "physical_cores": str(psutil.cpu_count(logical=False) or usable_cores()),
        "sockets": str(len({file.read_text() for file in packages}) or 1),
        "memory": f"{psutil.virtual_memory().total / 1e9:.0f} GB",
        "storage": f"{shutil.disk_usage('/').total / 1e9:.0f} GB",
        "network_cards": str(len(list(Path("/sys/class/net").glob("*/device")))),
        "os": _operating_system(),
        "platform": platform.platform(),
        "python": platform.python_version(),
    }
    if device == "cuda":
        facts |= {
            "gpu": torch.cuda.get_device_name(),
            "gpu_memory": f"{torch.cuda.get_device_properties(0).total_memory / 2**30:.0f} GiB",
            "cuda": str(torch.version.cuda),
        }
    return facts | {name: version(name) for name in _PACKAGES}


def _cpu_name() -> str:
    """py-cpuinfo would spend a second of every run's start on this."""
    text = file.read_text() if (file := Path("/proc/cpuinfo")).exists() else ""
    found = re.search(r"^model name\s*: (.+)", text, re.MULTILINE)
    return found[1] if found else platform.processor() or platform.machine()


def _operating_system() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return f"{platform.system()} {platform.release()}"
