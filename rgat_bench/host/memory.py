"""Measures a process's peak private memory, which excludes the files that it maps."""

import ctypes
import time
from threading import Thread

import torch

from rgat_bench.host.devices import is_gpu
from rgat_bench.host.limits import private_memory

_SECONDS_BETWEEN_READINGS = 0.1
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def peak_gpu_memory(device: str | None) -> int | None:
    return torch.cuda.max_memory_reserved() if is_gpu(device) else None


def return_freed_memory() -> None:
    """Makes glibc release freed memory now and later, instead of keeping fragments per thread."""
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(_MMAP_THRESHOLD, 1 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 4 << 20)
        libc.malloc_trim(0)


class PeakMemory:
    """Polls until the process ends. The kernel's own peak would include the mapped dataset."""

    def __init__(self) -> None:
        self._peak = 0
        Thread(target=self._watch, daemon=True).start()

    def read(self) -> int:
        self._peak = max(self._peak, private_memory())
        return self._peak

    def _watch(self) -> None:
        while True:
            self.read()
            time.sleep(_SECONDS_BETWEEN_READINGS)
