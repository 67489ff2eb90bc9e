"""Implements LoadGen's query sample library (QSL), and its system under test (SUT)."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from threading import Lock

import numpy as np

from rgat_bench.engine.requests import Answered, Here, Request, Stream
from rgat_bench.graph.links import Wanted
from rgat_bench.harness.loadgen import lg
from rgat_bench.harness.monitors import BatchTimer
from rgat_bench.harness.postprocess import PostProcess
from rgat_bench.harness.system import System

RESPOND = "respond"
SAMPLES_KEPT = 256
"""The first batches are kept until they hold this many, so that their work can be counted."""
_PREALLOCATED_RESPONSES = 1 << 16  # a larger batch allocates more during the test
_SET_ID = lg.QuerySampleResponse.id.fset


class QSL:
    """A sample is a node or a pair. Nothing is loaded ahead, as sampling and fetching are timed."""

    def __init__(
        self, nodes: np.ndarray, wanted: Wanted | None = None, times: np.ndarray | None = None
    ) -> None:
        self._wanted = wanted
        self._times = times
        self._nodes = nodes

    def __len__(self) -> int:
        return len(self._nodes)

    def request_for(self, indices: np.ndarray, stream: Stream, tags: Sequence[int]) -> Request:
        times = None if self._times is None else self._times[indices]
        return Request(self._nodes[indices], None, None, stream, tags, True, self._wanted, times)

    def load(self, indices: list[int]) -> None:
        pass

    unload = load


class SUT:
    """Serves one test. It hands LoadGen's samples to the system, and their responses back."""

    def __init__(
        self,
        system: System,
        qsl: QSL,
        post_process: PostProcess,
        timer: BatchTimer,
        response_thread: ThreadPoolExecutor | None,
        is_sequential: bool,
    ) -> None:
        """In a sequential test, LoadGen issues no query until the one before has been answered."""
        self._here: Here = "if idle" if is_sequential else "never"
        self._system = system
        self._qsl = qsl
        self._post_process = post_process
        self._response_thread = response_thread
        self._lock = Lock()
        self._responders = SimpleQueue[_Responder]()  # waiting for one keeps outputs from piling up
        capacity = min(system.max_batchsize, _PREALLOCATED_RESPONSES)
        for _ in range(system.concurrency):
            self._responders.put(_Responder(capacity, post_process.no_responses))
        self._first_batches: dict[int, np.ndarray] = {}
        self.stream = Stream(self._receive, timer=timer)
        self.answered = 0

    def issue(self, query_ids: list[int], indices: list[int]) -> None:
        """LoadGen's callback. An error ends the stream, since an exception would crash LoadGen."""
        numbers = np.fromiter(indices, np.int64, len(indices))
        self._system.submit([self._qsl.request_for(numbers, self.stream, query_ids)], self._here)

    def flush(self) -> None:
        pass

    def finish(self) -> list[np.ndarray]:
        """Waits for the last responses, and returns the nodes of the first batches."""
        for _ in range(self._system.concurrency):
            self._responders.get()
        del self.stream  # it refers back to this, and the cycle would keep the engine's features
        batches = [ids for _, ids in sorted(self._first_batches.items())]
        return batches[: 1 + np.searchsorted(np.cumsum(list(map(len, batches))), SAMPLES_KEPT)]

    def _receive(self, batch: Answered) -> None:
        if batch.number < SAMPLES_KEPT:
            self._first_batches[batch.number] = batch.ids
        respond = partial(self._respond, self._responders.get(), batch)
        if self._response_thread:
            self._response_thread.submit(copy_context().run, respond)
        else:
            respond()

    def _respond(self, responder: "_Responder", batch: Answered) -> None:
        try:
            with self._system.stopwatch(RESPOND):
                responder.send(batch.tags, self._post_process(batch.output, batch.ids))
            with self._lock:
                self.answered += len(batch.ids)
        except BaseException as error:
            self.stream.end(error)
        finally:
            self._responders.put(responder)


class _Responder:
    """Reuses its response objects, which cost far more to create than to fill."""

    def __init__(self, capacity: int, like: np.ndarray) -> None:
        self._values = like
        self._allocate(capacity)

    def send(self, ids: list[int], values: np.ndarray) -> None:
        if len(ids) > len(self._responses):
            self._allocate(max(len(ids), 2 * len(self._responses)))
        self._values[: len(ids)] = values
        responses = self._responses[: len(ids)]
        deque(map(_SET_ID, responses, ids), maxlen=0)
        lg.QuerySamplesComplete(responses)  # copies the data before it returns

    def _allocate(self, capacity: int) -> None:
        self._values = np.zeros((capacity, *self._values.shape[1:]), self._values.dtype)
        first = self._values.ctypes.data
        size = self._values[0].nbytes
        self._responses = [
            lg.QuerySampleResponse(0, first + size * i, size) for i in range(capacity)
        ]
