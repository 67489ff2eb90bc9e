"""R-GAT's neighbour sampler: a node is expanded once, at the first hop that reaches it."""

import hashlib
from dataclasses import dataclass

import numpy as np

from rgat_bench.datasets.graph import Adjacency, Graph, Relation
from rgat_bench.sampling.kernels import ID_BITS, ID_MASK, draw, number
from rgat_bench.sampling.subgraph import Subgraph

OFFICIAL_FANOUTS = (15, 10, 5)


@dataclass(frozen=True)
class NeighbourSampler:
    """Holds no state, so any number of threads may sample at once."""

    graph: Graph
    seed_type: str
    fanouts: tuple[int, ...] = OFFICIAL_FANOUTS
    """The most edges that a node draws from each relation, from the seeds outwards."""
    disjoint: bool = False
    """Whether each seed gets the subgraph that it would get alone."""
    seed: int = 0

    def stream(self, relation: Relation, hop: int) -> int:
        """With a node's id, this is all that decides which edges the node draws."""
        digest = hashlib.sha256(f"{self.seed}/{relation.name}/{hop}".encode()).digest()
        return int.from_bytes(digest[:8], "little") >> 1

    def seed_keys(self, seeds: np.ndarray) -> np.ndarray:
        keys = np.array(seeds, np.int64)
        if len(keys) and not 0 <= keys.min() <= keys.max() < self.graph.node_counts[self.seed_type]:
            raise IndexError(f"seeds {keys.min()} to {keys.max()} are not all in the graph")
        return keys | (np.arange(len(keys)) << ID_BITS) if self.disjoint else keys

    def sample(self, seeds: np.ndarray) -> Subgraph:
        graph = self.graph
        keys = {node_type: np.empty(0, np.int64) for node_type in graph.node_counts}
        keys[self.seed_type] = self.seed_keys(seeds)
        reached = {node_type: [len(known)] for node_type, known in keys.items()}
        degrees = {relation: [np.zeros(1, np.int64)] for relation in graph.adjacency}
        sources = {relation: [np.empty(0, np.int32)] for relation in graph.adjacency}
        frontier = dict(keys)

        for hop, fanout in enumerate(self.fanouts):
            drawn: dict[str, dict[Relation, np.ndarray]] = {node_type: {} for node_type in keys}
            for relation, adjacency in graph.adjacency.items():
                if len(targets := frontier[relation.target]):
                    stream = self.stream(relation, hop)
                    counts, found = draw(*adjacency, targets, fanout, stream)
                    degrees[relation].append(counts)
                    drawn[relation.source][relation] = found
            for node_type, by_relation in drawn.items():
                if by_relation:
                    most_new = graph.node_counts[node_type] * (len(seeds) if self.disjoint else 1)
                    joined = np.concatenate(list(by_relation.values()))
                    keys[node_type], places = number(keys[node_type], joined, most_new)
                    for relation, found in by_relation.items():
                        sources[relation].append(places[: len(found)])
                        places = places[len(found) :]
                frontier[node_type] = keys[node_type][reached[node_type][-1] :]
                reached[node_type].append(len(keys[node_type]))

        edges = {
            relation: Adjacency(np.concatenate(degrees[relation]).cumsum(), np.concatenate(parts))
            for relation, parts in sources.items()
        }
        return Subgraph({name: known & ID_MASK for name, known in keys.items()}, reached, edges)
