"""A typed graph, stored for sampling over incoming edges."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rgat_bench.errors import InputError
from rgat_bench.graph.clock import ALWAYS, LATEST, Clock
from rgat_bench.host.forks import cached_property

MAX_NODES = 2**31 - 1
ONLY_TYPE = "node"
"""The name that the nodes get in a graph without types."""
_PIECE = 1 << 22
_NO_VALUES = np.empty(0, np.int64)

EdgeList = tuple[np.ndarray, np.ndarray]
"""Sources and targets."""
Ranking = Callable[[], dict[str, np.ndarray]]
"""Estimates how often each node's row is read."""


class Relation(NamedTuple):
    source: str
    name: str
    target: str

    def __str__(self) -> str:
        return " ".join(self)

    def reversed(self) -> "Relation":
        return Relation(self.target, f"rev_{self.name}", self.source)


ONLY_RELATION = Relation(ONLY_TYPE, "to", ONLY_TYPE)
Owner = str | Relation


class Attribute(NamedTuple):
    """Names an array that has a row for each node of a type, or for each edge of a relation."""

    owner: str | Relation
    name: str

    @property
    def is_of_edges(self) -> bool:
        return isinstance(self.owner, Relation)

    def __str__(self) -> str:
        is_typed = self.owner not in (ONLY_TYPE, ONLY_RELATION)
        return f"{self.name} of {self.owner}" if is_typed else self.name


def relation_labels(relations: Collection[Relation]) -> dict[Relation, str]:
    """Labels each relation with its name, or with `source__name__target` if that is shared."""
    uses = Counter(relation.name for relation in relations)
    return {r: r.name if uses[r.name] == 1 else "__".join(r) for r in relations}


class Schema(NamedTuple):
    """Holds what a model must know about a graph. It is known before the graph is loaded."""

    widths: dict[str, int]
    """The number of features of each node type."""
    relations: tuple[Relation, ...]
    seed_type: str


class Adjacency(NamedTuple):
    """The sources of target `v` are `sources[offsets[v]:offsets[v + 1]]`.

    Each target's sources are ascending, so the order of edges on disk never changes a sample. In a
    relation that has `Graph.times`, they are in the order of those.
    """

    offsets: np.ndarray  # int64
    sources: np.ndarray  # int32

    def first(self, targets: int) -> "Adjacency":
        """Returns the edges into this many of the first targets."""
        return Adjacency(self.offsets[: targets + 1], self.sources[: self.offsets[targets]])

    def edge_index(self) -> np.ndarray:
        """Returns the edges as a row of sources above a row of targets."""
        targets = np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))
        return np.stack([self.sources, targets])

    def pieces(self, size: int = 1 << 20) -> Iterator[EdgeList]:
        for start in range(0, len(self.sources), size):
            places = np.arange(start, min(start + size, len(self.sources)))
            yield self.sources[start : start + size], self.offsets.searchsorted(places, "right") - 1

    def edges_into(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the places of these targets' edges, and each one's target. A new one has none."""
        starts, ends = (self.offsets.take(targets + end, mode="clip") for end in (0, 1))
        degrees = ends - starts
        places = np.arange(degrees.sum()) + (ends - degrees.cumsum()).repeat(degrees)
        return places, targets.repeat(degrees)

    def is_sound(self, source_count: int) -> bool:
        """Says whether every value is in range and in order. It reads them all."""
        offsets, sources = self
        windows = (offsets[start : start + _PIECE + 1] for start in range(0, len(offsets), _PIECE))
        if (
            offsets[0]
            or offsets[-1] != len(sources)
            or any((w[1:] < w[:-1]).any() for w in windows)
        ):
            return False
        for start in range(0, len(sources), _PIECE):
            window = sources[start : start + _PIECE + 1]
            decreases = window[1:] < window[:-1]
            first, end = offsets.searchsorted([start + 1, start + len(window)])
            decreases[offsets[first:end] - start - 1] = False  # where the next target begins
            if decreases.any() or not 0 <= window.min() <= window.max() < source_count:
                return False
        return True


def damaged_edges(relation: Relation) -> InputError:
    return InputError(
        f"the stored {relation.name} edges are damaged; `rgat-bench prepare` rebuilds a prepared "
        "store, and a shared store must be dropped and published again"
    )


@dataclass(frozen=True)
class Graph:
    node_counts: dict[str, int]
    adjacency: dict[Relation, Adjacency]
    patches: dict[Relation, np.ndarray] = field(default_factory=dict)
    """Only a graph with unmerged changes has these, and more nodes than `adjacency` covers.

    A patch has the `edge_keys` of all the edges into each target that has gained or lost one, in an
    adjacency's order. A target that has none left has one key, whose source is `NO_SOURCE`.
    """
    attributes: dict[Attribute, np.ndarray] = field(default_factory=dict)
    """The model reads these beside the features. An edge's row has its place in `sources`."""
    added_rows: dict[Attribute, np.ndarray] = field(default_factory=dict)
    """In a grown graph these follow `attributes`, for the new nodes or for a patch's edges."""
    clock: Clock | None = None
    times: dict[Owner, np.ndarray] = field(default_factory=dict)
    """Has a moment for each node of some types, and for each edge that counts from some moment."""
    added_times: dict[Owner, np.ndarray] = field(default_factory=dict)
    """These follow `times`, as `added_rows` follow `attributes`."""
    is_checked: bool = False
    """Says that we have made these edges from sound ones."""

    @cached_property
    def relations_with_data(self) -> set[Relation]:
        return {owner for owner, _ in self.attributes if isinstance(owner, Relation)}

    def read(self, attribute: Attribute, places: np.ndarray) -> np.ndarray:
        """Returns the attribute's rows for these node ids, or for the edges at these places."""
        return stored_or_added(self.attributes[attribute], self.added_rows.get(attribute), places)

    def node_times(self, node_type: str, ids: np.ndarray) -> np.ndarray:
        if node_type not in self.times:
            return np.full(len(ids), ALWAYS)
        return stored_or_added(self.times[node_type], self.added_times.get(node_type), ids)

    def own_times(self, node_types: Sequence[str], ids: np.ndarray) -> np.ndarray:
        """A pair has the later of its two nodes' times. A seed with none sees everything."""
        ends = zip(node_types, ids.reshape(len(ids), -1).T, strict=False)
        times = np.maximum.reduce([self.node_times(*end) for end in ends])
        return np.where(times == ALWAYS, LATEST, times)

    def edges_of(self, relation: Relation) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the relation's offsets, sources and patch, as kernels take them."""
        return *self.adjacency[relation], self.patches.get(relation, _NO_VALUES)

    def times_of(self, relation: Relation) -> tuple[np.ndarray, np.ndarray]:
        """Returns the moments of the stored edges and of the patch's. Both may be empty."""
        return self.times.get(relation, _NO_VALUES), self.added_times.get(relation, _NO_VALUES)

    @cached_property
    def labels(self) -> dict[Relation, str]:
        return relation_labels(self.adjacency)

    @cached_property
    def hubs(self) -> dict[Relation, int]:
        """Names the target that has the most edges of each relation."""
        return {
            r: int(np.diff(a.offsets).argmax()) if len(a.sources) else 0
            for r, a in self.adjacency.items()
        }

    @cached_property
    def largest_degrees(self) -> dict[Relation, int]:
        ends = {r: self.adjacency[r].offsets[hub : hub + 2] for r, hub in self.hubs.items()}
        return {relation: int(each[-1] - each[0]) for relation, each in ends.items()}

    def require_sound(self) -> None:
        """Checks all edges for code that trusts them. Our CPU sampler checks those it draws."""
        if self._unsound:
            raise damaged_edges(self._unsound)

    @cached_property
    def _unsound(self) -> Relation | None:
        edges = () if self.is_checked else self.adjacency.items()
        return next((r for r, a in edges if not a.is_sound(self.node_counts[r.source])), None)

    def in_order(self) -> "Graph":
        """Sorts each target's sources, which a subgraph has in the order drawn."""
        ends = {relation: edges.edge_index() for relation, edges in self.adjacency.items()}
        orders: dict[object, np.ndarray] = {
            r: edge_keys(*each).argsort(kind="stable") for r, each in ends.items()
        }
        adjacency = {
            r: Adjacency(offsets, sources[orders[r]])
            for r, (offsets, sources) in self.adjacency.items()
        }
        attributes = {
            key: rows[orders[key.owner]] if key.is_of_edges else rows
            for key, rows in self.attributes.items()
        }
        return Graph(self.node_counts, adjacency, attributes=attributes)

    def degrees(self) -> dict[str, np.ndarray]:
        degrees = {name: np.zeros(count, np.int64) for name, count in self.node_counts.items()}
        for relation, adjacency in self.adjacency.items():
            degrees[relation.target] += np.diff(adjacency.offsets)
        return degrees

    def most_read(self, count: int, ranking: Ranking | None = None) -> dict[str, np.ndarray]:
        """Returns the sorted ids of the `count` nodes that rank highest, by default in degree."""
        sizes = list(self.node_counts.values())
        chosen = np.full(sum(sizes), count > 0)
        if 0 < count < len(chosen):
            reads = np.concatenate(list((ranking or self.degrees)().values()))
            threshold = np.partition(reads, -count)[-count]
            chosen = reads > threshold
            chosen[np.flatnonzero(reads == threshold)[: count - chosen.sum()]] = True
        parts = map(np.flatnonzero, np.split(chosen, np.cumsum(sizes)[:-1]))
        return dict(zip(self.node_counts, parts, strict=True))


def stored_or_added(stored: np.ndarray, added: np.ndarray | None, places: np.ndarray) -> np.ndarray:
    """The added rows have the places after the stored ones."""
    if added is None:
        return stored[places]
    rows = np.empty((len(places), *stored.shape[1:]), stored.dtype)
    is_new = places >= len(stored)
    rows[~is_new] = stored[places[~is_new]]
    rows[is_new] = added[places[is_new] - len(stored)]
    return rows


def edge_keys(sources: np.ndarray | int, targets: np.ndarray) -> np.ndarray:
    """Returns a key per edge that sorts by target and then by source, which is its low half."""
    return (np.asarray(targets, np.int64) << 32) | np.asarray(sources, np.int64)


def without_loops(edges: EdgeList) -> EdgeList:
    kept = edges[0] != edges[1]
    return edges[0][kept], edges[1][kept]


def compress(edge_lists: Sequence[EdgeList], target_count: int) -> Adjacency:
    """Joins edge lists, whose ids must be in range, into one adjacency in memory."""
    keys = np.sort(np.concatenate([edge_keys(*edges) for edges in edge_lists]))
    offsets = np.searchsorted(keys, edge_keys(0, np.arange(target_count + 1)))
    return Adjacency(offsets, keys.astype(np.int32))
