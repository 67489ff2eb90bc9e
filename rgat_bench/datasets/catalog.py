"""Datasets by name. Importing this is cheap; each reader loads when it is asked for."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rgat_bench.errors import InputError
from rgat_bench.settings import Settings, option

if TYPE_CHECKING:
    from rgat_bench.datasets.dataset import Dataset

IGBH_SIZES = {
    "igbh-dgl-tiny": "tiny",
    "igbh-dgl-small": "small",
    "igbh-dgl-medium": "medium",
    "igbh-dgl-large": "large",
    "igbh-dgl": "full",
}
_PLANETOID = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}
_HGB = {"acm": "ACM"}
DEFAULT_DATASET = "igbh-dgl-tiny"
DATASET_NAMES = (*IGBH_SIZES, *_PLANETOID, *_HGB)


class DataSettings(Settings):
    dataset: str | None = option(None, f"{', '.join(DATASET_NAMES)} (default: {DEFAULT_DATASET})")
    dataset_path: Path | None = option(None, "the dataset's folder")
    layout: Literal["COO", "CSC", "CSR"] = option("COO", "which of IGBH's edge files to read")
    num_classes: int | None = option(None, "IGBH's label set: 2983 or 19")
    in_memory: bool = option(False, "read IGBH's features into memory instead of mapping them")


def open_dataset(settings: DataSettings, likely_classes: int | None = None) -> "Dataset":
    """`likely_classes`, from a checkpoint, picks IGBH's label set when the settings do not."""
    from rgat_bench.datasets.hgb import HGB
    from rgat_bench.datasets.igbh import IGBH
    from rgat_bench.datasets.planetoid import Planetoid

    name, path = settings.dataset or DEFAULT_DATASET, settings.dataset_path
    if name not in DATASET_NAMES:
        raise InputError(f"unknown dataset {name!r}; choose from {', '.join(DATASET_NAMES)}")
    if path is None:
        raise InputError(f"say where {name} is with --dataset-path")
    if name in IGBH_SIZES:
        return IGBH(
            path,
            IGBH_SIZES[name],
            num_classes=(19 if likely_classes == 19 else 2983)
            if settings.num_classes is None
            else settings.num_classes,
            layout=settings.layout,
            in_memory=settings.in_memory,
        )
    if settings.layout != "COO" or settings.num_classes:
        raise InputError(f"--layout and --num-classes are for IGBH, not {name}")
    return Planetoid(path, _PLANETOID[name]) if name in _PLANETOID else HGB(path, _HGB[name])
