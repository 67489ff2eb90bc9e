"""The heterogeneous Illinois Graph Benchmark, read from its own files."""

from functools import cached_property
from pathlib import Path

import numpy as np
import psutil

from rgat_bench.datasets.dataset import Dataset
from rgat_bench.datasets.features import FeatureTable
from rgat_bench.datasets.files import check_range, find_folder, load_integers, map_array
from rgat_bench.datasets.graph import (
    MAX_NODES,
    Adjacency,
    EdgeList,
    Graph,
    Relation,
    compress,
    compress_with_self_loops,
)
from rgat_bench.errors import InputError

NODE_TYPES = ("paper", "author", "institute", "fos", "journal", "conference")
CITES = Relation("paper", "cites", "paper")
STORED_RELATIONS = (
    CITES,
    Relation("paper", "written_by", "author"),
    Relation("author", "affiliated_to", "institute"),
    Relation("paper", "topic", "fos"),
    Relation("paper", "published", "journal"),
    Relation("paper", "venue", "conference"),
)
LABEL_FILES = {2983: "node_label_2K.npy", 19: "node_label_19.npy"}
GENERATED_MARKER = "generated.json"
_OFFICIAL_WIDTH = 1024


def folder_name(relation: Relation) -> str:
    return "__".join(relation)


class IGBH(Dataset):
    """`path` is the root, the size's folder or its `processed` folder. No file is changed."""

    seed_type = "paper"

    def __init__(
        self,
        path: str | Path,
        size: str = "tiny",
        *,
        num_classes: int = 2983,
        layout: str = "COO",
        in_memory: bool = False,
    ) -> None:
        if num_classes not in LABEL_FILES:
            raise InputError(f"IGBH has 2983 or 19 classes, not {num_classes}")
        self._folder = find_folder(Path(path), [f"{size}/processed", "processed", "."], "paper")
        self._layout = layout
        self._in_memory = in_memory
        self.class_count = num_classes
        self.generated = (self._folder / GENERATED_MARKER).exists()
        self._label_file = self._folder / "paper" / LABEL_FILES[num_classes]
        self.labels = map_array(self._label_file, headerless_row=()).reshape(-1)
        self.query_nodes = self.validation_nodes = self._read_split("val_idx.pt")

    @cached_property
    def train_nodes(self) -> np.ndarray:  # type: ignore[override]
        return self._read_split("train_idx.pt")

    @cached_property
    def features(self) -> dict[str, FeatureTable]:  # type: ignore[override]
        arrays = self._map_features()
        if self._in_memory:
            needed = sum(array.nbytes for array in arrays.values())
            if needed > (free := psutil.virtual_memory().available):
                raise InputError(
                    f"the features need {needed / 1e9:,.1f} GB and {free / 1e9:,.1f} GB of memory "
                    "is free: leave out --in-memory to map them"
                )
        load = np.array if self._in_memory else np.asarray
        return {
            node_type: FeatureTable.over(load(array, np.float32, order="C"))
            for node_type, array in arrays.items()
        }

    @cached_property
    def graph(self) -> Graph:  # type: ignore[override]
        counts = {node_type: len(table) for node_type, table in self.features.items()}
        adjacency: dict[Relation, Adjacency] = {}
        for relation in STORED_RELATIONS:
            compressed = self._folder / self._layout / folder_name(relation)
            # MLPerf Training's converter leaves journals and conferences out of the small sizes.
            left_out = relation.target in ("journal", "conference") and not compressed.exists()
            if self._layout == "COO" or left_out:
                edges, symmetric = self._read_edge_list(relation, counts), False
            else:
                edges, symmetric = self._read_compressed(compressed, relation, counts), True
            if relation == CITES:
                both_ways = [edges] if symmetric else [edges, edges[::-1]]
                adjacency[relation] = compress_with_self_loops(both_ways, counts["paper"])
            else:
                adjacency[relation] = compress([edges], counts[relation.target])
                adjacency[relation.reversed()] = compress([edges[::-1]], counts[relation.source])
        return Graph(counts, adjacency)

    def _read_split(self, name: str) -> np.ndarray:
        file = self._folder / name
        papers = load_integers(file)
        if not len(papers):
            raise InputError(f"{file} lists no papers")
        check_range(papers, len(self.labels), f"{file}, beside {self._label_file.name},", "paper")
        check_range(self.labels[papers], self.class_count, self._label_file, "label")
        return papers

    def _map_features(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        width = None
        # The small types come first because they have headers, which give the width of the rest.
        for node_type in reversed(NODE_TYPES):
            file = self._folder / node_type / "node_feat.npy"
            array = map_array(file, headerless_row=(width or _OFFICIAL_WIDTH,))
            width = width or array.shape[-1]
            if array.ndim != 2 or array.shape[1] != width or len(array) > MAX_NODES:
                raise InputError(f"{file} has shape {array.shape}, not (nodes, {width})")
            if node_type == "paper" and len(array) != len(self.labels):
                raise InputError(
                    f"{file} has {len(array):,} papers and {self._label_file} has "
                    f"{len(self.labels):,}: one of them is truncated"
                )
            arrays[node_type] = array
        return {node_type: arrays[node_type] for node_type in NODE_TYPES}

    def _read_edge_list(self, relation: Relation, counts: dict[str, int]) -> EdgeList:
        file = self._folder / folder_name(relation) / "edge_index.npy"
        edges = map_array(file)
        if edges.ndim != 2 or edges.shape[1] != 2 or edges.dtype.kind == "f":
            raise InputError(f"{file} is {edges.dtype} {edges.shape}, not integers (edges, 2)")
        return _checked((edges[:, 0], edges[:, 1]), relation, counts, file)

    def _read_compressed(
        self, folder: Path, relation: Relation, counts: dict[str, int]
    ) -> EdgeList:
        offsets, others = load_integers(folder / "indptr.pt"), load_integers(folder / "indices.pt")
        degrees = np.diff(offsets)
        if not len(offsets) or offsets[0] or offsets[-1] != len(others) or (degrees < 0).any():
            raise InputError(f"{folder / 'indptr.pt'} does not rise from 0 to {len(others):,}")
        grouped = np.repeat(np.arange(len(degrees), dtype=np.int32), degrees)
        edges = (others, grouped) if self._layout == "CSC" else (grouped, others)
        return _checked(edges, relation, counts, folder)


def _checked(edges: EdgeList, relation: Relation, counts: dict[str, int], file: Path) -> EdgeList:
    for ids, node_type in zip(edges, (relation.source, relation.target), strict=True):
        check_range(ids, counts[node_type], file, node_type)
    return edges
