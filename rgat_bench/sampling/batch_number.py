"""The number of the batch that a thread is answering, on which fresh draws depend.

The SUT numbers batches as it cuts them, so the draws repeat however threads and workers race.
"""

import itertools
from contextvars import ContextVar

BATCH_NUMBER: ContextVar[int | None] = ContextVar("batch_number", default=None)
_UNNUMBERED = itertools.count(-1, -1)


def batch_number() -> int:
    """Outside a test, or on a thread that a backend made, each call gives another."""
    number = BATCH_NUMBER.get()
    return next(_UNNUMBERED) if number is None else number
