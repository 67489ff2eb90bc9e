"""The options that name a dataset and say how it is held."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator

from rgat_bench.datasets.registry import DATASET_NAMES, DEFAULT_DATASET
from rgat_bench.graph.formats import FeatureDtype
from rgat_bench.parcels import NAMED_IN_JSON, NameOrObject, Parcel
from rgat_bench.settings import Listed, Settings, option


def _nodes(given: object) -> object:
    """Marks a file as a path, which Ray's workers and a tuned run can then find from elsewhere."""
    value = Parcel.of(given)
    return Path(value) if isinstance(value, str) and value.endswith((".npy", ".pt")) else value


class LabelSettings(Settings):
    """The options that are enough to find a dataset's labels."""

    heading = "dataset"

    dataset: NameOrObject | None = option(
        None,
        f"{', '.join(DATASET_NAMES)}; in Python, also PyG's Data or HeteroData "
        f"(default: a graph of your own if the path holds one, or else {DEFAULT_DATASET})",
    )
    dataset_path: Path | None = option(None, "the dataset's folder, or a saved PyG graph")
    node_type: str | None = option(None, "the type to classify (default: the one with labels)")
    nodes: Annotated[Path | str | Parcel, BeforeValidator(_nodes), NAMED_IN_JSON] | None = option(
        None,
        "the samples: train, val, test, all, or ids or a mask, which may be in a .npy or .pt file "
        "(default: test if there is such a split, or else all)",
    )
    task: str | None = option(
        None, "the name of a GraphBolt task (default: the one with the model's number of classes)"
    )
    node_features: Listed[str] | None = option(
        None,
        "the GraphBolt features to use, each as name or type:name (default: feat, or those that "
        "fit the model)",
    )
    ignore_edge_attributes: bool = option(False, "run a graph without its edge weights or features")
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
