"""Runs several long jobs at once. Each is a generator, so that it can be stopped between steps."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from queue import SimpleQueue
from threading import Event, Thread
from typing import TypeVar

_Step = TypeVar("_Step")
_LANE_ENDED = object()


def steps_of_all(
    jobs: Sequence[Generator[_Step, None, None]], lanes: int, waits: bool = True
) -> Generator[_Step, None, None]:
    """Starts the jobs in order on this many threads, and yields their steps as they come.

    After an error, or once this is closed, each job ends at its next step. Unless it `waits` for
    that, a job must do no harm before its next step.
    """
    waiting = deque(jobs)
    steps: SimpleQueue = SimpleQueue()
    is_stopped = Event()

    def next_jobs() -> Iterator[Generator[_Step, None, None]]:
        with suppress(IndexError):
            while not is_stopped.is_set():
                yield waiting.popleft()

    def work() -> None:
        try:
            for job in next_jobs():
                with closing(job):
                    for step in job:
                        steps.put(step)
                        if is_stopped.is_set():
                            break
        except BaseException as error:
            steps.put(error)
        steps.put(_LANE_ENDED)

    threads = [Thread(target=work, daemon=True) for _ in range(min(lanes, len(jobs)))]
    try:
        for thread in threads:
            thread.start()
        for _ in threads:
            while (step := steps.get()) is not _LANE_ENDED:
                if isinstance(step, BaseException):
                    raise step
                yield step
    finally:
        is_stopped.set()
        for thread in threads:
            if waits and thread.is_alive():
                thread.join()
