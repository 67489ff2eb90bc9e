"""Defines the two results of a LoadGen test: an accuracy score and performance figures."""

from collections.abc import Callable
from typing import Literal

from pydantic import model_serializer

from rgat_bench.records.results import Record

Mode = Literal["performance", "accuracy", "find-peak"]
_OTHER_SCORES = "roc_auc", "average_precision", "f1", "mae", "rmse", "recall", "ndcg", "mrr"


class Score(Record):
    """A score that does not apply to the task is None, and is left out of JSON."""

    accuracy: float | None = None
    """This is a fraction, not a percentage."""
    good: int | None = None
    total: int
    """This counts the distinct samples answered."""
    dataset_total: int
    target: float | None
    """Only MLPerf's dataset has a target."""
    roc_auc: float | None = None
    average_precision: float | None = None
    f1: float | None = None
    mae: float | None = None
    rmse: float | None = None
    recall: float | None = None
    ndcg: float | None = None
    mrr: float | None = None

    @model_serializer(mode="wrap")
    def _without_absent_scores(self, serialize: Callable[["Score"], dict]) -> dict:
        return {name: v for name, v in serialize(self).items() if v is not None or name == "target"}

    @property
    def is_complete(self) -> bool:
        return self.total == self.dataset_total

    @property
    def passed(self) -> bool:
        return self.is_complete and (self.accuracy or 0) >= (self.target or 0)

    @property
    def line(self) -> str:
        parts = [] if self.accuracy is None else [f"accuracy={self.accuracy:.3%}, good={self.good}"]
        others = {name: getattr(self, name) for name in _OTHER_SCORES}
        listed = [f"{name}={value:.6g}" for name, value in others.items() if value is not None]
        return ", ".join(
            [*parts, f"total={self.total}", *listed] if parts else [*listed, f"total={self.total}"]
        )

    def __str__(self) -> str:
        """Prefixes a partial score, since MLPerf's checker takes `accuracy=...` as complete."""
        partial = "" if self.is_complete else f"partial ({self.total} of {self.dataset_total}): "
        return partial + self.line


class Performance(Record):
    samples_per_second: float
    latencies: dict[str, float]
    """These are in seconds."""
    percentile: float | None = None
    percentile_latency: float | None = None
    """The stream scenarios report this: LoadGen's early-stopping estimate, in seconds."""


class LoadPoint(Record):
    """Holds Server's latencies, in seconds, at one rate."""

    rate: float
    queries: int
    fastest: float
    p50: float
    p99: float
    holds: bool

    def cells(self) -> dict[str, str]:
        return {
            "samples/s": f"{self.rate:,.1f}",
            "queries": f"{self.queries:,}",
            "p50 ms": f"{1e3 * self.p50:,.2f}",
            "p99 ms": f"{1e3 * self.p99:,.2f}",
            "": "holds" if self.holds else "does not hold",
        }
