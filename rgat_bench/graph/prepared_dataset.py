"""A dataset whose graph and features come from a reader, by way of the prepared store."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rgat_bench.files.cache import cache_folder
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import DTYPES, FeatureTable, require_memory
from rgat_bench.graph.sources import EdgeSource, FeatureSource
from rgat_bench.graph.stores.arrays import map_adjacency, map_table
from rgat_bench.graph.stores.parts import edge_part, feature_part
from rgat_bench.graph.stores.prepared import PreparedStore, StorePart
from rgat_bench.graph.topology import Graph, Relation, Schema, relation_labels
from rgat_bench.progress import log

DEFAULT_MEMORY_LIMIT = 1_500_000_000


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """Says how a reader's edges and features are to be stored."""

    folder: Path | None = None
    """The prepared store. None chooses a folder in the cache."""
    feature_dtype: str | None = None
    """None keeps the format of the seed type's rows."""
    self_loops: bool = True
    in_memory: bool = False
    memory_limit: int = DEFAULT_MEMORY_LIMIT


class PreparedDataset(Dataset, ABC):
    """A reader supplies the sources. The first use of `graph` or `features` prepares them."""

    def __init__(self, path: Path, preparation: Preparation, name: str = "") -> None:
        """`name` tells apart the datasets that can be read from one `path`."""
        self._preparation, self.has_self_loops = preparation, preparation.self_loops
        source = path.resolve()
        digest = hashlib.sha256(bytes(source) + name.encode()).hexdigest()[:16]
        folder = preparation.folder or cache_folder() / "prepared" / digest
        self.store = PreparedStore(folder, source)

    @abstractmethod
    def edge_sources(self) -> dict[Relation, EdgeSource]: ...

    @abstractmethod
    def feature_sources(self) -> dict[str, FeatureSource]: ...

    @cached_property
    def schema(self) -> Schema:
        widths = {name: source.width for name, source in self._feature_sources.items()}
        return Schema(widths, tuple(self.edge_sources()), self.seed_type)

    @cached_property
    def graph(self) -> Graph:  # type: ignore[override]
        parts, counts = self._edge_parts(), self._node_counts
        folders = zip(parts, self.store.ensure(list(parts.values())), strict=True)
        return Graph(counts, {r: map_adjacency(folder, counts[r.target]) for r, folder in folders})

    @cached_property
    def features(self) -> dict[str, FeatureTable]:  # type: ignore[override]
        parts, tables = self._feature_parts(), {}
        folders = dict(zip(parts, self.store.ensure(list(parts.values())), strict=True))
        for name, source in self._feature_sources.items():
            if source.table is None or name in folders:
                shape = source.node_count, source.width
                tables[name] = map_table(folders[name], DTYPES[self._dtype], shape)
            else:
                tables[name] = source.table
        if not self._preparation.in_memory:
            return tables
        require_memory(sum(table.bytes for table in tables.values()), "--in-memory")
        return {name: table.copied() for name, table in tables.items()}

    def parts(self) -> list[StorePart]:
        """Lists all that the prepared store must hold."""
        return [*self._edge_parts().values(), *self._feature_parts().values()]

    def verify(self) -> None:
        self.store.ensure(parts := self.parts(), verify_all=True)
        if caveat := self.store.lacks_checksums(parts):
            log.warning("%s.", caveat)

    @cached_property
    def _feature_sources(self) -> dict[str, FeatureSource]:
        return self.feature_sources()

    @property
    def _node_counts(self) -> dict[str, int]:
        return {name: source.node_count for name, source in self._feature_sources.items()}

    @property
    def _dtype(self) -> str:
        return self._preparation.feature_dtype or self._feature_sources[self.seed_type].dtype

    def _edge_parts(self) -> dict[Relation, StorePart]:
        sources, limit = self.edge_sources(), self._preparation.memory_limit
        return {
            r: edge_part(sources[r], r, label, self._node_counts, self.has_self_loops, limit)
            for r, label in relation_labels(sources).items()
        }

    def _feature_parts(self) -> dict[str, StorePart]:
        """Lists the tables to convert. Rows that kernels can read in place need no part."""
        return {
            name: feature_part(source, name, self._dtype)
            for name, source in self._feature_sources.items()
            if source.table is None or source.dtype != self._dtype
        }
