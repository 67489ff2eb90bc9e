"""What every reader produces."""

import numpy as np

from rgat_bench.datasets.features import DTYPES, FeatureTable
from rgat_bench.datasets.graph import Graph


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

    def with_features_in(self, dtype: str | None) -> "Dataset":
        if dtype:
            self.features = {
                n: table.converted(DTYPES[dtype]) for n, table in self.features.items()
            }
        return self

    def labels_of(self, nodes: np.ndarray) -> np.ndarray:
        return self.labels[nodes].astype(np.int64)
