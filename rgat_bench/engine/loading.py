"""Loads the graph and the features, and makes the backend. No other code makes one."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.backends.base import Backend, Step, SubgraphBackend, Workload
from rgat_bench.backends.declarations import UNKNOWN_DTYPE, Declaration
from rgat_bench.backends.http import HttpBackend
from rgat_bench.backends.registry import BUILT_IN, HTTP_BACKEND, find_backend
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.answers import Output, not_finite_feature
from rgat_bench.engine.changes import on_grown_graph
from rgat_bench.engine.resolve import Choices
from rgat_bench.engine.sharding import Sharding
from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.balancing import PlainView
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import TYPICAL_ROWS, FeatureTable
from rgat_bench.graph.paging import load_into_memory
from rgat_bench.host.devices import CPU
from rgat_bench.host.machine import room_for_files
from rgat_bench.host.memory import peak_gpu_memory, return_freed_memory
from rgat_bench.host.precision import TRUE_FP32
from rgat_bench.records.progress import log, timed_progress
from rgat_bench.records.results import Optimisation
from rgat_bench.sampling.sampler import NeighbourSampler

_MAX_CONCURRENCY = 1024
_MAX_SEEDS = 65_536
_SEEDS_PER_STEP = 256


class Description(NamedTuple):
    facts: dict[str, str]
    dtype: str
    optimisations: list[Optimisation] | None
    peak_gpu_memory_bytes: int | None
    workers_memory_bytes: int = 0
    """The calling process measures its own."""
    nodes: Sequence[dict[str, str]] = ()
    """Describes each machine of a cluster."""


class LocalBackend:
    """Holds a backend in this process, and what it was made from."""

    worker_count = 1

    def __init__(
        self, choices: Choices, workload: Workload, sharding: Sharding | None = None
    ) -> None:
        self.choices, self.workload = choices, workload
        self._unchanged_files = choices.dataset.mapped_files
        uses_torch = (choices.backend_name, workload.device) != ("fused", CPU)
        self._true_fp32 = TRUE_FP32 if uses_torch else nullcontext()
        log.info(
            "Preparing the %s backend; its first use may compile kernels.", choices.backend_name
        )
        self.backend = sharding.backend(workload, self.make) if sharding else self.make(workload)
        self.concurrency, self.takes_any_thread = (
            self.backend.concurrency,
            self.backend.takes_any_thread,
        )
        self.keeps_calls_apart = self.backend.keeps_calls_apart
        self.merges_queries = self.backend.merges_queries
        if isinstance(self.backend, HttpBackend):
            _fit_to_endpoint(choices.dataset, self.backend.outputs)
        if not 1 <= self.concurrency <= _MAX_CONCURRENCY:
            self.close()
            raise InputError(f"a backend's concurrency must be 1 to {_MAX_CONCURRENCY:,}")
        is_packed = isinstance(self.backend, SubgraphBackend) and not self.backend.needs_model
        # On any other graph, the check of the number formats still needs the model's weights.
        if (
            is_packed
            and choices.owns_process
            and choices.dataset.is_igbh
            and not choices.given.keeps_outputs
        ):
            workload.model.to("meta")
            return_freed_memory()
        if self._dtype() == UNKNOWN_DTYPE and choices.backend_name != HTTP_BACKEND:
            log.warning(
                "%s declares no number formats and has not passed `dtype` to `workload.require`, "
                "so the result will give its number format as %s, not %s.",
                *(choices.backend_name, UNKNOWN_DTYPE, workload.dtype),
            )

    def make(self, workload: Workload) -> Backend:
        """The backend may change its own dict of features, and sees only what it can read."""
        model = workload.model.for_backend(self.choices.capabilities.operations)
        own = replace(workload, features=dict(workload.features), model=model)
        with TRUE_FP32:
            return find_backend(self.choices.backend_name)(own)

    def predict(self, ids: np.ndarray) -> Output:
        with self._unchanged_files, self._true_fp32:
            return self.backend.predict(ids)

    def predict_apart(self, ids: np.ndarray, calls: np.ndarray) -> Output:
        with self._unchanged_files, self._true_fp32:
            return self.backend.predict_apart(ids, calls)

    def predict_at_once(self, ids: np.ndarray, run: Callable[[Step], None]) -> Output | None:
        with self._unchanged_files, self._true_fp32:
            return self.backend.predict_at_once(ids, run)

    def predict_share(self, ids: np.ndarray) -> Output | None:
        """Is `predict_at_once` in a worker, which has no other callers to give way to."""
        return self.predict_at_once(ids, lambda step: step.run())

    def predict_grown(self, ids: np.ndarray, additions: Additions) -> Output:
        with self._unchanged_files, self._true_fp32:
            if (output := self.backend.predict_grown(ids, additions)) is not None:
                return output
            with TRUE_FP32:
                return on_grown_graph(self.workload, ids, additions)

    def follow_features(self, were_moved: bool) -> None:
        """Lets the backend see rows that have been replaced. No batch may be running."""
        self.workload.model.use_features(self.workload.features)
        if were_moved or not self.backend.reads_features_in_place:
            earlier, self.backend = self.backend, self.make(self.workload)
            earlier.close()

    def find_cause(self, ids: np.ndarray) -> str | None:
        return not_finite_feature(self.workload, ids)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        with self._unchanged_files, TRUE_FP32:
            return function(self, *arguments)

    def describe(self) -> Description:
        facts = {str(name): str(fact) for name, fact in self.backend.describe().items()}
        if balanced := [name for name, table in self.workload.features.items() if table.columns]:
            facts["balanced_columns"] = ", ".join(balanced)
        gpu_memory = peak_gpu_memory(self.workload.device)
        return Description(facts, self._dtype(), self.backend.optimisations(), gpu_memory)

    def close(self) -> None:
        self.backend.close()

    def _dtype(self) -> str:
        if self.choices.backend_name == HTTP_BACKEND:
            return UNKNOWN_DTYPE
        is_declared = Declaration.of(self.choices.backend_name).capabilities
        is_known = is_declared or self.workload.dtype == "fp32" or "dtype" in self.workload.required
        return self.workload.dtype if is_known else UNKNOWN_DTYPE


def load_workload(choices: Choices, stopwatch: Stopwatch, is_sharded: bool = False) -> Workload:
    log.info("Loading the graph.")
    dataset, sampler = (
        choices.dataset,
        choices.inputs.sampler(choices.given.sampling, choices.given.backend.sampler),
    )
    features = {} if choices.given.has_remote_model else _features(choices, sampler, is_sharded)
    choices.model.use_features(features)
    if choices.backend_name not in BUILT_IN:
        features = {n: PlainView(t) if t.columns else t for n, t in features.items()}
    ranking = None
    if choices.given.machine.placement == "training":
        ranking = partial(times_reached, sampler, dataset.train_nodes)
    return Workload(
        sampler=sampler,
        features=features,
        model=choices.model,
        ranking=ranking,
        stopwatch=stopwatch,
        scratch_folder=choices.given.scratch_folder,
        **vars(choices.request),
    )


def _fit_to_endpoint(dataset: Dataset, outputs: int | None) -> None:
    """A model may know classes that no node has."""
    if outputs is None or outputs == dataset.class_count:
        return
    has_classes = outputs > 1 and dataset.has_labels(dataset.query_nodes)
    if dataset.is_igbh or (has_classes and outputs < dataset.class_count):
        hint = "; --num-classes chooses IGBH's label set" if dataset.is_igbh else ""
        raise InputError(
            f"the endpoint gives {outputs:,} outputs, and the dataset has {dataset.class_count:,} "
            f"classes{hint}"
        )
    dataset.fit_to(outputs)


def _features(
    choices: Choices, sampler: NeighbourSampler, is_sharded: bool
) -> dict[str, FeatureTable]:
    request, read_ahead = choices.request, choices.given.machine.read_ahead
    # Only these kernels multiply rows as they are stored. All other code decodes them first.
    reads_in_place = choices.backend_name == "fused" and request.device == CPU
    reads_in_place &= not choices.model.reads_categories  # balancing would change them
    tables = choices.dataset.features_for_products(request.dtype if reads_in_place else "fp32")
    for table in tables.values():
        table.between(0, TYPICAL_ROWS).require_fit(request.dtype)
    exceed_memory = sum(t.bytes for t in tables.values()) > room_for_files()
    is_mapped = not (choices.inputs.data.in_memory or choices.inputs.data.store)
    if read_ahead == "on" or (read_ahead == "auto" and is_mapped and exceed_memory):
        log.info("Each batch's features will be read ahead from disk.")
        if exceed_memory:
            _warn_if_a_batch_evicts_itself(choices, sampler, tables)
        return {name: table.on_disk() for name, table in tables.items()}
    fit = choices.inputs.data.store or not exceed_memory
    if fit and choices.request.device == CPU and not is_sharded:  # a shard copies its own part
        arrays = (array for table in tables.values() for array in (table.rows, table.scales))
        load_into_memory([array for array in arrays if array is not None])
    return tables


def _warn_if_a_batch_evicts_itself(
    choices: Choices, sampler: NeighbourSampler, tables: dict[str, FeatureTable]
) -> None:
    """Rows that leave memory before they are used are read again, a page at a time."""
    count = sampler.graph.node_counts[sampler.seed_type]
    seeds = np.linspace(0, count - 1, choices.request.max_batchsize, dtype=np.int64)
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
