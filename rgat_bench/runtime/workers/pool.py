"""Presents the workers as one backend. A batch goes to whichever worker is free."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.backends.streams import Pool
from rgat_bench.devices import is_gpu
from rgat_bench.errors import InputError, RunError
from rgat_bench.runtime.resolve import ResolvedRun
from rgat_bench.runtime.result import Work
from rgat_bench.runtime.settings import ScaleSettings
from rgat_bench.runtime.sharding.backend import Sharding
from rgat_bench.runtime.started import Report, StartedBackend
from rgat_bench.runtime.trace import Event
from rgat_bench.runtime.verification.result import VerifyResult
from rgat_bench.sampling.batch_number import batch_number


class RemoteWorker(ABC):
    """A `Worker` in another process."""

    name: str
    node: str | None = None
    """Tells the machines of a cluster apart."""

    @abstractmethod
    def call(self, method: str, *arguments: object) -> Any:
        """Is thread-safe. Raises the worker's InputError, or a RunError with the cause."""

    @abstractmethod
    def kill(self) -> None:
        """Stops the worker. Calls in flight then raise."""


class WorkerPool(StartedBackend):
    def __init__(
        self,
        workers: Sequence[RemoteWorker],
        run: ResolvedRun,
        threads: Sequence[int],
        stopwatch: Stopwatch,
        shardings: Sequence[Sharding] = (),
        gpu_count: int | None = None,
    ) -> None:
        """`gpu_count` is for workers that may share GPUs."""
        self.workers, self._stopwatch = workers, stopwatch
        self._failures: list[Exception] = []
        own = [_worker_options(run) | {"threads": count} for count in threads]
        opened = self._call_all("open", lambda n: [own[n]])  # first, since they may refuse the run
        ours = run.identity()
        for worker, (theirs, _) in zip(workers, opened, strict=True):
            if differing := [what for what in ours if ours[what] != theirs[what]]:
                self.close()
                raise InputError(
                    f"{worker.name} and the driver differ in their {' and '.join(differing)}"
                )
        systems = {w.node: system for w, (_, system) in zip(workers, opened, strict=True) if w.node}
        self.nodes, self.worker_count = list(systems.values()), len(workers)
        self._gpu_count = (gpu_count or len(workers)) * is_gpu(run.device)
        concurrencies = self._call_all("start", lambda n: [shardings[n] if shardings else None])
        # The only queue is the SUT's, so no batch waits at one worker while another is free.
        slots = [
            w
            for turn in range(max(concurrencies))
            for w, n in zip(workers, concurrencies, strict=True)
            if turn < n
        ]
        self.concurrency, self._free = len(slots), Pool(slots)

    def predict(self, seeds: np.ndarray) -> np.ndarray:
        with self._free.take() as worker:
            classes, stages = self._call(worker, "predict", seeds, batch_number())
        for stage, seconds in stages.items():
            self._stopwatch.add(stage, seconds)
        return classes

    def report(self) -> Report:
        """Ends the workers' backends. Returns the first one's description and the memory of all."""
        descriptions, dtypes, host, gpu = zip(*self._call_all("finish", lambda _: []), strict=True)
        facts = descriptions[0] | {"workers": str(len(self.workers))}
        if self._gpu_count:
            facts["accelerators"] = f"{self._gpu_count / (len(self.nodes) or 1):g}"
        return Report(facts, dtypes[0], sum(host), sum(filter(None, gpu)) or None)

    def check_formats(self) -> None:
        self._call(self.workers[0], "check_formats")

    def needed_work(self, batches: Sequence[np.ndarray]) -> Work:
        """Asks a worker to count the work, since the driver has no sampler."""
        return self._call(self.workers[0], "needed_work", batches)

    def trace(self, timed_batches: Sequence[np.ndarray], overlaps: bool) -> list[Event]:
        return self._call(self.workers[0], "trace", timed_batches, overlaps)

    def verify(self, tolerance: float | None, only_full_batch: bool) -> VerifyResult:
        """Every worker has the same backend, and only within one can its logits be seen."""
        return self._call(self.workers[0], "verify", tolerance, only_full_batch)

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()

    def _call_all(self, method: str, arguments: Callable[[int], list]) -> list:
        def call(number: int) -> Any:
            return self._call(self.workers[number], method, *arguments(number))

        with ThreadPoolExecutor(len(self.workers)) as threads:
            return list(threads.map(call, range(len(self.workers))))

    def _call(self, worker: RemoteWorker, method: str, *arguments: object) -> Any:
        try:
            return worker.call(method, *arguments)
        except (InputError, RunError) as error:
            self._failures.append(type(error)(f"{worker.name}: {error}"))
            self.close()  # so that no thread goes on waiting for another worker's batch
            raise self._failures[0] from error


def _worker_options(run: ResolvedRun) -> dict[str, Any]:
    """Returns options for a worker, which may be in another directory and sees only its GPU."""
    options = run.given.given() | run.chosen_options() | run.given.backend.backend_options()
    options |= {"device": run.request.device}
    is_remote = bool(run.given.scale.ray_address)
    return {
        name: value.resolve() if is_remote and isinstance(value, Path) else value
        for name, value in options.items()
        if name not in ScaleSettings.options()
    }
