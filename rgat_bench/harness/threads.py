"""Keeps the threads that call a backend, from the warm-up to the last test.

A thread's first batch is slow: it starts a team of OpenMP threads, faults in a heap of its own and,
on a GPU, takes a cuBLAS handle. New threads for each test would pay for that in the timed run.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class ServingThreads:
    def __init__(self, count: int) -> None:
        # One executor for them all would hand several calls to whichever thread is idle.
        self._threads = [ThreadPoolExecutor(1, "serving") for _ in range(count)]

    def start(self, work: Callable[[], object], count: int | None = None) -> list[Future]:
        """Starts the work on `count` of the threads, or on all of them."""
        return [thread.submit(work) for thread in self._threads[:count]]
