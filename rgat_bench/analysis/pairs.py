"""Measures two sides in interleaved pairs, for `compare` and `tune`."""

import itertools
from collections.abc import Callable, Iterator

Speed = Callable[[], float]
"""Makes one run, and returns a figure for which higher is better."""


def growing_pairs(base: Speed, new: Speed) -> Iterator[list[tuple[float, float]]]:
    """Yields the (base, new) pairs so far. The order alternates, so that a drift cancels."""
    pairs = []
    for number in itertools.count():
        first, second = (side() for side in ((new, base) if number % 2 else (base, new)))
        pairs.append((second, first) if number % 2 else (first, second))
        yield pairs
