"""Wraps a backend that is ready for batches, and reports on it after the run."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.backends.base import Backend, SubgraphBackend, Workload
from rgat_bench.backends.declarations import UNKNOWN_DTYPE, Declaration, WatchedWorkload
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.errors import InputError
from rgat_bench.harness.official import imitates_igbh
from rgat_bench.progress import log
from rgat_bench.runtime.causes import not_finite_feature
from rgat_bench.runtime.memory import peak_gpu_memory, return_freed_memory
from rgat_bench.runtime.resolve import ResolvedRun
from rgat_bench.runtime.result import Work
from rgat_bench.runtime.sharding.backend import Sharding
from rgat_bench.runtime.trace import Event, batches_to_trace, trace_batches
from rgat_bench.runtime.verification.formats import require_formats_to_hold
from rgat_bench.runtime.verification.result import VerifyResult
from rgat_bench.runtime.verification.verifying import verify_backend
from rgat_bench.runtime.work import needed_work
from rgat_bench.runtime.workload import load_workload

_MAX_CONCURRENCY, _MAX_TRACED_THREADS = 1024, 16


class Report(NamedTuple):
    description: dict[str, str]
    dtype: str
    peak_memory_bytes: int
    """The peak memory of the workers. The calling process measures its own."""
    peak_gpu_memory_bytes: int | None


class StartedBackend(Backend):
    """This is either one backend in this process or a pool of workers."""

    worker_count = 1
    nodes: Sequence[dict[str, str]] = ()
    """Describes each machine of a cluster."""

    def find_cause(self, seeds: np.ndarray) -> str | None:
        """Says why a batch's logits are not finite, if it can tell."""
        return None

    @abstractmethod
    def check_formats(self) -> None:
        """Refuses number formats that cannot hold the model's answers."""

    @abstractmethod
    def report(self) -> Report: ...

    @abstractmethod
    def needed_work(self, batches: Sequence[np.ndarray]) -> Work: ...

    @abstractmethod
    def trace(self, timed_batches: Sequence[np.ndarray], overlaps: bool) -> list[Event]: ...

    @abstractmethod
    def verify(self, tolerance: float | None, only_full_batch: bool) -> VerifyResult: ...


class LocalBackend(StartedBackend):
    def __init__(
        self, run: ResolvedRun, stopwatch: Stopwatch, sharding: Sharding | None = None
    ) -> None:
        self._run, self._workload = run, load_workload(run, stopwatch, bool(sharding))
        self._watched: WatchedWorkload | None = None
        log.info("Preparing the %s backend; its first use may compile kernels.", run.backend_name)
        self.backend = (
            sharding.backend(self._workload, self._make) if sharding else self._make(self._workload)
        )
        self.concurrency = self.backend.concurrency
        if not 1 <= self.concurrency <= _MAX_CONCURRENCY:
            raise InputError(f"a backend's concurrency must be 1 to {_MAX_CONCURRENCY:,}")

    def predict(self, seeds: np.ndarray) -> torch.Tensor | np.ndarray:
        return self.backend.predict(seeds)

    def find_cause(self, seeds: np.ndarray) -> str | None:
        return not_finite_feature(self._workload, seeds)

    def report(self) -> Report:
        description = {str(name): str(fact) for name, fact in self.backend.describe().items()}
        if balanced := [name for name, table in self._workload.features.items() if table.columns]:
            description["balanced_columns"] = ", ".join(balanced)
        dtype = UNKNOWN_DTYPE if self._ignores_dtype() else self._run.request.dtype
        return Report(description, dtype, 0, peak_gpu_memory(self._run.request.device))

    def needed_work(self, batches: Sequence[np.ndarray]) -> Work:
        return needed_work(self._workload, batches, imitates_igbh(self._run.dataset))

    def trace(self, timed_batches: Sequence[np.ndarray], overlaps: bool) -> list[Event]:
        threads = min(self.concurrency, _MAX_TRACED_THREADS) if overlaps else 1
        batches = batches_to_trace(self._run.dataset.query_nodes, timed_batches, threads)
        return trace_batches(self.backend, batches, threads)

    def verify(self, tolerance: float | None, only_full_batch: bool) -> VerifyResult:
        factory = Declaration.of(self._run.backend_name).factory
        arguments = self._run, self._workload, self.backend, factory
        return verify_backend(*arguments, tolerance, only_full_batch)

    def check_formats(self) -> None:
        require_formats_to_hold(self._run, self._workload, self.backend)

    def close(self) -> None:
        self.backend.close()

    def _make(self, workload: Workload) -> Backend:
        declared = Declaration.of(self._run.backend_name)
        workload = replace(workload, features=dict(workload.features))  # `verify` needs ours intact
        if not declared.capabilities and workload.dtype != Workload.dtype:
            workload = self._watched = WatchedWorkload.of(workload)
        backend = declared.factory(workload)
        if self._ignores_dtype():
            log.warning(
                "%s declares no capabilities and has not read `workload.dtype`. Unless it does, "
                "the result will give its number format as %s, not %s.",
                *(declared.name, UNKNOWN_DTYPE, self._run.request.dtype),
            )
        is_packed = isinstance(backend, SubgraphBackend) and not backend.needs_model
        if is_packed and self._run.dataset.is_igbh:  # on other graphs, `check_formats` needs it
            workload.model.to("meta")
            return_freed_memory()
        return backend

    def _ignores_dtype(self) -> bool:
        return self._watched is not None and not self._watched.dtype_was_read
