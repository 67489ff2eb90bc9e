"""Keeps a fork from inheriting locks and threads' state, since the other threads are gone."""

import functools
import os
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_TOKENS = [object()]
os.register_at_fork(after_in_child=lambda: _TOKENS.append(object()))


def this_process() -> object:
    """Tells a process from those that it was forked from. Their ids could have been used again."""
    return _TOKENS[-1]


def hold_across_forks(*locks: Any) -> None:
    """Makes each fork wait for these reentrant locks, which it takes in this order."""
    for lock in reversed(locks):  # the handlers before a fork run from the last that was registered
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


class cached_property(functools.cached_property[_Value]):
    """Takes no lock. Before Python 3.12, the standard one has a lock for all instances."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self.attrname, self.func(instance))
