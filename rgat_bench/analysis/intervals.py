"""Gives 95% intervals for measured figures, and decides whether one side is faster than another."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Literal, NamedTuple

_ERROR_RATE = 0.05
# This is the precision of the prior on the effect, in standard deviations. Any value is valid,
# and this one gives a finite interval from `MIN_PAIRS` on.
_PRIOR_PRECISION = 0.25
MIN_PAIRS = 4

Verdict = Literal["faster", "slower", "the same", "undecided"]


def interval_of_mean(figures: Sequence[float]) -> tuple[float, float] | None:
    """Returns Student's interval for the geometric mean, if the count was fixed beforehand."""
    from scipy import stats  # slow to import

    if len(figures) < 2 or min(figures) <= 0:
        return None
    logs = list(map(math.log, figures))
    radius = stats.t.ppf(1 - _ERROR_RATE / 2, len(logs) - 1) * stats.sem(logs)
    return _exp(fmean(logs) - radius), _exp(fmean(logs) + radius)


class Change(NamedTuple):
    """Says how much faster the new side is, as a fraction: -0.04 is 4% slower."""

    estimate: float
    interval: tuple[float, float] | None
    """Is None until there are enough pairs."""

    @classmethod
    def of(cls, pairs: Sequence[tuple[float, ...]]) -> "Change":
        """Takes (base, new) speeds. The interval holds at every number of pairs at once.

        It is the confidence sequence of Wang and Ramdas's anytime-valid t-test, on the logarithms
        of the ratios. Student's interval would be wrong far more often if looked at repeatedly.
        """
        logs = [math.log(new / base) for base, new in pairs]
        count = len(pairs)
        weight = count + _PRIOR_PRECISION
        mean = fmean(logs)
        level = (_ERROR_RATE**2 * _PRIOR_PRECISION / weight) ** (1 / count)
        if (room := weight * level - _PRIOR_PRECISION) <= 0:
            return cls(math.expm1(mean), None)
        radius = pstdev(logs) * math.sqrt(weight * (1 - level) / room)
        return cls(math.expm1(mean), (_exp(mean - radius) - 1, _exp(mean + radius) - 1))

    def verdict(self, tolerance: float) -> Verdict:
        low, high = self.interval or (-math.inf, math.inf)
        if -tolerance <= low and high <= tolerance:
            return "the same"
        return "faster" if low > 0 else "slower" if high < 0 else "undecided"

    def is_tight(self, tolerance: float) -> bool:
        """Is true once more pairs would change neither the verdict nor, by much, the figure."""
        if not self.interval:
            return False
        low, high = self.interval
        radius = (high - low) / 2
        is_beyond = low > tolerance or high < -tolerance
        is_clear = is_beyond and radius <= max(tolerance, abs(self.estimate) / 4)
        return is_clear or radius <= tolerance / 2 or self.verdict(tolerance) == "the same"

    def __str__(self) -> str:
        if not self.interval:
            return f"{self.estimate:+.1%}, from too few pairs for an interval"
        low, high = self.interval
        return f"{self.estimate:+.1%} (95% interval {low:+.1%} to {high:+.1%})"


def _exp(value: float) -> float:
    return math.exp(min(value, 700))  # a wide interval would overflow
