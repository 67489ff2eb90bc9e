"""The options that choose a model and its weights."""

from pathlib import Path

from pydantic import model_validator

from rgat_bench.errors import InputError
from rgat_bench.models.registry import OFFICIAL_MODEL, ModelName
from rgat_bench.settings import Settings, option


class ModelSettings(Settings):
    heading = "model"

    model_name: ModelName = option(OFFICIAL_MODEL, "the model, as conf files name it")
    model_path: Path | None = option(
        None, "a checkpoint: the official one, MLPerf Training's, or one that `train` wrote"
    )
    random_weights: bool = option(False, "run the model at its default size with no checkpoint")

    @model_validator(mode="after")
    def _check_weights(self) -> "ModelSettings":
        if self.model_path and self.random_weights:
            raise InputError("give --model-path or --random-weights, not both")
        return self
