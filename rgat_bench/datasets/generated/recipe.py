"""Describes a graph to generate, and the memory and disk that one of IGBH-full's shape takes."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field, PositiveInt, model_validator

from rgat_bench.datasets.igbh.layout import (
    CITES,
    FULL_PAPERS,
    OFFICIAL_WIDTH,
    STORED_RELATIONS,
    published_bytes,
)
from rgat_bench.datasets.igbh.sizes import IgbhSize
from rgat_bench.errors import InputError
from rgat_bench.graph.formats import FORMATS, Dtype
from rgat_bench.options.settings import Seed, Settings, option


class EdgeRecipe(NamedTuple):
    total: int
    source_skew: float | None  # None: no source is used twice
    target_skew: float


# The benchmark graph: IGBH-tiny's nodes with about IGBH-full's citations per paper.
NODES = {
    "paper": 100_000,
    "author": 357_041,
    "institute": 8_738,
    "fos": 84_220,
    "journal": 8_101,
    "conference": 398,
}
EDGES = {
    "cites": EdgeRecipe(1_480_000, 0.3, 0.6),
    "written_by": EdgeRecipe(471_443, 0.2, 0.5),
    "affiliated_to": EdgeRecipe(325_410, 0.0, 0.9),
    "topic": EdgeRecipe(718_445, 0.0, 1.0),
    "published": EdgeRecipe(80_000, None, 0.9),
    "venue": EdgeRecipe(5_000, None, 0.8),
}
# The full-shaped graph: IGBH-full's mean degrees, and its own counts of the four small types.
# IGB publishes no count of `published` or `venue` edges, so those two are assumed.
_AUTHORS_PER_PAPER = 1.0292
_FULL_SMALL_TYPES = {"institute": 26_918, "fos": 712_960, "journal": 49_052, "conference": 4_547}
_EDGES_PER_PAPER = {
    "cites": 13.84,
    "written_by": 2.661,
    "affiliated_to": 0.180,
    "topic": 3.899,
    "published": 0.4,
    "venue": 0.02,
}
PRESETS: dict[str, dict[str, float]] = {
    "benchmark": {},
    "demo": {"scale": 0.04, "features": 32, "classes": 8, "validation": 1_024},
}
# Node ids have 32 bits.
_MAX_SCALE = (2**31 - 1) // max(NODES.values())
_MAX_PAPERS = 2_000_000_000


class GraphRecipe(Settings):
    shape: Literal["benchmark", "full"] = option(
        "benchmark", "full has IGBH-full's mean degrees, and is the graph to measure speed on"
    )
    papers: Annotated[int, Field(gt=0, le=_MAX_PAPERS)] = option(
        1_000_000, "the size of a graph with --shape full"
    )
    size: IgbhSize = option("tiny", "the name of the size folder, which does not set the size")
    scale: Annotated[float, Field(gt=0, le=_MAX_SCALE)] = option(
        1.0, "nodes and edges, as a multiple of the benchmark graph's"
    )
    features: PositiveInt = option(1024, "features per node")
    feature_dtype: Dtype = option("fp32", "the type that the features are written in")
    classes: Annotated[int, Field(ge=2, le=2983)] = option(2983, "how many classes occur")
    validation: PositiveInt | None = option(None, "validation papers (default: 5% of the papers)")
    seed: Seed = option(0, "the same seed gives the same graph")
    parallel: bool = option(False, "draw the features on every core, which gives another graph")

    @model_validator(mode="after")
    def _check_size(self) -> "GraphRecipe":
        if self.shape == "full" and self.scale != 1:
            raise InputError("--shape full takes its size from --papers, not --scale or --preset")
        if self.shape != "full" and "papers" in self.model_fields_set:
            raise InputError("--papers needs --shape full; --scale sizes the benchmark graph")
        return self

    @property
    def node_counts(self) -> dict[str, int]:
        if self.shape == "full":
            authors = _rounded_count(_AUTHORS_PER_PAPER * self.papers)
            return {"paper": self.papers, "author": authors} | _FULL_SMALL_TYPES
        return {name: _rounded_count(count * self.scale) for name, count in NODES.items()}

    def edges(self, relation_name: str) -> EdgeRecipe:
        """Both shapes have the benchmark graph's skews."""
        edges = EDGES[relation_name]
        if self.shape == "full":
            return edges._replace(
                total=_rounded_count(_EDGES_PER_PAPER[relation_name] * self.papers)
            )
        return edges._replace(total=_rounded_count(edges.total * self.scale))

    @property
    def validation_papers(self) -> int:
        usual = 0.05 * self.papers if self.shape == "full" else 5_000 * self.scale
        return self.validation or _rounded_count(usual)

    def as_json(self) -> str:
        """Lists the options that decided the graph."""
        unused = {"scale"} if self.shape == "full" else {"shape", "papers"}
        unused |= {"feature_dtype"} if self.feature_dtype == "fp32" else set()
        unused |= set() if self.parallel else {"parallel"}
        return self.model_dump_json(include=GraphRecipe.model_fields.keys() - unused, indent=2)


def _rounded_count(count: float) -> int:
    return max(1, round(count))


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

    @property
    def split_bytes(self) -> int:
        """Bounds the ids of the training and validation papers, as the store does."""
        return 5 * self.papers

    def feature_bytes(self, dtype: str) -> int:
        scale = 4 if FORMATS[dtype].scaled_to else 0
        return sum(self.node_counts.values()) * (
            FORMATS[dtype].value_bytes * OFFICIAL_WIDTH + scale
        )

    @property
    def download_bytes(self) -> int:
        return published_bytes("full") * self.papers // FULL_PAPERS

    def store_bytes(self, dtype: str) -> int:
        """Is what preparing needs of the disk. Features in fp32 are read where they lie."""
        converted = 0 if dtype == "fp32" else self.feature_bytes(dtype)
        return self.preparing_bytes + self.split_bytes + converted

    def memory_bytes(self, dtype: str) -> int:
        return self.graph_bytes + self.feature_bytes(dtype)

    @property
    def _recipe(self) -> GraphRecipe:
        return GraphRecipe(shape="full", papers=self.papers)
