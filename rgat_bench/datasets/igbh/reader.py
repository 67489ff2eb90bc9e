"""The heterogeneous Illinois Graph Benchmark, read from its own files."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from rgat_bench.datasets.igbh.edges import adjacency_parts
from rgat_bench.datasets.igbh.features import FeatureFile, feature_files
from rgat_bench.datasets.igbh.layout import GENERATED_MARKER, LABEL_FILES, NODE_TYPES
from rgat_bench.datasets.igbh.splits import split_papers
from rgat_bench.errors import InputError
from rgat_bench.files.arrays import check_range, find_folder, map_array, map_integers
from rgat_bench.files.cache import cache_folder
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import DTYPES, FeatureTable, require_memory
from rgat_bench.graph.stores.arrays import map_adjacency, map_table, write_array
from rgat_bench.graph.stores.prepared import Part, PreparedStore
from rgat_bench.graph.topology import Graph, Relation
from rgat_bench.progress import log


def processed_folder(path: Path, size: str) -> Path:
    return find_folder(path, [f"{size}/processed", "processed", "."], "paper")


def map_labels(folder: Path, num_classes: int) -> np.ndarray:
    if num_classes not in LABEL_FILES:
        raise InputError(f"IGBH has 2983 or 19 classes, not {num_classes}")
    labels = map_array(file := folder / "paper" / LABEL_FILES[num_classes], headerless_row=())
    # The split depends on the count. Scoring and splitting may have nothing but the labels.
    if all((folder / name / "node_feat.npy").exists() for name in NODE_TYPES):
        _check_papers(feature_files(folder, None)["paper"], file, labels.size)
    return labels.reshape(-1)


def _check_papers(features: FeatureFile, label_file: Path, labels: int) -> None:
    if len(features.values) != labels:
        raise InputError(
            f"{features.file} has {len(features.values):,} papers and {label_file} has "
            f"{labels:,}: one of them is truncated"
        )


class IGBH(Dataset):
    """`path` is the root, the size's folder or its `processed` folder. No file there is changed.

    The first use of `graph` or `features` prepares them in `prepared`, by default in the cache.
    """

    seed_type = "paper"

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
        memory_limit: int = 1_500_000_000,
    ) -> None:
        self._folder = processed_folder(Path(path), size)
        self._layout, self._in_memory = layout, in_memory
        self._feature_dtype, self._memory_limit = feature_dtype, memory_limit
        source = self._folder.resolve()
        digest = hashlib.sha256(bytes(source)).hexdigest()[:16]
        self.store = PreparedStore(Path(prepared or cache_folder() / "prepared" / digest), source)
        self.class_count = num_classes
        self.generated = (self._folder / GENERATED_MARKER).exists()
        self.labels = map_labels(self._folder, num_classes)
        self._label_file = self._folder / "paper" / LABEL_FILES[num_classes]
        self.query_nodes = self.validation_nodes = self._read_split("val_idx")

    @property
    def feature_width(self) -> int:
        return self._files["paper"].values.shape[1]

    @cached_property
    def train_nodes(self) -> np.ndarray:  # type: ignore[override]
        return self._read_split("train_idx")

    @cached_property
    def graph(self) -> Graph:  # type: ignore[override]
        parts = self._adjacency_parts()
        folders = self.store.ensure(list(parts.values()))
        places = zip(parts, folders, strict=True)
        return Graph(self._counts, {r: map_adjacency(f, self._counts[r.target]) for r, f in places})

    @cached_property
    def features(self) -> dict[str, FeatureTable]:  # type: ignore[override]
        parts = self._feature_parts()
        folders = dict(zip(parts, self.store.ensure(list(parts.values())), strict=True))
        tables = {
            name: map_table(folders[name], DTYPES[self._dtype], file.values.shape)
            if name in folders
            else file.table()
            for name, file in self._files.items()
        }
        if not self._in_memory:
            return tables
        require_memory(sum(table.bytes for table in tables.values()), "--in-memory")
        return {name: table.copied() for name, table in tables.items()}

    def parts(self) -> list[Part]:
        """All that the prepared store must hold."""
        split = [] if (self._folder / "val_idx.pt").exists() else [self._split_part()]
        return [*self._adjacency_parts().values(), *self._feature_parts().values(), *split]

    def verify(self) -> None:
        self.store.ensure(parts := self.parts(), verify_all=True)
        if caveat := self.store.lacks_checksums(parts):
            log.warning("%s.", caveat)

    @cached_property
    def _files(self) -> dict[str, FeatureFile]:
        files = feature_files(self._folder, self._feature_dtype)
        _check_papers(files["paper"], self._label_file, len(self.labels))
        return files

    @property
    def _counts(self) -> dict[str, int]:
        return {name: len(file.values) for name, file in self._files.items()}

    @property
    def _dtype(self) -> str:
        return self._feature_dtype or self._files["paper"].own_dtype

    def _adjacency_parts(self) -> dict[Relation, Part]:
        return adjacency_parts(self._folder, self._layout, self._counts, self._memory_limit)

    def _feature_parts(self) -> dict[str, Part]:
        dtype = self._dtype
        return {n: file.part(dtype) for n, file in self._files.items() if not file.serves_as(dtype)}

    def _read_split(self, name: str) -> np.ndarray:
        file = self._folder / f"{name}.pt"
        if (self._folder / "val_idx.pt").exists():
            papers = map_integers(file).astype(np.int64)
        else:
            papers = np.array(map_array(self.store.ensure([self._split_part()])[0] / f"{name}.npy"))
        if not len(papers):
            raise InputError(f"{file} lists no papers")
        check_range(papers, len(self.labels), f"{file}, beside {self._label_file.name},", "paper")
        check_range(self.labels[papers], self.class_count, self._label_file, "label")
        return papers

    def _split_part(self) -> Part:
        def check(folder: Path, reads_values: bool) -> bool:
            arrays = (map_array(folder / f"{name}.npy") for name in ("train_idx", "val_idx"))
            return all(array.dtype == np.int64 and array.ndim == 1 for array in arrays)

        origin = {"papers": len(self.labels), "classes": self.class_count}
        name, size = f"split-{self.class_count}", 5 * len(self.labels)
        return Part(name, origin, size, self._write_split, check)

    def _write_split(self, folder: Path) -> Iterator[int]:
        log.info("%s has no val_idx.pt, so MLPerf's split is used.", self._folder)
        split = split_papers(len(self.labels), self.class_count)
        for name, papers in (("train_idx", split.train), ("val_idx", split.validation)):
            write_array(folder / f"{name}.npy", papers.numpy())
            yield papers.nbytes
