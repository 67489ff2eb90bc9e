"""Splits a batch into packs: groups of seeds whose subgraph fits fixed node and edge limits."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rgat_bench.sampling.bounds import Counts, counts_in, max_subgraph_size
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

_TRIAL_PACKS = 48


@dataclass(frozen=True)
class Budget:
    sampler: NeighbourSampler
    limits: Counts

    @classmethod
    def estimate(cls, sampler: NeighbourSampler, seeds: int, max_seeds: int) -> "Budget":
        """Sizes a pack for about `seeds` seeds, from the graph's structure. Any one seed fits."""
        rng = np.random.default_rng(0)
        count = sampler.graph.node_counts[sampler.seed_type]
        trials = [
            counts_in(sampler.sample(s)) for s in rng.integers(count, size=(_TRIAL_PACKS, seeds))
        ]
        floor = max_subgraph_size(sampler, 1)
        counts = np.array([[trial[key] for key in floor] for trial in trials])
        totals = counts.sum(1, keepdims=True)
        shares = counts / totals
        # The first limit to be reached ends a pack, so the cheap ones get the widest margins.
        deviations = np.sqrt((-2 * np.log(shares.mean(0) + 1e-9) - 4).clip(1))
        wanted = np.ceil(totals.max() * (shares.mean(0) + deviations * shares.std(0)))
        limits = {
            key: int(np.clip(amount, floor[key], max_seeds * floor[key]))
            for key, amount in zip(floor, wanted, strict=True)
        }
        return cls(sampler, limits)

    def packs(self, seeds: np.ndarray) -> Iterator[Subgraph]:
        """Takes seeds in order, and starts a new pack where the next would exceed a limit."""
        while len(seeds):
            pack = self._largest_pack(seeds[: self.limits[self.sampler.seed_type, 0]])
            seeds = seeds[pack.reached[self.sampler.seed_type][0] :]
            yield pack

    def _largest_pack(self, seeds: np.ndarray) -> Subgraph:
        fitting = 0
        too_many = len(seeds) + 1
        count = len(seeds)
        best = None
        while fitting < count:
            subgraph = self.sampler.sample(seeds[:count])
            if all(used <= self.limits[key] for key, used in counts_in(subgraph).items()):
                fitting = count
                best = subgraph
            else:
                too_many = count
            count = (fitting + too_many) // 2
        assert best, "one seed always fits"
        return best
