"""Tracks the number of the batch that each thread is answering, which seeds fresh draws.

The SUT numbers batches as it forms them, so the draws do not depend on thread or worker timing.
"""

import itertools
from contextvars import ContextVar

BATCH_NUMBER: ContextVar[int | None] = ContextVar("batch_number", default=None)
_UNNUMBERED = itertools.count(-1, -1)


def batch_number() -> int:
    """Returns this thread's batch number. A thread that has none gets a new one at each call."""
    number = BATCH_NUMBER.get()
    return next(_UNNUMBERED) if number is None else number
