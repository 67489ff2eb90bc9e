"""Serves a model's logits in the caller's own process, from an engine and without LoadGen."""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from threading import Lock
from typing import Any

import numpy as np
import torch

from rgat_bench.backends.registry import BackendSettings
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.datasets.selection import node_ids
from rgat_bench.devices import GPU, is_gpu
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.resolve import Choices, resolve
from rgat_bench.engine.settings import EngineSettings, MachineSettings
from rgat_bench.errors import InputError
from rgat_bench.keywords import takes_options
from rgat_bench.models.registry import ModelSettings
from rgat_bench.sampling.settings import SamplingSettings
from rgat_bench.settings import DEFAULT_BATCH_SIZE, BatchSize, Settings, option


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
        given = EngineSettings.of(settings.given() | {"max_batchsize": settings.max_batchsize})
        self._choices = choices = resolve(given)
        self.backend, self._node_type = str(choices.backend_name), choices.dataset.seed_type
        self.plan, self.plan_reason = choices.model.plan, choices.model.whole_graph_reason
        self._node_count = choices.dataset.node_counts[self._node_type]
        self._engines: dict[int, Engine] = {}  # by process, since no thread survives a fork
        self._locks: dict[int, Lock] = {}
        self._closer = weakref.finalize(self, _close, self._engines)
        self._every_node = _first_output(choices)
        if self._every_node is None:
            self._engines[os.getpid()] = engine = Engine(choices)
            if self.plan_reason and self.backend == "pyg":
                self._every_node = engine.predict(np.arange(self._node_count))

    def predict(self, ids: Any) -> torch.Tensor:
        """Takes node ids or a mask, and returns one row of fp32 logits for each, on the CPU."""
        seeds = node_ids(ids, self._node_count, "ids", self._node_type)
        if not self._closer.alive:
            raise InputError("this Predictor has been closed")
        if self._every_node is not None:
            return torch.from_numpy(self._every_node[seeds])
        if not len(seeds):
            return torch.empty(0, self._choices.model.shape.classes, dtype=torch.float32)
        return torch.from_numpy(self._engine().predict(seeds))

    def close(self) -> None:
        """Waits for the calls in progress, and stops the backend."""
        self._closer.detach()
        _close(self._engines)

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        summary = f"{self.backend} on {self._choices.device}, {self._choices.request.dtype}"
        return f"<Predictor: {summary}, for {self._node_count:,} {self._node_type} ids>"

    def _engine(self) -> Engine:
        """After a fork, this starts another engine on the graph that is already loaded."""
        with self._locks.setdefault(process := os.getpid(), Lock()):
            if process not in self._engines:
                if is_gpu(self._choices.device):
                    raise InputError(
                        "CUDA does not survive a fork; open the Predictor in this process"
                    )
                workload = next(iter(self._engines.values())).call(attrgetter("workload"))
                with ThreadPoolExecutor(1) as new_thread:  # this one's team of threads is gone
                    started = new_thread.submit(Engine, self._choices, False, workload)
                self._engines[process] = started.result()
        return self._engines[process]


def _first_output(choices: Choices) -> np.ndarray | None:
    """Returns the output of opening's pass over the whole graph, if that is the answer."""
    output = getattr(choices.model, "first_output", None)
    is_plain = (
        choices.backend_name == "pyg"
        and choices.request.dtype == choices.dataset.feature_dtype == "fp32"
    )
    return output.float().numpy() if is_plain and output is not None else None


def _close(engines: dict[int, Engine]) -> None:
    if engine := engines.get(os.getpid()):
        engine.close()
