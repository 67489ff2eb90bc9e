"""The figures of docs/scaling.md: `python benchmarks/scaling.py GRAPH [RAY_ADDRESS]`."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median

import psutil

from rgat_bench.tools.trials import own_trial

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


def main(graph: str, address: str = "local") -> None:
    data = {"dataset_path": graph, "random_weights": True, "device": "cpu", "threads": 1}
    fused = data | {"max_batchsize": 1024, "count": 6144}
    ways = {
        "one worker": fused | {"workers": 1},
        "two workers": fused | {"workers": 2},
        "Ray": fused | {"workers": 2, "ray_address": address},
        "sharded Ray": fused | {"workers": 2, "ray_address": address, "shard_features": True},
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
        ratio = median(a / b for a, b in zip(own, rates["two workers"], strict=True))
        print(f"{way}: median {median(own):,.1f} samples/s, {ratio:.2f} of two workers")
    for way in ("one worker", "two workers"):
        print(f"{way}: {data_bytes(ways[way]) / 1e9:.3f} GB of data")


if __name__ == "__main__":
    main(*sys.argv[1:])
