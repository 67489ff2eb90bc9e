"""Collects the spans of a trace. Outside `recording`, marking a span does nothing."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

LAYER_NAMES: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""A torch module that has a name here gets a span for each call."""


class Span(NamedTuple):
    name: str
    kind: str
    """This is batch, stage, layer or relation."""
    start: int
    """This and `end` are nanoseconds on the monotonic clock."""
    end: int
    thread: int


_recordings: list[list[Span]] = []


@contextmanager
def recording() -> Iterator[list[Span]]:
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def is_recording() -> bool:
    return bool(_recordings)


def add_span(name: str, kind: str, start: int, end: int, thread: int | None = None) -> None:
    for spans in _recordings:
        spans.append(Span(name, kind, start, end, thread or threading.get_native_id()))


@contextmanager
def span(name: str, kind: str) -> Iterator[None]:
    start = time.monotonic_ns()
    yield
    add_span(name, kind, start, time.monotonic_ns())
