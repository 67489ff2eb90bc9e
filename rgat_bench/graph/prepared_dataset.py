"""A dataset whose graph and features come from a reader, by way of the prepared store."""

import hashlib
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rgat_bench.errors import InputError
from rgat_bench.files.arrays import map_array
from rgat_bench.files.folders import prepared_folder
from rgat_bench.files.stamps import MappedFiles
from rgat_bench.graph.dataset import Dataset
from rgat_bench.graph.features import DTYPES, Columns, FeatureTable, RowReader, array_reader
from rgat_bench.graph.formats import FORMATS
from rgat_bench.graph.stores.arrays import map_adjacency, map_table
from rgat_bench.graph.stores.checksums import checksum_of_folders
from rgat_bench.graph.stores.parts import (
    EDGE_VALUES,
    EdgeSource,
    FeatureSource,
    edge_data_part,
    edge_part,
    feature_part,
)
from rgat_bench.graph.stores.prepared import BALANCED, PreparedStore, StorePart
from rgat_bench.graph.topology import Attribute, Graph, Relation, Schema, relation_labels
from rgat_bench.host.limits import free_memory, require_memory, usable_cores
from rgat_bench.records.progress import log

DEFAULT_MEMORY_LIMIT = 1_500_000_000
_PIECE_EDGES = 1 << 22
_MAX_LANES = 16  # IGBH has no more parts than this
_BYTES_PER_LANE = 250_000_000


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
    copies_borrowed: bool = False
    """Keeps the features as they are now, whatever the user later does to a tensor or file."""
    keeps_sparse: bool = False
    """Lets very wide sparse features stay sparse, for a module that runs on the whole graph."""


class PreparedDataset(Dataset, ABC):
    """A reader supplies the sources. The first use of `graph` or `features` prepares them."""

    _is_borrowed = True
    """Says that the user may change the tensors, or the files behind them."""

    def __init__(self, path: Path, preparation: Preparation, name: str = "") -> None:
        """`name` tells apart the datasets that can be read from one `path`."""
        self._preparation = preparation
        self.has_self_loops = preparation.self_loops
        self._path = source = path.resolve()
        self.mapped_files = MappedFiles()
        digest = hashlib.sha256(bytes(source) + name.encode()).hexdigest()[:16]
        folder = preparation.folder or prepared_folder(digest)
        lanes = min(usable_cores(), _MAX_LANES, preparation.memory_limit // _BYTES_PER_LANE) or 1
        self._memory_per_lane = preparation.memory_limit // lanes
        self.store = PreparedStore(folder, source, lanes)

    @abstractmethod
    def edge_sources(self) -> dict[Relation, EdgeSource]: ...

    @abstractmethod
    def feature_sources(self) -> dict[str, FeatureSource]: ...

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        widths = {name: source.width for name, source in self._feature_sources.items()}
        return Schema(widths, tuple(self.edge_sources()), self.task.node_type)

    @cached_property
    def graph(self) -> Graph:  # type: ignore[override]
        parts = self._edge_parts()
        counts = self.node_counts
        folders = zip(parts, self.store.ensure(list(parts.values())), strict=True)
        return Graph(counts, {r: map_adjacency(folder, counts[r.target]) for r, folder in folders})

    @cached_property
    def features(self) -> dict[str, FeatureTable]:  # type: ignore[override]
        return self._tables("fp32")

    @property
    def feature_dtype(self) -> str:
        return self._dtype

    @property
    def is_converted(self) -> bool:  # type: ignore[override]
        dtypes = {source.dtype for source in self._feature_sources.values()}
        return self._dtype != "fp32" and dtypes != {self._dtype}

    @property
    def node_counts(self) -> dict[str, int]:
        return {name: source.node_count for name, source in self._feature_sources.items()}

    def features_for_products(self, dtype: str) -> dict[str, FeatureTable]:
        return self.features if self.is_igbh or dtype == "fp32" else self._tables(dtype)

    def leave_features_in_place(self) -> None:
        self._preparation = replace(self._preparation, in_memory=False)

    def given_rows(self, node_type: str, lasting: bool = False) -> RowReader:
        source = self._feature_sources[node_type]
        if not (lasting and self._is_borrowed):
            return source.given
        size = source.node_count * self.example_rows(node_type).nbytes
        if source.file and not (self._preparation.copies_borrowed and _fits(size)):
            self.mapped_files.add(source.file)
        elif self._preparation.copies_borrowed:
            require_memory(size, f"a copy of {node_type}'s features")
            return array_reader(source.given(np.arange(source.node_count)).numpy())
        return source.given

    def has_file(self, file: Path) -> bool:
        return self.store.has_file(file)

    def given_edges(self) -> dict[Relation, np.ndarray]:
        none = np.empty((2, 0), np.int64)
        return {
            relation: np.hstack(
                [none, *(np.array(e, np.int64) for e in source.pieces(_PIECE_EDGES))]
            )
            for relation, source in self.edge_sources().items()
        }

    def stored_attribute(self, attribute: Attribute) -> np.ndarray:
        values = self.attributes[attribute]
        relation = attribute.owner
        if not isinstance(relation, Relation):
            files = self.attribute_files(attribute)
            if self._preparation.copies_borrowed and (_fits(values.nbytes) or not files):
                return values.copy()
            for file in files:
                self.mapped_files.add(file)
            return values
        if len(values) != (count := len(self.graph.adjacency[relation].sources)):
            raise InputError(f"{attribute} has {len(values):,} rows, for {count:,} edges")
        return self._in_stored_order(relation, attribute) if count else values

    def attribute_origin(self, attribute: Attribute) -> dict[str, Any]:
        """Returns JSON that changes whenever the attribute's values do."""
        return origin_of(self.attributes[attribute])

    def attribute_files(self, attribute: Attribute) -> list[Path]:
        """Lists the file that the attribute is mapped from, if there is one."""
        return [self._path] if self._path.is_file() else []

    def _in_stored_order(self, relation: Relation, attribute: Attribute) -> np.ndarray:
        part = edge_data_part(
            self.edge_sources()[relation],
            self.graph.adjacency[relation],
            f"{self.graph.labels[relation]}-{attribute.name}",
            self.attributes[attribute],
            self.attribute_origin(attribute),
            self.attribute_files(attribute),
        )
        (folder,) = self.store.ensure([part])
        return np.asarray(map_array(folder / EDGE_VALUES, kinds="biuf"))

    def origins(self) -> list[Any]:
        edges = [source.origin for source in self.edge_sources().values()]
        edges += [self.attribute_origin(each) for each in self.attributes if each.is_of_edges]
        return edges + [source.origin for source in self._feature_sources.values()]

    def stored_checksum(self) -> int:
        return checksum_of_folders(self.store.ensure(self.parts()))

    def parts(self) -> list[StorePart]:
        """Lists all that the prepared store must hold."""
        return [*self._edge_parts().values(), *self._feature_parts("fp32").values()]

    def verify(self) -> None:
        self.store.ensure(parts := self.parts(), verify_all=True)
        if caveat := self.store.lacks_checksums(parts):
            log.warning("%s.", caveat)

    @cached_property
    def _feature_sources(self) -> dict[str, FeatureSource]:
        return self.feature_sources()

    @property
    def _dtype(self) -> str:
        return self._preparation.feature_dtype or self._feature_sources[self.task.node_type].dtype

    def _edge_parts(self) -> dict[Relation, StorePart]:
        sources = self.edge_sources()
        limit = self._memory_per_lane
        return {
            r: edge_part(sources[r], r, label, self.node_counts, self.has_self_loops, limit)
            for r, label in relation_labels(sources).items()
        }

    def _tables(self, products: str) -> dict[str, FeatureTable]:
        parts = self._feature_parts(products)
        tables = {}
        copies_fit = self._copies_fit
        folders = dict(zip(parts, self.store.ensure(list(parts.values())), strict=True))
        for name, source in self._feature_sources.items():
            if source.table is None or name in folders:
                shape = source.node_count, source.width
                is_balanced = parts[name].name.startswith(BALANCED)
                tables[name] = map_table(folders[name], DTYPES[self._dtype], shape, is_balanced)
            elif self._preparation.in_memory:
                tables[name] = source.table
            elif self._must_copy(source) and copies_fit:
                tables[name] = source.table.copied()
            else:
                tables[name] = source.table
                if source.file and source.is_borrowed:
                    self.mapped_files.add(source.file)
        if not self._preparation.in_memory:
            return tables
        require_memory(sum(table.bytes for table in tables.values()), "--in-memory")
        return {name: table.copied() for name, table in tables.items()}

    def _feature_parts(self, products: str) -> dict[str, StorePart]:
        """Lists the tables to store. Rows that kernels can read in place need no part."""
        parts = {}
        for name, source in self._feature_sources.items():
            columns = self._columns(name, products)
            is_in_place = source.table is not None and source.dtype == self._dtype and not columns
            is_cached = self._must_copy(source) and not (self._copies_fit or source.may_be_huge)
            if is_cached or not is_in_place:
                parts[name] = feature_part(source, name, self._dtype, columns)
        return parts

    @cached_property
    def _copies_fit(self) -> bool:
        sources = self._feature_sources.values()
        return _fits(sum(s.table.bytes for s in sources if s.table and self._must_copy(s)))

    def _columns(self, node_type: str, products: str) -> Columns | None:
        has_row_scales = FORMATS[self._dtype].scaled_to
        return self.columns_for(
            node_type, [products, self._dtype] if has_row_scales else [products]
        )

    def _must_copy(self, source: FeatureSource) -> bool:
        return source.is_borrowed and self._preparation.copies_borrowed


def _fits(size: int) -> bool:
    """A copy that is only a precaution must leave room for the work itself."""
    return 2 * size <= free_memory()


def origin_of(values: np.ndarray) -> dict[str, Any]:
    return {"shape": list(values.shape), "crc32": zlib.crc32(values.reshape(-1).data)}
