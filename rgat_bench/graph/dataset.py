"""A dataset as runs and training see it, whichever reader or store it came from."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rgat_bench.files.stamps import MappedFiles
from rgat_bench.graph.balancing import columns_for
from rgat_bench.graph.features import Columns, FeatureTable
from rgat_bench.graph.source import GraphSource, evenly_spaced
from rgat_bench.graph.tasks import NodeTask
from rgat_bench.graph.topology import Relation
from rgat_bench.host.limits import require_memory


class Dataset(GraphSource):
    """A graph, and a task beside it.

    A large graph is loaded on first use, because scoring a log needs only the task.
    """

    task: NodeTask
    generated: bool = False
    is_users: bool = False
    """Is true for a user's own graph, which only its digest identifies."""
    is_mapped: bool = False
    """Says that the graph and the features lie in files, so that processes share one copy."""
    mapped_files = MappedFiles()
    """Answers are read from these files of the user's, so they must not be written meanwhile."""

    def for_outputs(self, outputs: int) -> "Dataset":
        """Of several tasks, this chooses the one that has a class for each of a model's outputs."""
        return self

    def sample_moments(self) -> np.ndarray | None:
        """Has one for each of the task's samples, if they came with times that count."""
        times = self.task.times
        if not self.clock or times is None:
            return None
        return self.clock.asked(times, len(times), "the samples")

    def has_file(self, file: Path) -> bool:
        """Says whether this file, which exists, is one that the dataset is read from."""
        return False

    def features_for_products(self, dtype: str) -> dict[str, FeatureTable]:
        """Returns the features, with balanced columns where products in `dtype` need that."""
        tables = dict(self.features)
        for name, table in self.features.items():
            if not table.columns and (columns := self.columns_for(name, [dtype])):
                require_memory(table.bytes, f"a copy of {name}'s features that suits {dtype}")
                tables[name] = table.converted(table.rows.dtype, columns)
        return tables

    def leave_features_in_place(self) -> None:
        """Undoes `in_memory`, for a caller that makes its own copy before it reads any."""

    def columns_for(self, node_type: str, formats: Iterable[str]) -> Columns | None:
        if self.is_igbh:
            return None
        shape = self.node_counts[node_type], self.schema.widths[node_type]
        return columns_for(self.given_rows(node_type), shape, formats)

    def node_attribute(self, node_type: str, name: str) -> Any:
        """Returns the values of one of the user's attributes of these nodes, or else None."""
        return None

    def relations_with_pairs(self) -> list[Relation]:
        return []

    def given_pairs(self, relation: Relation) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the pairs of one of `relations_with_pairs` as [2, pairs], with any labels."""
        raise NotImplementedError

    def times_of_pairs(self, relation: Relation) -> Any:
        """Returns the time of each of `given_pairs`, or else None."""
        return None

    def verify(self) -> None:
        """Checks all that was stored for this dataset, and rebuilds or refuses what is damaged."""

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

    def spot_checks(self) -> bytes:
        """Returns the samples, their labels, and evenly spaced edges."""
        samples = self.task.query_nodes
        parts = [samples, self.task.labels_of(samples)]
        for adjacency in self.graph.adjacency.values():
            parts += [np.append(a[evenly_spaced(len(a))], len(a)) for a in adjacency]
        return b"".join(part.tobytes() for part in parts)
