"""Reads IGBH's labels, and MLPerf's split of its papers."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from rgat_bench.datasets.feature_files import FeatureFile
from rgat_bench.datasets.igbh.layout import (
    CITES,
    LABEL_FILES,
    LARGE_PAPERS,
    NODE_TYPES,
    folder_name,
)
from rgat_bench.datasets.igbh.sources import feature_files
from rgat_bench.datasets.igbh.splits import split_papers
from rgat_bench.errors import InputError
from rgat_bench.files.arrays import check_range, map_array, map_integers
from rgat_bench.graph.stores.arrays import write_array
from rgat_bench.graph.stores.prepared import PreparedStore, StorePart
from rgat_bench.graph.tasks import NodeTask
from rgat_bench.records.progress import log


class IgbhTask(NodeTask):
    """The samples are the validation papers. A split that the folder lacks goes to `store`."""

    node_type = "paper"

    def __init__(self, folder: Path, class_count: int, store: PreparedStore) -> None:
        self._folder = folder
        self._store = store
        self.class_count = class_count
        self.labels = map_labels(folder, class_count)
        self._label_file = folder / "paper" / LABEL_FILES[class_count]
        self.query_nodes = self.validation_nodes = self._read_split("val_idx")

    @cached_property
    def train_nodes(self) -> np.ndarray:  # type: ignore[override]
        return self._read_split("train_idx")

    def require_one_label_for_each(self, papers: FeatureFile) -> None:
        _one_for_each_paper(self.labels, self._label_file, papers)

    def parts(self) -> list[StorePart]:
        return [] if (self._folder / "val_idx.pt").exists() else [self._split_part()]

    def _read_split(self, name: str) -> np.ndarray:
        file = self._folder / f"{name}.pt"
        if parts := self.parts():
            papers = np.array(map_array(self._store.ensure(parts)[0] / f"{name}.npy"))
        else:
            papers = map_integers(file).astype(np.int64)
        if not len(papers):
            raise InputError(f"{file} lists no papers")
        check_range(papers, len(self.labels), f"{file}, beside {self._label_file.name},", "paper")
        check_range(self.labels[papers], self.class_count, self._label_file, "label")
        return papers

    def _split_part(self) -> StorePart:
        def check(folder: Path, reads_values: bool) -> bool:
            arrays = (map_array(folder / f"{name}.npy") for name in ("train_idx", "val_idx"))
            return all(array.dtype == np.int64 and array.ndim == 1 for array in arrays)

        origin = {"papers": len(self.labels), "classes": self.class_count}
        size = 5 * len(self.labels)
        return StorePart(f"split-{self.class_count}", origin, size, self._write_split, check)

    def _write_split(self, folder: Path) -> Iterator[int]:
        log.info("%s has no val_idx.pt, so MLPerf's split is used.", self._folder)
        split = split_papers(len(self.labels), self.class_count)
        for name, papers in (("train_idx", split.train), ("val_idx", split.validation)):
            write_array(folder / f"{name}.npy", papers.numpy())
            yield papers.nbytes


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
    count = len(papers.values)
    has_header = papers.file.stat().st_size > papers.values.nbytes
    if has_header or count in LARGE_PAPERS.values():
        return False
    citations = papers.file.parents[1] / folder_name(CITES) / "edge_index.npy"
    return not citations.exists() or map_array(citations).max(initial=0) >= count
