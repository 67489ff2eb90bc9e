"""Serves a model's logits in the caller's own process, from an engine and without LoadGen."""

import weakref
from threading import main_thread
from typing import Any

import numpy as np
import torch

from rgat_bench.backends.registry import BackendSettings
from rgat_bench.datasets.registry import DataSettings
from rgat_bench.datasets.selection import node_ids
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.requests import Request
from rgat_bench.engine.resolve import resolve
from rgat_bench.engine.settings import EngineSettings, MachineSettings, OutputSettings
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
            self._engine = engine = Engine(resolve(given))
        choices = engine.choices
        self._model = choices.model
        self._shape = GraphShape(engine.store.current, self._model.attributes)
        self.backend = str(choices.backend_name)
        self.fallback_reason = choices.fallback_reason
        self.plan = self._model.plan
        self.plan_reason = self._model.plan_reason
        weakref.finalize(self, _close_abandoned, engine)

    @property
    def network(self) -> str:
        """Shows the layers that the model became, or names the one that was not recognised."""
        model = self._model
        if model.obstacle:
            return f"The model runs as it is, because {model.obstacle}."
        return network_as_text(model.as_network(), self._engine.node_type)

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
        node_type = self._checked_type(node_type)
        additions = None
        counts = self._shape.node_counts
        if new_nodes is not None or new_edges is not None or new_attributes is not None:
            additions = self._shape.additions(new_nodes, new_edges, node_type, new_attributes)
            self._engine.model_for(node_type).require_additions(additions)
            counts = additions.node_counts
        count = counts[node_type]
        seeds = np.arange(count) if ids is None else node_ids(ids, count, "ids", node_type)
        return torch.from_numpy(self._engine.answer(Request(seeds, node_type, additions)))

    def update(self, ids: Any, rows: Any, *, node_type: str | None = None) -> None:
        """Replaces these nodes' features for later calls. A call sees all of an update or none."""
        node_type = self._checked_type(node_type)
        form = self._engine.store.current.form
        if node_type in form.featureless - form.wide_features.keys():
            raise InputError(f"{node_type} has no features to replace")
        values = self._shape.rows_of(node_type, rows, "rows")
        nodes = node_ids(ids, self._shape.node_counts[node_type], "ids", node_type)
        if len(nodes) != len(values):
            raise InputError(f"there are {len(nodes):,} ids and {len(values):,} rows")
        if len(np.unique(nodes)) < len(nodes):
            raise InputError("ids names a node twice, and a node has only one row")
        self._engine.update(node_type, nodes, values)

    def close(self) -> None:
        """Waits for the calls in progress, and stops the backend."""
        self._engine.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        choices = self._engine.choices
        summary = f"{self.backend} on {choices.device}, {choices.config.dtype}"
        return f"<Predictor: {summary}, for {choices.node_count:,} {self._engine.node_type} ids>"

    def _checked_type(self, node_type: str | None) -> str:
        if self._engine.is_closed:
            raise InputError("this Predictor has been closed")
        if node_type is None:
            return self._engine.node_type
        self._shape.require_type(node_type)
        return node_type


def _close_abandoned(engine: Engine) -> None:
    """The garbage collector may run on a thread that closing waits for, so only an exit waits."""
    engine.close(waits=not main_thread().is_alive())
