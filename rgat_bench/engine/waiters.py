"""Blocks a thread until another wakes it.

No step here takes a lock, and each may be repeated, so an interrupt leaves nothing half done.
"""

import queue
from collections import deque
from threading import get_ident, main_thread


class Waiter:
    """Belongs to one thread. A wake-up that comes before the wait is kept."""

    def __init__(self) -> None:
        self._wake_ups = queue.SimpleQueue[None]()

    def wake(self, *_: object) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def wait(self) -> None:
        self._wake_ups.get()


class QueuedWaiter(Waiter):
    """Is woken only once the callers before it in the queue have woken.

    If a batch's callers all woke at once, they would pass the GIL around each time that one of them
    freed a tensor, which costs several times what their answers did.
    """

    def __init__(self, answered: "deque[QueuedWaiter]") -> None:
        super().__init__()
        # The main thread may be busy in a signal handler, so nobody waits behind it.
        self._answered = deque() if get_ident() == main_thread().ident else answered
        self._has_left = False

    def wake(self, *_: object) -> None:
        self._answered.append(self)
        self._wake_the_first()

    def leave(self) -> None:
        """Must follow, whether or not the caller has waited to the end."""
        self._has_left = True
        self._wake_the_first()

    def _wake_the_first(self) -> None:
        while self._answered:
            try:
                first = self._answered[0]
                if not first._has_left:
                    Waiter.wake(first)
                    return
                self._answered.remove(first)
            except (IndexError, ValueError):  # another thread has just removed it
                pass
