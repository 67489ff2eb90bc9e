"""Answers a batch in one compiled call, or many nodes layer by layer, whichever is less work."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Lock

import numpy as np
import torch

from rgat_bench.backends.base import (
    FOLDED_ATTENTION,
    Batch,
    NotHereError,
    SubgraphBackend,
    Workload,
)
from rgat_bench.backends.fused.cpu import driver
from rgat_bench.backends.fused.cpu.batches import NO_IDS, BatchRunner, Work
from rgat_bench.backends.fused.cpu.binding import BoundGraph, BoundSubgraph
from rgat_bench.backends.fused.cpu.growth import BoundGrowth
from rgat_bench.backends.fused.cpu.instruction_sets import InstructionSet, cpu_formats, fast_dtypes
from rgat_bench.backends.fused.cpu.layerwise import LayerwisePass
from rgat_bench.backends.fused.cpu.memory import Allocate, in_memory, in_scratch_file
from rgat_bench.backends.fused.cpu.program import Program
from rgat_bench.backends.fused.cpu.selection import choose_instruction_set
from rgat_bench.errors import InputError
from rgat_bench.files.disk import require_space
from rgat_bench.graph.features import dtype_name
from rgat_bench.graph.source import evenly_spaced
from rgat_bench.host.compiled import compile_now
from rgat_bench.host.limits import free_memory
from rgat_bench.network.description import DATA_OPERATIONS
from rgat_bench.network.folding import with_folded_keys
from rgat_bench.network.own_rows import with_own_rows_in_sums
from rgat_bench.network.planning import attribute_tables, planned_updates
from rgat_bench.records.progress import log
from rgat_bench.records.results import Optimisation
from rgat_bench.sampling.kernels import NO_LIMIT
from rgat_bench.sampling.reach import reach_of
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

# A caller samples and plans alone, while the others compute.
_THREADS_PER_CALLER = 4
# Going layer by layer costs about as much as sampling this many edges, and so many for each node.
_PASS_EDGES, _PASS_EDGES_PER_NODE = 50_000, 2
# A brief batch takes a few milliseconds at most, on one core.
_BRIEF_EDGES = 100_000
_BRIEF_CYCLES = 10_000_000
# Calls with additions share no nodes. Beyond this many edges they are answered one by one.
_MERGED_EDGES = 4_000_000
_MIN_DEGREE = 4095  # a tile has room for this many edges, whatever the fan-outs
_SURELY_FREE_BYTES = 16 << 20
_USED_SHARE = 0.8
_MAX_INT8_WIDTH = 2**31 // 127**2  # a wider row's product could overflow int32
_INT8 = Optimisation(
    title="8-bit products",
    description="Weights are quantised to symmetric int8 with a scale for each output, from their "
    "own range. A product's inputs are quantised as they are computed. The classifier stays fp32.",
    kind="weights",
)


class FusedCpuBackend(SubgraphBackend):
    needs_model = False
    reads_features_in_place = True

    def __init__(self, workload: Workload, isa: InstructionSet | None = None) -> None:
        """By default it uses the fastest instruction set that this CPU has."""
        self._workload = workload
        self._sampler = (sampler := workload.sampler)
        stored = dtype_name(workload.features[sampler.seed_type].rows.dtype)
        self._feature_dtype = workload.feature_dtype or stored
        _check(replace(workload, feature_dtype=self._feature_dtype))
        network = workload.model.verify(with_own_rows_in_sums(workload.model.frozen_network()))
        attributes = attribute_tables(network, sampler.seed_type)
        self._graph = graph = BoundGraph(sampler, workload.stored_features(), attributes)
        self.takes_additions = not workload.model.operations() & DATA_OPERATIONS
        isas = isa or choose_instruction_set(workload.dtype), choose_instruction_set("fp32")
        if not sampler.keeps_every_edge:  # a pass over the layers has as many targets as sources
            edge_cost = isas[0].products_per_cycle / isas[0].lanes
            network = with_folded_keys(network, sampler.seed_type, self._trial_batch, edge_cost)
            workload.model.verify(network)
        planned = planned_updates(network, sampler.seed_type)
        self._program = Program(planned, graph.inputs, sampler.graph, *isas)
        threads = workload.threads
        self.concurrency = min(threads, 1 + -(-threads // _THREADS_PER_CALLER))
        self._runner = self._new_runner(_MIN_DEGREE)
        self._growing = Lock()
        self.keeps_calls_apart = type(sampler) is NeighbourSampler
        is_on_disk = any(table.request_rows for table in graph.features.values())
        self._samples_in_python = is_on_disk or not self.keeps_calls_apart
        # Ctrl-C would come out of that sampler's compiled calls as another error.
        self.takes_any_thread = not self._samples_in_python
        self._max_edges = NO_LIMIT
        if sampler.keeps_every_edge and self.keeps_calls_apart:
            nodes = sum(sampler.graph.node_counts.values())
            self._max_edges = _PASS_EDGES + _PASS_EDGES_PER_NODE * nodes
            compile_now(driver.plan)
            compile_now(driver.compute)

    def predict(self, seeds: np.ndarray) -> np.ndarray:
        return self.answer_batch(Batch(seeds))

    def answer_batch(self, batch: Batch) -> np.ndarray:
        if batch.is_pass:
            return self._layer_by_layer(batch.ids, batch.after_step)
        moments = None
        if self._sampler.graph.clock:
            calls = batch.calls if len(batch.additions) > 1 else None
            groups, moments = self._sampler.groups_in_time(len(batch.ids), calls, batch.times)
        elif batch.calls is None and not self._sampler.disjoint:
            groups = NO_IDS
        else:
            groups = self._groups(batch)
        if self._samples_in_python and not batch.additions:
            return self._sample_in_python(batch, groups)
        seeds = np.array(batch.ids, np.int64)
        logits = np.empty((len(seeds), self._program.classes), np.float32)
        # Only seeds that share their nodes would gain from a pass over the layers.
        max_edges = self._max_edges if groups is NO_IDS else NO_LIMIT
        work = Work(seeds, groups, self._sampler.salt(), logits, max_edges, moments=moments)
        if batch.additions:
            self._bind_additions(batch, work)
        if batch.must_be_brief:
            work.max_edges = min(work.max_edges, _BRIEF_EDGES)
            work.max_cycles = _BRIEF_CYCLES
        if self._compute(work):
            return work.logits
        if batch.is_on_callers_thread:
            raise NotHereError
        if batch.additions:
            raise MemoryError("these calls are too large for one batch")
        with suppress(MemoryError):
            return self._layer_by_layer(work.seeds)
        work.max_edges = NO_LIMIT
        self._compute(work)
        return work.logits

    def prefers_one_pass(self, ids: np.ndarray) -> bool:
        if self._max_edges == NO_LIMIT:
            return False
        # One batch of evenly spaced seeds stands for all.
        some = np.array(ids[evenly_spaced(len(ids), self._workload.max_batchsize)], np.int64)
        share = self._max_edges * len(some) // len(ids)
        groups = self._groups(Batch(some))
        return not self._compute(
            Work(some, groups, self._sampler.salt(), self._new_logits(0), share)
        )

    def infer(self, subgraph: Subgraph) -> torch.Tensor:
        max_fanout = max(self._sampler.fanouts)
        if any(
            np.diff(each.offsets).max(initial=0) > max_fanout for each in subgraph.edges.values()
        ):
            raise ValueError(
                f"a node of the subgraph has more edges than the fan-out of {max_fanout}"
            )
        for name, table in self._graph.features.items():
            if table.request_rows:
                with self._workload.stopwatch("fetch"):
                    table.request_rows(subgraph.nodes[name])
        logits = self._new_logits(subgraph.reached[self._sampler.seed_type][0])
        bound = BoundSubgraph(subgraph, self._graph)
        self._compute(Work(NO_IDS, NO_IDS, 0, logits, subgraph=bound, moments=subgraph.moments))
        return torch.from_numpy(logits)

    def optimisations(self) -> list[Optimisation]:
        return [FOLDED_ATTENTION, _INT8] if self._workload.dtype == "int8" else [FOLDED_ATTENTION]

    def describe(self) -> dict[str, str]:
        return {"products": self._program.isa.name, "feature_dtype": self._feature_dtype}

    def close(self) -> None:
        self._runner.close()

    def _trial_batch(self) -> Subgraph:
        graph = self._sampler.graph
        seed_type = self._sampler.seed_type
        sampler = NeighbourSampler(graph, seed_type, self._sampler.fanouts, self._sampler.disjoint)
        seeds = evenly_spaced(graph.node_counts[seed_type], self._workload.max_batchsize)
        return sampler.sample(seeds)

    def _new_runner(self, new_edges: int) -> BatchRunner:
        """Has room for a node of the largest degree that gains this many edges in one call."""
        sampler = self._sampler
        most_drawn = min(max(sampler.limits), max(sampler.fanouts) + new_edges)
        degree = max(_MIN_DEGREE, most_drawn)
        threads = self._workload.threads
        stopwatch = self._workload.stopwatch
        runner = BatchRunner(
            self._program, self._graph, threads, self.concurrency, degree, stopwatch
        )
        runner.max_new_edges = NO_LIMIT if degree >= max(sampler.limits) else new_edges
        return runner

    def _groups(self, batch: Batch) -> np.ndarray:
        """Numbers the groups of seeds that share no nodes with each other, if there are several."""
        sampler = self._sampler
        is_plain = not batch.additions
        # New edges may exceed fan-outs that keep every stored edge.
        if sampler.disjoint and (is_plain or min(sampler.limits) < NO_LIMIT):
            return np.arange(len(batch.ids))
        is_one_graph = len(batch.additions) == 1 and min(sampler.limits) == NO_LIMIT
        if batch.calls is None or is_one_graph or (is_plain and sampler.keeps_every_edge):
            return NO_IDS
        return batch.calls

    def _sample_in_python(self, batch: Batch, groups: np.ndarray) -> np.ndarray:
        is_grouped = len(groups) and not self._sampler.disjoint
        with self._workload.stopwatch("sample"):
            if self._sampler.graph.clock:
                subgraph = self._sampler.sample(batch.ids, times=batch.times)
            else:
                subgraph = self._sampler.sample(
                    *([batch.ids, groups] if is_grouped else [batch.ids])
                )
        return self.infer(subgraph).numpy()

    def _bind_additions(self, batch: Batch, work: Work) -> None:
        work.max_edges = NO_LIMIT
        group_calls = NO_IDS
        if batch.calls is not None:
            work.max_edges = _MERGED_EDGES
        if batch.calls is not None and len(batch.additions) > 1:
            group_calls = np.zeros(len(batch.ids), np.int64)
            group_calls[work.groups] = batch.calls
        work.growth = BoundGrowth(batch.additions, group_calls, self._graph)
        if work.growth.most_edges > self._runner.max_new_edges:
            self._make_room(batch, work.growth.most_edges_into_a_node())

    def _make_room(self, batch: Batch, new_edges: int) -> None:
        """The earlier runner's threads end when its last batch has let go of it."""
        if new_edges <= self._runner.max_new_edges:
            return
        if batch.is_on_callers_thread:
            raise NotHereError
        with self._growing:
            if new_edges > self._runner.max_new_edges:
                self._runner = self._new_runner(2 * new_edges)

    def _compute(self, work: Work) -> bool:
        try:
            return self._runner.run(work)
        except IndexError:
            if not work.growth:
                self._sampler.seed_keys(work.seeds)  # this or the next names the cause
            self._sampler.graph.require_sound()
            raise

    def _layer_by_layer(
        self, seeds: np.ndarray, after_step: Callable[[float], None] | None = None
    ) -> np.ndarray:
        """Raises `MemoryError` if there is no room for the layers' rows."""
        if not (seeds[1:] > seeds[:-1]).all():
            distinct, places = np.unique(seeds, return_inverse=True)
            return self._layer_by_layer(distinct, after_step)[places]
        sampler = self._sampler
        stopwatch = self._workload.stopwatch
        runner = self._runner
        with stopwatch("sample"):
            sampler.seed_keys(seeds)
            reach = reach_of(sampler.graph, sampler.seed_type, seeds, len(sampler.fanouts))
        with runner.tracing() as trace:
            plan = partial(LayerwisePass, self._program, self._graph, runner, reach, trace)
            with stopwatch("plan"):
                layers = self._where_it_fits(plan)
            for share_done in layers.steps():
                if after_step:
                    after_step(share_done)
        return layers.logits

    def _where_it_fits(self, plan: Callable[[Allocate], LayerwisePass]) -> LayerwisePass:
        with suppress(MemoryError):
            layers = plan(in_memory)
            needed = layers.peak_bytes
            if needed < _SURELY_FREE_BYTES or needed < _USED_SHARE * free_memory():
                return layers
            del layers
        if not (folder := self._workload.scratch_folder):
            raise MemoryError("the layers' rows do not fit in memory")
        layers = plan(partial(in_scratch_file, folder))
        require_space(folder, layers.peak_bytes, "keeping the layers in scratch files")
        log.info("The layers exceed memory, so they go through scratch files in %s.", folder)
        return layers

    def _new_logits(self, count: int) -> np.ndarray:
        return np.empty((count, self._program.classes), np.float32)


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
