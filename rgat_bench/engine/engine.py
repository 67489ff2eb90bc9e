"""Answers node ids with a backend, here or in workers. LoadGen and `Predictor` both call this."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing
from functools import partial
from threading import Thread, current_thread, get_ident
from typing import Any

import numpy as np

from rgat_bench.backends.base import Step, Workload
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.answers import Output, on_the_host
from rgat_bench.engine.batching import Batch, Batcher, Client, is_small
from rgat_bench.engine.calls import Call, Job, Piece, Pieces
from rgat_bench.engine.loading import Description
from rgat_bench.engine.resolve import Choices, resolve
from rgat_bench.engine.settings import EngineSettings
from rgat_bench.engine.starting import start_backend
from rgat_bench.engine.waking import Line, Server, Sleeper
from rgat_bench.errors import RunError
from rgat_bench.graph.additions import Additions
from rgat_bench.sampling.sampler import BATCH_NUMBER, drops_edges


class Engine:
    """Any thread may submit ids. At most `concurrency` threads call the backend at once.

    For most backends a thread's first batch is slow, since it starts a team of OpenMP threads and
    takes a cuBLAS handle. So the same threads make every call, and an engine that owns its process
    counts the thread that waits for it as one of them.
    """

    def __init__(
        self, choices: Choices, is_checked: bool = True, workload: Workload | None = None
    ) -> None:
        """Loads the graph, unless a `workload` has it already, and starts the backend."""
        self.stopwatch = Stopwatch()
        self.choices, self.backend = start_backend(choices, self.stopwatch, workload, is_checked)
        self.concurrency = self.backend.concurrency
        self.max_batchsize = choices.request.max_batchsize
        self.workers = self.backend.worker_count
        """This many batches are computed in parallel, each at full speed."""
        self.batch_starts: dict[int, float] = {}
        """Says when each busy thread began its batch, by `time.monotonic`."""
        self.last_batch_seconds: float | None = None
        self._batcher = Batcher(
            self.concurrency, self.backend.keeps_calls_apart, self.backend.merges_queries
        )
        self._line, self._seconds_per_id = Line(), math.inf
        count = self.concurrency - 1 if choices.owns_process else self.concurrency
        self._threads = [
            Thread(target=self._serve, args=[self._batcher.closed], name="engine", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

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
        self._batcher.put_ids(client, ids, tags, batch_size or self._even_batch_size(len(ids)))

    def answer_now(self, client: Client, ids: np.ndarray, tags: list[int]) -> None:
        """Is `submit` for a client that sends nothing until it has these answers."""
        token, is_one_batch = object(), len(ids) <= self.max_batchsize
        try:
            if is_one_batch and self._takes_turn_here(token):
                self._answer_client(Batch(client, next(client.batch_numbers), ids, tags))
            else:
                self.submit(client, ids, tags)
        finally:
            self._batcher.end_turn(token)

    def wait(self, client: Client) -> None:
        """Returns once the client has ended, or raises its error."""
        try:
            if self.choices.owns_process:
                self._serve(client.done)
            if (error := client.done.exception()) is not None:
                raise error
        finally:
            client.end()  # after Ctrl-C

    def predict(self, ids: np.ndarray) -> np.ndarray:
        """Returns the backend's answers for one or more ids, in order."""
        size, token = self.max_batchsize, object()
        if len(ids) > size:
            with self._batcher.long_call():
                output = self.backend.predict_at_once(ids, self._run_step)
                return self._wait_for(Call, ids, size) if output is None else _rows_of(output, ids)
        try:
            if self._takes_turn_here(token, is_small(len(ids), size)):
                number = next(self._batcher.call_numbers)
                return _rows_of(self._timed(number, self.backend.predict, ids), ids)
        finally:
            self._batcher.end_turn(token)
        return self._wait_for(Call, ids, size)

    def start(self, calls: list[Call], spare_seconds: float) -> None:
        """Starts calls of a batch or less each, for a caller that cannot wait for them.

        If the engine is idle and should need under `spare_seconds`, it answers them on this thread.
        """
        token, count = object(), sum(call.waiting for call in calls)
        try:
            is_brief = (
                self.backend.takes_any_thread and count * self._seconds_per_id < spare_seconds
            )
            if is_brief and (merged := self._batcher.take_pieces_if_idle(token, calls)):
                return self._answer_calls(*merged)
        finally:
            self._batcher.end_turn(token)
        for call in calls:
            self._batcher.put(call)
        return None

    def start_grown(
        self, ids: np.ndarray, additions: Additions, finished: Callable[[], object]
    ) -> Job:
        """Queues a batch or less, for a caller that cannot wait for it."""
        self._batcher.put(job := Job(partial(self._grown_batch, ids, additions), finished))
        return job

    def predict_grown(self, ids: np.ndarray, additions: Additions) -> np.ndarray:
        """Returns the answers on the graph with nodes and edges added for this call alone."""
        size = self.max_batchsize
        if len(ids) <= size:
            return self._in_turn(partial(self._grown_batch, ids, additions))
        if self._keeps_every_edge():  # batches would each compute the same neighbours again
            size = len(ids)
        with self._batcher.long_call():
            batches = np.split(ids, range(size, len(ids), size))
            return np.concatenate(
                [self._in_turn(partial(self._grown_batch, b, additions)) for b in batches]
            )

    def in_pieces(
        self, ids: np.ndarray, size: int, report: Callable[[float], None]
    ) -> Iterator[np.ndarray]:
        """Yields the answers for about `size` ids at a time, and reports the share computed."""

        def run(step: Step) -> None:
            self._run_step(step)
            report(step.share_done)

        with self._batcher.long_call():
            is_sorted = (ids[1:] > ids[:-1]).all()
            distinct, places = (ids, None) if is_sorted else np.unique(ids, return_inverse=True)
            whole = (
                self.backend.predict_at_once(distinct, run) if self._keeps_every_edge() else None
            )
            if whole is None:
                size = self.max_batchsize * max(self.concurrency, size // self.max_batchsize)
            else:
                rows = _rows_of(whole, distinct)
            for start in range(0, len(ids), size):
                span = slice(start, start + size)
                if whole is None:
                    yield self._wait_for(Call, ids[span], self.max_batchsize)
                    report(min(1.0, span.stop / len(ids)))
                else:
                    yield rows[span if places is None else places[span]]

    def paused(self) -> AbstractContextManager[None]:
        """No call is under way within the block, so each sees all that it changes or none."""
        return self._batcher.paused()

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls `function(local_backend, *arguments)` here, or else in the first worker."""
        return self.backend.call(function, *arguments)

    def describe(self) -> Description:
        return self.backend.describe()

    def close(self) -> None:
        """Waits for what was submitted, unless it owns the process, which is then about to end."""
        is_first = self._batcher.close(waits=not self.choices.owns_process)
        if not self.choices.owns_process:
            for thread in set(self._threads) - {current_thread()}:
                thread.join()
        if is_first:
            self.backend.close()

    def _takes_turn_here(self, token: object, small: bool = False) -> bool:
        return self.backend.takes_any_thread and self._batcher.take_turn_if_idle(token, small)

    def _keeps_every_edge(self) -> bool:
        dataset = self.choices.dataset
        return not drops_edges(dataset.graph, dataset.seed_type, self.choices.inputs.fanouts)

    def _grown_batch(self, ids: np.ndarray, additions: Additions) -> np.ndarray:
        BATCH_NUMBER.set(next(self._batcher.call_numbers))
        return _rows_of(self.backend.predict_grown(ids, additions), ids)

    def _run_step(self, step: Step) -> None:
        self._in_turn(step.run)

    def _in_turn(self, function: Callable[[], Any]) -> Any:
        token = object()
        try:
            if self._takes_turn_here(token):
                return self._timed(None, function)
        finally:
            self._batcher.end_turn(token)
        return self._wait_for(Job, function)

    def _wait_for(self, kind: Callable[..., Call | Job], *arguments: object) -> Any:
        waiter = Server(self._serve) if self.choices.owns_process else Sleeper(self._line)
        pending = kind(*arguments, waiter.wake)
        try:
            self._batcher.put(pending)
            waiter.wait()
        finally:
            waiter.leave()
            pending.end()  # after Ctrl-C
        return pending.result()

    def _serve(self, until: Future[None]) -> None:
        with closing(self._batcher.work(until)) as queue:
            for work in queue:
                match work:
                    case Pieces(number, pieces):
                        self._answer_calls(number, pieces)
                    case Batch():
                        self._answer_client(work)
                    case Job():
                        self._answer_job(work)

    def _answer_client(self, batch: Batch) -> None:
        try:
            batch.client.answered(batch, self._timed(batch.number, self.backend.predict, batch.ids))
        except BaseException as error:
            batch.client.end(error)

    def _answer_job(self, job: Job) -> None:
        try:
            job.answer(self._timed(None, job.function))
        except BaseException as error:
            job.end(error)

    def _answer_calls(self, number: int, pieces: list[Piece]) -> None:
        """If merged calls fail, each is tried alone, so that an error reaches only its cause."""
        start = time.thread_time()  # the clock would also count the wait for Python's lock
        try:
            if len(pieces) == 1:
                output = self._timed(number, self.backend.predict, ids := pieces[0].ids)
            else:
                ids = np.concatenate([piece.ids for piece in pieces])
                calls = np.arange(len(pieces)).repeat([len(piece.ids) for piece in pieces])
                output = self._timed(number, self.backend.predict_apart, ids, calls)
            rows, first = _rows_of(output, ids), 0
            self._seconds_per_id = (time.thread_time() - start) / len(ids)
        except BaseException as error:
            if len(pieces) == 1:
                return pieces[0].call.end(error)
        else:
            for call, place, own in pieces:
                call.answer(place, rows[first : first + len(own)])
                first += len(own)
            return None
        for piece in pieces:
            self._answer_calls(number, [piece])

    def _timed(self, number: int | None, function: Callable[..., Any], *arguments: object) -> Any:
        BATCH_NUMBER.set(number)
        start = self.batch_starts[get_ident()] = time.monotonic()
        try:
            return function(*arguments)
        finally:
            self.batch_starts.pop(get_ident(), None)
            self.last_batch_seconds = seconds = time.monotonic() - start
            self.stopwatch.add_backend_time(seconds)

    def _even_batch_size(self, count: int) -> int:
        """Splits ids into equal batches, the same number per worker, so all finish together."""
        if self.workers == 1 or count <= 1:
            return self.max_batchsize
        rounds = math.ceil(count / (self.workers * self.max_batchsize))
        return math.ceil(count / (self.workers * rounds))


def _rows_of(output: Output, ids: np.ndarray) -> np.ndarray:
    if (rows := on_the_host(output)).shape[:1] != ids.shape:
        raise RunError(f"the backend answered {len(ids)} ids with {list(rows.shape)}")
    return rows
