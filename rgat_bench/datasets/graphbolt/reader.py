"""Serves a GraphBolt folder. Its edges and features are read in pieces, so they may be any size."""

import hashlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch

from rgat_bench.datasets.feature_files import FeatureFile, constant_features
from rgat_bench.datasets.graphbolt.edges import edge_source
from rgat_bench.datasets.graphbolt.metadata import Array, Feature, NodeSet, Task, read_metadata
from rgat_bench.datasets.registry import GRAPHBOLT_METADATA
from rgat_bench.datasets.selection import SelectingDataset, Selection, as_array, node_ids
from rgat_bench.errors import InputError
from rgat_bench.files.arrays import load_tensors, map_array
from rgat_bench.graph.dataset import NO_LABEL, evenly_spaced
from rgat_bench.graph.prepared_dataset import Preparation
from rgat_bench.graph.sources import EdgeSource, FeatureSource
from rgat_bench.graph.topology import Relation

_FEATURES = "feat"
_SEEDS = ("seeds", "seed_nodes")  # DGL renamed them in 2.1


class GraphBoltDataset(SelectingDataset):
    def __init__(self, path: Path, preparation: Preparation, selection: Selection) -> None:
        self._file = path if path.is_file() else path / GRAPHBOLT_METADATA
        self._folder, self._metadata = self._file.parent, read_metadata(self._file)
        super().__init__(self._folder, preparation, self._file.name)
        counts = {nodes.type: nodes.num for nodes in self._metadata.graph.nodes}
        self._check_types(counts)
        self._feature_files = {name: self._feature_of(name) for name in counts}
        self.featureless = frozenset(n for n, file in self._feature_files.items() if not file)
        sets = (s for task in self._metadata.tasks for s in self._node_sets(task, counts))
        labelled = dict.fromkeys(nodes.type for nodes in sets if nodes.array("labels"))
        self.select(str(self._file), counts, labelled, selection)

    def given_labels(self) -> np.ndarray | None:
        labels = None
        for nodes in self._node_sets(self._task(), [self.seed_type]):
            if array := nodes.array("labels"):
                seeds, values = self._seeds_of(nodes), self._read(array)
                if values.shape[:1] != seeds.shape:
                    raise InputError(f"{self._folder / array.path} needs one label for each seed")
                if values.size != len(seeds):
                    return values  # several for each node cannot be scored, which is said later
                if labels is None:
                    labels = np.full(self._counts[self.seed_type], NO_LABEL, np.float32)
                labels[seeds] = values.reshape(-1)
        return labels

    def stated_classes(self) -> int | None:
        return self._task().num_classes

    def given_split(self, split: str) -> np.ndarray | None:
        sets = [nodes for nodes in self._task().sets()[split] if nodes.type == self.seed_type]
        return np.concatenate(list(map(self._seeds_of, sets))) if sets else None

    def edge_sources(self) -> dict[Relation, EdgeSource]:
        features = self._metadata.feature_data + self._metadata.graph.feature_data
        attributes = [f"the edge feature {f.name}" for f in features if f.domain == "edge"]
        self.refuse_edge_attributes(self.name, attributes)
        listed = self._metadata.graph.edges
        return {edges.type: edge_source(self._folder, edges, self._counts) for edges in listed}

    def feature_sources(self) -> dict[str, FeatureSource]:
        return {
            name: self._feature_source(file) if file else constant_features(self._counts[name])
            for name, file in self._feature_files.items()
        }

    def digest(self) -> str:
        """Reads the features as they were given, so that --feature-dtype does not change it."""
        digest = hashlib.sha256(repr(self.schema).encode() + self.spot_checks())
        for source in self._feature_sources.values():
            for node in evenly_spaced(source.node_count):
                digest.update(source.between(node, node + 1).decoded().numpy().tobytes())
        return digest.hexdigest()

    def _check_types(self, counts: dict[str, int]) -> None:
        nodes, edges = self._metadata.graph.nodes, self._metadata.graph.edges
        if not edges or len(counts) < len(nodes) or len({e.type for e in edges}) < len(edges):
            raise InputError(f"{self._file} must list edges, and each type of node or edge once")
        used = [end for each in edges for end in (each.type.source, each.type.target)]
        used += [f.type for f in self._metadata.feature_data if f.domain == "node"]
        if unknown := [name for name in used if name not in counts]:
            raise InputError(f"{self._file} uses the node type {unknown[0]}, and does not list it")

    def _feature_of(self, node_type: str) -> Feature | None:
        listed = self._metadata.feature_data
        own = [f for f in listed if (f.domain, f.type) == ("node", node_type)]
        chosen = [feature for feature in own if feature.name == _FEATURES] or own
        if len(chosen) > 1:
            raise InputError(
                f"{self._file} gives {node_type} the features {', '.join(f.name for f in own)}; "
                f"name the model's input {_FEATURES}"
            )
        return chosen[0] if chosen else None

    def _feature_source(self, feature: Feature) -> FeatureSource:
        file, values = self._folder / feature.path, self._read(feature)
        count = self._counts[feature.type]
        if values.shape[:1] != (count,) or values.ndim > 2 or not values.size:
            raise InputError(f"{file} has shape {values.shape}, not ({count}, features)")
        return FeatureFile(file, values.reshape(count, -1)).source()

    def _node_sets(self, task: Task, types: Collection[str]) -> list[NodeSet]:
        """Leaves out the sets of a task that predicts links, whose seeds are pairs."""
        sets = (nodes for split in task.sets().values() for nodes in split if nodes.type in types)
        return [s for s in sets if (seeds := s.array(*_SEEDS)) and self._read(seeds).ndim == 1]

    def _task(self) -> Task:
        tasks = [t for t in self._metadata.tasks if self._node_sets(t, [self.seed_type])]
        if len(tasks) > 1:
            raise InputError(f"{self._file} has {len(tasks)} tasks on {self.seed_type}; keep one")
        return tasks[0] if tasks else Task()

    def _seeds_of(self, nodes: NodeSet) -> np.ndarray:
        if not (array := nodes.array(*_SEEDS)):
            raise InputError(f"{self._file} has a set of {nodes.type} nodes without seeds")
        count, where = self._counts[nodes.type], str(self._folder / array.path)
        return node_ids(self._read(array), count, where, nodes.type)

    def _read(self, array: Array) -> np.ndarray:
        file = self._folder / array.path
        if array.format == "numpy":
            return np.asarray(map_array(file, kinds="biuf"))
        if not isinstance(tensor := load_tensors(file, mapped=True), torch.Tensor):
            raise InputError(f"{file} must hold one tensor")
        return as_array(tensor)
