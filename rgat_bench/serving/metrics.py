"""Counts what the server does, for Prometheus."""

from collections.abc import Callable
from functools import cache
from typing import Any

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    generate_latest,
)

from rgat_bench.endpoints.protocol import Body

_SECONDS = [step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self, queued: Callable[[], int], connections: Callable[[], int]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        common: dict[str, Any] = {"namespace": "rgat_bench", "registry": registry}
        requests = Counter("requests", "Requests for inference, by status.", ["status"], **common)
        self.requests_with = cache(requests.labels)
        updates = Counter(
            "updates", "Requests to change the graph, by status.", ["status"], **common
        )
        self.updates_with = cache(updates.labels)
        answers = Counter("answers", "Answers, by the model's version.", ["version"], **common)
        self.answers_by = cache(answers.labels)
        self.reloads = Counter("reloads", "Reloads of the model.", ["outcome"], **common)
        self.model = Info("model", "The version of the model that serves.", **common)
        self.last_change = Gauge("last_change", "The number of the latest update.", **common)
        self.refused_connections = Counter(
            "refused_connections", "Connections that were refused at the limit.", **common
        )
        self.ids = Counter("ids", "Ids that were answered.", **common)
        self.seconds = Histogram(
            "request_seconds", "The time of each answered request.", buckets=_SECONDS, **common
        )
        Gauge("queued_requests", "Requests that wait or run.", **common).set_function(queued)
        Gauge("connections", "Open connections.", **common).set_function(connections)

    def body(self) -> Body:
        return Body(generate_latest(self._registry), {"Content-Type": CONTENT_TYPE_LATEST})
