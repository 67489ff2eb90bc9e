"""Queues what clients and callers submit, cuts it into batches, and gives those their turns."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Condition, RLock, get_ident
from typing import NamedTuple

import numpy as np

from rgat_bench.engine.answers import Output
from rgat_bench.engine.calls import Call, Job, Piece, Pieces
from rgat_bench.errors import InputError

_SMALL_SHARE = 1 / 16  # of a batch


@dataclass(frozen=True)
class Client:
    """Receives a stream of answers, as LoadGen does. Its ids share batches only with each other."""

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

    @property
    def has_ended(self) -> bool:
        return self.client.done.done()

    def end(self, error: BaseException) -> None:
        self.client.end(error)


Work = Batch | Pieces | Job


class Batcher:
    """A free thread takes whatever is waiting, in order, and never waits for more.

    So a large request's batches are full, and small requests' batches grow with the load. A call
    that needs more batches goes to the back of the queue after each. Only one batch of small calls
    runs at a time, since two would be half the size and pay every overhead twice.
    """

    def __init__(self, concurrency: int, merges_calls: bool, merges_queries: bool = True) -> None:
        self._concurrency, self._merges_calls = concurrency, merges_calls
        self._merges_queries = merges_queries
        self._lock, self._queue = RLock(), deque[_Request | Call | Job]()
        self._changed, self._quieter = Condition(self._lock), Condition(self._lock)
        # These map a token to its thread, so that giving one up twice does no harm.
        self._turns: dict[object, int] = {}
        self._long_calls: dict[object, int] = {}
        self._pauses: dict[object, int] = {}
        self._small_turn: object = None
        self._is_closing, self.closed = False, Future[None]()
        self.call_numbers = itertools.count()

    def put_ids(
        self, client: Client, ids: np.ndarray, tags: Sequence[int], batch_size: int
    ) -> None:
        if len(ids):
            self.put(_Request(client, ids, tags, batch_size))

    def put(self, waiting: _Request | Call | Job) -> None:
        with self._lock:
            if self._refuses_this_thread():
                waiting.end(_closed())
            else:
                self._queue.append(waiting)
                if self._may_start():
                    self._changed.notify()

    def take_turn_if_idle(self, token: object, small: bool) -> bool:
        """Lets a caller use the backend itself, until it calls `end_turn`."""
        with self._lock:
            if self._turns or self._queue or self._pauses or self._refuses_this_thread():
                return False
            self._begin_turn(token, small and self._merges_calls)
            return True

    def take_pieces_if_idle(self, token: object, calls: list[Call]) -> Pieces | None:
        """Merges small calls for a caller that will answer them itself, if they fit one batch."""
        fit = sum(call.waiting for call in calls) <= calls[0].batch_size
        if not (fit and self._merges_calls and self.take_turn_if_idle(token, small=True)):
            return None
        return Pieces(next(self.call_numbers), [call.next_piece() for call in calls])

    def end_turn(self, token: object) -> None:
        with self._lock:
            if self._give_up(self._turns, token) and self._queue:
                self._changed.notify()

    @contextmanager
    def long_call(self) -> Iterator[None]:
        """Keeps the queue open for this thread, which has several things to put in it."""
        token = object()
        try:
            with self._lock:
                self._quieter.wait_for(lambda: not self._pauses)
                if self._is_closing:
                    raise _closed()
                self._long_calls[token] = get_ident()
            yield
        finally:
            with self._lock:
                self._give_up(self._long_calls, token)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Runs the block between calls. Small calls go on while it waits for the long ones."""
        token = object()
        try:
            with self._lock:
                if self._is_closing:
                    raise _closed()
                self._pauses[token] = get_ident()
                self._quieter.wait_for(lambda: not (self._long_calls or self._turns))
            yield
        finally:
            with self._lock:
                self._give_up(self._pauses, token)
                self._changed.notify_all()

    def work(self, until: Future[None]) -> Generator[Work, None, None]:
        """Yields work to one thread, until the future is done and nothing is waiting."""
        until.add_done_callback(self._wake_all)
        token = object()
        try:
            while True:
                with self._lock:
                    self._give_up(self._turns, token)
                    while not self._may_start():
                        if until.done() and not self._queue:
                            self._changed.notify_all()  # others may have waited for a turn
                            return
                        self._changed.wait()
                    self._begin_turn(token, self._is_next_small())
                    work = [self._next_work()]
                yield work.pop()  # so that an idle thread holds on to no answers
        finally:
            self.end_turn(token)

    def close(self, waits: bool) -> bool:
        """Returns whether it was still open. It may wait for the callers that use it themselves."""
        with self._lock:
            was_open, self._is_closing = not self._is_closing, True
            if waits:
                self._quieter.wait_for(self._has_no_other_user)
            with suppress(InvalidStateError):
                self.closed.set_result(None)
        return was_open

    def _has_no_other_user(self) -> bool:
        holders = self._turns, self._long_calls, self._pauses
        return all(thread == get_ident() for each in holders for thread in each.values())

    def _is_next_small(self) -> bool:
        call = self._queue[0]
        return (
            self._merges_calls
            and isinstance(call, Call)
            and is_small(call.waiting, call.batch_size)
        )

    def _may_start(self) -> bool:
        if len(self._turns) >= self._concurrency or not self._has_work():
            return False
        if self._pauses and not self._long_calls:
            return False
        return not (self._small_turn in self._turns and self._is_next_small())

    def _begin_turn(self, token: object, small: bool) -> None:
        self._turns[token] = get_ident()
        if small or self._small_turn is token:
            self._small_turn = token if small else None

    def _give_up(self, holders: dict[object, int], token: object) -> bool:
        if self._is_closing or self._pauses:
            self._quieter.notify_all()
        return holders.pop(token, None) is not None

    def _refuses_this_thread(self) -> bool:
        if not self._is_closing:
            return False
        return self.closed.done() or get_ident() not in self._long_calls.values()

    def _has_work(self) -> bool:
        while self._queue and self._queue[0].has_ended:
            self._queue.popleft()
        return bool(self._queue)

    def _next_work(self) -> Work:
        work: Work
        match first := self._queue[0]:
            case _Request():
                work = self._next_batch(first.client, first.batch_size)
            case Call():
                work = self._next_pieces(first.batch_size)
            case Job():
                self._queue.popleft()
                work = first
        if self._may_start():
            self._changed.notify()
        return work

    def _next_batch(self, client: Client, size: int) -> Batch:
        queue, parts, tags = self._queue, list[np.ndarray](), list[int]()
        while queue and len(tags) < size and (self._merges_queries or not parts):
            if not (isinstance(request := queue[0], _Request) and request.client is client):
                break
            span = slice(request.taken, request.taken + size - len(tags))
            parts.append(request.ids[span])
            tags += request.tags[span]
            request.taken = span.stop
            if request.taken >= len(request.ids):
                queue.popleft()
        return Batch(client, next(client.batch_numbers), np.concatenate(parts), tags)

    def _next_pieces(self, room: int) -> Pieces:
        pieces, unfinished = list[Piece](), []
        while self._has_work() and isinstance(call := self._queue[0], Call):
            if min(call.waiting, call.batch_size) > room or (pieces and not self._merges_calls):
                break
            self._queue.popleft()
            pieces.append(piece := call.next_piece())
            room -= len(piece.ids)
            if call.waiting:
                unfinished.append(call)
        self._queue += unfinished
        return Pieces(next(self.call_numbers), pieces)

    def _wake_all(self, _: object) -> None:
        with self._lock:
            self._changed.notify_all()


def is_small(count: int, batch_size: int) -> bool:
    return count <= batch_size * _SMALL_SHARE


def _closed() -> InputError:
    return InputError("the engine has been closed")
