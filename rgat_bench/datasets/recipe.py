"""The sizes and skews of a generated graph."""

from typing import Annotated, NamedTuple

from pydantic import Field, PositiveInt

from rgat_bench.datasets.catalog import IgbhSize
from rgat_bench.settings import Seed, Settings, option


class Edges(NamedTuple):
    total: int
    source_skew: float | None  # None: no source is used twice
    target_skew: float


# The benchmark graph: IGBH-tiny's nodes with about IGBH-full's citations a paper.
NODES = {
    "paper": 100_000,
    "author": 357_041,
    "institute": 8_738,
    "fos": 84_220,
    "journal": 8_101,
    "conference": 398,
}
EDGES = {
    "cites": Edges(1_480_000, 0.3, 0.6),
    "written_by": Edges(471_443, 0.2, 0.5),
    "affiliated_to": Edges(325_410, 0.0, 0.9),
    "topic": Edges(718_445, 0.0, 1.0),
    "published": Edges(80_000, None, 0.9),
    "venue": Edges(5_000, None, 0.8),
}
PRESETS: dict[str, dict[str, float]] = {
    "benchmark": {},
    "demo": {"scale": 0.04, "features": 32, "classes": 8, "validation": 1_024},
}
_LARGEST_SCALE = (2**31 - 1) // max(NODES.values())  # node ids have 32 bits


class GraphRecipe(Settings):
    size: IgbhSize = option("tiny", "the name of the size folder; --scale sets the size itself")
    scale: Annotated[float, Field(gt=0, le=_LARGEST_SCALE)] = option(
        1.0, "nodes and edges, as a multiple of the benchmark graph's"
    )
    features: PositiveInt = option(1024, "features a node")
    classes: Annotated[int, Field(ge=2, le=2983)] = option(2983, "how many classes occur")
    validation: PositiveInt | None = option(None, "validation papers (default: 5% of the papers)")
    seed: Seed = option(0, "the same seed gives the same graph")

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))
