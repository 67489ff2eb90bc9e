"""Finds sampled edges in a graph's `edge_index`, so that their attributes can follow them."""

import numpy as np

from rgat_bench.graph.topology import edge_keys


class EdgeIds:
    def __init__(self, edge_index: np.ndarray) -> None:
        keys = edge_keys(*edge_index)
        self._ids = np.argsort(keys, kind="stable")
        self._keys = keys[self._ids]

    def find(
        self, edge_index: np.ndarray, sources: np.ndarray, targets: np.ndarray, rotation: int
    ) -> np.ndarray:
        """Returns the graph's id for each edge of a subgraph, given the ids of its nodes.

        The sampler cannot tell parallel edges apart. Those that one node drew get different ids,
        starting from the one that the random number `rotation` picks.
        """
        local = edge_keys(*edge_index)
        order, ranks = np.argsort(local), np.empty(len(local), np.int64)
        ranks[order] = np.arange(len(local)) - local[order].searchsorted(local[order])
        keys = edge_keys(sources[edge_index[0]], targets[edge_index[1]])
        first, end = self._keys.searchsorted(keys), self._keys.searchsorted(keys, "right")
        return self._ids[first + (ranks + rotation) % (end - first)]
