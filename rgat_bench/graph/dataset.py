"""A dataset as runs and training see it, whichever reader or store it came from."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from rgat_bench.errors import InputError
from rgat_bench.files.stamps import MappedFiles
from rgat_bench.graph.balancing import columns_for
from rgat_bench.graph.features import Columns, FeatureTable, RowReader, dtype_name
from rgat_bench.graph.topology import Attribute, Graph, Relation, Schema
from rgat_bench.host.machine import require_memory

NO_LABEL = -1
EDGE_DATA = ("edge_attr", "edge_weight", "edge_type")
MATRIX = "adj_t"
"""PyG's name for the sparse matrix of a graph. Its values are an attribute of this name."""
MatrixForm = Literal["csr", "csc", "coo", "SparseTensor", "other edges"]
"""The last is for a matrix beside an edge index, if it is dense or does not have the same edges."""
_SPOT_CHECKS = 256


class Dataset:
    """A graph with features, and labels for the nodes of one type.

    A large graph is loaded on first use, because scoring a log needs only the labels.
    """

    seed_type: str
    """The node type that is classified."""
    class_count: int
    labels: np.ndarray
    """Holds a class or `NO_LABEL` for each node of `seed_type`. Read them with `labels_of`."""
    train_nodes: np.ndarray
    validation_nodes: np.ndarray
    """Training uses these nodes to choose its best epoch."""
    query_nodes: np.ndarray
    """LoadGen's sample `i` is node `query_nodes[i]`."""
    features: dict[str, FeatureTable]
    graph: Graph
    has_self_loops: bool
    """Whether each relation within one node type was given exactly one loop for each node."""
    featureless: frozenset[str] = frozenset()
    """These node types came without features, and each of their nodes has one constant instead."""
    zero_width_types: frozenset[str] = frozenset()
    """These of them came with an `x` of no columns, which a user's module still gets."""
    generated: bool = False
    is_users: bool = False
    """Is true for a user's own graph, which only its digest identifies."""
    is_igbh: bool = False
    """Is true for IGBH and the generated graphs, whose rows are converted with no calibration."""
    is_converted: bool = False
    """Says whether `features` are in a narrower number format than the user gave."""
    flat_types: frozenset[str] = frozenset()
    """The user gave these types' features as one number for each node, and not as rows."""
    attributes: Mapping[Attribute, np.ndarray] = {}
    """A module may take these beside the features. Edges are in the order of `given_edges`."""
    other_names: frozenset[str] = frozenset()
    """The user's graph also has values of these names, which no module is given."""
    matrix_form: MatrixForm | None = None
    """The user gave the edges as a sparse `adj_t` of this form."""
    has_edge_index: bool = True
    sparse_layouts: Mapping[str, torch.layout] = {}
    """The user gave these types' features as sparse matrices."""
    wide_features: Mapping[str, torch.Tensor] = {}
    """These sparse features are too large to make dense, so their types count as `featureless`.

    Only a user's module reads them, on the whole graph.
    """
    outline: Any = None
    """Is the user's `Data` or `HeteroData` with its keys alone, which shows the order of all."""
    mapped_files = MappedFiles()
    """Answers are read from these files of the user's, so they must not be written meanwhile."""

    @cached_property
    def schema(self) -> Schema:
        widths = {name: table.width for name, table in self.features.items()}
        return Schema(widths, tuple(self.graph.adjacency), self.seed_type)

    @property
    def feature_dtype(self) -> str:
        return dtype_name(self.features[self.seed_type].rows.dtype)

    @property
    def node_counts(self) -> dict[str, int]:
        return self.graph.node_counts

    @property
    def empty_parts(self) -> frozenset[str | Relation]:
        """Names the types that have no nodes, and the relations that have no edges."""
        if self.is_igbh:  # it has none, and its graph is slow to prepare
            return frozenset()
        relations = (r for r, edges in self.graph.adjacency.items() if not len(edges.sources))
        return frozenset([*(t for t, count in self.node_counts.items() if not count), *relations])

    def example_rows(self, node_type: str, count: int = 1) -> torch.Tensor:
        """Returns evenly spaced rows as they were given, or zeros for a type without nodes."""
        ids = evenly_spaced(self.node_counts[node_type], count)
        rows = self.given_rows(node_type)(np.resize(ids, count) if len(ids) else ids)
        return rows if len(ids) else rows.new_zeros(count, rows.shape[1])

    def given_object(self) -> Any:
        """Returns the user's own `Data` or `HeteroData`, if the graph came as one."""
        return None

    def has_file(self, file: Path) -> bool:
        """Says whether this file, which exists, is one that the dataset is read from."""
        return False

    def fit_to(self, classes: int) -> None:
        """Takes the number of a user's module's outputs."""
        self.class_count = classes

    def features_for_products(self, dtype: str) -> dict[str, FeatureTable]:
        """Returns the features, with balanced columns where products in `dtype` need that."""
        tables = dict(self.features)
        for name, table in self.features.items():
            if not table.columns and (columns := self.columns_for(name, [dtype])):
                require_memory(table.bytes, f"a copy of {name}'s features that suits {dtype}")
                tables[name] = table.converted(table.rows.dtype, columns)
        return tables

    def columns_for(self, node_type: str, formats: Iterable[str]) -> Columns | None:
        if self.is_igbh:
            return None
        shape = self.node_counts[node_type], self.schema.widths[node_type]
        return columns_for(self.given_rows(node_type), shape, formats)

    def given_rows(self, node_type: str, lasting: bool = False) -> RowReader:
        """Reads features as the user gave them, as far as the dataset still has them.

        A `lasting` reader will be used for answers, and not only while opening.
        """
        return self.features[node_type].reader()

    def witnesses(self) -> dict[str, tuple[np.ndarray, torch.Tensor]]:
        """Returns some nodes and their rows as given, if `given_rows` has only converted ones."""
        return {}

    def given_edges(self) -> dict[Relation, np.ndarray] | None:
        """Returns new edge indices in the user's order, or None if that order is lost."""
        return None

    def stored_attribute(self, attribute: Attribute) -> np.ndarray:
        """Returns one of `attributes` for `graph`. Nothing that the user does will change it."""
        return self.attributes[attribute]

    def given_labels(self) -> np.ndarray | None:
        """Returns the seed type's labels as the user gave them, which need not be classes."""
        return None

    def node_attribute(self, node_type: str, name: str) -> Any:
        """Returns the values of one of the user's attributes of these nodes, or else None."""
        return None

    def verify(self) -> None:
        """Checks all that was stored for this dataset, and rebuilds or refuses what is damaged."""

    def labels_of(self, nodes: np.ndarray) -> np.ndarray:
        return self.labels[nodes].astype(np.int64)

    def has_labels(self, nodes: np.ndarray) -> bool:
        return bool((self.labels_of(nodes) != NO_LABEL).all())

    def require_labels(self, nodes: np.ndarray, purpose: str) -> None:
        labels = self.labels_of(nodes)
        if len(missing := nodes[labels == NO_LABEL]):
            raise InputError(
                f"{purpose} needs labels, and {len(missing):,} of its {len(nodes):,} nodes have "
                f"none, such as {self.seed_type} {missing[0]}"
            )
        if (largest := labels.max(initial=0)) >= self.class_count:
            raise InputError(
                f"{purpose} needs an output for each class; the labels reach {largest}, and there "
                f"are {self.class_count} outputs"
            )

    def digest(self) -> str:
        """Hashes the sizes, the samples, and evenly spaced edges and rows, not all terabytes."""
        tables = self.features.values()
        rows = (t.read(torch.from_numpy(evenly_spaced(len(t)))).numpy().tobytes() for t in tables)
        return hashlib.sha256(self.spot_checks() + b"".join(rows)).hexdigest()

    def origins(self) -> list[Any]:
        """Returns JSON that changes with any edge or row, which the digest may not."""
        return []

    def stored_checksum(self) -> int:
        """Changes also when a stored part's source is written with the size and time it had."""
        return 0

    def samples_digest(self) -> str:
        return hashlib.sha256(self.seed_type.encode() + self.query_nodes.tobytes()).hexdigest()

    def spot_checks(self) -> bytes:
        """Returns the samples, their labels, and evenly spaced edges."""
        parts = [self.query_nodes, self.labels_of(self.query_nodes)]
        for adjacency in self.graph.adjacency.values():
            parts += [np.append(a[evenly_spaced(len(a))], len(a)) for a in adjacency]
        return b"".join(part.tobytes() for part in parts)


def evenly_spaced(count: int, wanted: int = _SPOT_CHECKS) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, wanted), dtype=np.int64)
