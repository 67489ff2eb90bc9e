"""Sends notices and progress as records of the `rgat_bench` logger, for the caller to display."""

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
    """Returns a function that reports the fraction done, and estimates the time left from it."""
    start = time.monotonic()
    return lambda share: report_progress(
        task, share, (time.monotonic() - start) * (1 / share - 1) if share else None
    )
