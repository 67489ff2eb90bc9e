"""The heterogeneous Illinois Graph Benchmark, read from its own files."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from rgat_bench.datasets.feature_files import FeatureFile
from rgat_bench.datasets.igbh.layout import (
    CITES,
    GENERATED_MARKER,
    LABEL_FILES,
    LARGE_PAPERS,
    NODE_TYPES,
    folder_name,
)
from rgat_bench.datasets.igbh.sources import edge_sources, feature_files
from rgat_bench.datasets.igbh.splits import split_papers
from rgat_bench.errors import InputError
from rgat_bench.files.arrays import check_range, find_folder, map_array, map_integers
from rgat_bench.graph.prepared_dataset import DEFAULT_MEMORY_LIMIT, Preparation, PreparedDataset
from rgat_bench.graph.stores.arrays import write_array
from rgat_bench.graph.stores.parts import EdgeSource, FeatureSource
from rgat_bench.graph.stores.prepared import StorePart
from rgat_bench.graph.topology import Relation
from rgat_bench.records.progress import log

_FILE_PATTERNS = "*_idx.pt", GENERATED_MARKER, "*/node_*", "*/edge_index.npy", "CS[CR]/*/*.pt"


def processed_folder(path: Path, size: str) -> Path:
    return find_folder(path, [f"{size}/processed", "processed", "."], "paper")


def map_labels(folder: Path, num_classes: int) -> np.ndarray:
    if num_classes not in LABEL_FILES:
        raise InputError(f"IGBH has 2983 or 19 classes, not {num_classes}")
    labels = map_array(file := folder / "paper" / LABEL_FILES[num_classes], headerless_row=())
    labels = labels.reshape(-1)
    # The split depends on the number of papers. Scoring and splitting may have only the labels.
    if not all(any((folder / name).glob("node_feat*")) for name in NODE_TYPES):
        return labels[: LARGE_PAPERS.get(folder.parent.name)]
    return _one_for_each_paper(labels, file, feature_files(folder, None)["paper"])


def _one_for_each_paper(labels: np.ndarray, file: Path, features: FeatureFile) -> np.ndarray:
    """Ignores labels beyond the last paper, as MLCommons' reference does."""
    papers = len(features.values)
    if len(labels) < papers or (len(labels) > papers and _may_be_truncated(features)):
        raise InputError(
            f"{features.file} has {papers:,} papers and {file} has {len(labels):,}: one of them "
            "is truncated"
        )
    return labels[:papers]


def _may_be_truncated(papers: FeatureFile) -> bool:
    """A file without a header does not state its length, but the citations show a missing end."""
    count, has_header = len(papers.values), papers.file.stat().st_size > papers.values.nbytes
    if has_header or count in LARGE_PAPERS.values():
        return False
    citations = papers.file.parents[1] / folder_name(CITES) / "edge_index.npy"
    return not citations.exists() or map_array(citations).max(initial=0) >= count


class IGBH(PreparedDataset):
    """`path` is the root, the size's folder or its `processed` folder. No file there is changed.

    The first use of `graph` or `features` prepares them in `prepared`, by default in the cache.
    """

    seed_type, is_igbh = "paper", True

    def __init__(
        self,
        path: str | Path,
        size: str = "tiny",
        *,
        num_classes: int = 2983,
        layout: str = "COO",
        in_memory: bool = False,
        feature_dtype: str | None = None,
        prepared: str | Path | None = None,
        memory_limit: int = DEFAULT_MEMORY_LIMIT,
        self_loops: bool = True,
        copies_borrowed: bool = False,
    ) -> None:
        self._folder = processed_folder(Path(path), size)
        self._layout = layout
        preparation = Preparation(
            folder=Path(prepared) if prepared else None,
            feature_dtype=feature_dtype,
            self_loops=self_loops,
            in_memory=in_memory,
            memory_limit=memory_limit,
            copies_borrowed=copies_borrowed,
        )
        super().__init__(self._folder, preparation)
        self.class_count = self.label_set = num_classes
        self.generated = (self._folder / GENERATED_MARKER).exists()
        self.labels = map_labels(self._folder, num_classes)
        self._label_file = self._folder / "paper" / LABEL_FILES[num_classes]
        self.query_nodes = self.validation_nodes = self._read_split("val_idx")

    @cached_property
    def train_nodes(self) -> np.ndarray:  # type: ignore[override]
        return self._read_split("train_idx")

    def edge_sources(self) -> dict[Relation, EdgeSource]:
        return edge_sources(self._folder, self._layout, self.node_counts)

    def feature_sources(self) -> dict[str, FeatureSource]:
        files = feature_files(self._folder, self._preparation.feature_dtype)
        _one_for_each_paper(self.labels, self._label_file, files["paper"])
        return {node_type: file.source() for node_type, file in files.items()}

    def has_file(self, file: Path) -> bool:
        """Its files may be links to another disk."""
        listed = (self._folder.glob(pattern) for pattern in _FILE_PATTERNS)
        own = (each for each in chain(*listed) if each.exists())
        return any(map(file.samefile, own)) or super().has_file(file)

    def parts(self) -> list[StorePart]:
        split = [] if (self._folder / "val_idx.pt").exists() else [self._split_part()]
        return [*super().parts(), *split]

    def _read_split(self, name: str) -> np.ndarray:
        file = self._folder / f"{name}.pt"
        if (self._folder / "val_idx.pt").exists():
            papers = map_integers(file).astype(np.int64)
        else:
            papers = np.array(map_array(self.store.ensure([self._split_part()])[0] / f"{name}.npy"))
        if not len(papers):
            raise InputError(f"{file} lists no papers")
        check_range(papers, len(self.labels), f"{file}, beside {self._label_file.name},", "paper")
        check_range(self.labels[papers], self.label_set, self._label_file, "label")
        return papers

    def _split_part(self) -> StorePart:
        def check(folder: Path, reads_values: bool) -> bool:
            arrays = (map_array(folder / f"{name}.npy") for name in ("train_idx", "val_idx"))
            return all(array.dtype == np.int64 and array.ndim == 1 for array in arrays)

        origin = {"papers": len(self.labels), "classes": self.label_set}
        name, size = f"split-{self.label_set}", 5 * len(self.labels)
        return StorePart(name, origin, size, self._write_split, check)

    def _write_split(self, folder: Path) -> Iterator[int]:
        log.info("%s has no val_idx.pt, so MLPerf's split is used.", self._folder)
        split = split_papers(len(self.labels), self.label_set)
        for name, papers in (("train_idx", split.train), ("val_idx", split.validation)):
            write_array(folder / f"{name}.npy", papers.numpy())
            yield papers.nbytes
