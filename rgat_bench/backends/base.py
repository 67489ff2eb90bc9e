"""Defines the workload that a backend is given, and the interface that it implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.backends.capabilities import Request
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.features import DTYPES, FeatureTable
from rgat_bench.graph.topology import Ranking
from rgat_bench.models.base import Model
from rgat_bench.records.results import Optimisation
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

FOLDED_ATTENTION = Optimisation(
    title="Folded attention and reordered products",
    description="The model is rearranged by equivalent algebra. Attention vectors are folded into "
    "the weights, neighbours are aggregated before they are projected where that is less work, and "
    "the biases of a node type's relations are summed.",
    kind="algebra",
)


@dataclass(frozen=True, kw_only=True)
class Workload(Request):
    """Holds everything that a backend sees, which excludes labels, query ids and the test mode."""

    sampler: NeighbourSampler
    features: dict[str, FeatureTable]
    model: Model
    ranking: Ranking | None = None
    """Ranks rows for a GPU or shard that cannot hold them all. None ranks them by degree."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    scratch_folder: Path | None = None
    """A backend may keep here, in files without names, what exceeds memory."""
    required: set[str] = field(default_factory=set)
    """The backend has passed these settings to `require`, and so honours them."""

    def require(self, backend: str, **supported: Collection[str | None]) -> None:
        super().require(backend, **supported)
        self.required.update(supported)

    def stored_features(self) -> dict[str, FeatureTable]:
        """Returns the features, converted to `feature_dtype` if that is set."""
        if not self.feature_dtype:
            return self.features
        return {
            n: table.converted(DTYPES[self.feature_dtype]) for n, table in self.features.items()
        }


class Step(NamedTuple):
    """Is a short part of a long call. Other callers' batches may run between two steps."""

    run: Callable[[], None]
    share_done: float


class Backend(ABC):
    """A factory makes this from a `Workload`. Nothing computed may outlive its batch."""

    concurrency: int = 1
    """This many threads call `predict` at once. More than one lets batches overlap."""
    takes_any_thread: bool = False
    """Lets a lone call run on its caller's thread. Otherwise the same threads make every call."""
    keeps_calls_apart: bool = False
    """Lets the engine merge calls that are waiting, and give them to `predict_apart`."""
    merges_queries: bool = True
    """False gives each of LoadGen's queries batches of its own."""
    reads_features_in_place: bool = False
    """Says that it sees a change to the workload's rows. Otherwise it is made again after one."""

    @abstractmethod
    def predict(self, seeds: np.ndarray) -> torch.Tensor | np.ndarray:
        """Returns logits or classes for 1 to `max_batchsize` node ids, in the same order.

        The result must stay unchanged by later calls.
        """

    def predict_apart(self, seeds: np.ndarray, calls: np.ndarray) -> torch.Tensor | np.ndarray:
        """Gives each call's seeds what they would get alone. `calls` numbers each seed's call."""
        raise NotImplementedError

    def predict_at_once(
        self, seeds: np.ndarray, run: Callable[[Step], None]
    ) -> torch.Tensor | np.ndarray | None:
        """Answers more than a batch of seeds, or returns None if batches would be less work.

        It is called on the caller's thread, and never under LoadGen. `run` gives a step its turn
        among the `concurrency` calls.
        """
        return None

    def predict_grown(
        self, seeds: np.ndarray, additions: Additions
    ) -> torch.Tensor | np.ndarray | None:
        """Answers on the graph with nodes and edges added. None leaves that to the plain model."""
        return None

    def describe(self) -> dict[str, str]:
        """Returns facts about the backend for `results.json`."""
        return {}

    def optimisations(self) -> list[Optimisation] | None:
        """Lists what a submission must declare. None says that this is not known."""
        return None

    def close(self) -> None:  # noqa: B027
        """The engine calls this once, after the last batch."""


class SubgraphBackend(Backend):
    """A backend that can also be handed a subgraph that was sampled elsewhere."""

    needs_model = True
    """False lets the run free the model's weights, because the backend has packed its own."""

    @abstractmethod
    def infer(self, subgraph: Subgraph) -> torch.Tensor:
        """Returns the seeds' logits. The subgraph's node ids index the feature tables."""
