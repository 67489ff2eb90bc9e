"""Extrapolates the measurements to the whole graph. Each range spans a good and a bad case."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from rgat_bench.analysis.forecasting.disk import DiskRates
from rgat_bench.analysis.forecasting.probes import LARGE_TYPES, ProbeGraph, Reads, Timing
from rgat_bench.analysis.forecasting.result import Range
from rgat_bench.datasets.generated.recipe import Footprint
from rgat_bench.datasets.igbh.layout import OFFICIAL_WIDTH
from rgat_bench.graph.formats import FORMATS
from rgat_bench.harness.official import SAMPLES, SECONDS

# A lone sample reads 6% more rows at ten million papers than at one million.
GROWTH_PER_DECADE = 1.06
_HUB_SHARING = 0.8  # a batch still shares the neighbours of hubs, however large the graph is
TIMING_MARGINS = 0.85, 1.25  # a larger graph also misses the caches more
DISK_MARGINS = 0.7, 1.5
POPULARITY_SKEW = 0.6
PROGRAM_BYTES = 1_500_000_000
_STORED_EDGE_BYTES, _SORTED_EDGE_BYTES = 16, 8
PAGE_BYTES = 4096
_BUCKETS = 64


def reads_on(papers: int, probe: ProbeGraph, batch: int) -> tuple[Reads, Reads]:
    """Papers and authors are shared as in a batch that holds the same fraction of the probe."""
    as_given = probe.reads(batch)
    scaled = probe.reads(math.ceil(batch * probe.papers / papers))
    central = scaled._replace(small_rows=as_given.small_rows)
    growth = GROWTH_PER_DECADE ** math.log10(papers / probe.papers)
    fewest = Reads(*(max(a, _HUB_SHARING * b) for a, b in zip(as_given, central, strict=True)))
    return fewest, Reads(*(growth * count for count in central))


def compute_seconds(timings: tuple[Timing, Timing], reads: tuple[Reads, Reads]) -> Range:
    """Takes a sample's time to be linear in its rows, through the two timings."""
    shared, alone = timings

    def at(case: int) -> float:
        rows = reads[case].rows
        start = shared.seconds[case]
        slope = max(0, alone.seconds[case] - start) / max(1, alone.rows - shared.rows)
        slope = min(slope, start / shared.rows) if rows < shared.rows else slope
        return TIMING_MARGINS[case] * (start + slope * (rows - shared.rows))

    return at(0), at(1)


class Storage(NamedTuple):
    footprint: Footprint
    dtype: str
    memory: float
    disk: DiskRates
    batch: int
    threads: int

    @property
    def row_bytes(self) -> int:
        return FORMATS[self.dtype].value_bytes * OFFICIAL_WIDTH

    @property
    def fits(self) -> bool:
        return self.footprint.memory_bytes(self.dtype) + PROGRAM_BYTES <= self.memory

    def evicted_share(self, reads: Reads, case: int) -> float:
        """Returns the share of the rows read ahead that leave memory before they are used.

        In the bad case two batches are in flight, and Linux gives new pages half of the cache.
        """
        size = self.footprint.feature_bytes(self.dtype)
        room = self.memory - PROGRAM_BYTES
        asked = (1 + case) * self.batch * reads.rows * (self.row_bytes + PAGE_BYTES)
        distinct = -size * math.expm1(-asked / size)
        return 0 if self.fits else min(1, max(0, 1 - room / (1 + case) / distinct))

    def disk_seconds(self, reads: tuple[Reads, Reads]) -> Range:
        """In the good case some pages are far more popular than others. In the bad, none is."""
        counts = self.footprint.node_counts
        pages = 1 + self.row_bytes / PAGE_BYTES
        large = sum(counts[name] for name in LARGE_TYPES)

        def at(case: int) -> float:
            large_rows, small_rows, edge_lists = reads[case]
            regions = [
                Region(large * self.row_bytes, pages * large_rows),
                Region((sum(counts.values()) - large) * self.row_bytes, pages * small_rows),
                Region(self.footprint.graph_bytes, 2 * edge_lists),  # offsets, then sources
            ]
            skew = 0 if case else POPULARITY_SKEW
            *row_misses, edge_misses = miss_rates(regions, self.memory - PROGRAM_BYTES, skew)
            needed = pages if case else 1  # at worst, a row's pages are cached independently
            cold = [1 - (1 - miss) ** needed for miss in row_misses]
            rows = large_rows * cold[0] + small_rows * cold[1]
            faults = 2 * edge_lists * edge_misses
            seconds = rows / self.disk.rows[self.row_bytes][1 - case] + faults / self.disk.faults
            again = self.evicted_share(reads[case], case) * pages * reads[case].rows * (1 + case)
            return DISK_MARGINS[case] * (seconds + again / (self.threads * self.disk.lone_pages))

        return at(0), at(1)

    def preparing_seconds(self, edges_per_second: float, rows_per_second: float) -> Range:
        """At best the disk and the CPU work at once. At worst they take turns, at half speed."""
        footprint = self.footprint
        disk = self.disk
        computing = footprint.edges / edges_per_second
        read = (_STORED_EDGE_BYTES + _SORTED_EDGE_BYTES) * footprint.edges
        written = _SORTED_EDGE_BYTES * footprint.edges + footprint.graph_bytes
        if self.dtype != "fp32":
            computing += sum(footprint.node_counts.values()) / rows_per_second
            read += footprint.feature_bytes("fp32")
            written += footprint.feature_bytes(self.dtype)
        waiting = read / disk.read_bytes + written / disk.write_bytes
        return max(computing, waiting), 2 * (computing + waiting)

    def submitting_seconds(self, rate: Range) -> Range:
        """Covers reading the store to verify it, a performance run, TEST01 and an accuracy run."""
        converted = 0 if self.dtype == "fp32" else self.footprint.feature_bytes(self.dtype)
        verifying = (self.footprint.graph_bytes + converted) / self.disk.read_bytes

        # LoadGen issues whole passes over the samples, so a faster system can take longer.
        speeds = np.geomspace(*rate)
        margins = np.array([[1.1], [1.3]])
        passes = np.ceil(margins * SECONDS * speeds / SAMPLES)
        seconds = verifying + (2 * passes + 1) * SAMPLES / speeds
        return float(seconds.min()), float(seconds.max())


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
    pages = np.diff(ranks)
    weights = np.diff(ranks ** (1 - skew))
    shares = weights / weights.sum(1, keepdims=True)
    rates = shares / pages * np.array([[max(region.touches, 1e-9)] for region in regions])

    def misses(log_samples: float) -> np.ndarray:
        return np.exp(-rates * np.exp(log_samples))

    filled = brentq(lambda t: (pages * (1 - misses(t))).sum() * PAGE_BYTES - memory, -100, 100)
    return (shares * misses(filled)).sum(1).tolist()
