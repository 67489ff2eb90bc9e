"""A dataset as runs and training see it, whichever reader or store it came from."""

import hashlib
from functools import cached_property

import numpy as np
import torch

from rgat_bench.errors import InputError
from rgat_bench.graph.features import TYPICAL_ROWS, FeatureTable, dtype_name
from rgat_bench.graph.topology import Graph, Schema

NO_LABEL = -1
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
    generated: bool = False
    is_users: bool = False
    """Is true for a user's own graph, which only its digest identifies."""

    @cached_property
    def schema(self) -> Schema:
        widths = {name: table.width for name, table in self.features.items()}
        return Schema(widths, tuple(self.graph.adjacency), self.seed_type)

    @property
    def feature_width(self) -> int:
        return self.schema.widths[self.seed_type]

    @property
    def feature_dtype(self) -> str:
        return dtype_name(self.features[self.seed_type].rows.dtype)

    def require_fit(self, dtype: str) -> None:
        for table in self.features.values():
            table.between(0, TYPICAL_ROWS).require_fit(dtype)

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

    def samples_digest(self) -> str:
        return hashlib.sha256(self.seed_type.encode() + self.query_nodes.tobytes()).hexdigest()

    def spot_checks(self) -> bytes:
        """Returns the samples, their labels, and evenly spaced edges."""
        parts = [self.query_nodes, self.labels_of(self.query_nodes)]
        for adjacency in self.graph.adjacency.values():
            parts += [np.append(a[evenly_spaced(len(a))], len(a)) for a in adjacency]
        return b"".join(part.tobytes() for part in parts)


def evenly_spaced(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, _SPOT_CHECKS), dtype=np.int64)
