"""Datasets by name. Importing this is cheap; each reader loads when it is asked for."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rgat_bench.errors import InputError
from rgat_bench.settings import Settings, option

if TYPE_CHECKING:
    from rgat_bench.graph.dataset import Dataset

IGBH_SIZES = {
    "igbh-dgl-tiny": "tiny",
    "igbh-dgl-small": "small",
    "igbh-dgl-medium": "medium",
    "igbh-dgl-large": "large",
    "igbh-dgl": "full",
    "igbh": "full",
}
_PLANETOID = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}
_HGB = {"acm": "ACM"}
DEFAULT_DATASET = "igbh-dgl-tiny"
DATASET_NAMES = (*IGBH_SIZES, *_PLANETOID, *_HGB)
SPLIT_SEED, VALIDATION_FRACTION = 42, 0.005  # MLPerf's
_IGBH_ONLY = ("layout", "num_classes", "prepared")

IgbhSize = Literal["tiny", "small", "medium", "large", "full"]
FeatureDtype = Literal["fp32", "bf16", "fp16", "int8", "fp8"]


class LabelSettings(Settings):
    heading = "dataset"

    dataset: str | None = option(None, f"{', '.join(DATASET_NAMES)} (default: {DEFAULT_DATASET})")
    dataset_path: Path | None = option(None, "the dataset's folder")
    num_classes: int | None = option(None, "IGBH's label set: 2983 or 19")
    prepared: Path | None = option(
        None, "the folder for IGBH's prepared store (default: the cache)"
    )
    store: str | None = option(None, "a dataset in shared memory, instead of --dataset-path")

    @property
    def names_data(self) -> bool:
        return bool(self.dataset or self.dataset_path or self.store)


class DataSettings(LabelSettings):
    heading = "dataset"

    layout: Literal["COO", "CSC", "CSR"] = option("COO", "which of IGBH's edge files to read")
    in_memory: bool = option(False, "read IGBH's features into memory instead of mapping them")
    feature_dtype: FeatureDtype | None = option(
        None, "the type of the feature rows (default: as stored on cpu, --dtype on cuda)"
    )


def open_dataset(
    settings: DataSettings, likely_classes: int | None = None, **more: Any
) -> "Dataset":
    """`likely_classes`, from a checkpoint, picks IGBH's label set when the settings do not."""
    from rgat_bench.datasets.hgb import HGB
    from rgat_bench.datasets.igbh.reader import IGBH
    from rgat_bench.datasets.planetoid import Planetoid
    from rgat_bench.graph.stores.shared import SharedDataset

    if settings.store:
        settings.refuse(["dataset", "dataset_path", "in_memory", *_IGBH_ONLY], "--store")
        shared = SharedDataset(settings.store)
        if settings.feature_dtype not in (None, shared.feature_dtype):  # a copy would not be shared
            raise InputError(
                f"store {settings.store!r} holds {shared.feature_dtype} features; "
                f"publish one with --feature-dtype {settings.feature_dtype}"
            )
        return shared
    name, path = settings.dataset or DEFAULT_DATASET, settings.dataset_path
    if name not in DATASET_NAMES:
        raise InputError(f"unknown dataset {name!r}; choose from {', '.join(DATASET_NAMES)}")
    if path is None:
        raise InputError(f"say where {name} is with --dataset-path")
    if name not in IGBH_SIZES:
        settings.refuse(_IGBH_ONLY, name)
        dataset = Planetoid(path, _PLANETOID[name]) if name in _PLANETOID else HGB(path, _HGB[name])
        return dataset.with_features_in(settings.feature_dtype)
    if (classes := settings.num_classes) is None:
        classes = 19 if likely_classes == 19 else 2983
    options = settings.model_dump(include={"layout", "in_memory", "feature_dtype", "prepared"})
    return IGBH(path, IGBH_SIZES[name], num_classes=classes, **options, **more)
