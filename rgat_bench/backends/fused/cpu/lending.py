"""Lends each of some buffers to one thread at a time, even if that thread is interrupted."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Lender(Generic[_Item]):
    """Its locks know their owners, so after an interrupt a thread can release whichever it has."""

    def __init__(self, items: Iterable[_Item]) -> None:
        # A thread that waits for an item holds its gate, so that the last user cannot overtake it.
        self._items = [(threading.RLock(), threading.RLock(), item) for item in items]

    def use(self, function: Callable[..., _Result], *arguments: Any, home: int = 0) -> _Result:
        """Calls `function(item, *arguments)`. If none is free, it waits for the item at `home`."""
        try:
            for gate, lock, item in self._items:  # noqa: B007
                if gate.acquire(False):
                    is_taken = lock.acquire(False)
                    gate.release()
                    if is_taken:
                        break
            else:
                gate, lock, item = self._items[home % len(self._items)]
                with gate:
                    lock.acquire()
            result = function(item, *arguments)
            lock.release()
            return result
        except BaseException:
            for gate, lock, _ in self._items:
                for each in (gate, lock):
                    with suppress(RuntimeError):
                        each.release()
            raise
