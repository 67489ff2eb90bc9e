"""Runs a backend on one shard of the features, fetching each batch's other rows beforehand."""

from dataclasses import replace
from threading import Lock

import numpy as np
from torch import Tensor

from rgat_bench.backends.base import Backend, SubgraphBackend, Workload
from rgat_bench.backends.streams import Pool
from rgat_bench.errors import InputError
from rgat_bench.runtime.sharding.shard import LANES, Shard


class ShardedBackend(Backend):
    concurrency = LANES

    def __init__(self, workload: Workload, inner: Backend, shard: Shard) -> None:
        """`inner` was made on the shard's tables."""
        workload.rgat("--shard-features")
        if not (isinstance(inner, SubgraphBackend) and inner.reads_in_place):
            raise InputError("--shard-features needs --device cpu")
        self._workload, self._inner, self._shard = workload, inner, shard
        self._lanes, self._samples = Pool(range(LANES)), 0
        self._fetching, self._computing = Lock(), Lock()  # two at once would only delay the first

    def predict(self, seeds: np.ndarray) -> Tensor:
        timed = self._workload.stopwatch
        with timed("sample"):
            subgraph = self._workload.sampler.sample(seeds)
        with self._lanes.take() as lane:
            with self._fetching, timed("fetch"):
                rows = self._shard.fetch(subgraph.nodes, lane)
            with self._computing:
                self._samples += len(seeds)
                return self._inner.infer(replace(subgraph, nodes=rows))

    def describe(self) -> dict[str, str]:
        held, fetched = self._shard.held_bytes, self._shard.fetched_bytes / max(1, self._samples)
        shard = f"{held / 1e9:,.3f} GB held, and {fetched / 1e3:,.1f} kB fetched a sample"
        return self._inner.describe() | {"shard": shard}

    def close(self) -> None:
        self._inner.close()
