"""Serves a model's logits in the caller's own process, from an engine and without LoadGen."""

import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from operator import attrgetter
from threading import Lock
from typing import Any

import numpy as np
import torch

from rgat_bench.backends.registry import BackendSettings
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.datasets.selection import node_ids
from rgat_bench.engine.changes import prepared_update
from rgat_bench.engine.loading import LocalBackend
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings, MachineSettings, OutputSettings
from rgat_bench.engine.targets import Target
from rgat_bench.errors import InputError
from rgat_bench.graph.additions import GraphShape
from rgat_bench.host.devices import GPU, is_gpu, on_the_first_gpu
from rgat_bench.models.registry import ModelSettings
from rgat_bench.network.printer import network_as_text
from rgat_bench.options.keywords import takes_options
from rgat_bench.options.settings import DEFAULT_BATCH_SIZE, BatchSize, Settings, option
from rgat_bench.sampling.settings import SamplingSettings


class PredictorSettings(Settings):
    data: DataSettings
    model: ModelSettings
    sampling: SamplingSettings
    machine: MachineSettings
    backend: BackendSettings
    outputs: OutputSettings
    max_batchsize: BatchSize = option(DEFAULT_BATCH_SIZE, "the most ids that are sampled together")


class Predictor:
    """Gives a model's logits for any nodes of a graph. Several threads may call it at once."""

    backend: str
    """The name of the backend that was chosen, such as "fused" or "pyg"."""
    fallback_reason: str | None
    """Says why the GPU's kernels could not be used, if `pyg` has taken over from them."""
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
        # Other threads could not write to buffers that were made in inference mode.
        with torch.inference_mode(False), on_the_first_gpu():
            self._first = first = Target(resolve(given))
        choices, self.fallback_reason = first.choices, first.choices.fallback_reason
        self.backend, self._shape = (
            str(choices.backend_name),
            GraphShape(choices.dataset, choices.model.attributes),
        )
        self.plan, self.plan_reason = choices.model.plan, choices.model.whole_graph_reason
        self._targets = {first.node_type: first}
        self._locks: dict[int, Lock] = {}  # by process, since a fork may find one held
        self._closer = weakref.finalize(self, _close, self._targets)

    @property
    def network(self) -> str:
        """Shows the layers that the model became, or names the one that was not recognised."""
        model = self._first.choices.model
        if model.obstacle:
            return f"The model runs as it is, because {model.obstacle}."
        return network_as_text(model.as_network(), self._first.node_type)

    def predict(
        self,
        ids: Any = None,
        *,
        node_type: str | None = None,
        new_nodes: Any = None,
        new_edges: Any = None,
        new_attributes: Any = None,
    ) -> torch.Tensor:
        """Returns a row of fp32 outputs, on the CPU, for each id or node of a mask, or for all.

        `new_nodes` has rows of features and `new_edges` is an edge index, or they are dicts of
        those by type and relation. They are added for this call alone, and numbered after the rest.
        `new_attributes` has their rows of each other attribute that the model reads, by its name.
        """
        target, additions = self._target(node_type), None
        count = target.node_count
        if new_nodes is not None or new_edges is not None or new_attributes is not None:
            additions = self._shape.additions(
                new_nodes, new_edges, target.node_type, new_attributes
            )
            target.choices.model.require_additions(additions)
            count = additions.node_counts[target.node_type]
        seeds = np.arange(count) if ids is None else node_ids(ids, count, "ids", target.node_type)
        return torch.from_numpy(target.predict(seeds, additions))

    def update(self, ids: Any, rows: Any, *, node_type: str | None = None) -> None:
        """Replaces these nodes' features for later calls. A call sees all of an update or none."""
        self._require_open()
        node_type = node_type or self._first.node_type
        if node_type in self._shape.featureless - self._first.choices.dataset.wide_features.keys():
            raise InputError(f"{node_type} has no features to replace")
        values = self._shape.rows_of(node_type, rows, "rows")
        nodes = node_ids(ids, self._shape.node_counts[node_type], "ids", node_type)
        if len(nodes) != len(values):
            raise InputError(f"there are {len(nodes):,} ids and {len(values):,} rows")
        if len(np.unique(nodes)) < len(nodes):
            raise InputError("ids names a node twice, and a node has only one row")
        self._first.choices.model.require_rows(node_type, values)
        with self._lock():
            _on_a_new_thread(self._replace_rows, node_type, nodes, values)

    def close(self) -> None:
        """Waits for the calls in progress, and stops the backend."""
        self._closer.detach()
        with self._lock():
            _close(self._targets)

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        first, choices = self._first, self._first.choices
        summary = f"{self.backend} on {choices.device}, {choices.request.dtype}"
        return f"<Predictor: {summary}, for {first.node_count:,} {first.node_type} ids>"

    def _require_open(self) -> None:
        if not self._closer.alive:
            raise InputError("this Predictor has been closed")

    def _lock(self) -> Lock:
        return self._locks.setdefault(os.getpid(), Lock())

    def _target(self, node_type: str | None) -> Target:
        """Another type gets an engine of its own when it is first asked for."""
        self._require_open()
        if node_type is None or node_type in self._targets:
            return self._targets[node_type] if node_type else self._first
        self._shape.require_type(node_type)
        if not self._first.choices.given.model.module:
            raise InputError(f"the model gives outputs only for {self._first.node_type}")
        from rgat_bench.engine.other_types import target_for  # it imports PyG

        with self._lock():
            self._require_open()
            if node_type not in self._targets:
                self._targets[node_type] = _on_a_new_thread(target_for, node_type, self._first)
        return self._targets[node_type]

    def _replace_rows(self, node_type: str, ids: np.ndarray, rows: np.ndarray) -> None:
        targets = self._targets.values()
        features = self._first.engine.call(attrgetter("workload.features"))  # all types share these
        apply = prepared_update(features, node_type, ids, rows)
        with ExitStack() as pauses:
            for target in targets:
                pauses.enter_context(target.engine.paused())
            were_moved = apply()
            for target in targets:
                target.choices.model.replace_rows(node_type, ids, rows)
                target.engine.call(LocalBackend.follow_features, were_moved)
                target.forget_output()


def _on_a_new_thread(function: Callable[..., Any], *arguments: object) -> Any:
    """There, Ctrl-C cannot leave the work half done, and torch has threads even after a fork."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def _close(targets: dict[str, Target]) -> None:
    for target in targets.values():
        target.close()
