"""Notices and progress travel as records of the `rgat_bench` logger; the caller shows them."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

log = logging.getLogger("rgat_bench")


class Progress(NamedTuple):
    task: str
    share_done: float
    seconds_left: float | None


def report_progress(task: str, share_done: float, seconds_left: float | None = None) -> None:
    progress = Progress(task, share_done, seconds_left)
    log.info("%s: %.0f%%", task, 100 * share_done, extra={"progress": progress})


def timed_progress(task: str) -> Callable[[float], None]:
    """Reports each share done with the time left, at the pace since this call."""
    start = time.monotonic()
    return lambda share: report_progress(
        task, share, (time.monotonic() - start) * (1 / share - 1) if share else None
    )
