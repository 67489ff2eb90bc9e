"""Samples each batch on one thread, and computes it on a team of threads."""

from collections.abc import Callable
from dataclasses import replace
from threading import Lock, Semaphore

import numpy as np
import torch

from rgat_bench.backends.base import FOLDED_ATTENTION, SubgraphBackend, Workload
from rgat_bench.backends.fused.cpu.instruction_sets import InstructionSet, cpu_formats, fast_dtypes
from rgat_bench.backends.fused.cpu.memory import Workspace
from rgat_bench.backends.fused.cpu.packing import RowLayout
from rgat_bench.backends.fused.cpu.program import Program
from rgat_bench.backends.fused.cpu.records import Rows
from rgat_bench.backends.fused.cpu.selection import choose_instruction_set
from rgat_bench.backends.fused.cpu.tasks import Batch, BatchTasks, prepare_batch
from rgat_bench.backends.fused.cpu.thread_pool import ThreadPool
from rgat_bench.backends.streams import Pool
from rgat_bench.errors import InputError
from rgat_bench.graph.features import FeatureTable, dtype_name
from rgat_bench.graph.topology import Adjacency
from rgat_bench.network.planning import planned_updates
from rgat_bench.progress import log
from rgat_bench.records import Optimisation
from rgat_bench.sampling.subgraph import Subgraph

# Under load, this many threads share a batch. More would wait longer at the end of each layer, and
# fewer would need more batches in memory.
_THREADS_PER_TEAM = 8
_THREADS_PER_SAMPLER = 4
_MAX_INT8_WIDTH = 2**31 // 127**2  # a wider row's product could overflow int32
_INT8 = Optimisation(
    title="8-bit products",
    description="Weights are quantised to symmetric int8 with a scale for each output, from their "
    "own range. A product's inputs are quantised as they are computed. The classifier stays fp32.",
    kind="weights",
)


class FusedCpuBackend(SubgraphBackend):
    needs_model = False

    def __init__(self, workload: Workload, isa: InstructionSet | None = None) -> None:
        """By default it uses the fastest instruction set that this CPU has."""
        sampler = workload.sampler
        stored = dtype_name(workload.features[sampler.seed_type].rows.dtype)
        self._feature_dtype = workload.feature_dtype or stored
        _check(replace(workload, feature_dtype=self._feature_dtype))
        planned = planned_updates(workload.model.frozen_network(), sampler.seed_type)
        self._workload = workload
        self._tables = {n: _contiguous(table) for n, table in workload.stored_features().items()}
        self._features = {name: _rows_of(table) for name, table in self._tables.items()}
        layouts = {
            name: RowLayout.of_features(dtype_name(table.rows.dtype), table.width)
            for name, table in self._tables.items()
        }
        instruction_sets = (
            isa or choose_instruction_set(workload.dtype),
            choose_instruction_set("fp32"),
        )
        columns = {name: table.columns for name, table in self._tables.items() if table.columns}
        self._program = Program(planned, layouts, *instruction_sets, columns)
        limits = self._program.limits(max(sampler.fanouts))
        self._threads = ThreadPool(workload.threads, limits, workload.stopwatch)
        self._teams = -(-workload.threads // _THREADS_PER_TEAM)
        self._workspaces = Pool(Workspace() for _ in range(self._teams))
        # A team's next batches are sampled while it computes. More at once would only take memory.
        self.concurrency = min(3 * self._teams, workload.threads)
        self._samplers = Semaphore(-(-workload.threads // _THREADS_PER_SAMPLER))
        self._batches, self._lock = 0, Lock()

    def predict(self, seeds: np.ndarray) -> torch.Tensor:
        def sample() -> Subgraph:
            with self._workload.stopwatch("sample"):
                return self._workload.sampler.sample(seeds)

        return self._run(sample)

    def infer(self, subgraph: Subgraph) -> torch.Tensor:
        """Converts the subgraph to our sampler's array types, since kernels take raw addresses."""
        nodes = {name: np.ascontiguousarray(ids, np.int64) for name, ids in subgraph.nodes.items()}
        edges = {
            r: Adjacency(np.ascontiguousarray(o, np.int64), np.ascontiguousarray(s, np.int32))
            for r, (o, s) in subgraph.edges.items()
        }
        max_fanout = max(self._workload.sampler.fanouts)
        if any(np.diff(offsets).max(initial=0) > max_fanout for offsets, _ in edges.values()):
            raise ValueError(
                f"a node of the subgraph has more edges than the fan-out of {max_fanout}"
            )
        return self._run(lambda: replace(subgraph, nodes=nodes, edges=edges))

    def optimisations(self) -> list[Optimisation]:
        return [FOLDED_ATTENTION, _INT8] if self._workload.dtype == "int8" else [FOLDED_ATTENTION]

    def describe(self) -> dict[str, str]:
        return {"products": self._program.isa.name, "feature_dtype": self._feature_dtype}

    def close(self) -> None:
        self._threads.close()

    def _run(self, sample: Callable[[], Subgraph]) -> torch.Tensor:
        with self._lock:
            self._batches += 1
        try:
            with self._samplers:
                batch = self._threads.run_next(lambda: self._prepare(sample()))
            with self._workspaces.take() as workspace:
                threads = -(-self._workload.threads // min(self._teams, self._batches))
                with self._workload.stopwatch("plan"):
                    plan = BatchTasks(self._program, self._features, batch, workspace, threads)
                self._threads.compute(plan, threads)
            return torch.from_numpy(plan.logits())
        finally:
            with self._lock:
                self._batches -= 1

    def _prepare(self, subgraph: Subgraph) -> Batch:
        for name, table in self._tables.items():
            if table.request_rows:
                with self._workload.stopwatch("fetch"):
                    table.request_rows(subgraph.nodes[name])
        with self._workload.stopwatch("plan"):
            return prepare_batch(self._program, subgraph)


def _check(workload: Workload) -> None:
    """Makes the checks that need the feature tables, and warns of a slow number format."""
    workload.require("fused", feature_dtype=cpu_formats())
    if workload.dtype == "int8" and any(
        t.width > _MAX_INT8_WIDTH for t in workload.features.values()
    ):
        raise InputError(f"--dtype int8 takes at most {_MAX_INT8_WIDTH:,} features per node")
    if workload.dtype not in (fast := fast_dtypes()):
        log.warning(
            "This CPU has no instructions for %s products, so they run at fp32's speed.%s",
            workload.dtype,
            f" --dtype {' or '.join(fast[1:])} will be faster." if fast[1:] else "",
        )


def _contiguous(table: FeatureTable) -> FeatureTable:
    """Makes a table contiguous. A dataset's tables already are, so they are not copied."""
    scales = None if table.scales is None else table.scales.float().contiguous()
    return replace(table, rows=table.rows.contiguous(), scales=scales)


def _rows_of(table: FeatureTable) -> Rows:
    scales = 0 if table.scales is None else table.scales.data_ptr()
    return Rows(table.rows.data_ptr(), table.width, table.width * table.rows.itemsize, scales)
