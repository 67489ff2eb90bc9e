"""Parses `metadata.yaml`, which describes the files of a GraphBolt `OnDiskDataset`."""

from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, PositiveInt, ValidationError, model_validator

from rgat_bench.errors import InputError, reading
from rgat_bench.graph.topology import ONLY_RELATION, ONLY_TYPE, Relation
from rgat_bench.options.settings import read_config

_NULLS = ("", "null", "Null", "NULL", "~")


def _relation(text: Any) -> list[str]:
    if not isinstance(text, str) or text.count(":") != 2:
        raise ValueError("an edge type is source:name:target")
    return text.split(":")


class _Entry(BaseModel):
    """Refuses an unknown key, since what a mistyped one holds would be lost."""

    unread_keys: ClassVar[tuple[str, ...]] = ()
    takes_notes: ClassVar[bool] = False
    """GraphBolt keeps any other key of a task or a feature as a note."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = [*cls.model_fields, *cls.unread_keys]
        if not isinstance(given, dict):
            return given
        for key in [key for key in given if key not in known]:
            near = get_close_matches(key, [name for name in known if name not in given], 1, 0.7)
            if near or not cls.takes_notes or _lists_entries(given[key]):
                hint = f"; did you mean {near[0]}?" if near else ""
                raise ValueError(f"the key {key} is unknown{hint}")
        return given


def _lists_entries(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


class Nodes(_Entry):
    type: str = ONLY_TYPE
    num: PositiveInt


class Edges(_Entry):
    type: Annotated[Relation, BeforeValidator(_relation)] = ONLY_RELATION
    format: Literal["csv", "numpy"]
    path: Path


class Array(_Entry):
    unread_keys = ("in_memory",)

    name: str = ""
    format: Literal["numpy", "torch"]
    path: Path


class Feature(Array):
    takes_notes = True

    domain: Literal["node", "edge", "graph"]
    type: str = ONLY_TYPE


class NodeSet(_Entry):
    type: str = ONLY_TYPE
    data: list[Array]

    def array(self, *names: str) -> Array | None:
        return next((array for array in self.data if array.name in names), None)


class Task(_Entry):
    takes_notes = True

    name: str = ""
    num_classes: PositiveInt | None = None
    train_set: list[NodeSet] = []
    validation_set: list[NodeSet] = []
    test_set: list[NodeSet] = []

    def sets(self) -> dict[str, list[NodeSet]]:
        return {"train": self.train_set, "val": self.validation_set, "test": self.test_set}


class Topology(_Entry):
    nodes: list[Nodes]
    edges: list[Edges]
    feature_data: list[Feature] = []
    """These are for sampling, such as the probability of each edge."""


class Metadata(_Entry):
    unread_keys = ("dataset_name", "graph_topology", "include_original_edge_id")

    graph: Topology
    feature_data: list[Feature] = []
    tasks: list[Task] = []


def read_metadata(file: Path) -> Metadata:
    text = read_config(file)
    try:
        # This loader keeps every scalar as text, so a node type may be called "no" or "2024".
        content = _without_nulls(yaml.load(text, yaml.BaseLoader))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{file} is not YAML: {' '.join(str(error).split())}") from error
    if isinstance(content, dict) and "graph" not in content and "graph_topology" in content:
        raise InputError(
            f"{file} describes a graph that DGL has preprocessed; give the folder that holds the "
            "original metadata.yaml and the edges, which is usually the one above"
        )
    with reading(file, "GraphBolt's metadata"):
        try:
            return Metadata.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the whole file"
            raise ValueError(f"{place}: {first['msg'].removeprefix('Value error, ')}") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item not in _NULLS}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
