"""Checks that compiled code writes only within its buffers, if RGAT_BENCH_CHECKED is set.

Each buffer is then followed by guard bytes, which are compared after every compiled call. It is the
same machine code either way, so what is checked is what users run.
"""

import ctypes
import os
from collections.abc import Iterable

from rgat_bench.errors import RunError

VARIABLE = "RGAT_BENCH_CHECKED"
GUARD_BYTES = 64
GUARD_VALUE = 0xFB
MAX_GUARDS = 1 << 16  # in one workspace
_INTACT = bytes([GUARD_VALUE]) * GUARD_BYTES


class MemoryFaultError(RunError):
    """Is a bug in the kernels, or in what describes their work to them."""


def is_checking() -> bool:
    return bool(os.environ.get(VARIABLE))


def require_intact(addresses: Iterable[int], where: str) -> None:
    for number, address in enumerate(addresses):
        if ctypes.string_at(address, GUARD_BYTES) != _INTACT:
            raise MemoryFaultError(f"compiled code has written beyond buffer {number} of {where}")
