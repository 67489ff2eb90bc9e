"""Lists the models by name. Each is imported only when it is asked for."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

from rgat_bench.imports import load_callable
from rgat_bench.settings import OneOf

if TYPE_CHECKING:
    from rgat_bench.models.base import Model


class Entry(NamedTuple):
    title: str
    path: str


MODELS = {
    "rgat": Entry("R-GAT", "rgat_bench.models.rgat:RGAT"),
    "gcn": Entry("GCN", "rgat_bench.models.gcn:GCN"),
    "sage": Entry("GraphSAGE", "rgat_bench.models.sage:GraphSAGE"),
}
OFFICIAL_MODEL = "rgat"
ModelName = Annotated[str, OneOf(tuple(MODELS))]


def find_model(name: str) -> "type[Model]":
    return load_callable(MODELS[name].path, f"model {name!r}")
