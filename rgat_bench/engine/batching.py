"""Queues the ids that clients submit, and cuts them into batches."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Condition
from typing import NamedTuple

import numpy as np

from rgat_bench.engine.answers import Output
from rgat_bench.errors import InputError


@dataclass(frozen=True)
class Client:
    """Receives answers. Only one client's ids are ever merged into a batch."""

    answered: Callable[["Batch", Output], None]
    """Runs on the thread that computed the batch, and so on several threads at once."""
    batch_numbers: Iterator[int] = field(default_factory=itertools.count)
    """With `--draws fresh`, a batch's number decides its edges."""
    done: Future[None] = field(default_factory=Future)

    def end(self, error: BaseException | None = None) -> None:
        """Drops the client's ids that are still waiting. Only the first call counts."""
        with suppress(InvalidStateError):
            if error is None:
                self.done.set_result(None)
            else:
                self.done.set_exception(error)


class Batch(NamedTuple):
    client: Client
    number: int
    ids: np.ndarray
    tags: list[int]
    """The client gave one of these with each id, to recognise its answer by."""


@dataclass
class _Request:
    client: Client
    ids: np.ndarray
    tags: Sequence[int]
    batch_size: int
    taken: int = 0


class Batcher:
    """A free thread takes whatever is waiting, in order, and never waits for more.

    So a large request's batches are full, and small requests' batches grow with the load.
    """

    def __init__(self) -> None:
        self._changed, self._requests = Condition(), deque[_Request]()
        self.closed = Future[None]()

    def put(self, client: Client, ids: np.ndarray, tags: Sequence[int], batch_size: int) -> None:
        with self._changed:
            if self.closed.done():
                client.end(InputError("the engine has been closed"))
            elif len(ids):
                self._requests.append(_Request(client, ids, tags, batch_size))
                self._changed.notify()

    def batches(self, until: Future[None]) -> Iterator[Batch]:
        """Yields batches to one thread, until the future is done and nothing is waiting."""
        until.add_done_callback(self._wake_all)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._has_requests() or until.done())
                if not self._requests:
                    return
                batch = self._next_batch()
            yield batch

    def close(self) -> bool:
        """Returns whether it was still open."""
        with self._changed, suppress(InvalidStateError):
            self.closed.set_result(None)
            return True
        return False

    def _has_requests(self) -> bool:
        while self._requests and self._requests[0].client.done.done():
            self._requests.popleft()
        return bool(self._requests)

    def _next_batch(self) -> Batch:
        requests, parts, tags = self._requests, [], list[int]()
        client, size = requests[0].client, requests[0].batch_size
        while requests and requests[0].client is client and len(tags) < size:
            request = requests[0]
            span = slice(request.taken, request.taken + size - len(tags))
            parts.append(request.ids[span])
            tags += request.tags[span]
            request.taken = span.stop
            if request.taken >= len(request.ids):
                requests.popleft()
        if requests:
            self._changed.notify()
        return Batch(client, next(client.batch_numbers), np.concatenate(parts), tags)

    def _wake_all(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()
