"""The hardware and software that a job runs on."""

import platform
from importlib.metadata import version

import cpuinfo
import psutil
import torch

from rgat_bench.errors import InputError
from rgat_bench.settings import usable_cores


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
    facts = {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "cores": str(usable_cores()),
        "memory": f"{psutil.virtual_memory().total / 1e9:.0f} GB",
        "platform": platform.platform(),
        "python": platform.python_version(),
    }
    if device == "cuda":
        facts |= {"gpu": torch.cuda.get_device_name(), "cuda": str(torch.version.cuda)}
    return facts | {
        name: version(name) for name in ("mlcommons-loadgen", "numba", "numpy", "torch")
    }
