"""Pins large blocks of host memory where they lie, so that a GPU can read them in place.

torch's own `pin_memory` would copy them, and round their size up to a power of two.
"""

import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

from rgat_bench.errors import InputError

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags
_PIECE_BYTES = 64 << 30  # registering 512 GiB or more at once fails


def pinned_in_place(block: Tensor, what: str) -> Tensor:
    """Takes bytes that start at a page. They stay pinned for as long as any view of the result."""
    runtime = torch.cuda.cudart()
    owner = block.numpy()
    for start in range(0, len(block), _PIECE_BYTES):
        address = block.data_ptr() + start
        size = min(_PIECE_BYTES, len(block) - start)
        if int(status := runtime.cudaHostRegister(address, size, _PORTABLE_AND_MAPPED)):
            raise InputError(f"{what} cannot be pinned: {runtime.cudaGetErrorString(status)}")
        weakref.finalize(owner, runtime.cudaHostUnregister, address).atexit = False
    return torch.from_numpy(owner)


def pinned_copy(array: np.ndarray, what: str) -> Tensor:
    copy = np.frombuffer(mmap.mmap(-1, array.nbytes, flags=mmap.MAP_PRIVATE), array.dtype)
    copy[:] = array
    values = torch.from_numpy(copy)
    return pinned_in_place(values.view(torch.uint8), what).view(values.dtype)
