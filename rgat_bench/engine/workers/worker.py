"""One copy of the backend, in a process of its own. The same class serves locally and on Ray."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.backends.base import Batch
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.answers import on_the_host, responses_of
from rgat_bench.engine.checking.opening import check_answers
from rgat_bench.engine.links.backend import LinkBackend
from rgat_bench.engine.loading import load_store
from rgat_bench.engine.local_backend import Description, LocalBackend
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.engine.sharding import Ids, Piece, ShardedBackend, Sharding
from rgat_bench.errors import InputError
from rgat_bench.graph.links import BestTargets
from rgat_bench.graph.shared_tables import SharedTables
from rgat_bench.graph.versions import GraphStore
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
        self._encoders: list[LocalBackend] = []
        store = load_store(self._choices, bool(sharding), shared)
        self._local = local = LocalBackend(self._choices, store, self._stopwatch, sharding)
        answering = [local]
        if not isinstance(self._choices.inputs.links, str):
            local.links = LinkBackend(self._choices, store, partial(self._encoder, store))
            answering.append(local.links)
        concurrency = min(each.concurrency for each in answering)
        # Callers come on any thread, and each new one would start another team of OpenMP threads.
        self._threads = ThreadPoolExecutor(concurrency)
        self._scoring = self._choices.scoring()
        return Abilities(
            min(concurrency, max_batches(self._choices.config.threads)),
            all(each.keeps_calls_apart for each in answering),
            all(each.takes_additions for each in answering),
        )

    def _encoder(self, store: GraphStore, node_type: str) -> LocalBackend:
        if (model := self._choices.links.encoders[node_type]) is self._choices.model:
            return self._local
        choices = self._choices.for_type(node_type, store.current, model)
        self._encoders.append(encoder := LocalBackend(choices, store, self._stopwatch))
        encoder.call(check_answers)
        return encoder

    def run(self, number: int, batch: Batch) -> tuple[np.ndarray | Exception, dict[str, float]]:
        """Also returns each stage's seconds. An error that need not end the worker is returned."""

        def answer() -> np.ndarray | Exception:
            BATCH_NUMBER.set(number)
            backend = self._local.links if batch.wanted else self._local
            try:
                output = backend.answer_batch(batch)
            except (InputError, MemoryError) as error:
                if batch.is_measured:
                    raise
                return error
            if self._choices.given.keeps_outputs or isinstance(batch.wanted, BestTargets):
                return on_the_host(output)
            return responses_of(output, batch.ids, self._scoring, backend.find_cause)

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
        for backend in (*self._encoders, self._local):
            backend.close()
