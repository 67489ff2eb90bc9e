"""Cuts a small part out of the user's graph, on which what we derive is checked."""

from typing import NamedTuple

import numpy as np
import torch

from rgat_bench.graph.source import GraphSource, evenly_spaced
from rgat_bench.graph.telling import Places, ends_of, lonely_seeds, paths_to_every_relation
from rgat_bench.graph.topology import Adjacency, Graph, Relation
from rgat_bench.host.limits import affordable_values
from rgat_bench.importing.probes import Probe

_MAX_VALUES = 8_000_000  # in any one tensor that the module computes on a part
_MIN_ROW_WIDTH = 128
_SPACED_SEEDS, _FANOUT = 32, 4


class Part(NamedTuple):
    probe: Probe
    nodes: dict[str, np.ndarray]
    """Has the graph's id of each of the probe's nodes."""
    is_whole: bool
    max_rows: int
    """A check can afford this many nodes, and as many edges."""

    @classmethod
    def of(
        cls, dataset: GraphSource, graph: Graph, seed_type: str, hops: int, row_width: int
    ) -> "Part":
        """Is the whole graph if that is small. `graph` has the attributes that the module takes."""
        max_rows = affordable_values(_MAX_VALUES) // max(row_width, _MIN_ROW_WIDTH)
        edge_counts = {relation: len(each.sources) for relation, each in graph.adjacency.items()}
        is_whole = max(sum(graph.node_counts.values()), sum(edge_counts.values())) <= max_rows
        if is_whole:
            nodes = {name: np.arange(count) for name, count in graph.node_counts.items()}
            places = {relation: np.arange(count) for relation, count in edge_counts.items()}
        else:
            nodes, places = _neighbourhoods(graph, seed_type, hops, max_rows)
        edge_index = {}
        for relation, own in places.items():
            sources, targets = ends_of(graph, relation, own)
            ends = (
                nodes[relation.source].searchsorted(sources),
                nodes[relation.target].searchsorted(targets),
            )
            edge_index[relation] = torch.from_numpy(np.stack(ends))
        rows: dict[str | Relation, np.ndarray] = dict([*nodes.items(), *places.items()])
        x = {name: dataset.given_rows(name)(ids) for name, ids in nodes.items()}
        attributes = {
            key: torch.from_numpy(values[rows[key.owner]])
            for key, values in graph.attributes.items()
        }
        return cls(Probe(x, edge_index, attributes), nodes, is_whole, max_rows)


def _neighbourhoods(
    graph: Graph, seed_type: str, hops: int, max_rows: int
) -> tuple[dict[str, np.ndarray], Places]:
    """Follows a few edges of each node, for as many of the hops as stay small."""
    reaching, places = paths_to_every_relation(graph, seed_type)
    # A type or a relation that no seed reaches must still not look empty.
    places = {
        r: np.union1d(own, evenly_spaced(len(graph.adjacency[r].sources), 2))
        for r, own in places.items()
    }
    spaced = min(_SPACED_SEEDS, max_rows // (_FANOUT + 1))
    telling = np.array([*reaching, *lonely_seeds(graph, seed_type)], np.int64)
    seeds = np.union1d(telling, evenly_spaced(graph.node_counts[seed_type], spaced))
    first_nodes = {name: evenly_spaced(count, 2) for name, count in graph.node_counts.items()}
    first_nodes[seed_type] = np.union1d(first_nodes[seed_type], seeds)
    nodes = _with_ends(graph, first_nodes, places)
    for _ in range(hops):
        more = {
            r: np.union1d(own, _some_edges(graph.adjacency[r], nodes[r.target]))
            for r, own in places.items()
        }
        if sum(map(len, more.values())) > max_rows:
            break
        nodes = _with_ends(graph, nodes, more)
        places = more
    return nodes, places


def _some_edges(edges: Adjacency, targets: np.ndarray) -> np.ndarray:
    starts = edges.offsets[targets]
    degrees = (edges.offsets[targets + 1] - starts)[:, None]
    places = starts[:, None] + degrees * np.arange(_FANOUT) // _FANOUT
    return places[degrees[:, 0] > 0].ravel()


def _with_ends(graph: Graph, nodes: dict[str, np.ndarray], places: Places) -> dict[str, np.ndarray]:
    nodes = dict(nodes)
    for relation, own in places.items():
        for name, ids in zip(
            (relation.source, relation.target), ends_of(graph, relation, own), strict=True
        ):
            nodes[name] = np.union1d(nodes[name], ids)
    return nodes
