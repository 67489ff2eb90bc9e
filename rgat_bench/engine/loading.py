"""Loads the graph and the features into a store, and gives a backend its view of that."""

import mmap
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from rgat_bench.backends.base import Workload
from rgat_bench.backends.registry import BUILT_IN, HTTP_BACKEND
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.engine.resolve import Choices
from rgat_bench.errors import InputError
from rgat_bench.graph.balancing import PlainView
from rgat_bench.graph.features import TYPICAL_ROWS, FeatureTable
from rgat_bench.graph.paging import as_bytes, load_into_memory
from rgat_bench.graph.shared_tables import SharedTables
from rgat_bench.graph.topology import Graph
from rgat_bench.graph.versions import GraphStore, GraphVersion
from rgat_bench.host import numa
from rgat_bench.host.devices import CPU
from rgat_bench.host.limits import room_for_files
from rgat_bench.records.progress import log, timed_progress
from rgat_bench.sampling.sampler import NeighbourSampler

_MAX_SEEDS = 65_536
_SEEDS_PER_STEP = 256


def load_store(
    choices: Choices, is_sharded: bool = False, shared: SharedTables | None = None
) -> GraphStore:
    """A worker may be given the features, as its parent has `shared` them."""
    log.info("Loading the graph.")
    with numa.interleaved() if choices.owns_process else nullcontext():
        sampler = choices.inputs.sampler(choices.given.sampling)
        features = shared.mapped() if shared else feature_tables(choices)
        exceed_memory = sum(table.bytes for table in features.values()) > room_for_files()
        is_in_memory = bool(shared or choices.inputs.data.in_memory or choices.inputs.data.store)
        read_ahead = choices.given.machine.read_ahead
        if read_ahead == "on" or (read_ahead == "auto" and exceed_memory and not is_in_memory):
            log.info("Each batch's features will be read ahead from disk.")
            if exceed_memory:
                _warn_if_a_batch_evicts_itself(choices, sampler, features)
            features = {name: table.on_disk() for name, table in features.items()}
        # A shard copies its own part.
        elif (
            (is_in_memory or not exceed_memory) and choices.config.device == CPU and not is_sharded
        ):
            _load(sampler.graph, features, choices.owns_process)
    return GraphStore(choices.dataset, sampler.graph, features, choices.model.exact_types)


def feature_tables(choices: Choices) -> dict[str, FeatureTable]:
    config = choices.config
    # Only these kernels multiply rows as they are stored. All other code decodes them first.
    reads_in_place = choices.backend_name == "fused" and config.device == CPU
    reads_in_place &= not choices.model.reads_categories  # balancing would change them
    tables = choices.dataset.features_for_products(config.dtype if reads_in_place else "fp32")
    for table in tables.values():
        table.between(0, TYPICAL_ROWS).require_fit(config.dtype)
    return tables


def workload_for(
    choices: Choices, store: GraphStore, version: GraphVersion, stopwatch: Stopwatch
) -> Workload:
    """The version must be the store's current one by the time that a batch runs."""
    given = choices.given
    sampler = choices.inputs.sampler(given.sampling, given.backend.sampler, version.graph)
    features = version.features
    if choices.backend_name not in BUILT_IN:
        features = {name: PlainView(t) if t.columns else t for name, t in features.items()}
    ranking = None
    if given.machine.placement == "training":
        on_task = replace(sampler, seed_type=choices.dataset.task.node_type)
        ranking = partial(times_reached, on_task, choices.dataset.task.train_nodes)
    own_ids = None
    if choices.backend_name == HTTP_BACKEND:
        own_ids = OwnIds(choices.dataset, given.ids.id_attribute, [sampler.seed_type])
    return Workload(
        sampler=sampler,
        features=features,
        model=choices.model.following(store),
        own_ids=own_ids,
        ranking=ranking,
        stopwatch=stopwatch,
        scratch_folder=given.scratch_folder,
        **vars(choices.config),
    )


def _load(graph: Graph, features: dict[str, FeatureTable], owns_process: bool) -> None:
    """In a user's own process, it reads only the features and moves nothing."""
    arrays = [as_bytes(tensor) for table in features.values() for tensor in table.tensors]
    edges = [as_bytes(array) for adjacency in graph.adjacency.values() for array in adjacency]
    if owns_process and sum(map(len, arrays + edges)) <= room_for_files():
        arrays += edges
    load_into_memory(arrays)
    if owns_process:
        numa.interleave(arrays)


def _warn_if_a_batch_evicts_itself(
    choices: Choices, sampler: NeighbourSampler, tables: dict[str, FeatureTable]
) -> None:
    """Rows that leave memory before they are used are read again, a page at a time."""
    count = sampler.graph.node_counts[sampler.seed_type]
    seeds = np.linspace(0, count - 1, choices.config.max_batchsize, dtype=np.int64)
    needed = sum(
        min(tables[name].bytes, len(ids) * (tables[name].rows[0].nbytes + mmap.PAGESIZE))
        for name, ids in sampler.sample(seeds).nodes.items()
    )
    if 2 * needed > room_for_files():  # the next batch is read meanwhile
        log.warning(
            "A batch reads up to %.1f GB from disk, and memory may not hold two of them. A "
            "smaller --max-batchsize may be far faster.",
            needed / 1e9,
        )


def times_reached(given: NeighbourSampler, train_nodes: np.ndarray) -> dict[str, np.ndarray]:
    """Counts, per node, how many of up to 65,536 evenly spaced seeds have it in their subgraph."""
    if not len(train_nodes):
        raise InputError("--placement training needs training nodes, and the dataset has none")
    seeds = train_nodes[:: -(-len(train_nodes) // _MAX_SEEDS)]
    counts = {name: np.zeros(count, np.int32) for name, count in given.graph.node_counts.items()}
    report = timed_progress("Ranking rows")
    for start in range(0, len(seeds), _SEEDS_PER_STEP):
        # Each step draws anew, so that a hub's neighbours share its visits.
        sampler = NeighbourSampler(given.graph, given.seed_type, given.fanouts, True, start)
        for name, ids in sampler.sample(seeds[start : start + _SEEDS_PER_STEP]).nodes.items():
            np.add.at(counts[name], ids, np.int32(1))
        report(min(1.0, (start + _SEEDS_PER_STEP) / len(seeds)))
    return counts
