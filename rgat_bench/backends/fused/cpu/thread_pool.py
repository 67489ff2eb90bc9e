"""A pool of `--threads` threads that sample and compute, and that sleep when there is no work."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from threading import Lock, local
from typing import TypeVar

import numpy as np

from rgat_bench.backends.fused.cpu.driver import FIRST_TERM, READY, STAGES, TAKEN, take_tasks
from rgat_bench.backends.fused.cpu.memory import Limits, Scratch
from rgat_bench.backends.fused.cpu.tasks import BatchTasks
from rgat_bench.backends.fused.cpu.tiles import AGGREGATORS
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.network.description import Aggregator
from rgat_bench.timeline import add_span, is_recording

_Result = TypeVar("_Result")


class ThreadPool:
    def __init__(self, threads: int, limits: Limits, stopwatch: Stopwatch) -> None:
        self._threads = ThreadPoolExecutor(threads, "fused")
        self._limits, self._stopwatch = limits, stopwatch
        self._thread_local, self._lock = local(), Lock()
        self._cores_wanted = np.zeros(1, np.int64)

    def run_next(self, job: Callable[[], _Result]) -> _Result:
        """Runs the job with priority: a computing thread takes it after its current task."""

        def start() -> _Result:
            self._want_cores(-1)
            return job()

        self._want_cores(1)
        return self._threads.submit(copy_context().run, start).result()

    def compute(self, plan: BatchTasks, threads: int) -> None:
        """Runs the plan's tasks on up to `threads` threads, and waits for them."""
        progress, finished = np.zeros(2, np.int64), Future[None]()
        for _ in range(max(1, min(threads, len(plan.tasks)))):
            self._threads.submit(self._take_turn, plan, progress, finished)
        finished.result()

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def _take_turn(self, plan: BatchTasks, progress: np.ndarray, finished: Future[None]) -> None:
        try:
            self._take_tasks(plan, progress)
            with self._lock:
                taken, done = progress.tolist()
                if taken < len(plan.tasks):
                    self._threads.submit(self._take_turn, plan, progress, finished)
                elif done == len(plan.tasks) and not finished.done():
                    finished.set_result(None)
        except BaseException as error:
            finished.set_exception(error)

    def _take_tasks(self, plan: BatchTasks, progress: np.ndarray) -> None:
        if not hasattr(self._thread_local, "scratch"):  # allocated here, on this thread's NUMA node
            self._thread_local.scratch = Scratch.within(self._limits)
        nanoseconds, times = np.zeros(len(STAGES), np.int64), empty_times(plan)
        take_tasks(
            plan.tasks,
            plan.terms,
            progress,
            self._thread_local.scratch,
            nanoseconds,
            self._cores_wanted,
            times,
        )
        add_spans(plan, times)
        for stage, spent in zip(STAGES, nanoseconds.tolist(), strict=True):
            self._stopwatch.add(stage, spent / 1e9)

    def _want_cores(self, change: int) -> None:
        with self._lock:
            self._cores_wanted += change


def empty_times(plan: BatchTasks) -> np.ndarray:
    tasks = max(1, len(plan.tasks)) if is_recording() else 1
    return np.zeros((tasks, FIRST_TERM + len(plan.terms) + 1), np.int64)


def add_spans(plan: BatchTasks, times: np.ndarray) -> None:
    """Adds a span for each task that this thread ran, and within it one for each term."""
    if not is_recording():
        return
    program = plan.program
    for task, noted in zip(plan.tasks, times.tolist(), strict=False):
        if not noted[TAKEN]:
            continue
        add_span("wait", "stage", noted[TAKEN], noted[READY])
        add_span(program.updates[task["update"]].name, "layer", noted[READY], max(noted))
        ends = noted[FIRST_TERM:]
        starts = [noted[READY], *ends]
        terms = plan.terms[task["first_term"] : task["end_term"]]["term"]
        for term, start, end in zip(terms, starts, ends, strict=False):
            relation = program.term_relations[term["number"]]
            name = str(relation or "own rows")
            if relation and term["aggregator"] == AGGREGATORS[Aggregator.OWN]:
                name += ": projecting its sources"
            add_span(name, "relation", start, end)
