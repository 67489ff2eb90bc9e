"""Asks the kernel for a batch's rows all at once, instead of one page fault at a time."""

import mmap

import numpy as np
from numba import njit, types
from torch import Tensor

_madvise = types.ExternalFunction("madvise", types.intc(types.uintp, types.uintp, types.intc))
_PAGE, _RANDOM, _WILL_NEED = mmap.PAGESIZE, mmap.MADV_RANDOM, mmap.MADV_WILLNEED


def expect_scattered_reads(rows: Tensor) -> None:
    """Stops a page fault from reading the rows around it, which would push out useful ones."""
    _advise(rows.data_ptr(), rows.nbytes, np.zeros(1, np.int64), _RANDOM)


def request(rows: Tensor, ids: np.ndarray) -> None:
    """Starts reading these rows from disk, in the file's order, without waiting for them."""
    _advise(rows.data_ptr(), rows.stride(0) * rows.itemsize, np.sort(ids), _WILL_NEED)


@njit(cache=True, nogil=True)
def _advise(first_row: int, row_bytes: int, ids: np.ndarray, advice: int) -> None:
    """Rows on the same or adjoining pages make one request."""
    start = end = 0
    for row in ids:
        address = first_row + row * row_bytes
        page = address // _PAGE * _PAGE
        if page > end + _PAGE:
            _madvise(start, end - start, advice)
            start = page
        end = address + row_bytes
    _madvise(start, end - start, advice)
