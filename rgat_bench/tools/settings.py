"""What each job other than a run can be told. Importing this is cheap, for `--help`."""

from pathlib import Path
from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from rgat_bench.datasets.catalog import DataSettings
from rgat_bench.datasets.recipe import GraphRecipe
from rgat_bench.settings import Fanouts, Seed, option


class GenerateSettings(GraphRecipe):
    output: Path = option(..., "the folder to give as --dataset-path afterwards")
    preset: Literal["benchmark", "demo"] = option("benchmark", "the graph that other flags change")


class TrainSettings(DataSettings):
    output: Path = option(..., "the checkpoint to write")
    hidden: PositiveInt = option(512, "the width of each layer")
    heads: PositiveInt = option(4, "attention heads")
    fanouts: Fanouts = option((15, 10, 5), "edges drawn at each hop; one layer for each")
    epochs: PositiveInt = option(10, "passes over the training nodes")
    batch_size: PositiveInt = option(256, "seeds a step")
    learning_rate: PositiveFloat = option(0.001, "Adam's learning rate")
    weight_decay: NonNegativeFloat = option(0.0, "Adam's weight decay")
    device: Literal["cpu", "cuda", "gpu"] | None = option(None, "default: cuda if there is a GPU")
    seed: Seed = option(0, "for the weights, the order and the sampler")


class AccuracySettings(DataSettings):
    mlperf_accuracy_file: Path = option(..., "LoadGen's mlperf_log_accuracy.json")
    dataset_size: Literal["tiny", "small", "medium", "large", "full"] | None = option(
        None, "another way to name an IGBH dataset"
    )
    output_file: Path | None = option(None, "default: accuracy.txt beside the log")
    dtype: Literal["uint8", "float32", "int32", "int64"] | None = option(
        None, "the responses' type (default: read from the log)"
    )
