"""The figures of docs/scaling.md: `python benchmarks/scaling.py GRAPH`."""

import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from statistics import median

import psutil

from rgat_bench.analysis.trials import own_trial

_ROUNDS = 3


def data_bytes(options: dict) -> int:
    """The peak of the mapped dataset, where a page that n processes share counts 1/n in each."""
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        trial = pool.submit(own_trial, **options)
        while not trial.done():
            with suppress(psutil.Error):
                children = psutil.Process().children(recursive=True)
                maps = [m for child in children for m in child.memory_maps()]
                peak = max(peak, sum(m.pss for m in maps if m.path.endswith(".npy")))
            time.sleep(0.5)
    trial.result()
    return peak


@contextmanager
def two_ray_nodes() -> Iterator[str]:
    """On loopback. Rows still travel from one node's object store to the other's, over TCP."""
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    from ray.cluster_utils import Cluster

    size = {"num_cpus": 1, "object_store_memory": 10**9}
    cluster = Cluster(True, head_node_args={"include_dashboard": False, **size})
    cluster.add_node(**size)
    try:
        yield cluster.address
    finally:
        cluster.shutdown()


def main(graph: str, address: str) -> None:
    data = {"dataset_path": graph, "random_weights": True, "device": "cpu", "threads": 1}
    fused = data | {"max_batchsize": 1024, "count": 12_288}
    sharded = fused | {"workers": 2, "shard_features": True}
    ways = {
        "one worker": fused | {"workers": 1, "count": 6144},
        "two workers": fused | {"workers": 2},
        "Ray": fused | {"workers": 2, "ray_address": address},
        "sharded Ray": sharded | {"ray_address": address},
        "sharded Ray, one node": sharded | {"ray_address": "local"},
        "null, two workers": data | {"backend": "null", "workers": 2, "count": 4_000_000},
    }
    rates = {way: [] for way in ways}
    for _ in range(_ROUNDS):
        for way, options in ways.items():
            performance, result = own_trial(**options)
            rates[way].append(rate := performance.samples_per_second)
            memory, shard = result.peak_memory_bytes / 1e9, result.backend.get("shard", "")
            print(f"{way}: {rate:,.1f} samples/s, {memory:.2f} GB private; {shard}", flush=True)
    for way, own in rates.items():
        print(f"{way}: median {median(own):,.1f} samples/s")
        if way != "one worker" and "backend" not in ways[way]:
            base = "one worker" if way == "two workers" else "two workers"
            ratios = sorted(a / b for a, b in zip(own, rates[base], strict=True))
            print(f"  against {base}: {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    for way in ("one worker", "two workers"):
        print(f"{way}: {data_bytes(ways[way]) / 1e9:.3f} GB of data")


if __name__ == "__main__":
    with two_ray_nodes() as address:
        main(sys.argv[1], address)
