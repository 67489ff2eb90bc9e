"""Turns a subgraph's edges into those that a term reads, with its self-loops and degree weights."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.files.compiled import kept_kernel
from rgat_bench.graph.topology import Adjacency, Relation
from rgat_bench.network.description import Aggregator, Term
from rgat_bench.sampling import kernels
from rgat_bench.sampling.subgraph import Subgraph


class WeightedEdges(NamedTuple):
    adjacency: Adjacency
    weights: np.ndarray | None
    """Holds a float32 for each edge under `Aggregator.NORMALISED`."""


class TermEdges(NamedTuple):
    """Holds the edges that one term reads, as tensors."""

    ends: Tensor  # [2, edges], with sources above targets
    weights: Tensor | None = None


def term_edges(subgraph: Subgraph, device: torch.device | str, term: Term, hops: int) -> TermEdges:
    assert term.relation
    is_normalised = term.aggregator == Aggregator.NORMALISED
    edges, weights = edges_for(subgraph, term.relation, term.self_loops, is_normalised)
    edges = edges.first(subgraph.reached[term.relation.target][hops])
    index = torch.from_numpy(edges.edge_index()).to(device)
    if weights is None:
        return TermEdges(index)
    return TermEdges(index, torch.from_numpy(weights[: len(edges.sources)]).to(device))


def edges_for(
    subgraph: Subgraph, relation: Relation, self_loops: bool, is_normalised: bool
) -> WeightedEdges:
    drawn = edges = subgraph.edges[relation]
    ids = subgraph.nodes[relation.target]
    if self_loops:
        edges = Adjacency(*_with_one_loop_each(*drawn, ids))
    if not is_normalised:
        return WeightedEdges(edges, None)
    whole = subgraph.graph.edges_of(relation)
    return WeightedEdges(edges, _degree_weights(*whole, ids, drawn.offsets, *edges, self_loops))


@kept_kernel()
def _with_one_loop_each(
    offsets: np.ndarray, sources: np.ndarray, ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compares ids, not rows, to find the drawn loops, since a repeated seed has two rows."""
    new_offsets = np.zeros(len(offsets), np.int64)
    new_sources, count = np.empty(len(sources) + len(offsets), np.int32), 0
    for target in range(len(offsets) - 1):
        for source in sources[offsets[target] : offsets[target + 1]]:
            new_sources[count] = source
            count += ids[source] != ids[target]
        new_sources[count] = target
        new_offsets[target + 1] = count = count + 1
    return new_offsets, new_sources[:count]


@kept_kernel(Path(kernels.__file__).read_bytes())
def _degree_weights(
    whole_offsets: np.ndarray,
    whole_sources: np.ndarray,
    patch: np.ndarray,
    ids: np.ndarray,
    drawn_offsets: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    self_loops: bool,
) -> np.ndarray:
    inverse_roots = np.empty(len(ids))
    for row, node in enumerate(ids):
        inverse_roots[row] = kernels.inverse_root(
            whole_offsets, whole_sources, patch, node, self_loops
        )
    weights = np.empty(len(sources), np.float32)
    for target in range(len(offsets) - 1):
        _, stored = kernels.edges_into(whole_offsets, len(whole_sources), patch, ids[target])
        unbiased = stored / max(1, drawn_offsets[target + 1] - drawn_offsets[target])
        for edge in range(offsets[target], offsets[target + 1]):
            scale = 1 if self_loops and sources[edge] == target else unbiased
            weights[edge] = scale * inverse_roots[target] * inverse_roots[sources[edge]]
    return weights
