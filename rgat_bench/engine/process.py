"""Holds all of an engine that has threads or locks. None of it survives a fork."""

from dataclasses import dataclass, field
from functools import partial
from threading import Timer

from rgat_bench.engine.links.backend import LinkBackend
from rgat_bench.engine.requests import Job
from rgat_bench.engine.scheduler import Scheduler
from rgat_bench.engine.starting import Started
from rgat_bench.engine.workers.pool import WorkerPool


@dataclass
class Process:
    batches: Scheduler = field(default_factory=partial(Scheduler, "engine"))
    background: Scheduler = field(default_factory=partial(Scheduler, "engine's background"))
    """Runs what is long, one job at a time: passes, updates, merges, opening, and closing."""
    backends: dict[str, Started] = field(default_factory=dict)
    links: LinkBackend | WorkerPool | None = None
    merge_timer: Timer | None = None
    is_forked: bool = False

    def finish_and_stop(self) -> None:
        self.batches.run_job(Job(self.batches.close))
        self.batches.join()
        self.stop()

    def stop(self) -> None:
        self.batches.close()
        if timer := self.merge_timer:
            timer.cancel()
        try:
            while self.backends:
                self.backends.popitem()[1].close()
        finally:
            self.background.close()  # comes last, since it lets any later `close` return
