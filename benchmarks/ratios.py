"""Compares two sides in interleaved rounds, so that a drift of the machine's speed cancels."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

ROUNDS = 7


class Comparison(NamedTuple):
    ours: list[float]
    """Has a value for each round, as `theirs` does."""
    theirs: list[float]
    unit: str = "a second"
    note: str = ""

    @property
    def ratio(self) -> float:
        return median(self.ours) / median(self.theirs)

    def __str__(self) -> str:
        ratios = [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        values = f"{rounded(median(self.ours))} against {rounded(median(self.theirs))} {self.unit}"
        rounds = f"rounds {min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else ""
        return "; ".join(filter(None, [f"{self.ratio:.2f} times, {values}", rounds, self.note]))


def rounded(value: float) -> str:
    """Keeps three significant digits."""
    return f"{float(f'{value:.3g}'):,.10g}"


def interleaved(
    ours: Callable[[], float], theirs: Callable[[], float], rounds: int = ROUNDS
) -> Comparison:
    """A first round warms both sides, and is not counted."""
    pairs = [(ours(), theirs()) for _ in range(1 + rounds)][1:]
    return Comparison([pair[0] for pair in pairs], [pair[1] for pair in pairs])


class Bounds:
    """Prints each comparison beside its bound."""

    def __init__(self) -> None:
        self.hold = True

    def at_least(self, bound: float, title: str, found: Comparison) -> None:
        self._report(f"{title}: {found}; at least {bound:.2g}", found.ratio >= bound)

    def at_most(self, bound: float, title: str, found: Comparison) -> None:
        self._report(f"{title}: {found}; at most {bound:.2g}", found.ratio <= bound)

    def _report(self, line: str, holds: bool) -> None:
        self.hold &= holds
        print(line if holds else f"{line}, MISSED", flush=True)
