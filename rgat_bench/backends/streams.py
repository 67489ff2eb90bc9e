"""CUDA streams for backends that keep several batches in flight."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Generic, TypeVar

import numpy as np
import torch

from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.host.devices import is_gpu

_Item = TypeVar("_Item")


class BatchStream:
    """Runs one batch at a time on a CUDA stream. On the CPU, the work runs synchronously."""

    def __init__(self, device: str, stopwatch: Stopwatch) -> None:
        self._stream = torch.cuda.Stream() if is_gpu(device) else None
        if self._stream is not None:  # the weights and rows may still be on their way
            self._stream.wait_stream(torch.cuda.current_stream())
        self._stopwatch = stopwatch
        self._stages: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Queues the block's GPU work on this stream, and waits for it once, at the end."""
        if self._stream is None:
            yield
            return
        self._stages.clear()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:  # after a failure too, since another stream may take over the buffers
            with self._stopwatch("wait for the GPU"):
                self._stream.synchronize()
        for name, start, end in self._stages:
            self._stopwatch.add_gpu_time(name, start.elapsed_time(end) / 1e3)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Times the block by the GPU's clock, without waiting for it."""
        if self._stream is None:
            with self._stopwatch(name):
                yield
            return
        start = self._stream.record_event(torch.cuda.Event(enable_timing=True))
        yield
        end = self._stream.record_event(torch.cuda.Event(enable_timing=True))
        self._stages.append((name, start, end))

    def recorded(self, work: Callable[[], object]) -> Callable[[], object]:
        """Captures `work` as a CUDA graph, and returns its replay. Its buffers must not move."""
        if self._stream is None:
            return work
        torch.cuda.synchronize()
        with self.batch():
            work()  # compiles the kernels
        gc.collect()  # freeing an old graph would spoil the capture
        graph = torch.cuda.CUDAGraph()
        # In the default mode, another thread's use of CUDA would fail, or spoil the capture.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


class Pool(Generic[_Item]):
    """Lends each item to one thread at a time."""

    def __init__(self, items: Iterable[_Item]) -> None:
        self._free: SimpleQueue[_Item] = SimpleQueue()
        for item in items:
            self._free.put(item)

    @contextmanager
    def take(self) -> Iterator[_Item]:
        item = self._free.get()
        try:
            yield item
        finally:
            self._free.put(item)


def pinned(array: np.ndarray, device: str) -> torch.Tensor:
    """Pins the array for a GPU, which can then read it or copy it while computing."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if is_gpu(device) else tensor
