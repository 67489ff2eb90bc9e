"""Presents a module that reads its seeds' times as a model."""

import copy
from collections.abc import Mapping

from torch import Tensor

from rgat_bench.graph.source import GraphSource
from rgat_bench.graph.versions import GraphVersion
from rgat_bench.importing.calling import Caller
from rgat_bench.importing.loaders.batches import seeds_outputs
from rgat_bench.importing.plans import Imported, Plan
from rgat_bench.sampling.subgraph import Subgraph


class LoaderPlan(Plan):
    reads_seeds = True
    drops_edges = True
    """It has no pass over the whole graph that its answers could be held to."""

    def __init__(
        self, imported: Imported, fanouts: tuple[int, ...], latest: int, is_local: bool
    ) -> None:
        """A module that is not local mixes the seeds of a batch, so each gets one of its own."""
        super().__init__(imported, fanouts, "it reads what a loader tells it of its seeds")
        self.is_local = is_local
        self._latest = latest
        self._own_caller = self.caller.converted()

    def run(self, subgraph: Subgraph | None, x: Mapping[str, Tensor]) -> Tensor:
        assert subgraph
        rows = self._with_exact_rows(x, subgraph.nodes.__getitem__)
        return seeds_outputs(self._own_caller, subgraph, rows, self._latest)

    def forward(self, subgraph: Subgraph, features: dict[str, Tensor], seed_type: str) -> Tensor:
        return self.run(subgraph, features)

    def weighs_by_degree(self) -> bool:
        return False

    def reads_whole_tables(self) -> bool:
        return True

    def on_grown(self, version: GraphVersion) -> "LoaderPlan":
        assert version.additions
        plan = copy.copy(self)
        plan._source = version
        for moments in version.additions.times.values():
            plan._latest = int(moments.max(initial=plan._latest))
        return plan

    def as_oracle(self, source: GraphSource) -> "LoaderPlan":
        return self

    def _calling(self, caller: Caller) -> "LoaderPlan":
        plan = copy.copy(self)
        plan._own_caller = caller
        return plan
