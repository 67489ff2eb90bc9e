"""Serves a model's logits in the caller's own process, with a backend and without LoadGen."""

import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import Any

import numpy as np
import torch

from rgat_bench.backends.base import Backend
from rgat_bench.backends.declarations import Declaration
from rgat_bench.backends.settings import BackendSettings
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.datasets.selection import node_ids
from rgat_bench.datasets.settings import DataSettings
from rgat_bench.devices import GPU, is_gpu
from rgat_bench.errors import InputError
from rgat_bench.harness.settings import BatchSize
from rgat_bench.keywords import takes_options
from rgat_bench.models.settings import ModelSettings
from rgat_bench.runtime.resolve import make_choices
from rgat_bench.runtime.settings import MachineSettings, RunSettings
from rgat_bench.runtime.workload import load_workload
from rgat_bench.sampling.batch_number import BATCH_NUMBER
from rgat_bench.sampling.settings import SamplingSettings
from rgat_bench.settings import DEFAULT_BATCH_SIZE, Settings, option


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
        run = make_choices(given)
        workload = load_workload(run, Stopwatch())
        self.backend, self._batch_size = str(run.backend_name), settings.max_batchsize
        self._node_type, self._outputs = run.dataset.seed_type, run.model.shape.classes
        self._node_count = workload.sampler.graph.node_counts[self._node_type]
        self._summary = f"{self.backend} on {run.device}, {workload.dtype}"
        self._backend = Declaration.of(run.backend_name).factory(workload)
        self._threads = ThreadPoolExecutor(self._backend.concurrency, "predictor")
        self._finalizer = weakref.finalize(self, self._backend.close)
        self._batch_numbers, self._lock = itertools.count(), Lock()

    def predict(self, ids: Any) -> torch.Tensor:
        """Takes node ids or a mask, and returns one row of fp32 logits for each, on the CPU."""
        seeds = node_ids(ids, self._node_count, "ids", self._node_type)
        with self._lock:
            if not self._finalizer.alive:
                raise InputError("this Predictor has been closed")
            batches = (
                seeds[n : n + self._batch_size] for n in range(0, len(seeds), self._batch_size)
            )
            pending = [
                self._threads.submit(_answer, self._backend, batch, next(self._batch_numbers))
                for batch in batches
            ]
        try:
            answers = [future.result() for future in pending]
        finally:
            for future in pending:  # after an error or Ctrl-C
                future.cancel()
        return torch.cat(answers) if answers else torch.empty(0, self._outputs)

    def close(self) -> None:
        """Waits for the calls in progress, and stops the backend."""
        with self._lock:
            self._threads.shutdown()
            self._finalizer()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Predictor: {self._summary}, for {self._node_count:,} {self._node_type} ids>"


def _answer(backend: Backend, seeds: np.ndarray, number: int) -> torch.Tensor:
    BATCH_NUMBER.set(number)
    output = torch.as_tensor(backend.predict(seeds)).cpu()
    return output.float() if output.is_floating_point() else output
