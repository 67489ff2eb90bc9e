"""The options that choose a model and its weights."""

from pathlib import Path
from typing import Any

from pydantic import model_validator

from rgat_bench.errors import InputError
from rgat_bench.models.registry import MODELS, OFFICIAL_MODEL, NameOrFactory
from rgat_bench.parcels import NameOrObject, Parcel
from rgat_bench.settings import Settings, keyword_only, option

_MODULE_CONF_NAME = "custom"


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

    @property
    def module(self) -> Parcel | str | None:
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
        if given.get("model_name") not in (None, OFFICIAL_MODEL, str(Parcel.of(model))):
            raise InputError("give --model or --model-name, not both")
        if isinstance(model, str):
            return given | {"model": None, "model_name": model}
        return {name: value for name, value in given.items() if name != "model_name"}

    @model_validator(mode="after")
    def _check_weights(self) -> "ModelSettings":
        if self.model_path and self.random_weights:
            raise InputError("give --model-path or --random-weights, not both")
        if self.model and self.random_weights:
            raise InputError("--random-weights does not apply to a model given as an object")
        return self
