"""Queues requests, cuts them into batches, and gives each batch a thread.

A caller may be interrupted at any bytecode, so it never takes a lock here. It only appends to the
queue, or adds a turn to a set and removes it again. Each of those is one atomic operation. All else
happens on the scheduler's own threads.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from rgat_bench.backends.base import NotHereError
from rgat_bench.engine.batches import answer_callers, answer_stream
from rgat_bench.engine.requests import Here, Job, Piece, Request, Stream
from rgat_bench.engine.waiters import QueuedWaiter, Waiter
from rgat_bench.errors import InputError

_SMALL_PER_BATCH = 16  # a request is small if this many like it would fit a batch


class _Turn:
    """Is one thread's use of a backend: for a batch of `pieces`, or else for a `job`."""

    pieces: list[Piece]
    number: int
    job: Job | None = None
    alone: Callable[[], object] | None = None
    """A caller runs this in place of a job, and nothing may start meanwhile."""
    is_small = False
    caller: int | None = None
    """Identifies the thread, if it is a caller's."""


class Scheduler:
    """A free thread takes whatever is waiting, in order, and never waits for more.

    So a large request's batches are full, and small requests' batches grow with the load. A caller
    that needs more batches goes to the back of the queue after each. Only one batch of small
    requests runs at a time, since two would be half the size and pay every overhead twice.

    A job runs alone, when no request has been answered in part. A later request that needs several
    batches waits for it, or else overlapping ones could keep it waiting for ever.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._arrivals = itertools.count()
        self._queue = deque[Request | Job]()
        self._running = set[_Turn]()
        self._idle_threads = list[Waiter]()
        self._answered_callers = deque[QueuedWaiter]()
        self._taking = threading.Lock()
        self._batch_numbers = itertools.count()
        self._threads = list[threading.Thread]()
        self._closed = Future[None]()
        self.is_closed = False

    # Any thread may call these, and may be interrupted in them.

    def submit(self, pending: Request | Job) -> None:
        pending.arrival = next(self._arrivals)
        self._queue.append(pending)
        if self.is_closed:  # it looks only now, so `close` either finds the request or is seen here
            _fail(pending, closed_error())
        elif self._may_start(pending):
            self._wake_a_thread()

    def run_if_idle(self, requests: Sequence[Request], here: Here = "if idle") -> bool:
        """Answers requests that fit one batch on this thread, unless anything runs or waits."""
        if self._queue or self._running:
            return False
        return self._run_here(_Turn(), requests, here)

    def run_job_if_idle(self, function: Callable[[], object]) -> bool:
        """Does so for a job that leaves nothing half done, wherever it is interrupted."""
        if self._queue or self._running:
            return False
        turn = _Turn()
        turn.alone = function
        return self._run_here(turn, (), "if idle")

    def _run_here(self, turn: _Turn, requests: Sequence[Request], here: Here) -> bool:
        turn.caller = threading.get_ident()
        try:
            self._running.add(turn)
            # Another thread may have come meanwhile. One that comes later will see this turn.
            has_run = not (self._queue or len(self._running) > 1 or self.is_closed)
            if has_run and turn.alone:
                turn.alone()
            elif has_run:
                self._begin(turn, requests[0])
                turn.pieces = []
                for request in requests:
                    turn.pieces.append(request.piece())
                has_run = self._run(turn, here)
            self._end(turn)
        except BaseException:  # an interrupt may have come at any point above, even in `_end`
            self._running.discard(turn)
            self._end(turn)
            raise
        return has_run

    def is_running_here(self) -> bool:
        """Is true in a signal handler that has interrupted this thread's own batch."""
        return threading.get_ident() in [turn.caller for turn in self._running.copy()]

    def wait(self, pending: Request | Job) -> None:
        """Blocks until a submitted request or job has ended."""
        waiter = QueuedWaiter(self._answered_callers)
        try:
            pending.on_end = waiter.wake
            if not pending.has_ended:
                waiter.wait()
            waiter.leave()
        except BaseException:
            waiter.leave()
            raise

    def run_job(self, job: Job) -> Any:
        """After an interrupt, the job has either finished or will never begin."""
        try:
            self.submit(job)
            self.wait(job)
        except BaseException:
            if not job.cancel():
                self.wait(job)
            raise
        return job.result()

    # Only threads that are never interrupted, or whose process then ends, call the rest.

    def start_threads(self, count: int) -> None:
        """Raises the number of threads to `count`."""
        while len(self._threads) < count:
            thread = threading.Thread(
                target=self.serve, args=[self._closed], name=self._name, daemon=True
            )
            self._threads.append(thread)
            thread.start()

    def serve(self, until: Future[None]) -> None:
        """Works as one of the scheduler's threads, until the future is done."""
        waiter = Waiter()
        until.add_done_callback(waiter.wake)
        while True:
            self._idle_threads.append(waiter)  # before it looks, so that no wake-up is missed
            while not (turn := self._take()) and not until.done():
                waiter.wait()
            self._idle_threads.remove(waiter)
            self._wake_for_the_next()
            if not turn:
                return
            self._run(turn)
            self._running.discard(turn)
            del turn  # so that an idle thread holds on to no answers

    def serve_stream(self, stream: Stream, lends_thread: bool) -> None:
        """Returns once the stream has ended, or raises its error. It may help meanwhile."""
        try:
            if lends_thread:
                self.serve(stream.done)
            if (error := stream.done.exception()) is not None:
                raise error
        finally:
            stream.end()  # after Ctrl-C

    def close(self) -> None:
        """Refuses all that is waiting. The threads end after their batches."""
        with self._taking:
            if self.is_closed:
                return
            self.is_closed = True
            running_jobs = [turn.job for turn in self._running.copy()]
            while self._queue:
                if (pending := self._queue.popleft()) not in running_jobs:
                    _fail(pending, closed_error())
        self._closed.set_result(None)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _may_start(self, pending: Request | Job) -> bool:
        running = self._running.copy()  # unlike `tuple`, this lets no other thread in
        if isinstance(pending, Job):
            return not running
        if len(running) >= pending.backend.concurrency or any(turn.alone for turn in running):
            return False
        return not (any(turn.is_small for turn in running) and _is_small(pending))

    def _take(self) -> _Turn | None:
        with self._taking:
            if not ((first := self._first_in_queue()) and self._may_start(first)):
                return None
            turn = _Turn()
            self._running.add(turn)  # before the queue empties, or a caller would think it idle
            if isinstance(first, Job):
                turn.job = first  # it stays first in the queue, where it holds back the rest
            else:
                self._begin(turn, first)
                turn.pieces = self._take_pieces(first)
            return turn

    def _first_in_queue(self) -> Request | Job | None:
        while self._queue:
            first = self._queue[0]
            if _is_over(first):
                self._queue.popleft()
            elif self._must_wait(first):
                self._queue.rotate(-1)
            else:
                return first
        return None

    def _must_wait(self, first: Request | Job) -> bool:
        if isinstance(first, Job):
            return any(map(_is_half_answered, self._queue.copy()))
        if first.taken or len(first.ids) <= first.batch_size:
            return False
        jobs = (each for each in self._queue.copy() if isinstance(each, Job) and not each.has_ended)
        return any(job.arrival < first.arrival for job in jobs)

    def _take_pieces(self, first: Request) -> list[Piece]:
        pieces: list[Piece] = []
        room = first.batch_size
        request: Request | Job | None = first
        while room and isinstance(request, Request):
            if pieces and not self._may_join(first, request, room):
                break
            pieces.append(request.take(room))
            room -= len(pieces[-1].ids)
            if request.taken == len(request.ids):
                self._queue.popleft()
            elif not request.stream:
                self._queue.rotate(-1)
            request = self._first_in_queue()
        return pieces

    def _may_join(self, first: Request, request: Request, room: int) -> bool:
        if request.backend is not first.backend or request.stream is not first.stream:
            return False
        if first.stream:
            return True
        if request.wanted != first.wanted:
            return False
        # A caller's ids are cut in the same places whoever else calls, since a piece shares nodes.
        fits = len(request.ids) - request.taken <= min(room, request.batch_size)
        return fits and may_share_a_batch(first) and may_share_a_batch(request)

    def _begin(self, turn: _Turn, first: Request) -> None:
        turn.is_small = _is_small(first)
        turn.number = next(first.stream.batch_numbers if first.stream else self._batch_numbers)

    def _run(self, turn: _Turn, here: Here = "never") -> bool:
        if turn.job:
            turn.job.run()
        elif stream := turn.pieces[0].request.stream:
            answer_stream(stream, turn.number, turn.pieces)
        else:
            try:
                answer_callers(turn.number, turn.pieces, here)
            except NotHereError:
                return False
        return True

    def _end(self, turn: _Turn) -> None:
        self._running.discard(turn)
        if self._queue:
            self._wake_a_thread()

    def _wake_for_the_next(self) -> None:
        with self._taking:
            if (first := self._first_in_queue()) and self._may_start(first):
                self._wake_a_thread()

    def _wake_a_thread(self) -> None:
        for waiter in self._idle_threads[-1:]:  # the last to rest has the warmest caches
            waiter.wake()


def may_share_a_batch(request: Request) -> bool:
    backend = request.backend
    return backend.keeps_calls_apart and (backend.takes_additions or not request.additions)


def closed_error() -> InputError:
    return InputError("the engine has been closed")


def _is_small(request: Request) -> bool:
    is_few = _SMALL_PER_BATCH * (len(request.ids) - request.taken) <= request.batch_size
    return is_few and not request.stream and may_share_a_batch(request)


def _is_over(pending: Request | Job) -> bool:
    stream = pending.stream if isinstance(pending, Request) else None
    return stream.done.done() if stream else pending.has_ended


def _is_half_answered(pending: Request | Job) -> bool:
    return isinstance(pending, Request) and pending.taken > 0 and not _is_over(pending)


def _fail(pending: Request | Job, error: BaseException) -> None:
    stream = pending.stream if isinstance(pending, Request) else None
    (stream or pending).end(error)
