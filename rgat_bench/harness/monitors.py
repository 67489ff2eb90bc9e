"""Watches a test for what would spoil it: a backend that is stuck, and other programs' load."""

import os
import sys
import time
import traceback
from contextlib import suppress
from threading import get_ident

import psutil

from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.harness.system import System
from rgat_bench.records.progress import log

_FIRST_WARNING_SECONDS = 120.0  # the first batch may compile kernels
_MIN_WARNING_SECONDS = 15.0
_SLOWDOWN = 20
_FRAMES = 3
_MIN_SECONDS = 1.0  # the system counts in ticks of 10 ms


class BatchTimer:
    """Is entered for each batch, by several threads at once."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self.starts: dict[int, float] = {}
        """Says when each busy thread began its batch, by `time.monotonic`."""
        self.last_seconds: float | None = None

    def __enter__(self) -> None:
        self.starts[get_ident()] = time.monotonic()

    def __exit__(self, *error: object) -> None:
        self.last_seconds = seconds = time.monotonic() - self.starts.pop(get_ident())
        self._stopwatch.add_backend_time(seconds)


def warn_when_stuck(system: System, timer: BatchTimer) -> None:
    """Watches until the system closes. It only warns, since a batch may just be slow."""
    warned_of = None
    while not system.is_closed:
        time.sleep(1)
        batches = [(start, thread) for thread, start in timer.starts.copy().items()]
        if not batches or (oldest := min(batches)) == warned_of:
            continue
        last = timer.last_seconds
        limit = max(_MIN_WARNING_SECONDS, _SLOWDOWN * last) if last else _FIRST_WARNING_SECONDS
        if (seconds := time.monotonic() - oldest[0]) > limit:
            warned_of = oldest
            frames = traceback.extract_stack(sys._current_frames().get(oldest[1]), _FRAMES)
            places = (f"{f.name} ({f.filename}, line {f.lineno})" for f in reversed(frames))
            log.warning(
                "The backend has spent %.0f s on one batch, and may be stuck. It is in %s. "
                "Ctrl-C ends the run.",
                seconds,
                ", called from ".join(places),
            )


class OtherLoad:
    """Measures from its creation. A hypervisor's steal time counts as other load."""

    def __init__(self) -> None:
        self._start = time.monotonic(), _other_seconds()

    def share(self) -> float | None:
        """Returns the fraction of CPU time lost, or None if too little time has passed to tell."""
        seconds = time.monotonic() - self._start[0]
        if seconds < _MIN_SECONDS:
            return None
        return min(1.0, max(0.0, (_other_seconds() - self._start[1]) / seconds))


def _other_seconds() -> float:
    """Returns other programs' CPU seconds per core, counted from an arbitrary start."""
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        cores = [core for number, core in enumerate(cores) if number in os.sched_getaffinity(0)]
    busy = sum(core.user + core.nice + core.system + getattr(core, "steal", 0) for core in cores)
    own = psutil.Process()
    for process in [own, *own.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            busy -= sum(process.cpu_times()[:4])
    return busy / max(1, len(cores))
