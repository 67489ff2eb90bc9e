"""Tells the operating system how mapped rows will be read. It may ignore these hints."""

import mmap
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numba import types
from torch import Tensor

from rgat_bench.host.compiled import kept_kernel
from rgat_bench.host.limits import usable_cores
from rgat_bench.records.progress import timed_progress

_madvise = types.ExternalFunction("madvise", types.intc(types.uintp, types.uintp, types.intc))
_PAGE, _RANDOM, _WILL_NEED = mmap.PAGESIZE, 1, 3  # the numbers of Linux and macOS
_HUGE_PAGE, _COLLAPSE = 14, 25  # Linux's numbers, of which Python has only the first
_STEP_BYTES = 1 << 30
_MAX_READERS = 16


def as_bytes(values: Tensor | np.ndarray) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values.reshape(-1).view(np.uint8)
    return values.reshape(-1).view(torch.uint8).numpy()


def load_into_memory(arrays: Sequence[np.ndarray]) -> None:
    """Reads these bytes now, into huge pages where it can, so that reads seldom miss the TLB."""
    steps = [
        array[start : start + _STEP_BYTES]
        for array in arrays
        for start in range(0, len(array), _STEP_BYTES)
    ]
    if len(steps) <= len(arrays):  # a small graph needs neither threads nor a progress bar
        for step in steps:
            _load(step)
        return
    report = timed_progress("Loading features")
    with ThreadPoolExecutor(min(usable_cores(), _MAX_READERS)) as threads:
        for done, _ in enumerate(threads.map(_load, steps), start=1):
            report(done / len(steps))


def prefer_huge_pages(array: np.ndarray) -> None:
    if sys.platform == "linux":
        _advise(array.ctypes.data, len(array), np.zeros(1, np.int64), _HUGE_PAGE)


def _load(array: np.ndarray) -> None:
    prefer_huge_pages(array)
    if sys.platform == "linux":
        _advise(array.ctypes.data, len(array), np.zeros(1, np.int64), _COLLAPSE)
    array[::_PAGE].max()  # the advice reads nothing where huge pages are off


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
