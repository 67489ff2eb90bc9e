"""Says on which NUMA nodes memory should lie. A container may forbid that, which is no error.

A policy that the user has set, as with numactl, is left alone.
"""

import ctypes
import errno
import mmap
import platform
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np

from rgat_bench.host.machine import Machine
from rgat_bench.records.progress import timed_progress

FORBIDDEN = "the container forbids memory policies"
REMEDY = "Docker allows them with `--cap-add SYS_NICE`"
_DEFAULT, _PREFERRED, _INTERLEAVE = 0, 1, 3
_MOVE = 2
_NUMBERS = {
    "x86_64": {"mbind": 237, "set_mempolicy": 238, "get_mempolicy": 239, "move_pages": 279},
    "aarch64": {"mbind": 235, "get_mempolicy": 236, "set_mempolicy": 237, "move_pages": 239},
}
_GIVEN_NODES: list[int] = []
_MASK_BITS = 1024
_STRIPE_BYTES = 2 << 20  # a huge page moves whole
_STEP_BYTES = 1 << 28
_SAMPLED_PAGES = 4096
_MIN_MOVED_BYTES = 64 << 20
_MAX_EXCESS = 1.25  # over a node's fair share


@cache
def obstacle() -> str | None:
    """Says why this process sets no policies. It is first asked before it has set any."""
    mode = np.zeros(1, np.intc)
    if _call("get_mempolicy", mode, 0, 0, 0, 0):
        is_forbidden = ctypes.get_errno() == errno.EPERM
        return FORBIDDEN if is_forbidden else "the system has no NUMA"
    return "a memory policy was set already" if mode[0] != _DEFAULT else None


def shared_nodes() -> list[int]:
    """Lists the nodes that the graph and the features are spread over."""
    return _GIVEN_NODES or Machine.read().interleaved_nodes


def spread_over(nodes: Sequence[int]) -> None:
    """Tells a worker of the nodes that its parent computes on, since it sees only its own."""
    _GIVEN_NODES[:] = nodes


def prefer_node(node: int) -> None:
    """Keeps the memory of this thread, and of those that it starts, on a node while that has room.

    Under the default policy, Linux would keep unmapping pages to see who reads them.
    """
    if not obstacle():
        _call("set_mempolicy", _PREFERRED, _mask([node]), _MASK_BITS)


@contextmanager
def interleaved() -> Iterator[None]:
    """Spreads what this thread and those that it starts allocate, which includes cached files."""
    nodes = shared_nodes()
    if len(nodes) < 2 or obstacle():
        yield
        return
    mode = np.zeros(1, np.intc)
    mask = _mask([])
    _call("get_mempolicy", mode, mask, _MASK_BITS, 0, 0)
    try:
        _call("set_mempolicy", _INTERLEAVE, _mask(nodes), _MASK_BITS)
        yield
    finally:
        _call("set_mempolicy", int(mode[0]), mask, _MASK_BITS)


def interleave(arrays: Sequence[np.ndarray]) -> None:
    """Spreads these arrays' pages. A file that was cached on one node is moved.

    Linux moves only the pages that no other process has mapped.
    """
    nodes = shared_nodes()
    if obstacle() or not nodes:
        return
    steps: list[range] = []
    for array in arrays:
        start = array.ctypes.data
        pages = range(start - start % mmap.PAGESIZE, start + array.nbytes, mmap.PAGESIZE)
        _call(
            "mbind", pages.start, pages.stop - pages.start, _INTERLEAVE, _mask(nodes), _MASK_BITS, 0
        )
        if len(nodes) > 1 and array.nbytes >= _MIN_MOVED_BYTES and _is_lopsided(pages, len(nodes)):
            step = _STEP_BYTES // mmap.PAGESIZE
            steps += [pages[first : first + step] for first in range(0, len(pages), step)]
    report = timed_progress("Spreading memory over the NUMA nodes")
    with ThreadPoolExecutor(2 * len(nodes)) as threads:
        for done, _ in enumerate(threads.map(lambda pages: _move(pages, nodes), steps), start=1):
            report(done / len(steps))


def _is_lopsided(pages: range, node_count: int) -> bool:
    picks = np.random.default_rng(0).integers(len(pages), size=_SAMPLED_PAGES)
    found = np.full(len(picks), -1, np.intc)
    _call("move_pages", 0, len(picks), pages.start + pages.step * picks, 0, found, 0)
    present = found[found >= 0]
    return bool(np.bincount(present, minlength=1).max() > _MAX_EXCESS * len(present) / node_count)


def _move(pages: range, nodes: Sequence[int]) -> None:
    addresses = np.arange(pages.start, pages.stop, pages.step)
    wanted = np.array(nodes, np.intc)[addresses // _STRIPE_BYTES % len(nodes)]
    _call("move_pages", 0, len(addresses), addresses, wanted, np.empty_like(wanted), _MOVE)


def _mask(nodes: Sequence[int]) -> np.ndarray:
    return np.packbits(np.isin(np.arange(_MASK_BITS), nodes), bitorder="little")


def _call(name: str, *arguments: int | np.ndarray) -> int:
    """glibc has no functions for these calls, and libnuma is seldom installed."""
    if sys.platform != "linux" or platform.machine() not in _NUMBERS:
        ctypes.set_errno(errno.ENOSYS)
        return -1
    words = (each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments)
    number = _NUMBERS[platform.machine()][name]
    return ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, (number, *words)))
