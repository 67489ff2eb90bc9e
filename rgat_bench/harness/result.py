"""What a LoadGen test measures: a score or a performance."""

from typing import Literal

from rgat_bench.records import Record

Mode = Literal["performance", "accuracy", "find-peak"]


class Score(Record):
    accuracy: float
    """A fraction."""
    good: int
    total: int
    """The distinct samples answered."""
    dataset_total: int
    target: float | None
    """None for any dataset but MLPerf's."""

    @property
    def is_complete(self) -> bool:
        return self.total == self.dataset_total

    @property
    def passed(self) -> bool:
        return self.is_complete and self.accuracy >= (self.target or 0)

    @property
    def line(self) -> str:
        return f"accuracy={self.accuracy:.3%}, good={self.good}, total={self.total}"

    def __str__(self) -> str:
        """MLPerf's checker takes a line that starts with `accuracy=` as the whole result."""
        partial = "" if self.is_complete else f"partial ({self.total} of {self.dataset_total}): "
        return partial + self.line


class Performance(Record):
    samples_per_second: float
    latencies: dict[str, float]
    """Seconds."""
    percentile: float | None = None
    percentile_latency: float | None = None
    """LoadGen's early-stopping estimate, in seconds: the result of the two stream scenarios."""
