"""Sends LoadGen's queries to an endpoint, each as a request of its own."""

from collections.abc import Sequence

import numpy as np

from rgat_bench.backends.base import Batch
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.endpoints.client import EndpointClient
from rgat_bench.engine.requests import Here, Request, Stream
from rgat_bench.engine.scheduler import Scheduler


class Endpoint:
    """Is a `System` with no graph and no model. It has a thread for each connection."""

    workers = 1
    keeps_calls_apart = takes_additions = takes_any_thread = False

    def __init__(self, client: EndpointClient, max_batchsize: int) -> None:
        self.client = client
        self.max_batchsize = max_batchsize
        self.concurrency = client.concurrency
        self.stopwatch = Stopwatch()
        self.is_closed = False
        self._scheduler = Scheduler("endpoint")
        self._scheduler.start_threads(self.concurrency)

    def submit(self, requests: Sequence[Request], here: Here = "never") -> None:
        for request in requests:
            request.backend = self
            request.batch_size = request.batch_size or self.max_batchsize
            self._scheduler.submit(request)

    def answer_batch(self, batch: Batch) -> np.ndarray:
        with self.stopwatch("wait for the endpoint"):
            return self.client.predict(batch.ids)

    def wait(self, stream: Stream) -> None:
        self._scheduler.serve_stream(stream, lends_thread=False)

    def find_cause(self, ids: np.ndarray) -> str:
        return "the endpoint has given them so"

    def close(self) -> None:
        self.is_closed = True
        self._scheduler.close()
        self.client.close()
