"""Names, finds and selects the devices that compute. Importing this does not import torch."""

import os
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated

from pydantic import AfterValidator

from rgat_bench.errors import InputError

CPU = "cpu"
GPU = "cuda"
IPU = "ipu"
FP8_CAPABILITY = (8, 9)
"""GPUs multiply in fp8 from this compute capability on."""
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


def _device_name(name: str) -> str:
    if not re.fullmatch(r"cpu|ipu|(cuda|gpu)(:[0-9]{1,3})?", name := name.lower()):
        raise ValueError("give cpu, cuda, cuda:N or ipu")
    return name.replace("gpu", GPU)  # as MLCommons' reference spells it


Device = Annotated[str, AfterValidator(_device_name)]


def kind_of(device: str) -> str:
    """Drops the number of a GPU: cuda:1 is of the kind cuda."""
    return device.partition(":")[0]


def is_gpu(device: str | None) -> bool:
    return kind_of(device or CPU) == GPU


def choose_device(wanted: str | None) -> str:
    """Checks that the wanted device is present. With none wanted, it prefers a GPU."""
    import torch

    if wanted and not is_gpu(wanted):
        return wanted
    if torch.cuda.is_available():
        return wanted or GPU
    if wanted:
        cause = "torch finds no GPU" if torch.version.cuda else "this torch was built without CUDA"
        raise InputError(f"--device {wanted} needs an NVIDIA GPU, and {cause}")
    return CPU


def require_numbered_gpu(device: str) -> None:
    """Refuses cuda:N if there is no such GPU. Counting them does not initialise CUDA."""
    import torch

    number = device.partition(":")[2]
    if number and int(number) >= (count := torch.cuda.device_count()):
        raise InputError(f"--device {device} needs GPU number {number}, and torch finds {count}")


def hide_other_gpus(device: str | None) -> None:
    """Makes cuda:N this process's only GPU. Call it before anything initialises CUDA.

    torch's current device belongs to one thread, but this also holds for a backend's own threads.
    """
    if device and (number := device.partition(":")[2]):
        require_numbered_gpu(device)
        os.environ.update(environment_for_gpu(int(number)))


def on_the_first_gpu() -> AbstractContextManager[object]:
    """An engine's own threads use that GPU, whichever the calling thread has selected."""
    import torch

    return torch.cuda.device(0) if torch.cuda.is_initialized() else nullcontext()


def environment_for_gpu(number: int) -> dict[str, str]:
    """Returns the variables under which a process sees only one of this process's GPUs."""
    visible = os.environ.get(VISIBLE_GPUS)
    return {VISIBLE_GPUS: visible.split(",")[number].strip() if visible else str(number)}
