"""Warns, with the backend's stack, when a batch takes far longer than the one before it."""

import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread, get_ident

from rgat_bench.progress import log

_FIRST_WARNING_SECONDS = 120.0  # the first batch may compile kernels
_MIN_WARNING_SECONDS = 15.0
_SLOWDOWN = 20
_FRAMES = 3


class Watchdog:
    """Watches for the rest of the process's life. It only warns, since a batch may just be slow."""

    def __init__(self) -> None:
        self._starts: dict[int, float] = {}
        self._warning_seconds = _FIRST_WARNING_SECONDS
        Thread(target=self._watch, daemon=True).start()

    @contextmanager
    def batch(self) -> Iterator[None]:
        start = self._starts[get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._starts[get_ident()]
        self._warning_seconds = max(_MIN_WARNING_SECONDS, _SLOWDOWN * (time.monotonic() - start))

    def _watch(self) -> None:
        warned_of = None
        while True:
            time.sleep(1)
            batches = [(start, thread) for thread, start in self._starts.copy().items()]
            if not batches or (oldest := min(batches)) == warned_of:
                continue
            if (seconds := time.monotonic() - oldest[0]) > self._warning_seconds:
                warned_of = oldest
                frames = traceback.extract_stack(sys._current_frames().get(oldest[1]), _FRAMES)
                places = (f"{f.name} ({f.filename}, line {f.lineno})" for f in reversed(frames))
                log.warning(
                    "The backend has spent %.0f s on one batch, and may be stuck. It is in %s. "
                    "Ctrl-C ends the run.",
                    seconds,
                    ", called from ".join(places),
                )
