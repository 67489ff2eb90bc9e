"""Computes the plain model's logits in float64, on a given subgraph and in bounded memory."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rgat_bench.graph.features import FeatureTable
from rgat_bench.graph.topology import Adjacency, Graph
from rgat_bench.models.base import Model
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph
from rgat_bench.settings import EVERY_EDGE

# These count feature values. One seed of the official model reads about 2.6 million.
_VALUES_AT_ONCE, _VALUES_PER_BATCH = 20_000_000, 160_000_000
_VALUES_PER_EDGE = 128  # an edge's message takes memory too
_MIN_COMPARED = 8


class Oracle:
    def __init__(self, model: Model, features: Mapping[str, FeatureTable]) -> None:
        self._model, self._schema, self._features = model, model.schema, dict(features)
        self.classes = model.shape.classes

    def places_to_compare(self, subgraph: Subgraph) -> np.ndarray:
        """Returns every seed's place or, if that would take long, evenly spaced ones."""
        seeds = subgraph.reached[self._schema.seed_type][0]
        affordable = max(_MIN_COMPARED, _VALUES_PER_BATCH // self._cost_of_a_seed(subgraph))
        return np.linspace(0, seeds - 1, min(seeds, affordable), dtype=np.int64)

    def logits(self, subgraph: Subgraph, places: np.ndarray) -> Tensor:
        size = max(1, _VALUES_AT_ONCE // self._cost_of_a_seed(subgraph))
        if size >= subgraph.reached[self._schema.seed_type][0]:
            return self._whole(subgraph)[places]
        pieces = (places[start : start + size] for start in range(0, len(places), size))
        return torch.cat([self._whole(self._reached_from(subgraph, piece)) for piece in pieces])

    @torch.no_grad()
    def _whole(self, subgraph: Subgraph) -> Tensor:
        rows = {
            name: self._features[name].read(torch.from_numpy(ids), torch.float64)
            for name, ids in subgraph.nodes.items()
        }
        return self._model(subgraph, rows, self._schema.seed_type)

    def _cost_of_a_seed(self, subgraph: Subgraph) -> int:
        """Is next to nothing if the whole subgraph can or must be computed at once."""
        if not self._model.depends_only_on_reach or self._values(subgraph) <= _VALUES_AT_ONCE:
            return 1
        some = np.arange(min(_MIN_COMPARED, subgraph.reached[self._schema.seed_type][0]))
        return self._values(self._reached_from(subgraph, some)) // len(some)

    def _values(self, subgraph: Subgraph) -> int:
        edges = sum(len(sources) for _, sources in subgraph.edges.values())
        rows = (len(ids) * self._schema.widths[name] for name, ids in subgraph.nodes.items())
        return sum(rows) + _VALUES_PER_EDGE * edges

    def _reached_from(self, subgraph: Subgraph, places: np.ndarray) -> Subgraph:
        """Cuts out what some of the seeds reach. Every node keeps the edges that it drew."""
        hops = len(subgraph.reached[self._schema.seed_type]) - 1
        sampler = NeighbourSampler(as_graph(subgraph), self._schema.seed_type, (EVERY_EDGE,) * hops)
        part = sampler.sample(places)
        nodes = {name: subgraph.nodes[name][rows] for name, rows in part.nodes.items()}
        return replace(part, graph=subgraph.graph, nodes=nodes)


def as_graph(subgraph: Subgraph) -> Graph:
    """Treats a subgraph's rows as the nodes of a graph. A type without any gets one."""
    counts = {name: max(1, len(ids)) for name, ids in subgraph.nodes.items()}
    adjacency = {
        r: Adjacency(np.pad(offsets, (0, counts[r.target] + 1 - len(offsets)), "edge"), sources)
        for r, (offsets, sources) in subgraph.edges.items()
    }
    return Graph(counts, adjacency)
