"""Defines a change to a graph's nodes and edges, and applies it without copying the graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rgat_bench.graph.clock import ALWAYS
from rgat_bench.graph.patches import NO_SOURCE, patch_for
from rgat_bench.graph.topology import (
    Attribute,
    Graph,
    Owner,
    Relation,
    damaged_edges,
    edge_keys,
    stored_or_added,
)

_NO_EDGES = np.empty((2, 0), np.int64)
_NO_KEYS = np.empty(0, np.int64)


class Additions(NamedTuple):
    """New nodes are numbered after those of their type that exist. Removals come first."""

    rows: dict[str, np.ndarray]
    edges: dict[Relation, np.ndarray]
    """Each is a contiguous int64 [2, edges], with sources above targets."""
    first_counts: dict[str, int]
    """The graph had this many nodes before."""
    node_counts: dict[str, int]
    attributes: dict[Attribute, np.ndarray]
    """Has rows for the new nodes and edges, of each attribute that the model reads."""
    times: dict[Owner, np.ndarray]
    """Has their moments, for each of the clock's owners."""
    removed: dict[Relation, np.ndarray]
    """Every edge that has one of these `edge_keys` goes."""
    grown: Graph | None = None
    """Is the result of `applied_to`, where that is known already."""

    @property
    def parts(self) -> set[Owner]:
        """Names the types that gain nodes, and the relations that gain edges."""
        types = (name for name, rows in self.rows.items() if len(rows))
        return {*types, *(relation for relation, edges in self.edges.items() if edges.size)}

    @property
    def size(self) -> int:
        """Counts the bytes, roughly."""
        parts = self.rows, self.edges, self.attributes, self.removed
        return sum(array.nbytes for part in parts for array in part.values())

    def changed_targets(self) -> dict[Relation, np.ndarray]:
        """Lists the nodes that gain or lose an edge, with repeats."""
        return {
            r: np.append(self.edges.get(r, _NO_EDGES)[1], self.removed.get(r, _NO_KEYS) >> 32)
            for r in self.edges.keys() | self.removed.keys()
        }

    def then(self, later: "Additions") -> "Additions":
        """Returns one change that does what the two do."""
        first = self._without(later.removed) if later.removed else self
        return Additions(
            _joined(first.rows, later.rows),
            _joined(first.edges, later.edges, axis=1),
            first.first_counts,
            later.node_counts,
            _joined(first.attributes, later.attributes),
            _joined(first.times, later.times),
            _joined(first.removed, later.removed),
        )

    def renumbered(self, counts: dict[str, int]) -> "Additions":
        """Moves the new nodes behind those that the graph has gained since this was checked."""
        edges = {
            r: np.stack([self.moved(u, r.source, counts), self.moved(v, r.target, counts)])
            for r, (u, v) in self.edges.items()
        }
        grown = {name: count + len(self.rows.get(name, ())) for name, count in counts.items()}
        return self._replace(edges=edges, first_counts=counts, node_counts=grown)

    def moved(self, ids: np.ndarray, node_type: str, counts: dict[str, int]) -> np.ndarray:
        first = self.first_counts[node_type]
        return np.where(ids < first, ids, ids + counts[node_type] - first)

    def edge_times(self, graph: Graph, relation: Relation) -> np.ndarray:
        """Returns the new edges' moments, for a relation that has `Graph.times`."""
        sources, targets = self.edges.get(relation, _NO_EDGES)
        if relation.source not in graph.times:
            return self.times.get(relation, _NO_KEYS)
        own = graph.times[relation.source], self.times.get(relation.source)
        keeps_loops = graph.clock and graph.clock.keeps_loops and relation.source == relation.target
        return np.where(
            (sources == targets) & bool(keeps_loops), ALWAYS, stored_or_added(*own, sources)
        )

    def applied_to(self, graph: Graph) -> Graph:
        if self.grown:
            return self.grown
        grown = replace(
            graph,
            node_counts=self.node_counts,
            patches={},
            added_rows={key: r for key, r in self.attributes.items() if not key.is_of_edges},
            added_times={owner: t for owner, t in self.times.items() if isinstance(owner, str)},
        )
        for relation in self.edges.keys() | self.removed.keys():
            has_data = relation in graph.times or relation in graph.relations_with_data
            try:
                if has_data or relation in self.removed:
                    self._patch_with_data(grown, relation)
                else:
                    new = np.sort(edge_keys(*self.edges[relation]))
                    grown.patches[relation] = patch_for(*graph.adjacency[relation], new)
            except (IndexError, ValueError):
                raise damaged_edges(relation) from None
        return grown

    def _patch_with_data(self, grown: Graph, relation: Relation) -> None:
        """Each edge of the patch has an origin: its stored place, or one after all of those."""
        stored = grown.adjacency[relation]
        new = self.edges.get(relation, _NO_EDGES)
        removed = self.removed.get(relation, _NO_KEYS)
        places, targets = stored.edges_into(np.union1d(new[1], removed >> 32))
        old_keys = edge_keys(stored.sources[places], targets)
        is_kept = ~np.isin(old_keys, removed)
        keys = np.append(old_keys[is_kept], edge_keys(*new))
        origins = np.append(places[is_kept], len(stored.sources) + np.arange(new.shape[1]))
        if len(removed):
            emptied = np.setdiff1d(targets[~is_kept], keys >> 32)
            keys = np.append(keys, edge_keys(NO_SOURCE, emptied))
            origins = np.append(origins, stored.offsets[emptied])
        if grown.clock and relation in grown.times:
            new_times = self.edge_times(grown, relation)
            moments = stored_or_added(grown.times[relation], new_times, origins)
            order = np.lexsort((origins if grown.clock.takes_latest else keys, moments, keys >> 32))
            grown.added_times[relation] = moments[order]
        else:
            order = keys.argsort(kind="stable")
        grown.patches[relation] = keys[order]
        for key, rows in grown.attributes.items():
            if key.owner == relation:
                added = self.attributes.get(key)
                grown.added_rows[key] = stored_or_added(rows, added, origins[order])

    def _without(self, removed: Mapping[Relation, np.ndarray]) -> "Additions":
        kept: dict[Owner, np.ndarray] = {
            r: ~np.isin(edge_keys(*edges), removed[r])
            for r, edges in self.edges.items()
            if r in removed
        }
        return self._replace(
            edges={r: e.compress(kept[r], 1) if r in kept else e for r, e in self.edges.items()},
            attributes={
                key: rows[kept[key.owner]] if key.owner in kept else rows
                for key, rows in self.attributes.items()
            },
            times={
                owner: t[kept[owner]] if owner in kept else t for owner, t in self.times.items()
            },
        )


def _joined(
    first: dict[Any, np.ndarray], second: dict[Any, np.ndarray], axis: int = 0
) -> dict[Any, np.ndarray]:
    if not second:
        return first
    joined = dict(first)
    for key, values in second.items():
        joined[key] = np.concatenate((first[key], values), axis) if key in first else values
    return joined
