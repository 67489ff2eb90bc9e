"""Describes to compiled code the nodes and edges that the calls of one batch have added."""

from collections.abc import Sequence

import numpy as np
import torch

from rgat_bench.backends.fused.cpu.binding import BoundGraph, rows_of
from rgat_bench.backends.fused.cpu.pointers import address_of
from rgat_bench.backends.fused.cpu.records import Growth, NewRows, Patch
from rgat_bench.graph.additions import Additions
from rgat_bench.graph.features import FeatureTable

_NO_PATCH = Patch()


class BoundGrowth:
    """Lays out a `Growth` and its records in one array, since each array costs a microsecond."""

    def __init__(
        self, additions: Sequence[Additions | None], group_calls: np.ndarray, graph: BoundGraph
    ) -> None:
        """Has an entry for each call. If there are several, `group_calls` gives each group's."""
        self._kept: list[object] = [additions, group_calls]
        self.most_edges = 0
        """No call adds more edges than this to one relation."""
        words = [0] * len(Growth._fields)
        first_rows = []
        for name, table in graph.features.items():
            parts = []
            count = 0
            for each in additions:
                first_rows.append(count)
                if each and name in each.rows:
                    parts.append(each.rows[name])
                    count += len(parts[-1])
            words += self._new_rows(parts, table, graph.node_counts[name])
        patches_start = len(words)
        for relation in graph.relations:
            for each in additions:
                words += self._patch(each.edges.get(relation) if each else None)
        self._words = np.array(words + first_rows, np.int64)
        self.address = address_of(self._words)
        self._words[: len(Growth._fields)] = Growth(
            call_count=len(additions),
            group_calls=address_of(group_calls) if len(additions) > 1 else 0,
            new_rows=self.address + 8 * len(Growth._fields),
            patches=self.address + 8 * patches_start,
            first_rows=self.address + 8 * len(words),
        )

    def _new_rows(self, parts: list[np.ndarray], like: FeatureTable, first: int) -> NewRows:
        if not parts:
            return NewRows(first=first)
        rows = np.ascontiguousarray(np.concatenate(parts) if parts[1:] else parts[0], np.float32)
        if like.rows.dtype is torch.float32 and not like.columns:
            self._kept.append(rows)
            return NewRows(first=first, length=len(rows), address=address_of(rows))
        self._kept.append(table := like.encoded(torch.tensor(rows)))
        stored = rows_of(table)
        return NewRows(first=first, length=len(rows), address=stored.address, scales=stored.scales)

    def _patch(self, edges: np.ndarray | None) -> Patch:
        if edges is None:
            return _NO_PATCH
        self.most_edges = max(self.most_edges, edges.shape[1])
        return Patch(new_edges=address_of(edges), new_length=edges.shape[1])
