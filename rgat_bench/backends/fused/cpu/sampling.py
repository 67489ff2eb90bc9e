"""Samples a whole batch in compiled code. It draws what `NeighbourSampler.sample` does."""

from typing import Any

import numpy as np
from numba import njit

from rgat_bench.backends.fused.cpu.memory import give_back, take, take_zeroed
from rgat_bench.backends.fused.cpu.patching import (
    all_patches,
    find_grown_edges,
    keep_keys,
    make_patches,
    most_latest,
    node_count,
    stored_edges,
)
from rgat_bench.backends.fused.cpu.pointers import as_array, at, compiled
from rgat_bench.backends.fused.cpu.records import Edges, Nodes
from rgat_bench.sampling.kernels import (
    ID_BITS,
    ID_MASK,
    find_edges,
    keep_edges_until,
    number_in,
    pick_edges,
    read_sources,
    table_bits,
)

_FEW_DRAWS = 2


@compiled
def sample(batch: Any, seeds: np.ndarray, groups: np.ndarray, salt: int, max_edges: int) -> int:
    """Fills in the batch's nodes and edges, and returns the number of edges.

    It stops once that, or the size of a relation's patches, exceeds `max_edges`. It raises
    IndexError for a value out of range. With no `groups`, all seeds share their nodes.
    """
    graph = batch.graph
    space = batch.subgraph_space
    edges = 0
    batch.nodes = take_zeroed(space, Nodes, graph.type_count)
    batch.edges = take(space, Edges, graph.relation_count)
    for node_type in range(graph.type_count):
        batch.nodes[node_type].reached = take_zeroed(space, np.int64, graph.hops + 1)
    for relation in range(graph.relation_count):
        batch.edges[relation] = Edges(offsets=take_zeroed(space, np.int64, 1), sources=0, places=0)
        if batch.growth and not make_patches(batch, relation, max_edges):
            return max_edges + 1
    first = batch.nodes[graph.seed_type]
    group_count = 1
    first.ids = take(space, np.int64, len(seeds))
    first.reached[0] = len(seeds)
    for row in range(len(seeds)):
        if not 0 <= seeds[row] < node_count(batch, graph.seed_type):
            raise IndexError
        group = groups[row] if len(groups) else 0
        first.ids[row] = seeds[row] | group << ID_BITS
        group_count = max(group_count, group + 1)

    spans = take(space, np.int64, graph.relation_count)
    for hop in range(graph.hops):
        for relation in range(graph.relation_count):
            spans[relation] = _find_edges(batch, relation, hop)
            edges += _drawn_at(batch, relation, hop)
        if edges > max_edges:
            return edges
        for node_type in range(graph.type_count):
            _draw_sources(batch, node_type, hop, spans, salt, group_count)
    for node_type in range(graph.type_count if group_count > 1 else 0):
        if batch.moments or (batch.growth and batch.growth.call_count > 1):
            keep_keys(batch, node_type)
        ids = batch.nodes[node_type].ids
        for row in range(batch.nodes[node_type].reached[graph.hops]):
            ids[row] &= ID_MASK
    return edges


@compiled
def _frontier(batch: Any, relation: int, hop: int) -> tuple[int, int]:
    reached = batch.nodes[batch.graph.relations[relation].target_type].reached
    return reached[hop - 1] if hop else 0, reached[hop]


@compiled
def _drawn_at(batch: Any, relation: int, hop: int) -> int:
    start, end = _frontier(batch, relation, hop)
    return batch.edges[relation].offsets[end] - batch.edges[relation].offsets[start]


@compiled
def _drawn_before(batch: Any, relation: int, hop: int) -> int:
    return batch.edges[relation].offsets[_frontier(batch, relation, hop)[0]]


@njit(inline="always")  # a function that counts no references cannot return an array
def _frontier_keys(batch: Any, relation: int, hop: int) -> np.ndarray:
    start, end = _frontier(batch, relation, hop)
    ids = batch.nodes[batch.graph.relations[relation].target_type].ids
    return as_array(at(np.int64, ids + 8 * start), end - start)


@compiled
def _find_edges(batch: Any, relation: int, hop: int) -> Any:
    """Extends the relation's offsets over the frontier, and returns where the nodes' edges lie."""
    graph = batch.graph
    edges = batch.edges[relation]
    start, end = _frontier(batch, relation, hop)
    spans = take(batch.subgraph_space, np.int64, 2 * (end - start))
    frontier = _frontier_keys(batch, relation, hop)
    if batch.growth:
        find_grown_edges(batch, relation, hop, frontier, spans)
    else:
        offsets, sources = stored_edges(batch, relation)
        no_patch = all_patches(batch, relation)
        found = as_array(spans, 2 * len(frontier))
        find_edges(offsets, len(sources), no_patch, frontier, found)
        if graph.relations[relation].has_times and batch.moments:
            times = as_array(graph.relations[relation].times, len(sources))
            moments = as_array(batch.moments, batch.nodes[graph.seed_type].reached[0])
            keep_edges_until(times, no_patch, frontier, moments, most_latest(batch, hop), found)
    edges.offsets = ends = _extended(
        batch.subgraph_space, np.int64, edges.offsets, start + 1, end - start
    )
    for row in range(end - start):
        ends[start + row + 1] = ends[start + row] + min(graph.fanouts[hop], spans[2 * row + 1])
    return spans


@compiled
def _draw_sources(batch: Any, node_type: int, hop: int, spans: Any, salt: int, groups: int) -> None:
    """Draws the edges of every relation from this type, and numbers their sources."""
    graph = batch.graph
    space = batch.subgraph_space
    nodes = batch.nodes[node_type]
    total, targets = 0, 0
    for relation in range(graph.relation_count):
        if graph.relations[relation].source_type == node_type:
            start, end = _frontier(batch, relation, hop)
            total = total + _drawn_at(batch, relation, hop)
            targets = targets + end - start
    nodes.reached[hop + 1] = known = nodes.reached[hop]
    if not total:
        return
    # Where nothing is computed for a node and few are drawn twice, it is cheaper to list it twice.
    # But where each target draws few, as of journals, a few repeats make projecting first pay.
    possible = groups * node_count(batch, node_type)
    is_computed = hop < batch.network.computed_hops or hop + 1 < graph.hops
    is_numbered = is_computed or possible < total or total < _FEW_DRAWS * targets
    room = min(total, possible)
    nodes.ids = _extended(space, np.int64, nodes.ids, known, room)
    for relation in range(graph.relation_count):
        if graph.relations[relation].source_type == node_type:
            edges = batch.edges[relation]
            earlier = _drawn_before(batch, relation, hop)
            count = _drawn_at(batch, relation, hop)
            edges.sources = _extended(space, np.int32, edges.sources, earlier, count)
            if graph.relations[relation].has_data:
                edges.places = _extended(space, np.int64, edges.places, earlier, count)

    lasting = space.free  # what is taken from here on is given back
    drawn = take(space, np.int64, total) if is_numbered else at(np.int64, nodes.ids + 8 * known)
    _draw_keys(batch, node_type, hop, spans, salt, drawn)
    places = at(np.int32, 0)
    nodes.reached[hop + 1] = known + total
    if is_numbered:
        places = take(space, np.int32, total)
        slots = 1 << table_bits(known + room)
        keys = as_array(nodes.ids, known + room)
        table = take(space, np.int32, slots)
        nodes.reached[hop + 1] = number_in(
            keys, known, as_array(drawn, total), as_array(table, slots), as_array(places, total)
        )
    done = 0
    for relation in range(graph.relation_count):
        if graph.relations[relation].source_type == node_type:
            listed = batch.edges[relation].sources
            count = _drawn_at(batch, relation, hop)
            earlier = _drawn_before(batch, relation, hop)
            for edge in range(count):
                listed[earlier + edge] = places[done + edge] if places else known + done + edge
            done += count
    give_back(space, lasting)


@compiled
def _draw_keys(batch: Any, node_type: int, hop: int, spans: Any, salt: int, drawn: Any) -> None:
    graph = batch.graph
    fanout = batch.graph.fanouts[hop]
    done = 0
    for relation in range(graph.relation_count):
        stored = graph.relations[relation]
        if stored.source_type == node_type:
            frontier = _frontier_keys(batch, relation, hop)
            where = as_array(at(np.int64, spans[relation]), 2 * len(frontier))
            own = as_array(at(np.int64, drawn + 8 * done), _drawn_at(batch, relation, hop))
            pick_edges(frontier, where, fanout, stored.streams[hop] ^ salt, own)
            earlier = _drawn_before(batch, relation, hop)
            for edge in range(len(own) if stored.has_data else 0):
                batch.edges[relation].places[earlier + edge] = own[edge]
            _, sources = stored_edges(batch, relation)
            patch = all_patches(batch, relation)
            read_sources(sources, patch, node_count(batch, node_type), frontier, where, fanout, own)
            done += len(own)


@compiled
def _extended(space: Any, kind: Any, values: Any, count: int, more: int) -> Any:
    if not more:
        return values
    copy = take(space, kind, count + more)
    for place in range(count):
        copy[place] = values[place]
    return copy
