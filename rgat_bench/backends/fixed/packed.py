"""Packs batches for `static` and `poptorch`, and counts how much of each pack is padding."""

from abc import abstractmethod
from collections import Counter
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.base import FOLDED_ATTENTION, Backend, Workload
from rgat_bench.backends.fixed.budget import Budget
from rgat_bench.backends.fixed.inputs import PaddedInputs
from rgat_bench.graph.topology import Relation
from rgat_bench.options.settings import Settings, SmallCount, option
from rgat_bench.records.results import Optimisation
from rgat_bench.sampling.bounds import Counts, counts_in
from rgat_bench.sampling.subgraph import Subgraph

PACK_SEEDS = 32


class PackOptions(Settings):
    pack_seeds: SmallCount | None = option(
        None, f"about how many seeds the fixed shape holds (default: {PACK_SEEDS})"
    )


def lay_out(workload: Workload, pack_seeds: int) -> tuple[Budget, PaddedInputs]:
    sampler, max_seeds = workload.sampler, workload.max_batchsize
    budget = Budget.estimate(sampler, min(pack_seeds, max_seeds), max_seeds)
    return budget, PaddedInputs(workload.model, budget.limits)


class PackedBackend(Backend):
    """Splits a batch that exceeds the budget into packs. Nothing is trimmed or skipped."""

    def __init__(
        self,
        workload: Workload,
        budget: Budget,
        padded_inputs: PaddedInputs,
        slots: list[list[Tensor]],
    ) -> None:
        """Each slot holds the zeroed inputs of one of the packs that `compute` runs in a call."""
        self._workload = workload
        self._budget = budget
        self._padded_inputs = padded_inputs
        self._slots = slots
        self._features = workload.stored_features()
        self._real: Counter = Counter()
        self._packs = 0

    @abstractmethod
    def compute(self) -> Tensor:
        """Returns the logits of every slot, concatenated."""

    def predict(self, seeds: np.ndarray) -> Tensor:
        packs = self._budget.packs(seeds)
        timed = self._workload.stopwatch
        logits: list[Tensor] = []
        while True:
            with timed("sample"):
                group = list(islice(packs, len(self._slots)))
            if not group:
                return torch.cat(logits)
            with timed("fetch"):
                for pack, slot in zip(group, self._slots, strict=False):
                    self._padded_inputs.write(pack, self._features, slot)
            with timed("infer"):
                logits += self._real_rows(group, self.compute())

    def optimisations(self) -> list[Optimisation]:
        return [FOLDED_ATTENTION]

    def describe(self) -> dict[str, str]:
        padded = {key: limit * self._packs for key, limit in self._budget.limits.items()}
        edges, nodes = (
            _total(self._real, of_edges) / max(1, _total(padded, of_edges))
            for of_edges in (True, False)
        )
        return {"budget": f"{edges:.1%} of padded edges and {nodes:.1%} of nodes were real"}

    def _real_rows(self, group: list[Subgraph], logits: Tensor) -> list[Tensor]:
        self._packs += len(self._slots)
        for pack in group:
            self._real.update(counts_in(pack))
        counts = (pack.reached[self._workload.sampler.seed_type][0] for pack in group)
        outputs = logits.chunk(len(self._slots))
        return [rows[:count].clone() for count, rows in zip(counts, outputs, strict=False)]


def _total(counts: Counts, of_edges: bool) -> int:
    return sum(n for (kind, _), n in counts.items() if isinstance(kind, Relation) == of_edges)
