"""Measures this machine on small full-shaped graphs: their work, and the backend's speed on it."""

import os
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rgat_bench.datasets.generated.recipe import GraphRecipe
from rgat_bench.datasets.generated.writer import write_graph
from rgat_bench.datasets.igbh.reader import IGBH
from rgat_bench.engine.engine import Engine
from rgat_bench.files.folders import scratch_folder
from rgat_bench.graph.features import DTYPES, FeatureTable, row_bytes
from rgat_bench.harness.load_sweep import offline_rate
from rgat_bench.harness.runner import Runner
from rgat_bench.host.devices import is_gpu
from rgat_bench.host.limits import require_memory
from rgat_bench.runtime.confs import read_confs, rules_for
from rgat_bench.runtime.result import Work
from rgat_bench.runtime.settings import RunSettings
from rgat_bench.runtime.work import needed_work
from rgat_bench.sampling.sampler import NeighbourSampler

LARGE_TYPES = ("paper", "author")
_COUNTED_SAMPLES = 512
_RANDOM_ROWS = 4096
_ROUNDS = 2


class Reads(NamedTuple):
    """Counts what one sample reads."""

    large_rows: float
    """These are of `LARGE_TYPES`, whose numbers grow with the graph."""
    small_rows: float
    edge_lists: float

    @property
    def rows(self) -> float:
        return self.large_rows + self.small_rows


class Timing(NamedTuple):
    rows: float
    seconds: tuple[float, float]
    """A sample that read `rows` took this long, at best and at worst."""
    work: Work
    worker_threads: Sequence[int] = ()


class ProbeGraph:
    """Has the full shape. It gets features of the full width only while they are needed."""

    def __init__(self, folder: Path, papers: int) -> None:
        write_graph(folder, GraphRecipe.of({"shape": "full", "papers": papers, "features": 1}))
        self.papers = papers
        self._folder = folder
        self._dataset = IGBH(folder, prepared=folder / "store")
        start = time.perf_counter()
        edges = sum(len(sources) for _, sources in self._dataset.graph.adjacency.values())
        self.edges_per_second = edges / (time.perf_counter() - start)

    def reads(self, batch: int, disjoint: bool = False) -> Reads:
        dataset = self._dataset
        batch = min(batch, len(self._dataset.task.query_nodes))
        sampler = NeighbourSampler(dataset.graph, dataset.task.node_type, disjoint=disjoint)
        batches = np.resize(dataset.task.query_nodes, (-(-_COUNTED_SAMPLES // batch), batch))
        counts = np.zeros(3)
        for subgraph in map(sampler.sample, batches):
            for name, ids in subgraph.nodes.items():
                counts[int(name not in LARGE_TYPES)] += len(ids)
            counts[2] += sum(len(offsets) - 1 for offsets, _ in subgraph.edges.values())
        return Reads(*(counts / batches.size).tolist())

    def timings(
        self, options: dict[str, Any], rows: str, width: int, seconds: float
    ) -> tuple[Timing, Timing]:
        """Times the backend where a batch shares much, and where it shares nothing."""
        nodes = sum(self._dataset.node_counts.values())
        require_memory(nodes * row_bytes(width, DTYPES[rows]), "the forecast")
        recipe = {"shape": "full", "papers": self.papers, "features": width, "feature_dtype": rows}
        with scratch_folder(self._folder) as folder:
            write_graph(folder, GraphRecipe.of(recipe | {"parallel": True}))
            data = {"dataset_path": folder, "prepared": folder / "store", "random_weights": True}
            shared = self._timing(options | data, "shared", seconds)
            return shared, self._timing(options | data, "disjoint", seconds)

    def _timing(self, options: dict[str, Any], sampling: str, seconds: float) -> Timing:
        files = {"user_conf": os.devnull, "audit_conf": os.devnull}
        settings = RunSettings.of(options | files | {"sampling": sampling})
        given = settings.for_engine(may_fall_back=True)
        with closing(Engine.open(given, owns_process=True)) as engine:
            choices = engine.choices
            runner = Runner.for_task(engine, choices.scoring())
            rules = rules_for(settings, read_confs(settings), len(runner.qsl))
            times = sorted(1 / offline_rate(runner, rules, seconds) for _ in range(_ROUNDS))
        work = needed_work(choices.inputs, settings.sampling, runner.first_batches)
        rows = self.reads(engine.max_batchsize, sampling == "disjoint").rows
        threads = [each.threads for each in choices.affinities]
        return Timing(rows, (times[0], times[-1]), work, threads)


def random_rows(count: int, width: int, dtype: torch.dtype) -> FeatureTable:
    """Repeats a block of random rows, since their values do not change the time taken."""
    block = FeatureTable(torch.randn(_RANDOM_ROWS, width)).converted(dtype)
    return block.select(torch.arange(count) % _RANDOM_ROWS)


def converted_rows_per_second(width: int, dtype: str) -> float:
    table = random_rows(16 * _RANDOM_ROWS, width, torch.float32)
    start = time.perf_counter()
    table.converted(DTYPES[dtype])
    return len(table) / (time.perf_counter() - start)


def copied_rows_per_second(width: int, dtype: str, device: str) -> float:
    """Times gathering rows on the host and copying them to a device that cannot hold them."""
    table = random_rows(64 * _RANDOM_ROWS, width, DTYPES[dtype])
    ids = torch.randperm(len(table))
    best = 0.0
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        table.select(ids, is_gpu(device)).to(device).rows[-1].cpu()
        best = max(best, len(ids) / (time.perf_counter() - start))
    return best
