"""Serves a GraphBolt folder. Its edges and features are read in pieces, so they may be any size."""

import copy
import hashlib
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np

from rgat_bench.datasets.feature_files import FeatureFile, constant_features
from rgat_bench.datasets.graphbolt.edges import edge_source
from rgat_bench.datasets.graphbolt.metadata import Feature, read_metadata
from rgat_bench.datasets.graphbolt.tasks import GraphBoltTask, holds_links, node_sets, read_array
from rgat_bench.datasets.registry import GRAPHBOLT_METADATA
from rgat_bench.datasets.selection import (
    MAX_CHOICES,
    Selection,
    SeveralFeaturesError,
    selected_type,
)
from rgat_bench.errors import InputError
from rgat_bench.graph.prepared_dataset import Preparation, PreparedDataset
from rgat_bench.graph.source import GraphForm, evenly_spaced
from rgat_bench.graph.stores.parts import EdgeSource, FeatureSource
from rgat_bench.graph.stores.prepared import fingerprint
from rgat_bench.graph.topology import ONLY_TYPE, Attribute, Relation

_FEATURES = "feat"
_LABELS = re.compile(r"(node_)?(labels?|y|class(es)?|targets?)|.*_(mask|labels?)", re.IGNORECASE)
"""A feature of such a name is an input only on request, since it would give the answers away."""


class GraphBoltDataset(PreparedDataset):
    is_mapped = True

    def __init__(self, path: Path, preparation: Preparation, selection: Selection) -> None:
        self._file = path if path.is_file() else path / GRAPHBOLT_METADATA
        self._folder = self._file.parent
        self._metadata = read_metadata(self._file)
        super().__init__(self._folder, preparation, self._file.name)
        counts = {nodes.type: nodes.num for nodes in self._metadata.graph.nodes}
        self._check_types(counts)
        self._counts = counts
        self._selection = selection
        self._inputs = {name: self._inputs_of(name, selection.node_features) for name in counts}
        self.form = GraphForm(featureless=frozenset(t for t in counts if not self._inputs[t]))
        sets = (s for task in self._metadata.tasks for s in node_sets(self._file, task, counts))
        labelled = dict.fromkeys(nodes.type for nodes in sets if nodes.array("labels"))
        self.task = self._task_on(selected_type(str(self._file), counts, labelled, selection))

    def for_outputs(self, outputs: int) -> "GraphBoltDataset":
        dataset = copy.copy(self)
        dataset._selection = self._selection._replace(min_classes=outputs)
        dataset.task = dataset._task_on(self.task.node_type)
        return dataset

    def _task_on(self, node_type: str) -> GraphBoltTask:
        count = self._counts[node_type]
        return GraphBoltTask(self._file, self._metadata.tasks, node_type, count, self._selection)

    def node_attribute(self, node_type: str, name: str) -> Any:
        for feature in self._metadata.feature_data:
            if (feature.domain, feature.type, feature.name) == ("node", node_type, name):
                return read_array(self._file, feature, kinds="biufSU")
        return None

    @cached_property
    def attributes(self) -> dict[Attribute, np.ndarray]:  # type: ignore[override]
        found = {}
        for attribute, feature in self._listed_attributes.items():
            if attribute.is_of_edges:
                found[attribute] = np.atleast_1d(read_array(self._file, feature))
                continue
            with suppress(InputError):  # few models take one, so it may be text or be absent
                if (values := read_array(self._file, feature)).shape[:1] == (
                    self._counts[feature.type],
                ):
                    found[attribute] = values
        return found

    def attribute_origin(self, attribute: Attribute) -> dict[str, Any]:
        return fingerprint(*self.attribute_files(attribute))

    def attribute_files(self, attribute: Attribute) -> list[Path]:
        return [self._folder / self._listed_attributes[attribute].path]

    def has_file(self, file: Path) -> bool:
        metadata = self._metadata
        sets = (s for task in metadata.tasks for split in task.sets().values() for s in split)
        features = metadata.feature_data + metadata.graph.feature_data
        paths = [each.path for each in features] + [each.path for each in metadata.graph.edges]
        paths += [array.path for nodes in sets for array in nodes.data]
        own = [self._file, *(self._folder / path for path in paths)]
        return any(each.exists() and file.samefile(each) for each in own) or super().has_file(file)

    @cached_property
    def _listed_attributes(self) -> dict[Attribute, Feature]:
        relations = {":".join(each.type): each.type for each in self._metadata.graph.edges}
        if len(relations) == 1:
            relations[ONLY_TYPE] = self._metadata.graph.edges[0].type  # a feature may name no type
        found = {}
        for feature in self._metadata.feature_data + self._metadata.graph.feature_data:
            if feature.domain == "node":
                found[Attribute(feature.type, feature.name)] = feature
            elif feature.domain == "edge" and not self._selection.ignore_edge_attributes:
                if feature.type not in relations:
                    raise InputError(
                        f"{self._file} uses the edge type {feature.type}, and does not list it"
                    )
                found[Attribute(relations[feature.type], feature.name)] = feature
        return {
            key: each for key, each in found.items() if each not in self._inputs.get(each.type, ())
        }

    def edge_sources(self) -> dict[Relation, EdgeSource]:
        listed = self._metadata.graph.edges
        return {edges.type: edge_source(self._folder, edges, self._counts) for edges in listed}

    def feature_sources(self) -> dict[str, FeatureSource]:
        if unclear := {name: found for name, found in self._inputs.items() if len(found) > 1}:
            names = [[f"{name}:{each.name}" for each in found] for name, found in unclear.items()]
            node_type, found = next(iter(unclear.items()))
            raise SeveralFeaturesError(
                f"{self._file} gives {node_type} the features {', '.join(f.name for f in found)}; "
                "choose the model's input with --node-features",
                [
                    self._selection.node_features + choice
                    for choice in islice(product(*names), MAX_CHOICES + 1)
                ],
            )
        return {
            name: self._feature_source(found[0]) if found else constant_features(self._counts[name])
            for name, found in self._inputs.items()
        }

    def digest(self) -> str:
        """Reads the features as they were given, so that --feature-dtype does not change it."""
        digest = hashlib.sha256(repr(self.schema).encode() + self.spot_checks())
        for source in self._feature_sources.values():
            for node in evenly_spaced(source.node_count):
                digest.update(source.between(node, node + 1).decoded().numpy().tobytes())
        return digest.hexdigest()

    def _check_types(self, counts: dict[str, int]) -> None:
        nodes = self._metadata.graph.nodes
        edges = self._metadata.graph.edges
        if not edges or len(counts) < len(nodes) or len({e.type for e in edges}) < len(edges):
            raise InputError(f"{self._file} must list edges, and each type of node or edge once")
        used = [end for each in edges for end in (each.type.source, each.type.target)]
        used += [f.type for f in self._metadata.feature_data if f.domain == "node"]
        sets = (s for task in self._metadata.tasks for split in task.sets().values() for s in split)
        used += [
            nodes.type
            for nodes in sets
            if ":" not in nodes.type and not holds_links(self._file, nodes)
        ]
        if unknown := [name for name in used if name not in counts]:
            raise InputError(f"{self._file} uses the node type {unknown[0]}, and does not list it")

    def _inputs_of(self, node_type: str, wanted: Collection[str]) -> list[Feature]:
        """Lists the features that could be the model's input."""
        listed = [feature for feature in self._metadata.feature_data if feature.domain == "node"]
        if unknown := set(wanted).difference(*map(_spellings, listed)):
            names = ", ".join(dict.fromkeys(feature.name for feature in listed)) or "none"
            raise InputError(f"{self._file} has no node feature {min(unknown)}; it has {names}")
        own = [feature for feature in listed if feature.type == node_type]
        return (
            [feature for feature in own if not _spellings(feature).isdisjoint(wanted)]
            or [feature for feature in own if feature.name == _FEATURES]
            or [feature for feature in own if not _LABELS.fullmatch(feature.name)]
        )

    def _feature_source(self, feature: Feature) -> FeatureSource:
        file = self._folder / feature.path
        values = read_array(self._file, feature)
        count = self._counts[feature.type]
        if values.shape[:1] != (count,) or values.ndim > 2 or 0 in values.shape[1:]:
            raise InputError(f"{file} has shape {values.shape}, not ({count}, features)")
        return FeatureFile(file, values if values.ndim == 2 else values[:, None]).source()


def _spellings(feature: Feature) -> set[str]:
    return {feature.name, f"{feature.type}:{feature.name}"}
