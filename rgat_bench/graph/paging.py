"""Tells the operating system how mapped rows will be read. It may ignore these hints."""

import mmap
import sys
from collections.abc import Sequence

import numpy as np
import torch
from numba import types
from torch import Tensor

from rgat_bench.host.compiled import kept_kernel
from rgat_bench.records.progress import timed_progress

_madvise = types.ExternalFunction("madvise", types.intc(types.uintp, types.uintp, types.intc))
_PAGE, _RANDOM, _WILL_NEED = mmap.PAGESIZE, 1, 3  # the numbers of Linux and macOS
_HUGE_PAGE, _COLLAPSE = 14, 25  # Linux's numbers, of which Python has only the first
_STEP_BYTES = 1 << 30


def load_into_memory(tables: Sequence[Tensor]) -> None:
    """Reads the rows now. Where it can, it uses huge pages, so that reads seldom miss the TLB."""
    steps = [
        rows.reshape(-1).view(torch.uint8)[start : start + _STEP_BYTES]
        for rows in tables
        for start in range(0, rows.nbytes, _STEP_BYTES)
    ]
    report = timed_progress("Loading features")
    for done, step in enumerate(steps, start=1):
        for advice in (_HUGE_PAGE, _COLLAPSE) if sys.platform == "linux" else ():
            _advise(step.data_ptr(), len(step), np.zeros(1, np.int64), advice)
        step.numpy()[::_PAGE].max()  # the advice reads nothing where huge pages are off
        if len(steps) > len(tables):
            report(done / len(steps))


def expect_scattered_reads(rows: Tensor) -> None:
    """Stops a page fault from reading the surrounding rows, which would evict useful ones."""
    _advise(rows.data_ptr(), rows.nbytes, np.zeros(1, np.int64), _RANDOM)


def request(rows: Tensor, ids: np.ndarray) -> None:
    """Starts reading these rows from disk, in the file's order, without waiting for them."""
    _advise(rows.data_ptr(), rows.stride(0) * rows.itemsize, np.sort(ids), _WILL_NEED)


@kept_kernel()
def _advise(first_row: int, row_bytes: int, ids: np.ndarray, advice: int) -> None:
    """Calls madvise on the rows, with one call for rows on the same or adjacent pages."""
    start = end = 0
    for row in ids:
        address = first_row + row * row_bytes
        page = address // _PAGE * _PAGE
        if page > end + _PAGE:
            _madvise(start, end - start, advice)
            start = page
        end = address + row_bytes
    _madvise(start, end - start, advice)
