"""Notices and progress travel as records of the `rgat_bench` logger; the caller shows them."""

import logging
from typing import NamedTuple

log = logging.getLogger("rgat_bench")


class Progress(NamedTuple):
    task: str
    share_done: float
    seconds_left: float | None


def report_progress(task: str, share_done: float, seconds_left: float | None = None) -> None:
    progress = Progress(task, share_done, seconds_left)
    log.info("%s: %.0f%%", task, 100 * share_done, extra={"progress": progress})
