"""What a backend is given, and what it must do."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock

import numpy as np
import torch

from rgat_bench.backends.capabilities import Request
from rgat_bench.errors import InputError
from rgat_bench.graph.features import DTYPES, FeatureTable
from rgat_bench.graph.topology import Ranking
from rgat_bench.models.base import Model
from rgat_bench.models.rgat import RGAT
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph


class Stopwatch:
    """Seconds spent in each stage, over all threads: `with stopwatch("sample"): ...`."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._lock = Lock()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(stage, time.perf_counter() - start)

    def add(self, stage: str, seconds: float) -> None:
        with self._lock:
            self._seconds[stage] += seconds

    def take(self) -> dict[str, float]:
        """The totals so far. Counting starts again."""
        with self._lock:
            totals, self._seconds = dict(self._seconds), defaultdict(float)
        return totals


@dataclass(frozen=True, kw_only=True)
class Workload(Request):
    """All that a backend sees. It has no labels, query ids or test mode."""

    sampler: NeighbourSampler
    features: dict[str, FeatureTable]
    model: Model
    ranking: Ranking | None = None
    """For choosing the rows that a fast memory holds. None ranks them by degree."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def rgat(self, backend: str) -> RGAT:
        """The model, for a backend that can run no other."""
        if not isinstance(self.model, RGAT):
            raise InputError(f"{backend} runs only R-GAT; give --backend fused, pyg or dgl")
        return self.model

    def stored_features(self) -> dict[str, FeatureTable]:
        """The features in `feature_dtype`."""
        if not self.feature_dtype:
            return self.features
        return {
            n: table.converted(DTYPES[self.feature_dtype]) for n, table in self.features.items()
        }


class Backend(ABC):
    """Made by a factory that takes a `Workload`. Nothing computed may outlive its batch."""

    concurrency: int = 1
    """How many threads call `predict` at once. More than one lets batches overlap."""

    @abstractmethod
    def predict(self, seeds: np.ndarray) -> torch.Tensor | np.ndarray:
        """Logits, or classes, for 1 to `max_batchsize` node ids, in their order.

        The result must stay unchanged by later calls.
        """

    def describe(self) -> dict[str, str]:
        """Facts for `results.json`."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Called once, after the last batch."""


class SubgraphBackend(Backend):
    """A backend that can also be handed a subgraph that was sampled elsewhere."""

    needs_model = True
    """False lets the run free the model's weights, because the backend has packed its own."""

    @abstractmethod
    def infer(self, subgraph: Subgraph) -> torch.Tensor:
        """The seeds' logits. The subgraph's ids are taken as rows of the features."""
