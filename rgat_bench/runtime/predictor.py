"""Serves a model's logits in the caller's own process, with a backend and without LoadGen."""

import itertools
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Lock
from typing import Any

import numpy as np
import torch

from rgat_bench.backends.base import Backend, Workload
from rgat_bench.backends.declarations import Declaration
from rgat_bench.backends.registry import Factory
from rgat_bench.backends.settings import BackendSettings
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.datasets.selection import node_ids
from rgat_bench.datasets.settings import DataSettings
from rgat_bench.devices import GPU, is_gpu
from rgat_bench.errors import InputError
from rgat_bench.harness.settings import BatchSize
from rgat_bench.keywords import takes_options
from rgat_bench.models.settings import ModelSettings
from rgat_bench.runtime.resolve import ResolvedRun, make_choices
from rgat_bench.runtime.settings import MachineSettings, RunSettings
from rgat_bench.runtime.verification.formats import require_formats_to_hold
from rgat_bench.runtime.workload import load_workload
from rgat_bench.sampling.batch_number import BATCH_NUMBER
from rgat_bench.sampling.settings import SamplingSettings
from rgat_bench.settings import DEFAULT_BATCH_SIZE, Settings, option

_CLOSED = "this Predictor has been closed"


class PredictorSettings(Settings):
    data: DataSettings
    model: ModelSettings
    sampling: SamplingSettings
    machine: MachineSettings
    backend: BackendSettings
    max_batchsize: BatchSize = option(DEFAULT_BATCH_SIZE, "the most ids that are sampled together")


class Predictor:
    """Gives a model's logits for any nodes of a graph. Several threads may call it at once."""

    backend: str
    """The name of the backend that was chosen, such as "fused" or "pyg"."""
    plan: str
    """Is "subgraph", or "whole graph" if the model is not known to be local."""
    plan_reason: str | None
    """Names the layer that needs the whole graph, and says why."""

    @takes_options(PredictorSettings, "dataset_path")
    def __init__(self, **options: Any) -> None:
        """Loads the graph and the model, and prepares the backend."""
        settings = PredictorSettings.of(options)
        if is_gpu(device := settings.machine.device) and device not in (GPU, f"{GPU}:0"):
            raise InputError(
                f"a Predictor uses the first GPU; set CUDA_VISIBLE_DEVICES for {device}"
            )
        given = RunSettings.of(settings.given() | {"max_batchsize": settings.max_batchsize})
        given.require_inputs()
        run = make_choices(given, copies_borrowed=True)
        self.backend, self._batch_size = str(run.backend_name), settings.max_batchsize
        self.plan, self.plan_reason = run.model.plan, run.model.whole_graph_reason
        self._node_type, self._outputs = run.dataset.seed_type, run.model.shape.classes
        self._node_count = run.dataset.node_counts[self._node_type]
        self._summary = f"{self.backend} on {run.device}, {run.request.dtype}"
        self._is_closed, self._batch_numbers = False, itertools.count()
        self._servers: dict[int, _Server] = {}  # by process, since no thread survives a fork
        self._every_node = _first_output(run)
        if self._every_node is None:
            self._start(run)

    def predict(self, ids: Any) -> torch.Tensor:
        """Takes node ids or a mask, and returns one row of fp32 logits for each, on the CPU."""
        seeds = node_ids(ids, self._node_count, "ids", self._node_type)
        if self._is_closed:
            raise InputError(_CLOSED)
        if self._every_node is not None:
            return torch.from_numpy(self._every_node[seeds])
        size = self._batch_size
        batches = [
            (seeds[n : n + size], next(self._batch_numbers)) for n in range(0, len(seeds), size)
        ]
        answers = self._server().answers(batches) or [np.empty((0, self._outputs), np.float32)]
        return torch.from_numpy(np.concatenate(answers))  # torch's own threads hang after a fork

    def close(self) -> None:
        """Waits for the calls in progress, and stops the backend."""
        self._is_closed = True
        if server := self._servers.get(os.getpid()):
            server.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Predictor: {self._summary}, for {self._node_count:,} {self._node_type} ids>"

    def _start(self, run: ResolvedRun) -> None:
        self._workload = load_workload(run, Stopwatch())
        self._factory = Declaration.of(run.backend_name).factory
        server = self._server()
        try:
            backend = server.start()
            require_formats_to_hold(run, self._workload, backend)
            if self.plan_reason and run.backend_name == "pyg":
                self._every_node = _answer(backend, np.arange(self._node_count), 0)
        except BaseException:
            server.close()
            raise

    def _server(self) -> "_Server":
        if server := self._servers.get(os.getpid()):
            return server
        if self._servers and is_gpu(self._workload.device):
            raise InputError("CUDA does not survive a fork; open the Predictor in this process")
        return self._servers.setdefault(os.getpid(), _Server(self._factory, self._workload))


class _Server:
    """Holds one process's backend and the threads that call it."""

    def __init__(self, factory: Factory, workload: Workload) -> None:
        self._factory, self._lock, self._is_closed = factory, Lock(), False
        self._workload = replace(workload, features=dict(workload.features), stopwatch=Stopwatch())
        self._backend: Backend | None = None

    def start(self) -> Backend:
        self._backend = backend = self._factory(self._workload)
        self._threads = ThreadPoolExecutor(backend.concurrency, "predictor")
        self._finalizer = weakref.finalize(self, _close, backend, os.getpid())
        return backend

    def answers(self, batches: list[tuple[np.ndarray, int]]) -> list[np.ndarray]:
        with self._lock:
            if self._is_closed:
                raise InputError(_CLOSED)
            if not self._backend:
                # After a fork, torch's threads are gone, and only a new thread gets new ones.
                with ThreadPoolExecutor(1) as new_thread:
                    new_thread.submit(self.start).result()
            assert self._backend
            pending = [self._threads.submit(_answer, self._backend, *batch) for batch in batches]
        try:
            return [future.result() for future in pending]
        finally:
            for future in pending:  # after an error or Ctrl-C
                future.cancel()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._backend:
                self._threads.shutdown()
                self._finalizer()


def _first_output(run: ResolvedRun) -> np.ndarray | None:
    """Returns the output of opening's pass over the whole graph, if that is the answer."""
    output = getattr(run.model, "first_output", None)
    is_plain = (
        run.backend_name == "pyg" and run.request.dtype == run.dataset.feature_dtype == "fp32"
    )
    return output.float().numpy() if is_plain and output is not None else None


def _close(backend: Backend, owner: int) -> None:
    if os.getpid() == owner:  # a forked process has its own
        backend.close()


def _answer(backend: Backend, seeds: np.ndarray, number: int) -> np.ndarray:
    BATCH_NUMBER.set(number)
    output = torch.as_tensor(backend.predict(seeds)).detach().cpu()
    return (output.float() if output.is_floating_point() else output).numpy()
