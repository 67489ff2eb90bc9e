"""One copy of the backend, in a process of its own. The same class serves locally and on Ray."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.harness.postprocess import PostProcessIGBH
from rgat_bench.runtime.hardware import describe_system
from rgat_bench.runtime.memory import PeakMemory
from rgat_bench.runtime.resolve import resolve
from rgat_bench.runtime.result import Work
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.sharding.backend import ShardedBackend, Sharding
from rgat_bench.runtime.sharding.shard import Ids, Piece
from rgat_bench.runtime.started import LocalBackend, Report
from rgat_bench.runtime.trace import Event
from rgat_bench.runtime.verification.result import VerifyResult
from rgat_bench.sampling.batch_number import BATCH_NUMBER

MAX_BATCHES = 8  # in flight at one worker


class Worker:
    def open(self, options: dict[str, Any]) -> tuple[dict[str, str | None], dict[str, str]]:
        """Resolves the run, and returns its identity and a description of this machine."""
        self._memory, self._run = PeakMemory(), resolve(RunSettings.of(options))
        return self._run.identity(), describe_system(self._run.request.device)

    def start(self, sharding: Sharding | None) -> int:
        """Makes the backend, and returns how many batches it takes at once."""
        self._stopwatch = Stopwatch()
        self._local = LocalBackend(self._run, self._stopwatch, sharding)
        self._post_process = PostProcessIGBH(self._run.dataset, self._local.find_cause)
        # Callers come on any thread, and each new one would start another team of OpenMP threads.
        self._threads = ThreadPoolExecutor(self._local.concurrency)
        return min(self._local.concurrency, MAX_BATCHES)

    def predict(self, seeds: np.ndarray, number: int) -> tuple[np.ndarray, dict[str, float]]:
        """Returns classes, which cost less to send than logits, and each stage's seconds."""

        def answer() -> np.ndarray:
            BATCH_NUMBER.set(number)
            return self._post_process(self._local.predict(seeds), seeds)

        return self._threads.submit(answer).result(), self._stopwatch.take()

    def rows(self, ids: Ids) -> Iterator[Piece]:
        """Answers another shard's request."""
        assert isinstance(self._local.backend, ShardedBackend)
        yield from self._local.backend.shard.rows(ids)

    def check_formats(self) -> None:
        self._threads.submit(self._local.check_formats).result()

    def needed_work(self, batches: Sequence[np.ndarray]) -> Work:
        return self._local.needed_work(batches)

    def trace(self, timed_batches: Sequence[np.ndarray], overlaps: bool) -> list[Event]:
        return self._threads.submit(self._local.trace, timed_batches, overlaps).result()

    def verify(self, tolerance: float | None, only_full_batch: bool) -> VerifyResult:
        return self._threads.submit(self._local.verify, tolerance, only_full_batch).result()

    def finish(self) -> Report:
        report = self._local.report()._replace(peak_memory_bytes=self._memory.read())
        self._local.close()
        return report
