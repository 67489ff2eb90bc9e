"""Says what LoadGen's SUT needs of whatever answers its samples: an engine, or an endpoint."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.requests import Here, Request, Stream


class System(Protocol):
    concurrency: int
    """This many batches may be under way at once."""
    has_thread_for_each_batch: bool
    """Otherwise one thread receives all answers, and may get several batches' as one."""
    workers: int
    """This many of those are computed in parallel, each at full speed."""
    max_batchsize: int
    stopwatch: Stopwatch
    is_closed: bool

    def submit(self, requests: Sequence[Request], here: Here = "never") -> None:
        """Any thread may call this. It raises nothing, since an error ends the request's stream."""

    def wait(self, stream: Stream) -> None:
        """Returns once the stream has ended, or raises its error. Batches may need this thread."""

    def find_cause(self, ids: np.ndarray) -> str | None:
        """Says why these nodes' outputs are not finite, if it can tell."""
