"""Runs LoadGen tests on a system under test.

LoadGen cannot be interrupted, and a test whose backend fails never ends. LoadGen therefore runs on
a daemon thread, which is abandoned on failure, in a process that then exits.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Barrier, Thread
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.engine.requests import Answered, Stream
from rgat_bench.graph.scoring import Scoring
from rgat_bench.harness.conf import Conf
from rgat_bench.harness.loadgen import lg
from rgat_bench.harness.logs import DETAIL_LOG, DetailLog
from rgat_bench.harness.monitors import BatchTimer, warn_when_stuck
from rgat_bench.harness.plan import loaded_samples, planned_samples, planned_seconds, query_size
from rgat_bench.harness.postprocess import PostProcess, PostProcessIGBH
from rgat_bench.harness.sut import QSL, SUT
from rgat_bench.harness.system import System
from rgat_bench.options.settings import DEFAULT_BATCH_SIZE
from rgat_bench.records.progress import report_progress

_PROGRESS_SECONDS = 0.5
_WARM_UP_SECONDS = 0.5
_MAX_WARM_UP_BATCHES = 20


class WarmUp(NamedTuple):
    batch_size: int
    samples_per_second: float


class Runner:
    def __init__(
        self,
        system: System,
        qsl: QSL,
        post_process: PostProcess,
        has_response_thread: bool = False,
        take_client_limit: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`take_client_limit` says how a client has held the system back since its last call."""
        self.system = system
        self.qsl = qsl
        self.post_process = post_process
        self._take_client_limit = take_client_limit
        self._timer = BatchTimer(system.stopwatch)
        self.first_batches: list[np.ndarray] = []
        """These are the seeds of the latest test's first batches."""
        self.client_limit: str | None = None
        """Says how our own client limited the latest test of an endpoint, if it did."""
        self._warm_up_numbers = itertools.count(-1, -1)  # so that a test's fresh draws are new
        self._response_thread = ThreadPoolExecutor(1, "responding") if has_response_thread else None
        Thread(target=warn_when_stuck, args=[system, self._timer], daemon=True).start()

    @classmethod
    def for_task(cls, system: System, scoring: Scoring, **options: Any) -> "Runner":
        """Takes the samples from the task that is scored."""
        dataset = scoring.dataset
        qsl = QSL(dataset.task.samples, dataset.task.wanted, dataset.sample_moments())
        return cls(system, qsl, PostProcessIGBH(scoring, system.find_cause), **options)

    def warm_up(self, test: lg.TestSettings) -> WarmUp:
        """Runs warm-up batches outside LoadGen, at the batch size that the test will use."""
        is_offline = test.scenario == lg.TestScenario.Offline
        self._time_batches(0, 1, self.system.workers)
        size = (
            self._offline_batch_size(test)
            if is_offline
            else min(self.system.max_batchsize, query_size(test))
        )
        # Overlapping batches have buffers of their own.
        if self.system.concurrency > self.system.workers:
            self._time_batches(0, size, self.system.concurrency)
        seconds: list[float] = []
        while sum(seconds) < _WARM_UP_SECONDS and len(seconds) < _MAX_WARM_UP_BATCHES:
            seconds.append(self._time_batches(len(seconds) * size, size, self.system.workers))
        return WarmUp(
            size, size * (self.system.workers if is_offline else 1) / statistics.median(seconds)
        )

    def _offline_batch_size(self, test: lg.TestSettings) -> int:
        """Returns the largest batch size that an Offline test has the samples or time to fill."""
        size = min(self.system.max_batchsize, planned_samples(test, len(self.qsl)))
        is_timed = test.min_duration_ms and test.mode != lg.TestMode.AccuracyOnly
        if is_timed:
            size = min(self.system.max_batchsize, max(size, DEFAULT_BATCH_SIZE))
        while is_timed and size < self.system.max_batchsize:
            if 1e3 * self._time_batches(0, size, self.system.workers) > test.min_duration_ms:
                break
            size = min(2 * size, self.system.max_batchsize)
        return size

    def warm_up_for_bursts(self, test: lg.TestSettings) -> None:
        """Grows the buffers to fit the queries that arrive during one Server latency bound."""
        arrivals = math.ceil(test.server_target_qps * test.server_target_latency_ns / 1e9)
        if not test.min_duration_ms:
            arrivals = min(arrivals, planned_samples(test, len(self.qsl)))
        self._time_batches(0, min(arrivals, self.system.max_batchsize), self.system.concurrency)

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
        """Runs a test and logs into `folder`."""
        is_sequential = test.scenario in (lg.TestScenario.SingleStream, lg.TestScenario.MultiStream)
        sut = SUT(
            self.system,
            self.qsl,
            self.post_process,
            self._timer,
            self._response_thread,
            is_sequential,
        )
        logging = lg.LogSettings()
        logging.log_output.outdir = str(folder)
        logging.enable_trace = trace

        def run_test() -> None:
            try:
                self._start_test(sut, test, logging, audit_file)
            except BaseException as error:
                sut.stream.end(error)
            sut.stream.end()

        self.system.stopwatch.take()
        self._take_client_limit()  # starts its measurement afresh
        with TemporaryDirectory() as scratch:
            # Given no name, LoadGen would look for audit.config in the working directory.
            audit_file = audit.write(Path(scratch) / "audit.config") if audit else ""
            progress = partial(_show_progress, task, test, len(self.qsl), sut)
            threads = [Thread(target=work, daemon=True) for work in (progress, run_test)]
            for thread in threads:
                thread.start()
            self.system.wait(sut.stream)
        self.client_limit = self._take_client_limit()
        for thread in threads:
            thread.join()
        self.first_batches = sut.finish()
        report_progress(task, 1.0)
        return DetailLog.read(folder / DETAIL_LOG)

    def _time_batches(self, first: int, size: int, batches: int) -> float:
        """Times `batches` concurrent batches. Threads meet at the end, so none takes two."""
        start = time.perf_counter()
        meeting = Barrier(batches if self.system.has_thread_for_each_batch else 1)
        answered: list[int] = []
        indices = np.tile(np.arange(first, first + size) % len(self.qsl), batches)

        def classify(batch: Answered) -> None:
            if self._response_thread:
                self._response_thread.submit(self.post_process, batch.output, batch.ids).result()
            else:
                self.post_process(batch.output, batch.ids)
            answered.append(len(batch.ids))
            meeting.wait()
            if sum(answered) == len(indices):
                with suppress(InvalidStateError):  # another of the batches may have come first
                    done.set_result(None)

        done = Future[None]()
        done.add_done_callback(lambda _: meeting.abort())
        stream = Stream(classify, self._warm_up_numbers, self._timer, done)
        request = self.qsl.request_for(indices, stream, range(len(indices)))
        request.batch_size = size
        self.system.submit([request])
        self.system.wait(stream)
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


def _show_progress(task: str, test: lg.TestSettings, sample_count: int, sut: SUT) -> None:
    start = time.perf_counter()
    samples = planned_samples(test, sample_count)
    seconds = planned_seconds(test, sample_count)
    while not wait([sut.stream.done], _PROGRESS_SECONDS).done:
        if not sut.answered or test.mode == lg.TestMode.FindPeakPerformance:
            report_progress(task, 0.0)
            continue
        elapsed = time.perf_counter() - start
        total = max(elapsed * samples / sut.answered, seconds, elapsed)
        report_progress(task, min(elapsed / total, 0.99), total - elapsed)
