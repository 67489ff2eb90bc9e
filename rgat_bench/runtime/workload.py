"""Loads a resolved run's graph and features into the workload that its backend is given."""

import mmap
from functools import partial

import numpy as np

from rgat_bench.backends.base import Workload
from rgat_bench.backends.registry import BUILT_IN
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.devices import CPU
from rgat_bench.graph.balancing import PlainView
from rgat_bench.graph.features import TYPICAL_ROWS, FeatureTable
from rgat_bench.graph.paging import use_huge_pages
from rgat_bench.machine import free_memory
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
    features = _features(run, sampler, is_sharded)
    run.model.use_features(features)
    if run.backend_name not in BUILT_IN:
        features = {n: PlainView(t) if t.columns else t for n, t in features.items()}
    ranking = None
    if run.given.machine.placement == "training":
        ranking = partial(times_reached, sampler, dataset.train_nodes)
    return Workload(
        sampler=sampler,
        features=features,
        model=run.model,
        ranking=ranking,
        stopwatch=stopwatch,
        **vars(run.request),
    )


def _features(
    run: ResolvedRun, sampler: NeighbourSampler, is_sharded: bool
) -> dict[str, FeatureTable]:
    request, read_ahead = run.request, run.given.machine.read_ahead
    # Only these kernels multiply rows as they are stored. All other code decodes them first.
    reads_in_place = run.backend_name == "fused" and request.device == CPU
    tables = run.dataset.features_for_products(request.dtype if reads_in_place else "fp32")
    for table in tables.values():
        table.between(0, TYPICAL_ROWS).require_fit(request.dtype)
    exceed_memory = sum(t.bytes for t in tables.values()) > free_memory()
    is_mapped = not (run.data.in_memory or run.data.store)
    if read_ahead == "on" or (read_ahead == "auto" and is_mapped and exceed_memory):
        log.info("Each batch's features will be read ahead from disk.")
        if exceed_memory:
            _warn_if_a_batch_evicts_itself(run, sampler, tables)
        return {name: table.on_disk() for name, table in tables.items()}
    fit = run.data.store or not exceed_memory
    if fit and run.request.device == CPU and not is_sharded:  # a shard copies its own part
        use_huge_pages([table.rows for table in tables.values()])
    return tables


def _warn_if_a_batch_evicts_itself(
    run: ResolvedRun, sampler: NeighbourSampler, tables: dict[str, FeatureTable]
) -> None:
    """Rows that leave memory before they are used are read again, a page at a time."""
    count = sampler.graph.node_counts[sampler.seed_type]
    seeds = np.linspace(0, count - 1, run.request.max_batchsize, dtype=np.int64)
    needed = sum(
        min(tables[name].bytes, len(ids) * (tables[name].rows[0].nbytes + mmap.PAGESIZE))
        for name, ids in sampler.sample(seeds).nodes.items()
    )
    if 2 * needed > free_memory():  # the next batch is read meanwhile
        log.warning(
            "A batch reads up to %.1f GB from disk, and memory may not hold two of them. A "
            "smaller --max-batchsize may be far faster.",
            needed / 1e9,
        )
