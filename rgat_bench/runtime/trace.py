"""Traces a few batches, as a timeline that Perfetto opens. The timed run is not disturbed."""

import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from rgat_bench.backends.base import Batch
from rgat_bench.engine.local_backend import LocalBackend
from rgat_bench.records import timeline

TRACE_FILE = "trace.json"
_BATCHES_PER_THREAD, _MAX_THREADS = 3, 16
_MARKER = "rgat-bench: the trace starts"
_PROFILER_PROCESS = 2**22 + 1  # no real process has so high an id
Event = dict[str, Any]


def trace_backend(local: LocalBackend, timed: Sequence[np.ndarray], overlaps: bool) -> list[Event]:
    """Traces batches as large as the timed run's were.

    torch.profiler sees the operators of the calling thread, which takes its share of the batches.
    """
    task = local.choices.dataset.task
    backend = local.links if task.wanted else local
    threads = min(backend.concurrency, _MAX_THREADS) if overlaps else 1
    size = int(np.median([len(batch) for batch in timed]))
    batches = task.in_batches(_BATCHES_PER_THREAD * threads, size)
    moments = local.choices.dataset.sample_moments()

    def answer_share(first: int) -> None:
        for number in range(first, len(batches), threads):
            with timeline.span(f"batch {number}: {batches.shape[1]:,} samples", "batch"):
                times = None if moments is None else moments[batches[number]]
                ids = task.samples[batches[number]]
                backend.answer_batch(Batch(ids, is_measured=True, wanted=task.wanted, times=times))

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints its own notices
    with (
        torch.profiler.profile(record_shapes=True) as profile,
        timeline.recording() as spans,
        _marking_layers(),
        ThreadPoolExecutor(threads) as others,
    ):
        with torch.profiler.record_function("rgat-bench: the profiler warms up"):
            pass
        with torch.profiler.record_function(_MARKER):
            start = time.monotonic_ns()
        shares = others.map(answer_share, range(1, threads))
        answer_share(0)
        list(shares)
    ours = [
        {"name": name, "cat": kind, "ph": "X", "pid": os.getpid(), "tid": thread}
        | {"ts": (begin - start) / 1e3, "dur": (end - begin) / 1e3}
        for name, kind, begin, end, thread in sorted(spans, key=lambda s: (s.start, -s.end))
    ]
    names = [_process_name(os.getpid(), "rgat-bench"), _process_name(_PROFILER_PROCESS, "torch")]
    return [*names, *ours, *_profiled(profile)]


def write_trace(events: list[Event], folder: Path) -> None:
    (folder / TRACE_FILE).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


@contextmanager
def _marking_layers() -> Iterator[None]:
    starts: dict[tuple[int, torch.nn.Module], int] = {}

    def enter(layer: torch.nn.Module, arguments: object) -> None:
        starts[threading.get_ident(), layer] = time.monotonic_ns()

    def leave(layer: torch.nn.Module, arguments: object, output: object) -> None:
        if name := timeline.LAYER_NAMES.get(layer):
            start = starts[threading.get_ident(), layer]
            timeline.add_span(name, "relation", start, time.monotonic_ns())

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave):
        yield


def _profiled(profile: torch.profiler.profile) -> list[Event]:
    """Moves the profiler's spans to our clock, and to a process track of their own."""
    events = profile.events() or []
    start = next(event.time_range.start for event in events if event.name == _MARKER)
    return [
        {"name": event.name, "ph": "X", "pid": _PROFILER_PROCESS, "tid": event.thread}
        | {"cat": "cpu_op" if event.device_type == torch.autograd.DeviceType.CPU else "kernel"}
        | {"ts": event.time_range.start - start, "dur": event.time_range.elapsed_us()}
        | {"args": {"shapes": str(event.input_shapes)}}
        for event in events
        if not event.name.startswith("rgat-bench: ")
    ]


def _process_name(process: int, name: str) -> Event:
    return {"name": "process_name", "ph": "M", "pid": process, "args": {"name": name}}
