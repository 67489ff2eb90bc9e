"""Measures the figures in docs/scaling.md: `python benchmarks/scaling.py GRAPH`."""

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
    """Returns the mapped dataset's peak PSS, which counts a shared page once over all processes."""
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
    """Starts two Ray nodes on loopback. Rows still travel between their object stores over TCP."""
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
    variants = {
        "one worker": fused | {"workers": 1, "count": 6144},
        "two workers": fused | {"workers": 2},
        "Ray": fused | {"workers": 2, "ray_address": address},
        "sharded Ray": sharded | {"ray_address": address},
        "sharded Ray, one node": sharded | {"ray_address": "local"},
        "null, two workers": data | {"backend": "null", "workers": 2, "count": 4_000_000},
    }
    rates = {variant: [] for variant in variants}
    for _ in range(_ROUNDS):
        for variant, options in variants.items():
            performance, result = own_trial(**options)
            rates[variant].append(rate := performance.samples_per_second)
            memory, shard = result.peak_memory_bytes / 1e9, result.backend.get("shard", "")
            print(f"{variant}: {rate:,.1f} samples/s, {memory:.2f} GB private; {shard}", flush=True)
    for variant, own in rates.items():
        print(f"{variant}: median {median(own):,.1f} samples/s")
        if variant != "one worker" and "backend" not in variants[variant]:
            base = "one worker" if variant == "two workers" else "two workers"
            ratios = sorted(a / b for a, b in zip(own, rates[base], strict=True))
            print(f"  against {base}: {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    for variant in ("one worker", "two workers"):
        print(f"{variant}: {data_bytes(variants[variant]) / 1e9:.3f} GB of data")


if __name__ == "__main__":
    with two_ray_nodes() as address:
        main(sys.argv[1], address)
