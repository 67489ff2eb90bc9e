"""Implements LoadGen's system under test (SUT), which queues, batches and answers samples."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from threading import Condition

import numpy as np

from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.harness.loadgen import lg
from rgat_bench.harness.postprocess import RESPONSE_TYPE, Output
from rgat_bench.harness.qsl import QSL
from rgat_bench.sampling.batch_number import BATCH_NUMBER

RESPOND = "respond"
SAMPLES_KEPT = 256
"""The first batches are kept until they hold this many, so that their work can be counted."""
_PREALLOCATED_RESPONSES = 1 << 16  # a larger batch allocates more during the test
_SET_ID = lg.QuerySampleResponse.id.fset


class SUT:
    """Serves one test. A free worker takes whatever is waiting, in order, and never waits for more.

    So Offline's batches are full, and Server's grow with the load.
    """

    def __init__(
        self,
        predict: Callable[[np.ndarray], Output],
        post_process: Callable[[Output, np.ndarray], np.ndarray],
        qsl: QSL,
        stopwatch: Stopwatch,
        max_batchsize: int,
        workers: int,
    ) -> None:
        self._predict, self._post_process = predict, post_process
        self._qsl = qsl
        self._max_batchsize = max_batchsize
        self._workers = workers
        self._stopwatch = stopwatch
        self._changed = Condition()
        self._queries: deque[tuple[list[int], list[int]]] = deque()
        self._taken_from_first = 0
        self._stopped = False
        self._samples_kept = 0
        self._batch_numbers = itertools.count()
        self.first_batches: list[list[int]] = []
        self.answered = 0

    def issue(self, ids: list[int], indices: list[int]) -> None:
        """LoadGen's callback. It only queues, because an exception here would crash LoadGen."""
        with self._changed:
            self._queries.append((ids, indices))
            self._changed.notify()

    def flush(self) -> None:
        pass

    def serve(self, defer: Callable[[Callable[[], None]], Future] | None = None) -> None:
        """Answers batches until `stop`. Each of the backend's threads runs this.

        `defer` starts a response on another thread, while this one goes on to the next batch.
        """
        responder = _Responder(min(self._max_batchsize, _PREALLOCATED_RESPONSES))
        previous = None
        while batch := self._next_batch():
            ids, indices = batch
            seeds = self._qsl.nodes_of(indices)
            respond = partial(self._respond, responder, ids, seeds, self._predict(seeds))
            if not defer:
                respond()
            else:
                if previous:  # so that outputs cannot pile up
                    previous.result()
                previous = defer(respond)
            del respond  # frees the output before the next batch
        if previous:
            previous.result()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _respond(
        self, responder: "_Responder", ids: list[int], seeds: np.ndarray, output: Output
    ) -> None:
        with self._stopwatch(RESPOND):
            responder.send(ids, self._post_process(output, seeds))
        with self._changed:
            self.answered += len(ids)

    def _batch_size(self, query_size: int) -> int:
        """Splits a query into equal batches, the same number per worker, so all finish together."""
        if 1 in (self._workers, query_size):
            return self._max_batchsize
        rounds = math.ceil(query_size / (self._workers * self._max_batchsize))
        return math.ceil(query_size / (self._workers * rounds))

    def _next_batch(self) -> tuple[list[int], list[int]] | None:
        ids: list[int] = []
        indices: list[int] = []
        with self._changed:
            self._changed.wait_for(lambda: self._queries or self._stopped)
            if self._stopped:
                return None
            size = self._batch_size(len(self._queries[0][0]))
            while self._queries and (room := size - len(ids)):
                query_ids, query_indices = self._queries[0]
                span = slice(self._taken_from_first, self._taken_from_first + room)
                ids += query_ids[span]
                indices += query_indices[span]
                self._taken_from_first = span.stop
                if span.stop >= len(query_ids):
                    self._queries.popleft()
                    self._taken_from_first = 0
            if self._queries:
                self._changed.notify()
            BATCH_NUMBER.set(next(self._batch_numbers))
            if self._samples_kept < SAMPLES_KEPT:
                self.first_batches.append(indices)
                self._samples_kept += len(indices)
        return ids, indices


class _Responder:
    """Reuses its response objects, which cost far more to create than to fill."""

    def __init__(self, capacity: int) -> None:
        self._allocate(capacity)

    def send(self, ids: list[int], classes: np.ndarray) -> None:
        if len(ids) > len(self._responses):
            self._allocate(max(len(ids), 2 * len(self._responses)))
        self._classes[: len(ids)] = classes
        responses = self._responses[: len(ids)]
        deque(map(_SET_ID, responses, ids), maxlen=0)
        lg.QuerySamplesComplete(responses)  # copies the data before it returns

    def _allocate(self, capacity: int) -> None:
        self._classes = np.zeros(capacity, RESPONSE_TYPE)
        first, size = self._classes.ctypes.data, RESPONSE_TYPE.itemsize
        self._responses = [
            lg.QuerySampleResponse(0, first + size * i, size) for i in range(capacity)
        ]
