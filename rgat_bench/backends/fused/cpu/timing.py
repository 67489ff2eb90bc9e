"""Accounts for the time of compiled code: the stages' totals, and the spans of a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_native_id
from typing import Any

import numpy as np

from rgat_bench.backends.fused.cpu.native import atomic_add, nanoseconds
from rgat_bench.backends.fused.cpu.pointers import address_of, compiled, layout_of, records
from rgat_bench.backends.fused.cpu.records import Span, Trace
from rgat_bench.records.timeline import add_span

STAGES = "sample", "plan", "aggregate", "project", "wait"
SAMPLE, PLAN, AGGREGATE, PROJECT, WAIT = range(len(STAGES))
STAGE, UPDATE, TERM, PROJECTION = range(4)
"""These are the kinds of span."""
_MAX_SPANS = 1 << 20


@compiled
def note(trace: Any, kind: int, number: int, thread: int, start: int) -> None:
    """Notes a span that ends now, if there is a trace."""
    if not trace:
        return
    place = atomic_add(trace.length, 1)
    if place < trace.capacity:
        trace.spans[place] = Span(
            kind=kind, number=number, thread=thread, start=start, end=nanoseconds()
        )


@compiled
def end_stage(trace: Any, scratch: Any, stage: int, start: int) -> int:
    """Returns the time, at which the next stage starts."""
    note(trace, np.int64(STAGE), stage, scratch.thread, start)
    now = nanoseconds()
    scratch.stage_nanoseconds[stage] += now - start
    return now


@contextmanager
def tracing(table_names: list[str], term_names: list[str]) -> Iterator[int]:
    """Yields the address of a `Trace`, whose spans then go to the timeline."""
    spans = np.empty(_MAX_SPANS, layout_of(Span))
    count = np.zeros(1, np.int64)
    trace = records(
        Trace, [Trace(spans=address_of(spans), capacity=len(spans), length=address_of(count))]
    )
    yield address_of(trace)
    names = {
        STAGE: (STAGES, "stage"),
        UPDATE: (table_names, "layer"),
        TERM: (term_names, "relation"),
        PROJECTION: ([f"{name}: projecting its sources" for name in term_names], "relation"),
    }
    for kind, number, thread, start, end in spans[: count[0]].tolist():
        named, category = names[kind]
        add_span(named[number], category, start, end, thread or get_native_id())
