"""One copy of the backend, in a process of its own. The same class serves locally and on Ray."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.backends.base import Batch
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.answers import on_the_host, responses_of
from rgat_bench.engine.loading import load_store
from rgat_bench.engine.local_backend import Description, LocalBackend
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.engine.sharding import Ids, Piece, ShardedBackend, Sharding
from rgat_bench.errors import InputError
from rgat_bench.graph.shared_tables import SharedTables
from rgat_bench.host.hardware import describe_system
from rgat_bench.host.memory import PeakMemory
from rgat_bench.sampling.sampler import BATCH_NUMBER


def max_batches(threads: int) -> int:
    """This many may be in flight at one worker. Each is sampled by one thread, for about four."""
    return max(8, 2 + threads // 4)


class Abilities(NamedTuple):
    """Tells the pool what the scheduler must know of a worker's backend."""

    concurrency: int
    keeps_calls_apart: bool
    takes_additions: bool


class Worker:
    def open(self, options: dict[str, Any]) -> tuple[dict[str, str | None], dict[str, str]]:
        """Makes the choices, and returns its identity and a description of this machine."""
        self._memory = PeakMemory()
        self._choices = resolve(EngineSettings.of(options), owns_process=True)
        return self._choices.identity(), describe_system(self._choices.config.device)

    def start(self, sharding: Sharding | None, shared: SharedTables | None) -> Abilities:
        """Loads the graph, and makes the backend."""
        self._stopwatch = Stopwatch()
        store = load_store(self._choices, bool(sharding), shared)
        self._local = local = LocalBackend(self._choices, store, self._stopwatch, sharding)
        # Callers come on any thread, and each new one would start another team of OpenMP threads.
        self._threads = ThreadPoolExecutor(local.concurrency)
        self._scoring = self._choices.scoring()
        concurrency = min(local.concurrency, max_batches(self._choices.config.threads))
        return Abilities(concurrency, local.keeps_calls_apart, local.takes_additions)

    def run(self, number: int, batch: Batch) -> tuple[np.ndarray | Exception, dict[str, float]]:
        """Also returns each stage's seconds. An error that need not end the worker is returned."""

        def answer() -> np.ndarray | Exception:
            BATCH_NUMBER.set(number)
            try:
                output = self._local.answer_batch(batch)
            except (InputError, MemoryError) as error:
                if batch.is_measured:
                    raise
                return error
            if self._choices.given.keeps_outputs:
                return on_the_host(output)
            return responses_of(output, batch.ids, self._scoring, self._local.find_cause)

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
