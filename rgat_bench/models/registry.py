"""Lists the models by name. Each is imported only when it is asked for."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

from pydantic import AfterValidator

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


def _name_or_factory(name: str) -> str:
    if name not in MODELS and ":" not in name:
        raise ValueError(f"give {', '.join(MODELS)} or module:factory")
    return name


NameOrFactory = Annotated[str, AfterValidator(_name_or_factory)]


def needs_self_loops(name: str) -> bool:
    """A user's own module gets the edges as they were given."""
    return name in MODELS and find_model(name).needs_self_loops


def find_model(name: str) -> "type[Model]":
    return load_callable(MODELS[name].path, f"model {name!r}")
