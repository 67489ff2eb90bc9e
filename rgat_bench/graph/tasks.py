"""Says what is asked of a graph: which nodes are the samples, and what their labels are."""

import hashlib

import numpy as np

from rgat_bench.errors import InputError
from rgat_bench.graph.links import Wanted

NO_LABEL = -1


class NodeTask:
    """Labels the nodes of one type. A reader may leave each list of nodes to its first use."""

    node_type: str
    class_count: int
    """The labels have this many classes. A user's module may give another number of outputs."""
    labels: np.ndarray
    """Holds a class or `NO_LABEL` for each node of the type. Read them with `labels_of`."""
    train_nodes: np.ndarray
    validation_nodes: np.ndarray
    """Training uses these nodes to choose its best epoch."""
    query_nodes: np.ndarray
    """LoadGen's sample `i` is node `query_nodes[i]`."""
    wanted: Wanted | None = None
    """Is set by a task on links."""
    times: np.ndarray | None = None
    """Has each sample's time as the user gave it, if the samples came with times."""

    @property
    def samples(self) -> np.ndarray:
        """Has the ids that the engine is given for each of LoadGen's samples."""
        return self.query_nodes

    @property
    def sample_name(self) -> str:
        return self.node_type

    def in_batches(self, count: int, size: int) -> np.ndarray:
        """Returns the numbers of the first samples, which repeat if there are too few."""
        return np.resize(np.arange(min(count * size, len(self.samples))), (count, size))

    def given_labels(self) -> np.ndarray | None:
        """Returns the labels as the user gave them, which need not be classes."""
        return None

    def labels_of(self, nodes: np.ndarray) -> np.ndarray:
        return self.labels[nodes].astype(np.int64)

    def has_labels(self, nodes: np.ndarray) -> bool:
        return bool((self.labels_of(nodes) != NO_LABEL).all())

    def require_labels(self, nodes: np.ndarray, purpose: str, outputs: int | None = None) -> None:
        """By default, the model has an output for each of `class_count`."""
        labels = self.labels_of(nodes)
        self.require_none_missing(nodes, labels == NO_LABEL, purpose)
        outputs = outputs or self.class_count
        if (largest := labels.max(initial=0)) >= outputs:
            raise InputError(
                f"{purpose} needs an output for each class; the labels reach {largest}, and there "
                f"are {outputs} outputs"
            )

    def require_none_missing(self, nodes: np.ndarray, is_missing: np.ndarray, purpose: str) -> None:
        if len(missing := nodes[is_missing]):
            raise InputError(
                f"{purpose} needs labels, and {len(missing):,} of its {len(nodes):,} "
                f"{'samples' if self.wanted else 'nodes'} have none, such as {self.sample_name} "
                f"{missing[0]}"
            )

    def classes_among_samples(self) -> int:
        """Other nodes may have a higher label, which means "unknown"."""
        return 1 + int(self.labels_of(self.query_nodes).max(initial=NO_LABEL))

    def samples_digest(self) -> str:
        times = b"" if self.times is None else self.times.tobytes()
        return hashlib.sha256(self.node_type.encode() + self.samples.tobytes() + times).hexdigest()


def are_one_hot(labels: np.ndarray) -> bool:
    """Says whether each row has a single one among zeros."""
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())
