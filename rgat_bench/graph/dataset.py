"""What every reader produces."""

import hashlib

import numpy as np
import torch

from rgat_bench.graph.features import DTYPES, TYPICAL_ROWS, FeatureTable, dtype_name
from rgat_bench.graph.topology import Graph

_SPOT_CHECKS = 256


class Dataset:
    """A graph with features, and labels for the nodes of one type.

    A large graph is made on first use, because scoring a log needs only the labels.
    """

    seed_type: str
    """The node type that is classified."""
    class_count: int
    labels: np.ndarray
    """One for each node of `seed_type`; read them with `labels_of`."""
    train_nodes: np.ndarray
    validation_nodes: np.ndarray
    """The nodes by which training may choose between models."""
    query_nodes: np.ndarray
    """LoadGen's sample `i` is node `query_nodes[i]`."""
    features: dict[str, FeatureTable]
    graph: Graph
    generated: bool = False

    @property
    def feature_width(self) -> int:
        return self.features[self.seed_type].width

    @property
    def feature_dtype(self) -> str:
        return dtype_name(self.features[self.seed_type].rows.dtype)

    def with_features_in(self, dtype: str | None) -> "Dataset":
        if dtype:
            self.require_fit(dtype)
            self.features = {
                n: table.converted(DTYPES[dtype]) for n, table in self.features.items()
            }
        return self

    def require_fit(self, dtype: str) -> None:
        for table in self.features.values():
            table.between(0, TYPICAL_ROWS).require_fit(dtype)

    def verify(self) -> None:
        """Checks all that was stored for this dataset, and rebuilds or refuses what is damaged."""

    def labels_of(self, nodes: np.ndarray) -> np.ndarray:
        return self.labels[nodes].astype(np.int64)

    def digest(self) -> str:
        """Of the sizes, the samples and evenly spaced edges and rows: terabytes cannot be read."""
        parts = [self.query_nodes, self.labels_of(self.query_nodes)]
        for adjacency in self.graph.adjacency.values():
            parts += [np.append(array[_spaced(len(array))], len(array)) for array in adjacency]
        for table in self.features.values():
            parts.append(table.read(torch.from_numpy(_spaced(len(table)))).numpy())
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def _spaced(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, _SPOT_CHECKS), dtype=np.int64)
