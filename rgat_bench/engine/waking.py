"""Blocks callers until their answers are ready, and wakes them one after another.

If a batch's callers all woke at once, they would pass Python's lock around each time that one of
them freed a tensor, which costs several times what their answers did.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from threading import Lock, get_ident, main_thread


class Line:
    """A caller that has woken wakes the next, before it returns to its own code."""

    def __init__(self) -> None:
        self._lock, self._sleepers = Lock(), deque["Sleeper"]()

    def join(self, sleeper: "Sleeper") -> None:
        with self._lock:
            if not sleeper.has_left:
                self._sleepers.append(sleeper)
                if len(self._sleepers) == 1:
                    sleeper.bell.release()

    def leave(self, sleeper: "Sleeper") -> None:
        with self._lock:
            sleeper.has_left, sleepers = True, self._sleepers
            if sleepers and sleepers[0] is sleeper:
                while sleepers and sleepers[0].has_left:
                    sleepers.popleft()
                if sleepers:
                    sleepers[0].bell.release()


class Sleeper:
    def __init__(self, line: Line) -> None:
        # The main thread may be busy in a signal handler, so nobody waits behind it.
        self._line = None if get_ident() == main_thread().ident else line
        self.bell, self.has_left = Lock(), False
        self.bell.acquire()

    def wake(self) -> None:
        if self._line:
            self._line.join(self)
        else:
            self.bell.release()

    def wait(self) -> None:
        self.bell.acquire()

    def leave(self) -> None:
        """Must follow, whether or not the caller waited to the end."""
        if self._line:
            self._line.leave(self)


class Server:
    """Waits as a `Sleeper` does, and meanwhile serves as one of the engine's threads."""

    def __init__(self, serve: Callable[[Future[None]], None]) -> None:
        self._serve, self._done = serve, Future[None]()

    def wake(self) -> None:
        self._done.set_result(None)

    def wait(self) -> None:
        self._serve(self._done)

    def leave(self) -> None:
        pass
