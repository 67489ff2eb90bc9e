"""Lists the readers and the options that name a dataset. Only the one wanted is imported."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator

from rgat_bench.datasets.igbh.sizes import IGBH_SIZES
from rgat_bench.graph.formats import Dtype
from rgat_bench.options.pickling import NAMED_IN_JSON, NameOrObject, PickledOption
from rgat_bench.options.settings import Listed, Metric, Settings, option

DEFAULT_DATASET = "igbh-dgl-tiny"
PYG_FILE, GRAPHBOLT = "pyg", "graphbolt"
GRAPHBOLT_METADATA = "metadata.yaml"

READERS = {
    "cora": "rgat_bench.datasets.planetoid:read_planetoid",
    "citeseer": "rgat_bench.datasets.planetoid:read_planetoid",
    "pubmed": "rgat_bench.datasets.planetoid:read_planetoid",
    "acm": "rgat_bench.datasets.hgb:read_hgb",
    PYG_FILE: "rgat_bench.datasets.pyg_file:read_pyg_file",
}
"""Each is a function `read(path, name)` that returns PyG's `HeteroData` or `Data`."""

DATASET_NAMES = (*IGBH_SIZES, *READERS, GRAPHBOLT)


def dataset_at(path: Path | None) -> str:
    """Recognises a user's own graph, for when no dataset is named."""
    if path and (path.suffix == ".yaml" or (path / GRAPHBOLT_METADATA).is_file()):
        return GRAPHBOLT
    return PYG_FILE if path and path.is_file() else DEFAULT_DATASET


def _nodes(given: object) -> object:
    """Marks a file as a path, which Ray's workers and a tuned run can then find from elsewhere."""
    value = PickledOption.of(given)
    return Path(value) if isinstance(value, str) and value.endswith((".npy", ".pt")) else value


_Nodes = Annotated[Path | str | PickledOption, BeforeValidator(_nodes), NAMED_IN_JSON]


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
    nodes: _Nodes | None = option(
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
    ignore_edge_attributes: bool = option(
        False, "give the model none of the edges' weights, features or types"
    )
    metric: Metric | None = option(
        None, "how answers are scored (default: chosen by the model's outputs and the labels)"
    )
    num_classes: int | None = option(None, "IGBH's label set: 2983 or 19")
    prepared: Path | None = option(None, "the folder for the prepared store (default: the cache)")
    store: str | None = option(None, "a dataset in shared memory, instead of --dataset-path")

    @property
    def names_data(self) -> bool:
        return bool(self.dataset or self.dataset_path or self.store)


class DataSettings(LabelSettings):
    layout: Literal["COO", "CSC", "CSR"] = option("COO", "which of IGBH's edge files to read")
    in_memory: bool = option(False, "copy the features into memory instead of mapping them")
    feature_dtype: Dtype | None = option(
        None, "the number format of the feature rows (default: as stored on cpu, --dtype on cuda)"
    )
