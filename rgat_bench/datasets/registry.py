"""Lists the readers and the options that name a dataset. Only the one wanted is imported."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from rgat_bench.datasets.igbh.sizes import IGBH_SIZES
from rgat_bench.graph.formats import Dtype
from rgat_bench.options.pickling import NAMED_IN_JSON, NameOrObject, PickledOption
from rgat_bench.options.settings import (
    BatchSize,
    Listed,
    Metric,
    Settings,
    option,
    option_or_switch,
)

DEFAULT_DATASET = "igbh-dgl-tiny"
PYG_FILE, GRAPHBOLT = "pyg", "graphbolt"
GRAPHBOLT_METADATA = "metadata.yaml"
TABLE_SUFFIXES = ".parquet", ".csv", ".tsv", ".txt"
_FILE_SUFFIXES = ".npy", ".pt", *TABLE_SUFFIXES
NO_TIME = "none"
OF_THE_TASK = "link", "recommend", "id_attribute", "time_attribute"
"""Scoring a run's log needs these options of that run, beside its `LabelSettings`."""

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
    return (
        Path(value) if isinstance(value, str) and value.lower().endswith(_FILE_SUFFIXES) else value
    )


_Nodes = Annotated[Path | str | PickledOption, BeforeValidator(_nodes), NAMED_IN_JSON]


def _file_or_object(given: object) -> object:
    return Path(value) if isinstance(value := PickledOption.of(given), str) else value


def _relation(given: object) -> object:
    """`True`, or the flag alone, asks for the default relation."""
    if given is True or given == "":
        return ()
    return tuple(re.split(r"\s*,\s*", given)) if isinstance(given, str) else given


def _by_type(given: object) -> object:
    """Reads `key`, `user=user_id,tag=`, or both together."""
    if not isinstance(given, str):
        return given
    pairs = (item.rpartition("=") for item in given.split(","))
    return {node_type.strip(): name.strip() or None for node_type, _, name in pairs}


FileOrObject = Annotated[Path | PickledOption, BeforeValidator(_file_or_object), NAMED_IN_JSON]
EVERY_TYPE = ""
IdAttributes = dict[str, str | None]
"""Names each type's attribute. None means the nodes' numbers, and `EVERY_TYPE` is the default."""


class IdSettings(Settings):
    heading = "dataset"

    id_attribute: Annotated[IdAttributes, BeforeValidator(_by_type)] | None = option(
        None,
        "the attribute of the nodes that holds your own ids, or one for each type, as in "
        "user=user_id,tag= (an empty name means the nodes' numbers)",
    )


class TimeSettings(Settings):
    heading = "time"

    time_attribute: str | None = option(
        None,
        "the attribute of the nodes or of the edges that has their times, so that a seed sees only "
        f"what existed by its own time; {NO_TIME} lets every seed see everything",
    )
    temporal_strategy: Literal["uniform", "last"] = option(
        "uniform", "with fan-outs, draw uniformly from the edges that count, or take the latest"
    )
    time_unit: Literal["D", "h", "m", "s", "ms", "us", "ns"] | None = option(
        None,
        "the unit in which the graph's times count from 1970, for times that are given as dates "
        "(default: s, ms, us or ns, whichever makes its latest time a date of our age)",
    )

    @property
    def attribute(self) -> str | None:
        return None if self.time_attribute == NO_TIME else self.time_attribute

    @model_validator(mode="after")
    def _check_attribute(self) -> "TimeSettings":
        if not self.attribute:
            self.refuse(["temporal_strategy", "time_unit"], "a graph without --time-attribute")
        return self


class LinkSettings(Settings):
    heading = "links"

    link: Annotated[tuple[str, ...], BeforeValidator(_relation)] | None = option_or_switch(
        "score the links of this relation, such as user,rates,item or rates (default: the only one "
        "with an edge_label_index, or the only one)"
    )


class RecommendingSettings(Settings):
    heading = "links"

    recommend: BatchSize | None = option(None, "find this many best targets for each source")
    candidates: FileOrObject | None = option(
        None, "the targets that may be recommended: ids or a mask, in a .npy or .pt file"
    )
    include_known: bool = option(False, "also recommend a source's present neighbours, and itself")

    def require_a_number(self) -> None:
        if not self.recommend:
            self.refuse(["candidates", "include_known"], "anything but --recommend")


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
        "the samples: train, val, test, all, ids or a mask, which may be in a .npy or .pt file, or "
        "a .parquet or .csv table of ids, times and labels (default: test if there is such a "
        "split, or else all)",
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


class TaskSettings(Settings):
    """Holds all that says what a run's samples are."""

    data: DataSettings
    ids: IdSettings
    times: TimeSettings
    links: LinkSettings
    recommending: RecommendingSettings

    @property
    def listed_nodes(self) -> Any:
        """Returns `--nodes` if that is a table, or has the user's own ids. No reader takes it."""
        nodes = self.data.nodes
        given = nodes.content if isinstance(nodes, PickledOption) else nodes
        has_own_ids = self.ids.id_attribute and not isinstance(given, str | None)
        return given if has_own_ids or is_table(given) else None


def is_table(nodes: Any) -> bool:
    if isinstance(nodes, Path):
        return nodes.suffix.lower() in TABLE_SUFFIXES
    return isinstance(nodes, dict) or hasattr(nodes, "columns")
