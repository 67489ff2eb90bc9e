"""Opens each node type's backend on first use, and remembers what was chosen for it."""

from functools import partial
from typing import Any

import numpy as np

from rgat_bench.backends.base import Batch
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.engine.batches import rows_of
from rgat_bench.engine.links.backend import LinkBackend
from rgat_bench.engine.process import Process
from rgat_bench.engine.resolve import Choices
from rgat_bench.engine.starting import Started, start_backend
from rgat_bench.engine.workers.pool import WorkerPool
from rgat_bench.errors import InputError
from rgat_bench.graph.versions import GraphStore
from rgat_bench.models.base import Model
from rgat_bench.models.links import Links


class Opened:
    """Survives a fork, so that the new process need not import the module again."""

    def __init__(
        self, first: Choices, store: GraphStore | None, stopwatch: Stopwatch, is_checked: bool
    ) -> None:
        self._first = first
        self._node_type = first.model.schema.seed_type
        self._store = store
        self._stopwatch = stopwatch
        self._is_checked = is_checked
        self.choices = {self._node_type: first}
        """Has the choices for the current version, by the keys of `Process.backends`."""
        links = first.inputs.links
        self.encoders = dict(links.encoders) if isinstance(links, Links) else {}
        self.kept_outputs: dict[str, np.ndarray] = {}
        """Has every node's outputs on the current version, for a type that keeps them."""

    @property
    def models(self) -> list[Model]:
        return [*(each.model for each in self.choices.values()), *self.encoders.values()]

    def backend(self, process: Process, key: str, model: Model | None = None) -> Started:
        """By default the key is a node type, and the model is that type's."""
        if key in process.backends:
            return process.backends[key]
        if not (store := self._store):
            raise InputError(f"workers answer only for {self._node_type}; leave out --workers")
        is_new = key not in self.choices
        choices = self.choices.get(key) or self._first.for_type(key, store.current, model)
        choices, backend = start_backend(
            choices, self._stopwatch, store, is_new and self._is_checked
        )
        if not self._first.owns_process:
            process.batches.start_threads(backend.concurrency)
        self.choices[key] = choices
        process.backends[key] = backend
        return backend

    def links(self, process: Process) -> LinkBackend | WorkerPool:
        if not process.links:
            if isinstance(first := process.backends.get(self._node_type), WorkerPool):
                process.links = first
            else:
                assert self._store
                encoder = partial(self._encoder, process)
                process.links = LinkBackend(self._first, self._store, encoder, process.is_forked)
                if first:
                    first.links = process.links
        return process.links

    def kept_output(self, backend: Started, node_type: str) -> np.ndarray:
        if node_type not in self.kept_outputs:
            ids = np.arange(backend.choices.node_count)
            self.kept_outputs[node_type] = rows_of(
                backend.answer_batch(Batch(ids, is_pass=True)), ids
            )
        return self.kept_outputs[node_type]

    def _encoder(self, process: Process, node_type: str) -> Any:
        """An encoder that is not the model of `predict` has a key that no type could have."""
        key = node_type if self._first.inputs.is_its_own_encoder else f"{node_type}\0"
        return self.backend(process, key, self.encoders[node_type])
