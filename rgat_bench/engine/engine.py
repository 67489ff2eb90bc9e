"""Answers node ids with a backend, here or in workers. LoadGen and `Predictor` both call this."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from threading import Thread, current_thread, get_ident
from typing import Any

import numpy as np

from rgat_bench.backends.base import Workload
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.answers import Output, on_the_host
from rgat_bench.engine.batching import Batch, Batcher, Client
from rgat_bench.engine.checking.opening import check_answers
from rgat_bench.engine.loading import Description, LocalBackend, load_workload
from rgat_bench.engine.resolve import Choices, resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.engine.workers.cluster import ray_pool
from rgat_bench.engine.workers.local import local_pool
from rgat_bench.engine.workers.pool import WorkerPool
from rgat_bench.errors import RunError
from rgat_bench.progress import log
from rgat_bench.sampling.sampler import BATCH_NUMBER


class Engine:
    """Any thread may submit ids. The same `concurrency` threads call the backend until it closes.

    A thread's first batch is slow, since it starts a team of OpenMP threads and takes a cuBLAS
    handle. So an engine that owns its process counts the thread in `wait` as one of them.
    """

    def __init__(
        self, choices: Choices, is_checked: bool = True, workload: Workload | None = None
    ) -> None:
        """Loads the graph, unless a `workload` has it already, and starts the backend."""
        self.choices, self.stopwatch = choices, Stopwatch()
        self.backend = _start_backend(choices, self.stopwatch, workload)
        self.concurrency = self.backend.concurrency
        self.max_batchsize = choices.request.max_batchsize
        self.workers = self.backend.worker_count
        """This many batches are computed in parallel, each at full speed."""
        self.batch_starts: dict[int, float] = {}
        """Says when each busy thread began its batch, by `time.monotonic`."""
        self.last_batch_seconds: float | None = None
        self._batcher, self._batch_numbers = Batcher(), itertools.count()
        count = self.concurrency - 1 if choices.owns_process else self.concurrency
        self._threads = [
            Thread(target=self._serve, args=[self._batcher.closed], name="engine", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()
        try:
            if is_checked:
                self.call(check_answers)
        except BaseException:
            self.close()
            raise

    @classmethod
    def open(cls, settings: EngineSettings, owns_process: bool = False) -> "Engine":
        return cls(resolve(settings, owns_process))

    @property
    def is_closed(self) -> bool:
        return self._batcher.closed.done()

    def submit(
        self, client: Client, ids: np.ndarray, tags: Sequence[int], batch_size: int | None = None
    ) -> None:
        """Only queues the ids. Their answers go to the client, and an error ends it."""
        self._batcher.put(client, ids, tags, batch_size or self._even_batch_size(len(ids)))

    def wait(self, client: Client) -> None:
        """Returns once the client has ended, or raises its error."""
        try:
            if self.choices.owns_process:
                self._serve(client.done)
            if (error := client.done.exception()) is not None:
                raise error
        finally:
            client.end()  # after Ctrl-C

    def predict(self, ids: np.ndarray, batch_size: int | None = None) -> np.ndarray:
        """Returns the backend's answers for one or more ids, in order."""
        answers, batch_size = {}, batch_size or self.max_batchsize

        def keep(batch: Batch, output: Output) -> None:
            if (rows := on_the_host(output)).shape[:1] != batch.ids.shape:
                raise RunError(f"the backend answered {len(batch.ids)} ids with {list(rows.shape)}")
            answers[batch.tags[0]] = rows
            if len(answers) == math.ceil(len(ids) / batch_size):
                batch.client.end()

        client = Client(keep, self._batch_numbers)
        self.submit(client, ids, range(len(ids)), batch_size)
        self.wait(client)
        return np.concatenate([answers.pop(first) for first in sorted(answers)])

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls `function(local_backend, *arguments)` here, or else in the first worker."""
        return self.backend.call(function, *arguments)

    def describe(self) -> Description:
        return self.backend.describe()

    def close(self) -> None:
        """Waits for what was submitted, unless it owns the process, which is then about to end."""
        is_first = self._batcher.close()
        if not self.choices.owns_process:
            for thread in set(self._threads) - {current_thread()}:
                thread.join()
        if is_first:
            self.backend.close()

    def _serve(self, until: Future[None]) -> None:
        for batch in self._batcher.batches(until):
            try:
                batch.client.answered(batch, self._compute(batch))
            except BaseException as error:
                batch.client.end(error)

    def _compute(self, batch: Batch) -> Output:
        BATCH_NUMBER.set(batch.number)
        start = self.batch_starts[get_ident()] = time.monotonic()
        try:
            return self.backend.predict(batch.ids)
        finally:
            del self.batch_starts[get_ident()]
            self.last_batch_seconds = seconds = time.monotonic() - start
            self.stopwatch.add_backend_time(seconds)

    def _even_batch_size(self, count: int) -> int:
        """Splits ids into equal batches, the same number per worker, so all finish together."""
        if self.workers == 1 or count <= 1:
            return self.max_batchsize
        rounds = math.ceil(count / (self.workers * self.max_batchsize))
        return math.ceil(count / (self.workers * rounds))


def _start_backend(
    choices: Choices, stopwatch: Stopwatch, workload: Workload | None
) -> LocalBackend | WorkerPool:
    if workload:
        return LocalBackend(choices, replace(workload, stopwatch=stopwatch))
    if not choices.given.scale.has_workers:
        return LocalBackend(choices, load_workload(choices, stopwatch))
    log.info("Starting the workers.")
    return (ray_pool if choices.given.scale.ray_address else local_pool)(choices, stopwatch)
