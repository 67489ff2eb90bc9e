"""Shows a job's notices and progress on standard error."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bars

from rgat_bench.records.progress import Progress, log

_SECONDS_BETWEEN_LINES = 15


def plain_console(stderr: bool = False) -> Console:
    """Returns a console that prints text literally, with no markup or wrapping."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def showing_progress(debug: bool) -> Iterator[None]:
    console = plain_console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    bars = Bars(
        *columns,
        TextColumn("{task.fields[left]}"),
        console=console,
        transient=True,
        refresh_per_second=2,  # the benchmark needs the cores
        disable=not console.is_terminal,
    )
    handler = _Handler(bars)
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    try:
        yield
    finally:
        if not bars.disable:
            bars.stop()
        log.removeHandler(handler)
        log.setLevel(level)


class _Handler(logging.Handler):
    """Shows progress as a bar on a terminal, and as an occasional line anywhere else."""

    def __init__(self, bars: Bars) -> None:
        super().__init__()
        self._bars = bars
        self._tasks: dict[str, TaskID] = {}
        self._warnings: set[str] = set()
        self._last_line = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if progress := getattr(record, "progress", None):
            self._show(progress)
        elif record.levelno >= logging.WARNING:
            if (text := record.getMessage()) not in self._warnings:  # a job may make many runs
                self._warnings.add(text)
                self._bars.console.print(f"warning: {text}", style="yellow")
        else:
            self._bars.console.print(record.getMessage())

    def _show(self, progress: Progress) -> None:
        task, share_done, seconds_left = progress
        left = "" if seconds_left is None else f"{timedelta(seconds=round(seconds_left))} left"
        if self._bars.disable:
            if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                self._bars.console.print(f"{task}: {share_done:.0%} {left}".rstrip())
            return
        if task not in self._tasks:
            self._bars.start()
            self._tasks[task] = self._bars.add_task(task, total=1, left=left)
        self._bars.update(self._tasks[task], completed=share_done, left=left)
        if share_done >= 1:
            self._bars.remove_task(self._tasks.pop(task))
