"""Measures the figures in docs/datasets.md: `python benchmarks/storage.py FOLDER`.

It needs Linux, 25 GB in FOLDER, 3 GB of shared memory and about ten minutes.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

import rgat_bench
from rgat_bench.datasets.generated.recipe import EDGES
from rgat_bench.graph.stores.shared import SharedDataset
from rgat_bench.sampling.sampler import NeighbourSampler

_STORE = "storage-benchmark"


def graph_with(folder: Path, edges: int) -> Path:
    if not (path := folder / f"edges-{edges}").exists():
        scale = edges / sum(relation.total for relation in EDGES.values())
        rgat_bench.generate(output=path, scale=scale, features=4, classes=8)
    return path


def prepare(path: Path) -> tuple[float, int]:
    """Returns the seconds (start-up included) and peak private bytes, from a cold page cache."""
    shutil.rmtree(path / "store", ignore_errors=True)
    evict(path)
    flags = ["--dataset-path", str(path), "--prepared", str(path / "store")]
    start, peak = time.perf_counter(), 0
    child = psutil.Popen(
        [sys.executable, "-m", "rgat_bench", "prepare", *flags], stdout=subprocess.DEVNULL
    )
    while child.poll() is None:
        with suppress(psutil.Error):
            memory = child.memory_info()
            peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.01)
    assert child.returncode == 0
    return time.perf_counter() - start, peak


def open_store(path: Path) -> float:
    evict(path)
    start = time.perf_counter()
    dataset = rgat_bench.IGBH(path, prepared=path / "store")
    assert dataset.graph.node_counts.keys() == dataset.features.keys()
    return time.perf_counter() - start


def evict(path: Path) -> None:
    for file in filter(Path.is_file, path.rglob("*")):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold_fetch(path: Path, variant: str, first_seed: int) -> float:
    """Returns the rows read per second, over the rows that eight seeds reach."""
    dataset = rgat_bench.IGBH(path)
    seeds = dataset.task.query_nodes[first_seed : first_seed + 8]
    nodes = NeighbourSampler(dataset.graph, "paper").sample(seeds).nodes
    tables = dataset.features
    if variant != "plain mapping":
        tables = {name: table.on_disk() for name, table in tables.items()}
    evict(path)
    start = time.perf_counter()
    for name, ids in nodes.items():
        source = tables[name] if variant == "read-ahead" else dataset.features[name]
        source.read(torch.from_numpy(ids))
    return sum(map(len, nodes.values())) / (time.perf_counter() - start)


def attach(barrier, sizes) -> None:
    before = psutil.Process().memory_full_info().uss
    dataset = SharedDataset(_STORE)
    for table in dataset.features.values():
        table.rows.numpy().max()
    for adjacency in dataset.graph.adjacency.values():
        np.max(adjacency.offsets), np.max(adjacency.sources)
    barrier.wait()
    maps = psutil.Process().memory_maps()
    data = sum(m.pss for m in maps if _STORE in m.path)
    private = sum(m.private_clean + m.private_dirty for m in maps if _STORE not in m.path)
    sizes.put(data + max(0, private - before))
    barrier.wait()


def attached_bytes(processes: int) -> int:
    """Sums each process's share of the store's pages and the private memory that attaching took."""
    context = get_context("spawn")
    barrier, sizes = context.Barrier(processes), context.Queue()
    children = [context.Process(target=attach, args=(barrier, sizes)) for _ in range(processes)]
    for child in children:
        child.start()
    total = sum(sizes.get() for _ in children)
    for child in children:
        child.join()
    return total


def main(folder: Path) -> None:
    graphs = {edges: graph_with(folder, edges) for edges in (30_000_000, 300_000_000)}
    for edges, path in [*graphs.items()] * 2:
        seconds, peak = prepare(path)
        opening = open_store(path)
        print(f"{edges:,} edges: {seconds:.1f} s, {peak / 1e9:.2f} GB; opens in {opening:.3f} s")

    if not (path := folder / "benchmark").exists():
        rgat_bench.generate(output=path)
    variants = {"plain mapping": [], "one page per fault": [], "read-ahead": []}
    for first_seed in range(0, 40, 8):
        for variant, rates in variants.items():
            rates.append(cold_fetch(path, variant, first_seed))
    for variant, rates in variants.items():
        print(
            f"cold rows/s, {variant}: {median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
        )

    rgat_bench.store(action="publish", name=_STORE, dataset_path=path)
    try:
        for processes in (1, 4):
            print(f"{processes} attached: {attached_bytes(processes) / 1e9:.3f} GB")
    finally:
        rgat_bench.store(action="drop", name=_STORE)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
