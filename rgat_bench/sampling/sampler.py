"""Implements R-GAT's neighbour sampler, which expands a node once, at the first hop to reach it."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.errors import InputError
from rgat_bench.graph.clock import LATEST
from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Adjacency, Graph, Relation, damaged_edges
from rgat_bench.host.devices import is_gpu
from rgat_bench.host.forks import cached_property
from rgat_bench.options.settings import EVERY_EDGE, OFFICIAL_FANOUTS
from rgat_bench.sampling.kernels import ID_BITS, ID_MASK, NO_LIMIT, draw, number
from rgat_bench.sampling.subgraph import Subgraph

BATCH_NUMBER: ContextVar[int | None] = ContextVar("batch_number", default=None)
"""Seeds fresh draws. Batches are numbered as they are formed, so thread timing changes nothing."""
_NO_MOMENTS = np.empty(0, np.int64)
_UNNUMBERED = itertools.count(-1, -1)
Timer = Callable[[str], AbstractContextManager]


def batch_number() -> int:
    """Returns this thread's batch number. A thread that has none gets a new one at each call."""
    number = BATCH_NUMBER.get()
    return next(_UNNUMBERED) if number is None else number


class Sampled(NamedTuple):
    subgraph: Subgraph
    features: dict[str, FeatureTable]
    """These are the nodes' feature rows, in their stored format, on the device."""


@dataclass(frozen=True)
class NeighbourSampler:
    """Holds no state, so any number of threads may sample at once."""

    graph: Graph
    seed_type: str
    fanouts: tuple[int, ...] = OFFICIAL_FANOUTS
    """A node draws at most this many edges per relation, at each hop from the seeds outwards."""
    disjoint: bool = False
    """If true, each seed gets the subgraph that it would get alone."""
    seed: int = 0
    fresh: bool = False
    """If true, each batch draws anew. Otherwise a node always draws the same edges at a hop."""

    limits: tuple[int, ...] = field(init=False, compare=False)
    """These are the fan-outs, except that a hop which keeps every edge has no limit."""

    def __post_init__(self) -> None:
        limits = (NO_LIMIT if fanout == EVERY_EDGE else fanout for fanout in self.fanouts)
        object.__setattr__(self, "limits", tuple(limits))
        if type(self) is not NeighbourSampler:  # a framework or a GPU reads the edges unchecked
            self.graph.require_sound()
            if self.graph.clock:
                raise InputError("--time-attribute needs --sampler builtin")
            if attribute := next(iter(self.graph.attributes), None):
                raise InputError(f"the model reads {attribute}, which needs --sampler builtin")
        if EVERY_EDGE in self.fanouts:  # backends size their memory by the fan-outs
            counts = (self._largest_degree if n == EVERY_EDGE else n for n in self.fanouts)
            object.__setattr__(self, "fanouts", tuple(counts))

    @property
    def _largest_degree(self) -> int:
        return max(1, *self.graph.largest_degrees.values())

    @cached_property
    def keeps_every_edge(self) -> bool:
        return not drops_edges(self.graph, self.seed_type, self.fanouts)

    def on_grown(self, graph: Graph) -> "NeighbourSampler":
        return NeighbourSampler(
            graph, self.seed_type, self.limits, self.disjoint, self.seed, self.fresh
        )

    def salt(self) -> int:
        """Returns the value mixed into every random stream of this thread's current batch."""
        return _hashed(f"batch {batch_number()}") if self.fresh else 0

    def stream(self, relation: Relation, hop: int) -> int:
        """Returns the random stream that, with a node's id and the salt, decides its edges."""
        return _hashed(f"{self.seed}/{self.graph.labels[relation]}/{hop}")

    def seed_keys(self, seeds: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        keys = np.array(seeds, np.int64)
        if len(keys) and not 0 <= keys.min() <= keys.max() < self.graph.node_counts[self.seed_type]:
            raise IndexError(f"seeds {keys.min()} to {keys.max()} are not all in the graph")
        groups = np.arange(len(keys)) if self.disjoint else groups
        return keys if groups is None else keys | groups << ID_BITS

    def groups_in_time(
        self, count: int, calls: np.ndarray | None, times: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each seed's group, and each group's moment. Only seeds of one call share one."""
        moments = np.full(count, LATEST) if times is None else np.ascontiguousarray(times)
        if self.disjoint or count == 1:
            return np.arange(count), moments
        distinct, groups = np.unique(moments, return_inverse=True)
        if calls is None:
            return groups, distinct
        _, firsts, groups = np.unique(groups | calls << ID_BITS, True, True)
        return groups, moments[firsts]

    def draw(
        self, relation: Relation, targets: np.ndarray, hop: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns how many edges each target draws, and their sources. All nodes are keys."""
        return self._own_draws(relation, targets, hop, self.salt(), gives_places=False)

    def edge_places(self, subgraph: Subgraph, relation: Relation) -> np.ndarray:
        """Returns each sampled edge's place in the graph's `sources`, so that data can follow it.

        Our draws depend only on the node, the hop and the batch's number, so this repeats them.
        """
        is_ours = type(self) in (NeighbourSampler, SamplerOnGpu)
        if not is_ours or (self.fresh and BATCH_NUMBER.get() is None):
            raise InputError("only our own sampler, in a numbered batch, can place its edges")
        ids = subgraph.keys_of(relation.target)
        ends = [0, *subgraph.reached[relation.target][:-1]]
        frontiers = enumerate(ids[start:end] for start, end in pairwise(ends))
        draws = (
            self._own_draws(relation, new, hop, self.salt(), True, subgraph.moments)
            for hop, new in frontiers
        )
        return np.concatenate([np.empty(0, np.int64), *(places for _, places in draws)])

    def _own_draws(
        self,
        relation: Relation,
        targets: np.ndarray,
        hop: int,
        salt: int,
        gives_places: bool,
        moments: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        graph = self.graph
        edges = *graph.edges_of(relation), *graph.times_of(relation)
        sources = graph.node_counts[relation.source]
        when = (
            _NO_MOMENTS if moments is None else moments,
            bool(graph.clock and graph.clock.takes_latest),
        )
        stream = self.stream(relation, hop) ^ salt
        if graph.clock and moments is None:
            raise InputError("only `sample` can draw from a graph that has times")
        try:
            return draw(*edges, sources, targets, *when, self.fanouts[hop], stream, gives_places)
        except IndexError:
            raise damaged_edges(relation) from None

    def load(
        self,
        nodes: np.ndarray,
        batch_size: int,
        features: Mapping[str, FeatureTable],
        device: str,
        timed: Timer = nullcontext,
    ) -> Iterator[Sampled]:
        """Samples, fetches and copies each batch of `nodes`, in order."""
        for start in range(0, len(nodes), batch_size):
            with timed("sample"):
                subgraph = self.sample(nodes[start : start + batch_size])
            with timed("fetch"):
                rows = {
                    name: features[name].select(torch.from_numpy(ids), is_gpu(device)).to(device)
                    for name, ids in subgraph.nodes.items()
                }
            yield Sampled(subgraph, rows)

    def sample(
        self, seeds: np.ndarray, groups: np.ndarray | None = None, times: np.ndarray | None = None
    ) -> Subgraph:
        """With a group's number for each seed, each group gets the subgraph that it would alone.

        `times` has a moment for each seed. Without it, they see the whole graph.
        """
        graph = self.graph
        moments = None
        if graph.clock:
            groups, moments = self.groups_in_time(len(seeds), groups, times)
        copies = len(seeds) if self.disjoint or groups is not None else 1
        keys = {node_type: np.empty(0, np.int64) for node_type in graph.node_counts}
        keys[self.seed_type] = self.seed_keys(seeds, groups)
        reached = {node_type: [len(known)] for node_type, known in keys.items()}
        degrees = {relation: [np.zeros(1, np.int64)] for relation in graph.adjacency}
        sources = {relation: [np.empty(0, np.int32)] for relation in graph.adjacency}
        frontier = dict(keys)
        edge_places = {relation: [np.empty(0, np.int64)] for relation in graph.relations_with_data}

        def draw_edges(relation: Relation, hop: int) -> tuple[np.ndarray, np.ndarray]:
            targets = frontier[relation.target]
            if relation not in edge_places and moments is None:
                return self.draw(relation, targets, hop)
            same_draws = partial(
                self._own_draws, relation, targets, hop, self.salt(), moments=moments
            )
            if relation in edge_places:
                edge_places[relation].append(same_draws(gives_places=True)[1])
            return same_draws(gives_places=False)

        # Each array is freed as soon as it is used, since a large batch needs many megabytes.
        for hop in range(len(self.fanouts)):
            for node_type in keys:
                sending = [r for r in sources if r.source == node_type and len(frontier[r.target])]
                if sending:
                    counts, found = zip(*(draw_edges(r, hop) for r in sending), strict=True)
                    sizes = list(map(len, found))
                    joined = np.concatenate(found)
                    del found
                    max_new = graph.node_counts[node_type] * copies
                    keys[node_type], places = number(keys[node_type], joined, max_new)
                    del joined
                    for relation, drawn, size in zip(sending, counts, sizes, strict=True):
                        degrees[relation].append(drawn)
                        sources[relation].append(places[:size])
                        places = places[size:]
            for node_type, known in keys.items():
                frontier[node_type] = known[reached[node_type][-1] :]
                reached[node_type].append(len(known))

        edges = {
            r: Adjacency(np.concatenate(degrees.pop(r)).cumsum(), np.concatenate(sources.pop(r)))
            for r in graph.adjacency
        }
        reaching = {} if groups is None else {name: k >> ID_BITS for name, k in keys.items()}
        for known in keys.values():
            known &= ID_MASK
        placed = {relation: np.concatenate(parts) for relation, parts in edge_places.items()}
        return Subgraph(graph, keys, reached, edges, placed, reaching, moments)


class SamplerOnGpu(NeighbourSampler):
    """Tells a backend to draw these same edges on the GPU. Called here, it draws on the CPU."""


def drops_edges(graph: Graph, seed_type: str, fanouts: tuple[int, ...]) -> bool:
    frontier = {seed_type}
    limits = []
    for fanout in fanouts:
        drawn = [relation for relation in graph.adjacency if relation.target in frontier]
        limits += [(relation, fanout) for relation in drawn if fanout != EVERY_EDGE]
        frontier = {relation.source for relation in drawn}
    # The mean degree often settles it, without a read of every node's.
    return any(
        len(graph.adjacency[r].sources) > fanout * graph.node_counts[r.target]
        for r, fanout in limits
    ) or any(graph.largest_degrees[relation] > fanout for relation, fanout in limits)


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") >> 1
