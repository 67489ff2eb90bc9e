"""The heterogeneous Illinois Graph Benchmark, read from its own files."""

from itertools import chain
from pathlib import Path

import numpy as np

from rgat_bench.datasets.igbh.layout import (
    GENERATED_MARKER,
)
from rgat_bench.datasets.igbh.sources import edge_sources, feature_files
from rgat_bench.datasets.igbh.task import IgbhTask
from rgat_bench.files.arrays import find_folder
from rgat_bench.graph.prepared_dataset import DEFAULT_MEMORY_LIMIT, Preparation, PreparedDataset
from rgat_bench.graph.stores.parts import EdgeSource, FeatureSource
from rgat_bench.graph.stores.prepared import StorePart
from rgat_bench.graph.topology import Relation

_FILE_PATTERNS = "*_idx.pt", GENERATED_MARKER, "*/node_*", "*/edge_index.npy", "CS[CR]/*/*.pt"


def processed_folder(path: Path, size: str) -> Path:
    return find_folder(path, [f"{size}/processed", "processed", "."], "paper")


class IGBH(PreparedDataset):
    """`path` is the root, the size's folder or its `processed` folder. No file there is changed.

    The first use of `graph` or `features` prepares them in `prepared`, by default in the cache.
    """

    task: IgbhTask
    is_igbh = True
    is_mapped = True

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
        self.generated = (self._folder / GENERATED_MARKER).exists()
        self.task = IgbhTask(self._folder, num_classes, self.store)

    @property
    def query_nodes(self) -> np.ndarray:
        """The papers that are LoadGen's samples, in their order."""
        return self.task.query_nodes

    def labels_of(self, nodes: np.ndarray) -> np.ndarray:
        return self.task.labels_of(nodes)

    def edge_sources(self) -> dict[Relation, EdgeSource]:
        return edge_sources(self._folder, self._layout, self.node_counts)

    def feature_sources(self) -> dict[str, FeatureSource]:
        files = feature_files(self._folder, self._preparation.feature_dtype)
        self.task.require_one_label_for_each(files["paper"])
        return {node_type: file.source() for node_type, file in files.items()}

    def has_file(self, file: Path) -> bool:
        """Its files may be links to another disk."""
        listed = (self._folder.glob(pattern) for pattern in _FILE_PATTERNS)
        own = (each for each in chain(*listed) if each.exists())
        return any(map(file.samefile, own)) or super().has_file(file)

    def parts(self) -> list[StorePart]:
        return [*super().parts(), *self.task.parts()]
