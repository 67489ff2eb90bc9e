"""One copy of the backend, in a process of its own. The same class serves locally and on Ray."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.answers import on_the_host, responses_of
from rgat_bench.engine.loading import Description, LocalBackend, load_workload
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.engine.sharding import Ids, Piece, ShardedBackend, Sharding
from rgat_bench.errors import InputError
from rgat_bench.host.hardware import describe_system
from rgat_bench.host.memory import PeakMemory
from rgat_bench.sampling.sampler import BATCH_NUMBER

MAX_BATCHES = 8  # in flight at one worker


class Worker:
    def open(self, options: dict[str, Any]) -> tuple[dict[str, str | None], dict[str, str]]:
        """Makes the choices, and returns its identity and a description of this machine."""
        self._memory, self._choices = (
            PeakMemory(),
            resolve(EngineSettings.of(options), owns_process=True),
        )
        return self._choices.identity(), describe_system(self._choices.request.device)

    def start(self, sharding: Sharding | None) -> tuple[int, bool, bool]:
        """Makes the backend. Returns how many batches it takes at once, and what it lets merge."""
        self._stopwatch = Stopwatch()
        workload = load_workload(self._choices, self._stopwatch, is_sharded=bool(sharding))
        self._local = LocalBackend(self._choices, workload, sharding)
        # Callers come on any thread, and each new one would start another team of OpenMP threads.
        self._threads = ThreadPoolExecutor(self._local.concurrency)
        local, self._task = self._local, self._choices.task()
        return min(local.concurrency, MAX_BATCHES), local.keeps_calls_apart, local.merges_queries

    def predict(
        self, method: str, number: int, seeds: np.ndarray, *more: object
    ) -> tuple[np.ndarray | InputError | None, dict[str, float]]:
        """Calls one of the backend's ways to predict. Also returns each stage's seconds."""

        def answer() -> np.ndarray | InputError | None:
            BATCH_NUMBER.set(number)
            try:
                output = getattr(self._local, method)(seeds, *more)
            except InputError as error:
                if method != "predict_grown":
                    raise
                return error  # one caller's bad additions must not end the worker
            if self._choices.given.keeps_outputs:
                return None if output is None else on_the_host(output)
            return responses_of(output, seeds, self._task, self._local.find_cause)

        return self._threads.submit(answer).result(), self._stopwatch.take()

    def rows(self, ids: Ids) -> Iterator[Piece]:
        """Answers another shard's request."""
        assert isinstance(self._local.backend, ShardedBackend)
        yield from self._local.backend.shard.rows(ids)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self._threads.submit(self._local.call, function, *arguments).result()

    def describe(self) -> Description:
        return self._local.describe()._replace(workers_memory_bytes=self._memory.read())

    def close(self) -> None:
        self._local.close()
