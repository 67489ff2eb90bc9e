"""Accounts for a backend's time, stage by stage."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import Lock, local
from typing import Any, NamedTuple

from rgat_bench.records.timeline import add_span

OTHER = "other"
_ON_GPU, _IN_BACKEND = "\0gpu ", "\0backend"  # no stage's own name starts like these


class Stopwatch:
    """Adds up the seconds in each stage, over all threads: `with stopwatch("sample"): ...`."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._lock = Lock()
        self._thread = local()
        self._watched: list[tuple[Sequence[str], Any, Any]] = []

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        """Time in a nested stage counts only there."""
        earlier = getattr(self._thread, "nested", 0)
        self._thread.nested = 0
        start = time.monotonic_ns()
        try:
            yield
        finally:
            end = time.monotonic_ns()
            self.add(stage, (end - start - self._thread.nested) / 1e9)
            self._thread.nested = earlier + end - start
            add_span(stage, "stage", start, end)

    def add(self, stage: str, seconds: float) -> None:
        """Takes no lock, which an interrupted caller could leave held. The GIL covers the sum."""
        self._seconds[stage] += seconds

    def watch(self, stages: Sequence[str], nanoseconds: Any) -> None:
        """Compiled code adds to this array, which has a row for each thread and then its stages."""
        self._watched.append((stages, nanoseconds, nanoseconds.sum(0)))

    def add_gpu_time(self, stage: str, seconds: float) -> None:
        self.add(_ON_GPU + stage, seconds)

    def add_backend_time(self, seconds: float) -> None:
        """Counts a whole call of the backend, so that what no stage covers can be shown."""
        self.add(_IN_BACKEND, seconds)

    def take(self) -> dict[str, float]:
        """Returns the totals so far, and resets them."""
        with self._lock:
            for stages, nanoseconds, counted in self._watched:
                new = nanoseconds.sum(0) - counted
                counted += new
                for stage, spent in zip(stages, new.tolist(), strict=False):
                    if spent:
                        self._seconds[stage] += spent / 1e9
            totals = self._seconds
            self._seconds = defaultdict(float)
        return dict(totals)


class StageSeconds(NamedTuple):
    host: dict[str, float]
    gpu: dict[str, float]
    """The GPU works while the host does, so the two must not be added."""

    @classmethod
    def of(cls, totals: Mapping[str, float], outside_backend: str) -> "StageSeconds":
        """Sorts a stopwatch's totals. The stage `outside_backend` is the harness's own."""
        gpu = {n.removeprefix(_ON_GPU): s for n, s in totals.items() if n.startswith(_ON_GPU)}
        host = {name: spent for name, spent in totals.items() if not name.startswith("\0")}
        covered = sum(host.values()) - host.get(outside_backend, 0)
        if (other := totals.get(_IN_BACKEND, 0) - covered) > 0:
            host[OTHER] = host.get(OTHER, 0) + other
        return cls(host, gpu)
