"""Gives a term of GCN its factors: one for each node's degree, and one for the edges not drawn."""

from typing import Any

import numpy as np

from rgat_bench.backends.fused.cpu.memory import take
from rgat_bench.backends.fused.cpu.patching import edge_times, moment_of, patch_of, stored_edges
from rgat_bench.backends.fused.cpu.pointers import compiled
from rgat_bench.sampling.kernels import (
    ID_MASK,
    degree_until,
    edges_into,
    inverse_root,
    inverse_root_of_span,
)


@compiled
def weigh_by_degree(batch: Any, output: Any, bound: Any, stored: Any) -> None:
    nodes = batch.nodes[stored.target_type]
    count = nodes.reached[output.update.hops + 1]
    size = count if batch.edges else batch.graph.node_counts[stored.target_type]
    kept = bound.term.edges
    if not (batch.edges or stored.has_times):
        bound.inverse_roots = kept.inverse_roots
        return
    bound.inverse_roots = take(batch.space, np.float32, size)
    if batch.edges:
        bound.corrections = take(batch.space, np.float32, output.length)
    if stored.has_times and kept.loop_weights:
        bound.loop_weights = take(batch.space, np.float32, size)
    keys = nodes.keys if nodes.keys else nodes.ids
    is_unchanged = not (stored.has_times or batch.growth)
    for row in range(count):
        if is_unchanged and row >= output.length:
            bound.inverse_roots[row] = kept.inverse_roots[keys[row] & ID_MASK]
            continue
        degree = _write_factors(batch, bound, keys[row], row if batch.edges else keys[row])
        if batch.edges and row < output.length:
            drawn = bound.edges.offsets[row + 1] - bound.edges.offsets[row]
            bound.corrections[row] = degree / max(1, drawn)


@compiled
def _write_factors(batch: Any, bound: Any, key: int, row: int) -> int:
    """Returns the node's degree, as the seeds that reached it see that."""
    relation = bound.term.relation
    has_one_loop = bound.term.self_loops != 0
    kept = bound.term.edges
    node = key & ID_MASK
    offsets, sources = stored_edges(batch, relation)
    patch = patch_of(batch, relation, key)
    first, degree = edges_into(offsets, len(sources), patch, node)
    is_stored = node < len(offsets) - 1 and (first < len(sources) or not len(patch))
    if not batch.graph.relations[relation].has_times:
        bound.inverse_roots[row] = (
            kept.inverse_roots[node]
            if is_stored
            else inverse_root(offsets, sources, patch, node, has_one_loop)
        )
        return degree
    times, patch_times = edge_times(batch, relation, key)
    degree = degree_until(times, patch_times, first, degree, moment_of(batch, key))
    if not is_stored:
        root = inverse_root_of_span(sources, patch, first, degree, node, has_one_loop)
        bound.inverse_roots[row] = root
        return degree
    bound.inverse_roots[row] = kept.inverse_roots[first + node + degree]
    if bound.loop_weights:
        bound.loop_weights[row] = kept.loop_weights[first + node + degree]
    return degree
