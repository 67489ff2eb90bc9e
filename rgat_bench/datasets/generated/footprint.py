"""Works out the sizes of a full-shaped graph at the official width, and so those of IGBH-full."""

from typing import NamedTuple

from rgat_bench.datasets.generated.recipe import GraphRecipe
from rgat_bench.datasets.igbh.layout import CITES, FULL_PAPERS, OFFICIAL_WIDTH, STORED_RELATIONS
from rgat_bench.graph.formats import FORMATS


class Footprint(NamedTuple):
    papers: int = FULL_PAPERS

    @property
    def node_counts(self) -> dict[str, int]:
        return self._recipe.node_counts

    @property
    def edges(self) -> int:
        """Counts the prepared edges: each stored one both ways, and a loop for each paper."""
        return 2 * sum(self._recipe.edges(r.name).total for r in STORED_RELATIONS) + self.papers

    @property
    def graph_bytes(self) -> int:
        """The prepared store has four bytes for each edge, and eight for each relation's target."""
        ends = [end for r in STORED_RELATIONS if r != CITES for end in (r.source, r.target)]
        return 4 * self.edges + 8 * sum(self.node_counts[end] for end in [*ends, CITES.target])

    @property
    def preparing_bytes(self) -> int:
        """Adds the scratch file of the largest sort, that of the citations."""
        return self.graph_bytes + 8 * (2 * self._recipe.edges(CITES.name).total + self.papers)

    def feature_bytes(self, dtype: str) -> int:
        scale = 4 if FORMATS[dtype].scaled_to else 0
        return sum(self.node_counts.values()) * (
            FORMATS[dtype].value_bytes * OFFICIAL_WIDTH + scale
        )

    def memory_bytes(self, dtype: str) -> int:
        return self.graph_bytes + self.feature_bytes(dtype)

    @property
    def _recipe(self) -> GraphRecipe:
        return GraphRecipe(shape="full", papers=self.papers)
