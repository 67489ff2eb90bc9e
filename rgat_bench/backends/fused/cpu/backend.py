"""Answers a batch in one compiled call, or many nodes layer by layer, whichever is less work."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from rgat_bench.backends.base import FOLDED_ATTENTION, Step, SubgraphBackend, Workload
from rgat_bench.backends.fused.cpu import driver
from rgat_bench.backends.fused.cpu.batches import NO_IDS, NO_LIMIT, BatchRunner
from rgat_bench.backends.fused.cpu.binding import BoundGraph, BoundGrowth, BoundSubgraph
from rgat_bench.backends.fused.cpu.instruction_sets import InstructionSet, cpu_formats, fast_dtypes
from rgat_bench.backends.fused.cpu.layerwise import LayerwisePass
from rgat_bench.backends.fused.cpu.memory import Allocate, in_memory, in_scratch_file
from rgat_bench.backends.fused.cpu.program import Program
from rgat_bench.backends.fused.cpu.selection import choose_instruction_set
from rgat_bench.backends.fused.cpu.thread_pool import ThreadPool
from rgat_bench.errors import InputError
from rgat_bench.files.disk import require_space
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.dataset import evenly_spaced
from rgat_bench.graph.features import dtype_name
from rgat_bench.host.compiled import compile_now
from rgat_bench.host.machine import free_memory
from rgat_bench.network.description import DATA_OPERATIONS
from rgat_bench.network.folding import with_folded_keys
from rgat_bench.network.own_rows import with_own_rows_in_sums
from rgat_bench.network.planning import attribute_tables, planned_updates
from rgat_bench.records.progress import log
from rgat_bench.records.results import Optimisation
from rgat_bench.sampling.reach import reach_of
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

# A caller samples and plans alone, while the others compute.
_THREADS_PER_CALLER = 4
# Going layer by layer costs about as much as sampling this many edges, and so many for each node.
_PASS_EDGES, _PASS_EDGES_PER_NODE = 50_000, 2
_SURELY_FREE_BYTES, _USED_SHARE = 16 << 20, 0.8
_MAX_INT8_WIDTH = 2**31 // 127**2  # a wider row's product could overflow int32
_INT8 = Optimisation(
    title="8-bit products",
    description="Weights are quantised to symmetric int8 with a scale for each output, from their "
    "own range. A product's inputs are quantised as they are computed. The classifier stays fp32.",
    kind="weights",
)


class FusedCpuBackend(SubgraphBackend):
    needs_model, takes_any_thread, reads_features_in_place = False, True, True

    def __init__(self, workload: Workload, isa: InstructionSet | None = None) -> None:
        """By default it uses the fastest instruction set that this CPU has."""
        self._workload, self._sampler = workload, (sampler := workload.sampler)
        stored = dtype_name(workload.features[sampler.seed_type].rows.dtype)
        self._feature_dtype = workload.feature_dtype or stored
        _check(replace(workload, feature_dtype=self._feature_dtype))
        network = workload.model.verify(with_own_rows_in_sums(workload.model.frozen_network()))
        attributes = attribute_tables(network, sampler.seed_type)
        self._graph = graph = BoundGraph(sampler, workload.stored_features(), attributes)
        self._takes_additions = not workload.model.operations() & DATA_OPERATIONS
        isas = isa or choose_instruction_set(workload.dtype), choose_instruction_set("fp32")
        if not sampler.keeps_every_edge:  # a pass over the layers has as many targets as sources
            edge_cost = isas[0].products_per_cycle / isas[0].lanes
            network = with_folded_keys(network, sampler.seed_type, self._trial_batch, edge_cost)
            workload.model.verify(network)
        planned = planned_updates(network, sampler.seed_type)
        self._program = Program(planned, graph.inputs, sampler.graph, *isas)
        threads = workload.threads
        self.concurrency = min(threads, 1 + -(-threads // _THREADS_PER_CALLER))
        limits = self._program.limits(graph.max_degree)
        self._pool = ThreadPool(threads, self.concurrency, limits, workload.stopwatch)
        self._batches = BatchRunner(self._program, graph, self._pool, self.concurrency)
        self.keeps_calls_apart = type(sampler) is NeighbourSampler
        is_on_disk = any(table.request_rows for table in graph.features.values())
        self._samples_in_python = is_on_disk or not self.keeps_calls_apart
        self._max_edges = NO_LIMIT
        if sampler.keeps_every_edge and self.keeps_calls_apart:
            nodes = sum(sampler.graph.node_counts.values())
            self._max_edges = _PASS_EDGES + _PASS_EDGES_PER_NODE * nodes
            compile_now(driver.plan)
            compile_now(driver.compute)

    def predict(self, seeds: np.ndarray) -> np.ndarray:
        is_disjoint = self._sampler.disjoint
        return self._batch(seeds, np.arange(len(seeds)) if is_disjoint else NO_IDS)

    def predict_apart(self, seeds: np.ndarray, calls: np.ndarray) -> np.ndarray:
        if self._sampler.disjoint or self._sampler.keeps_every_edge:
            return self.predict(seeds)
        return self._batch(seeds, calls)

    def predict_at_once(self, seeds: np.ndarray, run: Callable[[Step], None]) -> np.ndarray | None:
        if self._max_edges == NO_LIMIT:
            return None
        # One batch of evenly spaced seeds stands for all.
        some = seeds[evenly_spaced(len(seeds), self._workload.max_batchsize)]
        groups = np.arange(len(some)) if self._sampler.disjoint else NO_IDS
        share = self._max_edges * len(some) // len(seeds)
        if self._answer(some, groups, share, self._new_logits(0)):
            return None
        if (seeds[1:] > seeds[:-1]).all():
            return self._layer_by_layer(seeds, run)
        distinct, places = np.unique(seeds, return_inverse=True)
        logits = self._layer_by_layer(distinct, run)
        return None if logits is None else logits[places]

    def predict_grown(self, seeds: np.ndarray, additions: Additions) -> np.ndarray | None:
        if not self._takes_additions:
            return None
        sampler = self._sampler
        is_disjoint = sampler.disjoint and not sampler.keeps_every_edge
        groups = np.arange(len(seeds)) if is_disjoint else NO_IDS
        logits, growth = self._new_logits(len(seeds)), BoundGrowth(additions, self._graph)
        try:
            has_room = self._batches.run(
                seeds, groups, sampler.salt(), NO_LIMIT, logits, None, growth
            )
        except IndexError:
            sampler.graph.require_sound()
            raise
        return logits if has_room else None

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
        self._answer(NO_IDS, NO_IDS, NO_LIMIT, logits, BoundSubgraph(subgraph, self._graph))
        return torch.from_numpy(logits)

    def optimisations(self) -> list[Optimisation]:
        return [FOLDED_ATTENTION, _INT8] if self._workload.dtype == "int8" else [FOLDED_ATTENTION]

    def describe(self) -> dict[str, str]:
        return {"products": self._program.isa.name, "feature_dtype": self._feature_dtype}

    def close(self) -> None:
        self._pool.close()

    def _trial_batch(self) -> Subgraph:
        graph, seed_type = self._sampler.graph, self._sampler.seed_type
        sampler = NeighbourSampler(graph, seed_type, self._sampler.fanouts, self._sampler.disjoint)
        seeds = evenly_spaced(graph.node_counts[seed_type], self._workload.max_batchsize)
        return sampler.sample(seeds)

    def _batch(self, given: np.ndarray, groups: np.ndarray) -> np.ndarray:
        if self._samples_in_python:
            with self._workload.stopwatch("sample"):
                is_grouped = len(groups) and not self._sampler.disjoint
                subgraph = self._sampler.sample(*([given, groups] if is_grouped else [given]))
            return self.infer(subgraph).numpy()
        seeds, logits = np.array(given, np.int64), self._new_logits(len(given))
        limit = NO_LIMIT if len(groups) else self._max_edges  # seeds apart share nothing
        if not self._answer(seeds, groups, limit, logits):
            if (found := self._layer_by_layer(seeds, lambda step: step.run())) is not None:
                return found
            self._answer(seeds, groups, NO_LIMIT, logits)
        return logits

    def _answer(
        self,
        seeds: np.ndarray,
        groups: np.ndarray,
        max_edges: int,
        logits: np.ndarray,
        subgraph: BoundSubgraph | None = None,
    ) -> bool:
        try:
            return self._batches.run(
                seeds, groups, self._sampler.salt(), max_edges, logits, subgraph
            )
        except IndexError:
            self._sampler.seed_keys(seeds)  # these two name the cause
            self._sampler.graph.require_sound()
            raise

    def _layer_by_layer(self, seeds: np.ndarray, run: Callable[[Step], None]) -> np.ndarray | None:
        """Returns None if there is no room for the layers' rows."""
        sampler, stopwatch = self._sampler, self._workload.stopwatch
        with stopwatch("sample"):
            sampler.seed_keys(seeds)
            reach = reach_of(sampler.graph, sampler.seed_type, seeds, len(sampler.fanouts))
        with suppress(MemoryError), self._batches.tracing() as trace:
            plan = partial(LayerwisePass, self._program, self._graph, self._pool, reach, trace)
            with stopwatch("plan"):
                layers = self._where_it_fits(plan)
            if layers:
                for step in layers.steps():
                    run(step)
                return layers.logits
        return None

    def _where_it_fits(self, plan: Callable[[Allocate], LayerwisePass]) -> LayerwisePass | None:
        with suppress(MemoryError):
            layers = plan(in_memory)
            if (
                layers.peak_bytes < _SURELY_FREE_BYTES
                or layers.peak_bytes < _USED_SHARE * free_memory()
            ):
                return layers
            del layers
        if not (folder := self._workload.scratch_folder):
            return None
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
