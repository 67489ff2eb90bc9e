"""Lists the models and the options that choose one. Only the one wanted is imported."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rgat_bench.errors import InputError
from rgat_bench.options.imports import load_callable
from rgat_bench.options.pickling import NameOrObject, PickledOption
from rgat_bench.options.settings import OneOf, Settings, keyword_only, option

if TYPE_CHECKING:
    from rgat_bench.models.base import Model
_MODULE_CONF_NAME = "custom"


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


def _pairs(given: object) -> object:
    if not isinstance(given, str):
        return given
    pairs = [pair.partition("=") for pair in given.split(",")]
    if not all(argument and sign for argument, sign, _ in pairs):
        raise ValueError("give pairs such as edge_weight=weight, with commas between them")
    return {argument.strip(): name.strip() or None for argument, _, name in pairs}


NameOrFactory = Annotated[str, AfterValidator(_name_or_factory)]


def needs_self_loops(name: str) -> bool:
    """A user's own module gets the edges as they were given."""
    return name in MODELS and find_model(name).needs_self_loops


def find_model(name: str) -> "type[Model]":
    return load_callable(MODELS[name].path, f"model {name!r}")


class ModelSettings(Settings):
    heading = "model"

    model: NameOrObject | None = keyword_only("your own torch.nn.Module, which is left unchanged")
    model_name: NameOrFactory = option(
        OFFICIAL_MODEL, f"{', '.join(MODELS)}, or module:factory, which makes your own PyG model"
    )
    model_path: Path | None = option(
        None,
        "a checkpoint: the official one, MLPerf Training's, one that `train` wrote, or the state "
        "dict of your own model",
    )
    random_weights: bool = option(False, "run the model at its default size with no checkpoint")
    model_inputs: Annotated[dict[str, str | None], BeforeValidator(_pairs)] | None = option(
        None,
        "the graph's attribute for each argument of your model, such as edge_weight=weight; an "
        "empty name leaves the argument out (default: the attribute of the argument's name)",
    )
    method: str | None = option(None, "the method of your model to call (default: forward)")
    model_output: Annotated[int, Field(ge=0)] | None = option(
        None,
        "the place of the output in a tuple that your model returns (default: the only one that "
        "fits the graph and its labels)",
    )

    decoder: str | None = option(
        None, "score a link from its nodes' outputs by dot, cosine or this submodule of your model"
    )

    @property
    def module(self) -> PickledOption | str | None:
        """Returns the user's own module, or the path of its factory."""
        return self.model or (None if self.model_name in MODELS else self.model_name)

    @property
    def conf_name(self) -> str:
        return _MODULE_CONF_NAME if self.module else self.model_name

    @model_validator(mode="before")
    @classmethod
    def _take_a_name_as_the_model(cls, given: dict[str, Any]) -> dict[str, Any]:
        if (model := given.get("model")) is None:
            return given
        # A result's `args` has an object's name in `model_name`.
        if given.get("model_name") not in (None, OFFICIAL_MODEL, str(PickledOption.of(model))):
            raise InputError("give --model or --model-name, not both")
        if isinstance(model, str):
            return given | {"model": None, "model_name": model}
        return {name: value for name, value in given.items() if name != "model_name"}

    @model_validator(mode="after")
    def _check_weights(self) -> "ModelSettings":
        if self.model_path and self.random_weights:
            raise InputError("give --model-path or --random-weights, not both")
        if not self.module:
            self.refuse(["model_inputs", "method", "model_output"], "our own models")
        return self
