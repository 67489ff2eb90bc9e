"""Writes the server's log, with a time on each line, as text or as JSON."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone

from rgat_bench.records.progress import log

_REFUSALS_PER_SECOND = 10


@contextmanager
def server_log(log_format: str) -> Iterator[None]:
    """Writes to standard error in place of our logger's handlers. The root's still get records."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines(log_format == "json"))
    handler.addFilter(lambda record: not hasattr(record, "progress"))
    earlier = log.handlers, log.level
    log.handlers = [handler]
    log.setLevel(log.level or logging.INFO)
    try:
        yield
    finally:
        log.handlers = earlier[0]
        log.setLevel(earlier[1])


class RefusalLog:
    """Leaves out most of a flood, which would otherwise slow the server and fill its disk."""

    def __init__(self) -> None:
        self._second = self._count = 0

    def add(self, status: int, path: str, message: str) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._count = second, 0
        self._count += 1
        if self._count <= _REFUSALS_PER_SECOND:
            fields = {"event": "refusal", "status": int(status), "path": path}
            log.info("Refused %s with %d: %s", path, status, message, extra={"fields": fields})
        elif self._count == _REFUSALS_PER_SECOND + 1:
            log.info("This second's further refusals are counted only in the metrics.")


class _Lines(logging.Formatter):
    def __init__(self, is_json: bool) -> None:
        self._is_json = is_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, timezone.utc).isoformat(
            timespec="milliseconds"
        )
        level = record.levelname.lower()
        if not self._is_json:
            label = f"{level}: " if record.levelno >= logging.WARNING else ""
            return f"{when} {label}{record.getMessage()}"
        line = {"time": when, "level": level, "message": record.getMessage()}
        return json.dumps(line | getattr(record, "fields", {}))
