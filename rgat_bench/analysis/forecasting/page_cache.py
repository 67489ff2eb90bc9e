"""Estimates how often reads miss a page cache that keeps the most recently used pages."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

PAGE_BYTES = 4096
_BUCKETS = 64


class Region(NamedTuple):
    size: float
    """This is in bytes."""
    touches: float
    """A sample touches this many of its pages."""


def miss_rates(regions: Sequence[Region], memory: float, skew: float) -> list[float]:
    """Returns each region's share of misses, if page `n` is read with the weight `n ** -skew`.

    This is Che's approximation: a page is cached if it was read within the last T samples, where
    T is such that those pages just fill the memory.
    """
    if sum(region.size for region in regions) <= memory:
        return [0.0] * len(regions)
    if memory <= 0:
        return [1.0] * len(regions)
    ranks = np.array([np.geomspace(1, 1 + r.size / PAGE_BYTES, _BUCKETS + 1) for r in regions])
    pages, weights = np.diff(ranks), np.diff(ranks ** (1 - skew))
    shares = weights / weights.sum(1, keepdims=True)
    rates = shares / pages * np.array([[max(region.touches, 1e-9)] for region in regions])

    def misses(log_samples: float) -> np.ndarray:
        return np.exp(-rates * np.exp(log_samples))

    filled = brentq(lambda t: (pages * (1 - misses(t))).sum() * PAGE_BYTES - memory, -100, 100)
    return (shares * misses(filled)).sum(1).tolist()
