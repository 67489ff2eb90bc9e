"""Computes the reference model's logits in float64, on a given subgraph and in bounded memory."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rgat_bench.graph.balancing import PlainView
from rgat_bench.graph.features import FeatureTable, RowReader
from rgat_bench.graph.source import GraphSource
from rgat_bench.host.limits import affordable_values
from rgat_bench.models.base import WHOLE_GRAPH, AsOf, Model
from rgat_bench.options.settings import EVERY_EDGE
from rgat_bench.sampling.sampler import NeighbourSampler
from rgat_bench.sampling.subgraph import Subgraph

# These count feature values. One seed of the official model reads about 2.6 million.
_VALUES_AT_ONCE, _VALUES_PER_BATCH = 20_000_000, 160_000_000
_VALUES_PER_EDGE = 128  # an edge's message takes memory too
_MIN_COMPARED = 8


class Oracle:
    def __init__(
        self,
        model: Model,
        features: Mapping[str, RowReader],
        every_node: Tensor | None = None,
        as_of: AsOf | None = None,
    ) -> None:
        """`every_node` has the logits of a pass over the whole graph, which need no subgraph.

        For a graph with times, `as_of` takes its place.
        """
        self._as_of = as_of
        self._model = model
        self._schema = model.schema
        self._features = dict(features)
        self.classes = model.shape.classes
        self._every_node = every_node
        self._values_at_once = affordable_values(_VALUES_AT_ONCE)

    @property
    def ignores_draws(self) -> bool:
        return self._every_node is not None or self._as_of is not None

    def places_to_compare(self, subgraph: Subgraph) -> np.ndarray:
        """Returns every seed's place or, if that would take long, evenly spaced ones."""
        seeds = subgraph.reached[self._schema.seed_type][0]
        affordable = max(_MIN_COMPARED, _VALUES_PER_BATCH // self._cost_of_a_seed(subgraph))
        return np.linspace(0, seeds - 1, min(seeds, affordable), dtype=np.int64)

    def logits(self, subgraph: Subgraph, places: np.ndarray) -> Tensor:
        if self._as_of:
            seed_type = self._schema.seed_type
            return self._as_of(
                subgraph.seeds(seed_type)[places], subgraph.moments_of(seed_type)[places]
            ).double()
        if self._every_node is not None:
            return self._every_node[subgraph.seeds(self._schema.seed_type)[places]].double()
        size = max(1, self._values_at_once // self._cost_of_a_seed(subgraph))
        if size >= subgraph.reached[self._schema.seed_type][0]:
            return self._whole(subgraph)[places]
        pieces = (places[start : start + size] for start in range(0, len(places), size))
        return torch.cat([self._whole(self._reached_from(subgraph, piece)) for piece in pieces])

    @torch.no_grad()
    def _whole(self, subgraph: Subgraph) -> Tensor:
        rows = {name: self._features[name](ids).double() for name, ids in subgraph.nodes.items()}
        return self._model(subgraph, rows, self._schema.seed_type).double()

    def _cost_of_a_seed(self, subgraph: Subgraph) -> int:
        """Is next to nothing if the whole subgraph can or must be computed at once."""
        is_at_once = self.ignores_draws or not self._model.is_local
        if is_at_once or self._values(subgraph) <= self._values_at_once:
            return 1
        some = np.arange(min(_MIN_COMPARED, subgraph.reached[self._schema.seed_type][0]))
        return self._values(self._reached_from(subgraph, some)) // len(some)

    def _values(self, subgraph: Subgraph) -> int:
        edges = sum(len(sources) for _, sources in subgraph.edges.values())
        widths = self._schema.widths
        widest = self._model.widest_row
        rows = (len(ids) * max(widths[name], widest) for name, ids in subgraph.nodes.items())
        return sum(rows) + _VALUES_PER_EDGE * edges

    def _reached_from(self, subgraph: Subgraph, places: np.ndarray) -> Subgraph:
        """Cuts out what some of the seeds reach. Every node keeps the edges that it drew."""
        hops = len(subgraph.reached[self._schema.seed_type]) - 1
        sampler = NeighbourSampler(
            subgraph.as_graph(), self._schema.seed_type, (EVERY_EDGE,) * hops
        )
        part = sampler.sample(places)
        nodes = {name: subgraph.nodes[name][rows] for name, rows in part.nodes.items()}
        placed = {r: subgraph.places[r][edges] for r, edges in part.places.items()}
        groups = {name: own[part.nodes[name]] for name, own in subgraph.groups.items()}
        return replace(
            subgraph,
            nodes=nodes,
            reached=part.reached,
            edges=part.edges,
            places=placed,
            groups=groups,
        )


def oracle_for(plain: Model, dataset: GraphSource, features: Mapping[str, RowReader]) -> Oracle:
    """`plain` comes from `Model.as_oracle`."""
    if plain.plan == WHOLE_GRAPH and dataset.clock:
        return Oracle(plain, features, as_of=plain.outputs_as_of(dataset, features))
    if plain.plan == WHOLE_GRAPH:
        return Oracle(plain, features, plain.whole_graph_output(dataset, features))
    return Oracle(plain, features)


def thorough_oracle(plain: Model, dataset: GraphSource) -> Oracle:
    """Avoids subgraphs if it can, and prefers the user's own object to our tables."""
    features = given_rows(dataset)
    if dataset.clock:
        return Oracle(plain, features, as_of=plain.outputs_as_of(dataset, features))
    if (every_node := plain.output_as_given(dataset)) is None:
        every_node = plain.whole_graph_output(dataset, features)
    return Oracle(plain, features, every_node)


def given_rows(dataset: GraphSource) -> dict[str, RowReader]:
    return {name: dataset.given_rows(name) for name in dataset.schema.widths}


def stored_rows(tables: Mapping[str, FeatureTable]) -> dict[str, RowReader]:
    """Reads the rows in the form that the backend has read them in."""
    used = {n: t.as_used() if isinstance(t, PlainView) else t for n, t in tables.items()}
    return {name: table.reader() for name, table in used.items()}
