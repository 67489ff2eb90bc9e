"""Runs a backend on one shard of the features, fetching each batch's other rows beforehand."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from threading import Lock
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rgat_bench.backends.base import Backend, SubgraphBackend, Workload
from rgat_bench.backends.declarations import Declaration
from rgat_bench.backends.peers import Member, MemberWorkload
from rgat_bench.backends.streams import Pool
from rgat_bench.errors import InputError
from rgat_bench.models.base import Model
from rgat_bench.runtime.sharding.shard import FETCH_SLOTS, RequestRows, Shard
from rgat_bench.sampling.bounds import max_subgraph_size


def require_shardable(backend: Declaration, device: str, model: Model, is_local: bool) -> None:
    if is_local:
        if device not in getattr(backend.factory, "peer_devices", ()):
            raise InputError(
                "--shard-features needs --ray-address, or else --backend fused and --device cuda"
            )
        return
    devices = [
        name for each in backend.capabilities if each.shards_features for name in each.devices
    ]
    if not devices:
        raise InputError("--shard-features needs --backend fused or pyg")
    if device not in devices:
        raise InputError(f"on Ray, --shard-features needs --device {' or '.join(devices)}")
    if model.weighs_by_degree():  # a shard renumbers the nodes
        raise InputError("--shard-features cannot run a model that weighs by degree, as GCN does")
    if model.reads_whole_tables():
        raise InputError(
            "--shard-features cannot run a model that needs the whole graph, or that takes its "
            "features as integers or in float64"
        )


class PeerSharding(NamedTuple):
    """Leaves the sharding to a backend that reads the other workers' GPU memory itself."""

    member: Member

    def backend(self, workload: Workload, make: Callable[[Workload], Backend]) -> Backend:
        return make(MemberWorkload(**vars(workload), member=self.member))


class RaySharding(NamedTuple):
    """Identifies one worker's shard."""

    number: int
    shards: Sequence[RequestRows]
    hot_share: float

    def backend(self, workload: Workload, make: Callable[[Workload], Backend]) -> Backend:
        """Loads the shard, and wraps the backend that `make` builds on it."""
        sampler, one_seed = workload.sampler, max_subgraph_size(workload.sampler, 1)
        max_nodes = {
            name: workload.max_batchsize * one_seed[name, len(sampler.fanouts)]
            for name in workload.features
        }
        shard = Shard(sampler.graph, workload.features, *self, max_nodes, workload.ranking)
        inner = make(replace(workload, features=shard.tables))
        assert isinstance(inner, SubgraphBackend)
        return ShardedBackend(workload, inner, shard)


Sharding = PeerSharding | RaySharding


class ShardedBackend(Backend):
    concurrency = FETCH_SLOTS

    def __init__(self, workload: Workload, inner: SubgraphBackend, shard: Shard) -> None:
        """`inner` was made on the shard's tables."""
        self._workload, self._inner, self.shard = workload, inner, shard
        self._slots, self._samples = Pool(range(FETCH_SLOTS)), 0
        self._fetching, self._computing = Lock(), Lock()  # two at once would only delay the first

    def predict(self, seeds: np.ndarray) -> Tensor:
        timed = self._workload.stopwatch
        with timed("sample"):
            subgraph = self._workload.sampler.sample(seeds)
        with self._slots.take() as slot:
            with self._fetching, timed("fetch"):
                rows = self.shard.fetch(subgraph.nodes, slot)
            with self._computing:
                self._samples += len(seeds)
                return self._inner.infer(replace(subgraph, nodes=rows))

    def describe(self) -> dict[str, str]:
        held, fetched = self.shard.held_bytes, self.shard.fetched_bytes / max(1, self._samples)
        shard = f"{held / 1e9:,.3f} GB held, and {fetched / 1e3:,.1f} kB fetched per sample"
        return self._inner.describe() | {"shard": shard}

    def close(self) -> None:
        self._inner.close()
