"""One copy of the backend, in a process of its own. The same class serves locally and on Ray."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rgat_bench.backends.base import Backend
from rgat_bench.harness.postprocess import PostProcessIGBH
from rgat_bench.harness.result import Work
from rgat_bench.harness.settings import RunSettings
from rgat_bench.runtime.causes import not_finite_feature
from rgat_bench.runtime.hardware import describe_system
from rgat_bench.runtime.memory import PeakMemory, peak_gpu_memory
from rgat_bench.runtime.resolve import set_up
from rgat_bench.runtime.sharding.backend import ShardedBackend
from rgat_bench.runtime.sharding.shard import Ask, Ids, Piece, Shard
from rgat_bench.runtime.work import needed_work
from rgat_bench.sampling.batch_number import BATCH_NUMBER
from rgat_bench.sampling.bounds import most_for

MOST_BATCHES = 8  # that one worker has in flight


class Report(NamedTuple):
    description: dict[str, str]
    peak_memory_bytes: int
    peak_gpu_memory_bytes: int | None


class Worker:
    def open(self, settings: RunSettings) -> tuple[dict[str, str | None], dict[str, str]]:
        """Returns what it holds, and what it runs on."""
        self._memory, self._setup = PeakMemory(), set_up(settings)
        return self._setup.identity(), describe_system(settings.device)

    def start(self, number: int, shards: Sequence[Ask]) -> int:
        """Returns how many batches it takes at once."""
        settings, workload = self._setup.settings, self._setup.workload(bool(shards))
        self._workload = workload
        if shards:
            sampler, most = workload.sampler, most_for(workload.sampler, 1)
            reach = {
                name: workload.max_batchsize * most[name, len(sampler.fanouts)]
                for name in workload.features
            }
            choice = settings.hot_share, reach, workload.ranking
            self._shard = Shard(sampler.graph, workload.features, number, shards, *choice)
            inner = self._setup.backend(replace(workload, features=self._shard.tables))
            self._backend: Backend = ShardedBackend(workload, inner, self._shard)
        else:
            self._backend = self._setup.backend(workload)
        find_cause = partial(not_finite_feature, workload)
        self._post_process = PostProcessIGBH(self._setup.dataset, find_cause)
        # Callers come on any thread, and each new one would start another team of OpenMP threads.
        self._threads = ThreadPoolExecutor(self._backend.concurrency)
        return min(self._backend.concurrency, MOST_BATCHES)

    def predict(self, seeds: np.ndarray, number: int) -> tuple[np.ndarray, dict[str, float]]:
        """Classes, which cost less to send than logits, and the seconds of each stage."""

        def answer() -> np.ndarray:
            BATCH_NUMBER.set(number)
            return self._post_process(self._backend.predict(seeds), seeds)

        return self._threads.submit(answer).result(), self._workload.stopwatch.take()

    def rows(self, ids: Ids) -> Iterator[Piece]:
        yield from self._shard.rows(ids)

    def needed_work(self, batches: Sequence[np.ndarray], is_official: bool) -> Work:
        return needed_work(self._workload, batches, is_official)

    def finish(self) -> Report:
        device = self._setup.settings.device
        report = Report(self._backend.describe(), self._memory.read(), peak_gpu_memory(device))
        self._backend.close()
        return report
