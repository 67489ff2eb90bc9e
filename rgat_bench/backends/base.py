"""Defines the workload that a backend is given, and the interface that it implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from rgat_bench.backends.capabilities import BackendConfig
from rgat_bench.backends.stopwatch import Stopwatch
from rgat_bench.datasets.own_ids import OwnIds
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.features import DTYPES, FeatureTable
from rgat_bench.graph.links import Wanted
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
class Workload(BackendConfig):
    """Holds everything that a backend sees, which excludes labels, query ids and the test mode."""

    sampler: NeighbourSampler
    features: dict[str, FeatureTable]
    model: Model
    own_ids: OwnIds | None = None
    """Only `http` gets these, since an endpoint may know the seeds by them."""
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


Output = torch.Tensor | np.ndarray
"""Holds a row of logits, or a class, for each id."""


@dataclass(slots=True)
class Batch:
    """Is what a backend is asked to compute. It gets a field only if it has said that it can."""

    ids: np.ndarray
    calls: np.ndarray | None = None
    """Numbers each id's call, if several were merged. Each must get what it would get alone."""
    additions: Sequence[Additions | None] = ()
    """If the graph has unmerged changes, this has an entry for each call, or one for them all."""
    is_on_callers_thread: bool = False
    """Makes the backend raise `NotHereError` rather than do what Ctrl-C could leave half done."""
    must_be_brief: bool = False
    """Makes it raise that too, unless it knows that a few milliseconds will do."""
    is_measured: bool = False
    """Is true under LoadGen, where even a repeated id must be computed again."""
    is_pass: bool = False
    """Says that there may be any number of ids, because the backend `prefers_one_pass` for them.

    A pass runs beside other batches, one at a time. It raises `MemoryError` if it does not fit.
    """
    after_step: Callable[[float], None] | None = None
    """A pass tells this the share that is done. It raises if the caller has gone."""
    wanted: Wanted | None = None
    """Asks about links. The engine answers that itself, from a backend's rows for their nodes."""
    times: np.ndarray | None = None
    """Has a moment for each id, which `sampler.sample` takes. None lets all see everything."""
    is_settled: bool = False
    """Says that the engine has put in the graph's lasting changes, and the seeds' own times."""

    def part(self, places: np.ndarray | slice) -> "Batch":
        calls, times = (None if each is None else each[places] for each in (self.calls, self.times))
        return replace(self, ids=self.ids[places], calls=calls, times=times)


class NotHereError(Exception):
    """Hands a batch from its caller's thread to one of the engine's."""


class Backend(ABC):
    """A factory makes this from a `Workload`. Nothing computed may outlive its batch."""

    concurrency: int = 1
    """This many threads call `predict` at once. More than one lets batches overlap."""
    takes_any_thread: bool = False
    """Lets a lone call run on its caller's thread, where it may be interrupted or must be brief.

    Otherwise the same threads run every batch.
    """
    keeps_calls_apart: bool = False
    """Lets the engine merge calls that are waiting, and give their batch `calls`."""
    takes_additions: bool = False
    """Lets a batch have `additions`. Otherwise the reference model answers such a call."""
    reads_features_in_place: bool = False
    """Says that it sees a change to the workload's rows. Otherwise it is made again after one."""

    @abstractmethod
    def predict(self, seeds: np.ndarray) -> Output:
        """Returns logits or classes for 1 to `max_batchsize` node ids, in the same order.

        The result must stay unchanged by later calls.
        """

    def answer_batch(self, batch: Batch) -> Output:
        """The engine calls only this. A backend that sets none of the flags above keeps it."""
        return self.predict(batch.ids)

    def prefers_one_pass(self, ids: np.ndarray) -> bool:
        """Says whether one pass is less work for these ids than their batches would be."""
        return False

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
