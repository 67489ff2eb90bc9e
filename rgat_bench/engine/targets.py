"""Answers for one node type, from an engine or from the output that a whole-graph pass has left."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from threading import Lock

import numpy as np

from rgat_bench.backends.base import Workload
from rgat_bench.engine.engine import Engine
from rgat_bench.engine.resolve import Choices
from rgat_bench.errors import InputError
from rgat_bench.graph.additions import Additions
from rgat_bench.host.devices import is_gpu


class Target:
    def __init__(self, choices: Choices, workload: Workload | None = None) -> None:
        engine = Engine(choices, workload=workload)
        self.choices = choices = engine.choices
        self.node_type = choices.dataset.seed_type
        self.node_count = choices.dataset.node_counts[self.node_type]
        self._engines = {os.getpid(): engine}  # no thread survives a fork
        self._locks: dict[int, Lock] = {}
        self.keeps_output = bool(choices.model.whole_graph_reason) and choices.backend_name == "pyg"
        self._kept = [] if (output := _first_output(choices)) is None else [output]
        if self.keeps_output:
            self._every_node()

    @property
    def engine(self) -> Engine:
        """After a fork, this starts another engine on the graph that is already loaded."""
        if engine := self._engines.get(process := os.getpid()):
            return engine
        with self._locks.setdefault(process, Lock()):
            if process not in self._engines:
                if is_gpu(self.choices.device):
                    raise InputError(
                        "CUDA does not survive a fork; open the Predictor in this process"
                    )
                workload = next(reversed(self._engines.values())).call(attrgetter("workload"))
                with ThreadPoolExecutor(1) as new_thread:  # this one's team of threads is gone
                    started = new_thread.submit(Engine, self.choices, False, workload)
                self._engines[process] = started.result()
        return self._engines[process]

    def predict(self, ids: np.ndarray, additions: Additions | None = None) -> np.ndarray:
        if not len(ids):
            return np.empty((0, self.choices.model.shape.classes), np.float32)
        if additions:
            return self.engine.predict_grown(ids, additions)
        return self._every_node()[ids] if self.keeps_output else self.engine.predict(ids)

    def in_pieces(
        self, ids: np.ndarray, size: int, report: Callable[[float], None]
    ) -> Iterator[np.ndarray]:
        """Yields the outputs for about `size` ids at a time."""
        if not self.keeps_output:
            return self.engine.in_pieces(ids, size, report)
        return (self._every_node()[ids[start : start + size]] for start in range(0, len(ids), size))

    def forget_output(self) -> None:
        """Is called while the engine is paused."""
        self._kept = []

    def close(self) -> None:
        if engine := self._engines.get(os.getpid()):
            engine.close()

    def _every_node(self) -> np.ndarray:
        """A pass that an update has overtaken is left in a list that is no longer read."""
        if not (kept := self._kept):
            with self._locks.setdefault(-os.getpid(), Lock()):  # one pass serves all who wait
                if not (kept := self._kept):
                    kept.append(self.engine.predict(np.arange(self.node_count)))
        return kept[0]


def _first_output(choices: Choices) -> np.ndarray | None:
    """Returns the output of opening's pass over the whole graph, if that is the answer."""
    output = getattr(choices.model, "first_output", None)
    is_plain = choices.request.dtype == choices.dataset.feature_dtype == "fp32"
    return output.float().numpy() if is_plain and output is not None else None
