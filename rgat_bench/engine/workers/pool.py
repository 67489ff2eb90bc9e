"""Presents the workers as one backend. A batch goes to whichever worker is free."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import get_ident
from typing import Any

import numpy as np

from rgat_bench.backends.base import Batch
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.backends.streams import Pool
from rgat_bench.engine.local_backend import Description, LocalBackend
from rgat_bench.engine.resolve import Choices
from rgat_bench.engine.settings import ScaleSettings
from rgat_bench.engine.sharding import Sharding
from rgat_bench.errors import InputError, RunError
from rgat_bench.graph.shared_tables import SharedTables
from rgat_bench.host.devices import is_gpu
from rgat_bench.host.limits import free_memory
from rgat_bench.sampling.sampler import batch_number

_COPIES_IN_TRANSIT = 4


class RemoteWorker(ABC):
    """A `Worker` in another process."""

    name: str
    threads: int
    node: str | None = None
    """Tells the machines of a cluster apart."""

    @abstractmethod
    def call(self, method: str, *arguments: object) -> Any:
        """Is thread-safe. Raises the worker's InputError, or a RunError with the cause."""

    @abstractmethod
    def kill(self) -> None:
        """Stops the worker. Calls in flight then raise."""


class WorkerPool:
    """Stands where a `LocalBackend` would."""

    takes_any_thread = False

    def __init__(
        self,
        workers: Sequence[RemoteWorker],
        choices: Choices,
        stopwatch: Stopwatch,
        gpu_count: int | None = None,
    ) -> None:
        """Has the workers make their choices. `gpu_count` is for workers that may share GPUs."""
        self.choices = choices
        self.workers = workers
        self._stopwatch = stopwatch
        self._failure: Exception | None = None
        self._busy_threads: set[int] = set()
        own = [_worker_options(choices) | {"threads": worker.threads} for worker in workers]
        opened = self._call_all("open", lambda n: [own[n]])  # first, since they may refuse the run
        ours = choices.identity()
        for worker, (theirs, _) in zip(workers, opened, strict=True):
            if differing := [what for what in ours if ours[what] != theirs[what]]:
                self._kill()
                raise InputError(
                    f"{worker.name} and the driver differ in their {' and '.join(differing)}"
                )
        systems = {w.node: system for w, (_, system) in zip(workers, opened, strict=True) if w.node}
        self._nodes = list(systems.values())
        self.worker_count = len(workers)
        self._gpu_count = (gpu_count or len(workers)) if is_gpu(choices.device) else 0

    def start(self, shardings: Sequence[Sharding] = (), shared: SharedTables | None = None) -> None:
        """Has the workers load the graph, and make their backends."""
        workers = self.workers
        started = self._call_all("start", lambda n: [shardings[n] if shardings else None, shared])
        concurrencies = [each.concurrency for each in started]
        self.keeps_calls_apart = started[0].keeps_calls_apart
        self.takes_additions = started[0].takes_additions
        # The only queue is the engine's, so no batch waits at one worker while another is free.
        slots = [
            w
            for turn in range(max(concurrencies))
            for w, n in zip(workers, concurrencies, strict=True)
            if turn < n
        ]
        self.concurrency = len(slots)
        self._free = Pool(slots)

    def answer_batch(self, batch: Batch) -> np.ndarray:
        """In a pass, each worker computes its share of the nodes."""
        if self._failure and not batch.is_measured:
            raise RunError(f"the workers have ended, after an error in {self._failure}")
        if not batch.is_pass:
            with self._free.take() as worker:
                return self._run(worker, batch)
        shares = [Batch(ids, is_pass=True) for ids in self._shares(batch.ids)]
        with ThreadPoolExecutor(len(shares)) as threads:
            return np.concatenate(list(threads.map(self._run, self.workers, shares)))

    def prefers_one_pass(self, ids: np.ndarray) -> bool:
        """All the outputs must fit in this process too."""
        row_bytes = 4 * self.choices.model.shape.classes
        fits = _COPIES_IN_TRANSIT * row_bytes * len(ids) <= free_memory()
        if not (self.choices.given.keeps_outputs and fits):
            return False
        return self.call(LocalBackend.prefers_one_pass, self._shares(ids)[0])

    def _shares(self, ids: np.ndarray) -> list[np.ndarray]:
        return [share for share in np.array_split(ids, len(self.workers)) if len(share)]

    def find_cause(self, seeds: np.ndarray) -> None:
        """A worker explains its own logits, and sends only the responses."""

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Every worker has the same backend, and only within one can its logits be seen."""
        return self._call(self.workers[0], "call", function, *arguments)

    def describe(self) -> Description:
        """Returns the first worker's description, with the memory of all."""
        every = self._call_all("describe", lambda _: [])
        facts = every[0].facts | {"workers": str(len(self.workers))}
        facts["worker_threads"] = ", ".join(str(worker.threads) for worker in self.workers)
        if self._gpu_count:
            facts["accelerators"] = f"{self._gpu_count / (len(self._nodes) or 1):g}"
        return every[0]._replace(
            facts=facts,
            peak_gpu_memory_bytes=sum(each.peak_gpu_memory_bytes or 0 for each in every) or None,
            workers_memory_bytes=sum(each.workers_memory_bytes for each in every),
            nodes=self._nodes,
        )

    def close(self) -> None:
        if not (self._failure or self._busy_threads):
            self._call_all("close", lambda _: [])
        self._kill()

    def _run(self, worker: RemoteWorker, batch: Batch) -> np.ndarray:
        self._busy_threads.add(get_ident())
        answer, stages = self._call(worker, "run", batch_number(), batch)
        self._busy_threads.remove(get_ident())
        for stage, seconds in stages.items():
            self._stopwatch.add(stage, seconds)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _kill(self) -> None:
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
            self._failure = self._failure or type(error)(f"{worker.name}: {error}")
            self._kill()  # so that no thread goes on waiting for another worker's batch
            raise self._failure from error


def _worker_options(choices: Choices) -> dict[str, Any]:
    """Returns options for a worker, which may be in another directory and sees only its GPU."""
    options = choices.given.given() | choices.chosen_options()
    options |= {"device": choices.config.device, "in_memory": False}
    is_remote = bool(choices.given.scale.ray_address)
    if is_remote and choices.given.scratch_folder:  # the driver's may not exist there
        options["scratch_folder"] = Path("/var/tmp")
    return {
        name: value.resolve() if is_remote and isinstance(value, Path) else value
        for name, value in options.items()
        if name not in ScaleSettings.options()
    }
