"""Measures how much of this run's CPU time goes to other programs."""

import os
import time
from contextlib import suppress

import psutil

_MIN_SECONDS = 1.0  # the system counts in ticks of 10 ms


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
