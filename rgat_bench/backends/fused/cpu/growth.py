"""Describes to compiled code the nodes and edges that the calls of one batch have added."""

from array import array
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
    """Has one of Python's own arrays, since one of NumPy's would cost a call a microsecond."""

    def __init__(
        self, additions: Sequence[Additions | None], group_calls: np.ndarray, graph: BoundGraph
    ) -> None:
        """Has an entry for each call. If there are several, `group_calls` gives each group's.

        Additions that have times or removals must be `grown` already.
        """
        self.most_edges = 0
        """No call adds more edges than this to one relation."""
        self._additions = additions
        self._kept: list[object] = [group_calls]
        calls_address = address_of(group_calls) if len(additions) > 1 else 0
        words = [*Growth(call_count=len(additions), group_calls=calls_address)]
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
        for relation in graph.relations:
            for each in additions:
                edges = each.edges.get(relation) if each else None
                if edges is not None:
                    self.most_edges = max(self.most_edges, edges.shape[1])
                if each and each.grown and (keys := each.grown.patches.get(relation)) is not None:
                    times = address_of(each.grown.times_of(relation)[1])
                    words += Patch(ready_keys=address_of(keys), ready_length=len(keys), times=times)
                elif edges is not None:
                    words += Patch(new_edges=address_of(edges), new_length=edges.shape[1])
                else:
                    words += _NO_PATCH
        self._words = array("q", words + first_rows)
        self.address = self._words.buffer_info()[0]

    def most_edges_into_a_node(self) -> int:
        calls = filter(None, self._additions)
        targets = (edges[1] for each in calls for edges in each.edges.values())
        return max(int(np.unique(ids, return_counts=True)[1].max(initial=0)) for ids in targets)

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
