"""Loads a resolved run's graph and features into the workload that its backend is given."""

import mmap
from functools import partial

import numpy as np
import psutil

from rgat_bench.backends.base import Workload
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.devices import CPU
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.paging import use_huge_pages
from rgat_bench.progress import log
from rgat_bench.runtime.resolve import ResolvedRun
from rgat_bench.sampling.reach import times_reached
from rgat_bench.sampling.registry import find_sampler
from rgat_bench.sampling.sampler import NeighbourSampler


def load_workload(run: ResolvedRun, stopwatch: Stopwatch, is_sharded: bool = False) -> Workload:
    log.info("Loading the graph.")
    dataset, sampling = run.dataset, run.given.sampling
    sampler = find_sampler(run.given.backend.sampler)(
        dataset.graph,
        dataset.seed_type,
        run.fanouts,
        disjoint=sampling.sampling == "disjoint",
        seed=sampling.seed,
        fresh=sampling.draws == "fresh",
    )
    if run.request.dtype == "fp16":
        dataset.require_fit("fp16")
    ranking = None
    if run.given.machine.placement == "training":
        ranking = partial(times_reached, sampler, dataset.train_nodes)
    return Workload(
        sampler=sampler,
        features=_features(run, sampler, is_sharded),
        model=run.model,
        ranking=ranking,
        stopwatch=stopwatch,
        **vars(run.request),
    )


def _features(
    run: ResolvedRun, sampler: NeighbourSampler, is_sharded: bool
) -> dict[str, FeatureTable]:
    tables, read_ahead = run.dataset.features, run.given.machine.read_ahead
    exceed_memory = sum(t.bytes for t in tables.values()) > psutil.virtual_memory().available
    is_mapped = not (run.data.in_memory or run.data.store)
    if read_ahead == "on" or (read_ahead == "auto" and is_mapped and exceed_memory):
        log.info("Each batch's features will be read ahead from disk.")
        if exceed_memory:
            _warn_if_a_batch_evicts_itself(run, sampler)
        return {name: table.on_disk() for name, table in tables.items()}
    fit = run.data.store or not exceed_memory
    if fit and run.request.device == CPU and not is_sharded:  # a shard copies its own part
        use_huge_pages([table.rows for table in tables.values()])
    return tables


def _warn_if_a_batch_evicts_itself(run: ResolvedRun, sampler: NeighbourSampler) -> None:
    """Rows that leave memory before they are used are read again, a page at a time."""
    tables, count = run.dataset.features, sampler.graph.node_counts[sampler.seed_type]
    seeds = np.linspace(0, count - 1, run.request.max_batchsize, dtype=np.int64)
    needed = sum(
        min(tables[name].bytes, len(ids) * (tables[name].rows[0].nbytes + mmap.PAGESIZE))
        for name, ids in sampler.sample(seeds).nodes.items()
    )
    if 2 * needed > psutil.virtual_memory().available:  # the next batch is read meanwhile
        log.warning(
            "A batch reads up to %.1f GB from disk, and memory may not hold two of them. A "
            "smaller --max-batchsize may be far faster.",
            needed / 1e9,
        )
