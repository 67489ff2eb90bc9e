"""Holds one node type's backend in this process. No other code makes a backend."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch

from rgat_bench.backends.base import Backend, Batch, Output, SubgraphBackend, Workload
from rgat_bench.backends.declarations import Declaration
from rgat_bench.backends.registry import find_backend
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.answers import not_finite_feature, on_the_host
from rgat_bench.engine.loading import workload_for
from rgat_bench.engine.resolve import Choices
from rgat_bench.engine.settling import in_order_of_time, settled
from rgat_bench.engine.sharding import Sharding
from rgat_bench.errors import InputError, RunError
from rgat_bench.graph.versions import GraphStore, GraphVersion
from rgat_bench.host.devices import CPU
from rgat_bench.host.memory import peak_gpu_memory, return_freed_memory
from rgat_bench.host.precision import TRUE_FP32
from rgat_bench.models.base import WHOLE_GRAPH
from rgat_bench.records.progress import log
from rgat_bench.records.results import UNKNOWN_DTYPE, Optimisation
from rgat_bench.sampling.kernels import ID_BITS

_MAX_CONCURRENCY = 1024


class Description(NamedTuple):
    facts: dict[str, str]
    dtype: str
    optimisations: list[Optimisation] | None
    peak_gpu_memory_bytes: int | None
    workers_memory_bytes: int = 0
    """The calling process measures its own."""
    nodes: Sequence[dict[str, str]] = ()
    """Describes each machine of a cluster."""


class Successor(NamedTuple):
    """Is a backend for a later version of the graph, made while the present one still serves."""

    choices: Choices
    version: GraphVersion
    workload: Workload
    backend: Backend


class LocalBackend:
    """Runs each batch on the store's current version, and does what the backend cannot."""

    worker_count = 1
    links: Any = None
    """Is the `LinkBackend` that stands on this one, if the task is links."""

    def __init__(
        self,
        choices: Choices,
        store: GraphStore,
        stopwatch: Stopwatch,
        sharding: Sharding | None = None,
    ) -> None:
        self.choices = choices
        self._store = store
        self._version = store.current
        self.workload = workload = workload_for(choices, store, store.current, stopwatch)
        self._node_types = [choices.model.schema.seed_type]
        self._files = choices.dataset.mapped_files
        self._passing = Lock()
        self._uses_torch = (choices.backend_name, workload.device) != ("fused", CPU)
        message = "Preparing the %s backend for each %s; its first use may compile kernels."
        log.info(message, choices.backend_name, choices.model.schema.seed_type)
        self.backend = sharding.backend(workload, self.make) if sharding else self.make(workload)
        self.concurrency = self.backend.concurrency
        self.takes_any_thread = self.backend.takes_any_thread
        self.keeps_calls_apart = self.backend.keeps_calls_apart
        self.takes_additions = self.backend.takes_additions
        if not 1 <= self.concurrency <= _MAX_CONCURRENCY:
            self.close()
            raise InputError(f"a backend's concurrency must be 1 to {_MAX_CONCURRENCY:,}")
        self._free_packed_weights()
        if self._dtype() == UNKNOWN_DTYPE:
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

    def answer_batch(self, batch: Batch) -> Output:
        if self._version is not self._store.current:
            raise RunError("the backend could not be made again after an update; open it anew")
        if not (self._store.is_plain or batch.is_settled):
            batch = settled(batch, self._store.backlog, self._node_types)
        if batch.times is not None and len(batch.ids) > self.workload.max_batchsize:
            return self._in_order_of_time(batch, batch.times)
        return self._answer(batch)

    def _in_order_of_time(self, batch: Batch, times: np.ndarray) -> np.ndarray:
        """Seeds of one time share their neighbours, however many they are."""
        size = self.workload.max_batchsize
        if self.choices.model.plan == WHOLE_GRAPH:
            parts = [np.arange(len(times))]
        elif self.workload.sampler.disjoint:
            parts = np.split(np.arange(len(times)), range(size, len(times), size))
        else:
            parts = list(in_order_of_time(times, size))
        rows = np.concatenate([on_the_host(self._answer(batch.part(each))) for each in parts])
        return rows[np.concatenate(parts).argsort()]

    def _answer(self, batch: Batch) -> Output:
        may_repeat = len(batch.ids) > 1 and not (batch.is_measured or batch.is_pass)
        may_repeat = may_repeat and batch.times is None
        if may_repeat and self.workload.sampler.keeps_every_edge and (distinct := _distinct(batch)):
            return on_the_host(self._answer(distinct[0]))[distinct[1]]
        if self._files.watched:
            self._files.require_unchanged()
        if batch.additions and not self.takes_additions:
            output: Output = self._on_reference_model(batch)
        elif batch.is_pass:
            with self._passing, TRUE_FP32 if self._uses_torch else nullcontext():
                output = self.backend.answer_batch(batch)
        elif self._uses_torch:
            with TRUE_FP32:
                output = self.backend.answer_batch(batch)
        else:
            output = self.backend.answer_batch(batch)
        if self._files.watched:
            self._files.require_unchanged()
        return output

    def prefers_one_pass(self, ids: np.ndarray) -> bool:
        return self.backend.prefers_one_pass(ids)

    def follow_store(self) -> None:
        """Moves on to the current version. No batch may be running."""
        version = self._store.current
        has_moved = version.features is not self._version.features
        if has_moved or not self.backend.reads_features_in_place:
            workload = workload_for(self.choices, self._store, version, self.workload.stopwatch)
            earlier = self.backend
            self.backend = self.make(workload)
            self.workload = workload
            earlier.close()
        self._version = version

    def successor(self, choices: Choices, version: GraphVersion) -> Successor:
        workload = workload_for(choices, self._store, version, self.workload.stopwatch)
        return Successor(choices, version, workload, self.make(workload))

    def give_way_to(self, successor: Successor) -> Backend:
        """Returns the earlier backend, to be closed. No batch may be running."""
        earlier = self.backend
        self.choices, self._version, self.workload, self.backend = successor
        return earlier

    def find_cause(self, ids: np.ndarray) -> str | None:
        return not_finite_feature(self.workload, ids)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        self._files.require_unchanged()
        with TRUE_FP32:
            return function(self, *arguments)

    def describe(self) -> Description:
        facts = {str(name): str(fact) for name, fact in self.backend.describe().items()}
        if balanced := [name for name, table in self.workload.features.items() if table.columns]:
            facts["balanced_columns"] = ", ".join(balanced)
        gpu_memory = peak_gpu_memory(self.workload.device)
        return Description(facts, self._dtype(), self.backend.optimisations(), gpu_memory)

    def close(self) -> None:
        self.backend.close()

    @torch.no_grad()
    def _on_reference_model(self, batch: Batch) -> torch.Tensor:
        """Runs on the CPU, for a backend that has no kernels for additions."""
        (additions,) = batch.additions
        assert additions
        version = self._version.with_additions(additions)
        sampler = self.workload.sampler.on_grown(version.graph)
        try:
            with TRUE_FP32:
                model = self.workload.model.on_grown(version)
                return model.on_seeds(version, sampler, batch.ids, batch.calls, batch.times)
        except (
            IndexError,
            RuntimeError,
            ValueError,
        ) as error:  # as an embedding for each node does
            cause = str(error).partition("\n")[0]
            raise InputError(f"the model fails on the graph with the additions: {cause}") from error

    def _free_packed_weights(self) -> None:
        """On any graph but IGBH, the check of the number formats still needs the weights."""
        choices = self.choices
        is_packed = isinstance(self.backend, SubgraphBackend) and not self.backend.needs_model
        is_only_measured = choices.owns_process and not choices.given.keeps_outputs
        if is_packed and is_only_measured and choices.dataset.is_igbh:
            self.workload.model.to("meta")
            return_freed_memory()

    def _dtype(self) -> str:
        is_declared = Declaration.of(self.choices.backend_name).capabilities
        is_known = is_declared or self.workload.dtype == "fp32" or "dtype" in self.workload.required
        return self.workload.dtype if is_known else UNKNOWN_DTYPE


def _distinct(batch: Batch) -> tuple[Batch, np.ndarray] | None:
    """Returns a batch that has repeats without them, and the place of each id's row in that.

    With every edge kept, a hub's whole neighbourhood would be computed once for each repeat.
    """
    calls = batch.calls if batch.additions else None  # additions may make fan-outs drop edges
    keys = batch.ids if calls is None else batch.ids | calls << ID_BITS
    if len(set(keys.tolist())) == len(keys):
        return None
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    return replace(
        batch, ids=batch.ids[firsts], calls=None if calls is None else calls[firsts]
    ), places
