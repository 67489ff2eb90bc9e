"""Defines the result that `compare` returns and writes as `compare.json`."""

from statistics import geometric_mean
from typing import Literal

from pydantic import Field, computed_field

from rgat_bench.analysis.intervals import MIN_PAIRS, Change, Verdict
from rgat_bench.records.results import Record

COMPARE_FILE = "compare.json"


class CompareResult(Record):
    format: Literal[1] = 1
    time: int
    system: dict[str, str]
    base: str
    new: str
    metric: Literal["samples/s", "90th percentile latency in ms"]
    pairs: list[tuple[float, float]]
    """These are the base's and the new side's figures, in the metric."""
    change: float
    """The new side is faster by this fraction, or slower if it is negative."""
    interval: tuple[float, float] | None
    tolerance: float
    verdict: Verdict
    demo: bool
    cautions: list[str] = Field(default_factory=list)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        if self.verdict == "undecided":
            return not self._why_undecided_fails()
        return not (self.verdict == "slower" and self.change < -self.tolerance)

    def headline(self) -> str:
        verdicts = {
            "the same": f"The two sides are the same, within {100 * self.tolerance:g}%",
            "undecided": "It is undecided, since the budget ran out",
        }
        verdict = verdicts.get(self.verdict, f"The new side is {self.verdict}")
        headline = f"{verdict}: {Change(self.change, self.interval)}."
        if self.verdict != "undecided":
            return headline
        cause = self._why_undecided_fails()
        return f"{headline} It fails, because {cause}." if cause else f"{headline} It passes."

    def _why_undecided_fails(self) -> str | None:
        if len(self.pairs) < MIN_PAIRS:
            return f"it has fewer than {MIN_PAIRS} pairs; raise --budget"
        speeds = (
            new / base if self.metric == "samples/s" else base / new for base, new in self.pairs
        )
        if all(speed < 1 - self.tolerance for speed in speeds):
            return f"every pair lost by more than {100 * self.tolerance:g}%"
        return None

    def rows(self) -> list[dict[str, str]]:
        sides = zip(
            ("base", "new"), zip(*self.pairs, strict=True), (self.base, self.new), strict=True
        )
        return [
            {
                "side": side,
                "runs": str(len(figures)),
                self.metric: f"{geometric_mean(figures):,.2f}",
                "": what,
            }
            for side, figures, what in sides
        ]

    def __repr__(self) -> str:
        return f"<CompareResult: {self.verdict}, {Change(self.change, self.interval)}>"

    __str__ = __repr__
