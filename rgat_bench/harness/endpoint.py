"""Sends LoadGen's queries to an endpoint, each as a request of its own."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.endpoints.client import EndpointClient
from rgat_bench.endpoints.client_connections import Exchange, Outcome, Reply
from rgat_bench.endpoints.client_load import ClientLoad
from rgat_bench.engine.batches import tags_of
from rgat_bench.engine.requests import Answered, Here, Piece, Request, Stream

_WAITING = "wait for the endpoint"


class Questions(Protocol):
    def message_for(self, ids: np.ndarray, moments: np.ndarray | None) -> bytes: ...

    def answer_in(self, outcome: Outcome, ids: np.ndarray) -> np.ndarray:
        """Returns a row for each id, or raises RunError."""


class Endpoint:
    """Is a `System` with no graph and no model. All its work is on the client's event loop."""

    workers = 1
    has_thread_for_each_batch = False

    def __init__(self, client: EndpointClient, questions: Questions, max_batchsize: int) -> None:
        self.client = client
        self.max_batchsize = max_batchsize
        self.concurrency = client.concurrency
        self.stopwatch = Stopwatch()
        self.load = ClientLoad(client.concurrency)
        self.is_closed = False
        self._questions = questions
        self._answered: dict[int, list[tuple[Piece, np.ndarray]]] = {}
        """Has what came in this turn of the loop, by the identity of its stream."""

    def submit(self, requests: Sequence[Request], here: Here = "never") -> None:
        for request in requests:
            assert request.stream
            self.client.pool.submit(self._exchanges(request, request.stream))

    def wait(self, stream: Stream) -> None:
        try:
            stream.done.result()
        finally:
            stream.end()  # after Ctrl-C

    def find_cause(self, ids: np.ndarray) -> str:
        return "the endpoint has given them so"

    def close(self) -> None:
        self.is_closed = True
        self.client.close()

    def _exchanges(self, request: Request, stream: Stream) -> Iterator[Exchange]:
        size = request.batch_size or self.max_batchsize
        try:
            while request.taken < len(request.ids) and not stream.done.done():
                piece = request.take(size)
                message = self._questions.message_for(piece.ids, piece.times)
                yield message, partial(self._receive, stream, piece)
        except Exception as error:
            stream.end(error)

    def _receive(self, stream: Stream, piece: Piece, outcome: Outcome) -> None:
        try:
            rows = self._questions.answer_in(outcome, piece.ids)
        except Exception as error:
            stream.end(error)
            return
        assert isinstance(outcome, Reply)
        self.load.add_request(len(piece.ids), outcome.seconds)
        self.stopwatch.add(_WAITING, outcome.seconds)
        if id(stream) not in self._answered:
            self._answered[id(stream)] = []
            self.client.pool.loop.call_soon(self._hand_over, stream)
        self._answered[id(stream)].append((piece, rows))

    def _hand_over(self, stream: Stream) -> None:
        """Answers that came together go on together, since each call costs more than a request."""
        pieces, rows = zip(*self._answered.pop(id(stream)), strict=True)
        try:
            ids = np.concatenate([piece.ids for piece in pieces])
            number = next(stream.batch_numbers)
            stream.receive(Answered(number, ids, tags_of(pieces), np.concatenate(rows)))
        except Exception as error:
            stream.end(error)
