"""Starts threads of the operating system, even where gevent has replaced Python's own."""

import _thread
import sys
from collections.abc import Callable
from typing import Any


class NativeThread:
    """Is for work that blocks in compiled code, where it would stop every greenlet of its thread.

    Like a daemon thread, it does not keep the process alive.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        self._running = _unpatched("allocate_lock")()
        self._running.acquire()
        self._ident = _unpatched("start_new_thread")(self._run, (work,))

    def join(self) -> None:
        """Returns at once on the thread itself, where the garbage collector may call this."""
        if _unpatched("get_ident")() != self._ident:
            with self._running:
                pass

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        finally:
            self._running.release()


def _unpatched(name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original("_thread", name) if monkey else getattr(_thread, name)
