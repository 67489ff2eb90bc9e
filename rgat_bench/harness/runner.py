"""Runs LoadGen tests on a backend.

LoadGen cannot be interrupted, and a test whose backend fails never ends. LoadGen therefore runs on
a daemon thread, which is abandoned on failure, in a process that then exits.
"""

import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import NamedTuple

import numpy as np

from rgat_bench.backends.base import Backend
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.harness.conf import Conf
from rgat_bench.harness.loadgen import lg
from rgat_bench.harness.logs import DETAIL_LOG, DetailLog
from rgat_bench.harness.plan import loaded_samples, planned_samples, planned_seconds, query_size
from rgat_bench.harness.postprocess import Output, PostProcessIGBH
from rgat_bench.harness.qsl import QSL
from rgat_bench.harness.sut import SUT
from rgat_bench.harness.threads import ServingThreads
from rgat_bench.harness.watchdog import Watchdog
from rgat_bench.progress import report_progress
from rgat_bench.settings import DEFAULT_BATCH_SIZE

_PROGRESS_SECONDS = 0.5
_WARM_UP_SECONDS = 0.5
_MAX_WARM_UP_BATCHES = 20


class WarmUp(NamedTuple):
    batch_size: int
    samples_per_second: float


class Runner:
    def __init__(
        self,
        backend: Backend,
        qsl: QSL,
        post_process: PostProcessIGBH,
        stopwatch: Stopwatch,
        max_batchsize: int,
        workers: int,
        has_response_thread: bool,
    ) -> None:
        """The backend computes `workers` batches in parallel, each at full speed."""
        self.backend, self.qsl, self.post_process = backend, qsl, post_process
        self.stopwatch, self.max_batchsize, self.workers = stopwatch, max_batchsize, workers
        self.first_batches: list[np.ndarray] = []
        """These are the seeds of the latest test's first batches."""
        self._watchdog = Watchdog()
        self._threads = ServingThreads(backend.concurrency - 1)  # the caller's thread serves too
        self._response_thread = ThreadPoolExecutor(1, "responding") if has_response_thread else None

    def warm_up(self, test: lg.TestSettings) -> WarmUp:
        """Runs warm-up batches outside LoadGen, at the batch size that the test will use."""
        is_offline = test.scenario == lg.TestScenario.Offline
        self._time_batches(0, 1, self.workers)
        size = (
            self._offline_batch_size(test)
            if is_offline
            else min(self.max_batchsize, query_size(test))
        )
        if self.backend.concurrency > self.workers:  # overlapping batches have buffers of their own
            self._time_batches(0, size, self.backend.concurrency)
        seconds: list[float] = []
        while sum(seconds) < _WARM_UP_SECONDS and len(seconds) < _MAX_WARM_UP_BATCHES:
            seconds.append(self._time_batches(len(seconds) * size, size, self.workers))
        return WarmUp(size, size * (self.workers if is_offline else 1) / statistics.median(seconds))

    def _offline_batch_size(self, test: lg.TestSettings) -> int:
        """Returns the largest batch size that an Offline test has the samples or time to fill."""
        size = min(self.max_batchsize, planned_samples(test, len(self.qsl)))
        is_timed = test.min_duration_ms and test.mode != lg.TestMode.AccuracyOnly
        if is_timed:
            size = min(self.max_batchsize, max(size, DEFAULT_BATCH_SIZE))
        while is_timed and size < self.max_batchsize:
            if 1e3 * self._time_batches(0, size, self.workers) > test.min_duration_ms:
                break
            size = min(2 * size, self.max_batchsize)
        return size

    def warm_up_for_bursts(self, test: lg.TestSettings) -> None:
        """Grows the buffers to fit the queries that arrive during one Server latency bound."""
        arrivals = math.ceil(test.server_target_qps * test.server_target_latency_ns / 1e9)
        if not test.min_duration_ms:
            arrivals = min(arrivals, planned_samples(test, len(self.qsl)))
        self._time_batches(0, min(arrivals, self.max_batchsize), self.backend.concurrency)

    def trial(self, test: lg.TestSettings, task: str) -> DetailLog:
        """Runs a test and discards its log files."""
        with TemporaryDirectory() as scratch:
            return self.run(test, task, Path(scratch))

    def run(
        self,
        test: lg.TestSettings,
        task: str,
        folder: Path,
        audit: Conf | None = None,
        trace: bool = False,
    ) -> DetailLog:
        """Runs a test and logs into `folder`. The calling thread is one of the serving threads."""
        sizes = self.max_batchsize, self.workers
        sut = SUT(self._predict, self.post_process, self.qsl, self.stopwatch, *sizes)
        logging = lg.LogSettings()
        logging.log_output.outdir = str(folder)
        logging.enable_trace = trace
        failures: list[BaseException] = []
        finished = Event()

        def stop() -> None:
            sut.stop()
            finished.set()

        def stop_if_it_fails(work: Callable[[], None]) -> None:
            try:
                work()
            except BaseException as error:
                failures.append(error)
                stop()

        def start(work: Callable[[], None]) -> Thread:
            thread = Thread(target=stop_if_it_fails, args=[work], daemon=True)
            thread.start()
            return thread

        def run_test() -> None:
            self._start_test(sut, test, logging, audit_file)
            stop()

        def defer(respond: Callable[[], None]) -> Future:
            assert self._response_thread
            return self._response_thread.submit(copy_context().run, stop_if_it_fails, respond)

        def serve() -> None:
            stop_if_it_fails(partial(sut.serve, defer if self._response_thread else None))

        self.stopwatch.take()
        with TemporaryDirectory() as scratch:
            # Given no name, LoadGen would look for audit.config in the working directory.
            audit_file = audit.write(Path(scratch) / "audit.config") if audit else ""
            serving = self._threads.start(serve)
            progress = partial(_show_progress, task, test, len(self.qsl), sut, finished)
            threads = [start(progress), start(run_test)]
            serve()
        if failures:
            raise failures[0]
        wait(serving)
        for thread in threads:
            thread.join()
        self.first_batches[:] = map(self.qsl.nodes_of, sut.first_batches)
        report_progress(task, 1.0)
        return DetailLog.read(folder / DETAIL_LOG)

    def _predict(self, seeds: np.ndarray) -> Output:
        with self._watchdog.batch():
            start = time.perf_counter()
            output = self.backend.predict(seeds)
            self.stopwatch.add_backend_time(time.perf_counter() - start)
        return output

    def _time_batches(self, first: int, size: int, batches: int) -> float:
        """Times `batches` concurrent batches."""
        start = time.perf_counter()
        seeds = self.qsl.nodes_of(np.arange(first, first + size) % len(self.qsl))

        def answer() -> None:
            classify = partial(self.post_process, self._predict(seeds), seeds)
            if self._response_thread:
                self._response_thread.submit(classify).result()
            else:
                classify()

        others = self._threads.start(answer, batches - 1)
        answer()
        for other in others:
            other.result()
        return time.perf_counter() - start

    def _start_test(
        self, sut: SUT, test: lg.TestSettings, logging: lg.LogSettings, audit_file: str
    ) -> None:
        loaded = loaded_samples(test, len(self.qsl))
        qsl_handle = lg.ConstructQSL(len(self.qsl), loaded, self.qsl.load, self.qsl.unload)
        sut_handle = lg.ConstructFastSUT(sut.issue, sut.flush)
        lg.StartTestWithLogSettings(sut_handle, qsl_handle, test, logging, audit_file)
        lg.DestroyFastSUT(sut_handle)
        lg.DestroyQSL(qsl_handle)


def _show_progress(
    task: str, test: lg.TestSettings, sample_count: int, sut: SUT, finished: Event
) -> None:
    start = time.perf_counter()
    samples, seconds = planned_samples(test, sample_count), planned_seconds(test, sample_count)
    while not finished.wait(_PROGRESS_SECONDS):
        if not sut.answered or test.mode == lg.TestMode.FindPeakPerformance:
            report_progress(task, 0.0)
            continue
        elapsed = time.perf_counter() - start
        total = max(elapsed * samples / sut.answered, seconds, elapsed)
        report_progress(task, min(elapsed / total, 0.99), total - elapsed)
