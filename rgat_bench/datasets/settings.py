"""The options that name a dataset and say how it is held."""

from pathlib import Path
from typing import Literal

from rgat_bench.datasets.registry import DATASET_NAMES, DEFAULT_DATASET
from rgat_bench.graph.formats import FeatureDtype
from rgat_bench.settings import Settings, option


class LabelSettings(Settings):
    """The options that are enough to find a dataset's labels."""

    heading = "dataset"

    dataset: str | None = option(None, f"{', '.join(DATASET_NAMES)} (default: {DEFAULT_DATASET})")
    dataset_path: Path | None = option(None, "the dataset's folder")
    num_classes: int | None = option(None, "IGBH's label set: 2983 or 19")
    prepared: Path | None = option(None, "the folder for the prepared store (default: the cache)")
    store: str | None = option(None, "a dataset in shared memory, instead of --dataset-path")

    @property
    def names_data(self) -> bool:
        return bool(self.dataset or self.dataset_path or self.store)


class DataSettings(LabelSettings):
    layout: Literal["COO", "CSC", "CSR"] = option("COO", "which of IGBH's edge files to read")
    in_memory: bool = option(False, "copy the features into memory instead of mapping them")
    feature_dtype: FeatureDtype | None = option(
        None, "the number format of the feature rows (default: as stored on cpu, --dtype on cuda)"
    )
