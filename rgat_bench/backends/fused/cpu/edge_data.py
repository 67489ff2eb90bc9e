"""Reads the weights, types and features of a target's edges, in compiled code.

`bound` is a `records.BoundTerm`, and `scratch` is the thread's `memory.Scratch`. A target's edges
are those that the tile lists from `first` on, of which an added self-loop is the last.
"""

from typing import Any

import numpy as np

from rgat_bench.backends.fused.cpu.kernels.attention import HEAD_GROUP
from rgat_bench.backends.fused.cpu.pointers import at, compiled
from rgat_bench.backends.fused.cpu.records import CONSTANT_LOOP, MEAN_LOOP


@compiled
def list_by_rules(bound: Any, scratch: Any, node: int, first: int) -> int:
    """Lists the edges that count, with their places and their weights. Returns their number."""
    data = bound.term.edges
    edges = bound.edges
    ids = bound.ids
    listed = scratch.source_rows.nodes
    places = scratch.edge_places
    scales = scratch.source_rows.scales
    sources = edges.sources
    drawn_places = edges.places
    types = data.types
    wanted = data.wanted_type
    end = first
    own = ids[node] if ids else node
    drops_loops = data.drops_loops
    for edge in range(edges.offsets[node], edges.offsets[node + 1]):
        listed[end] = source = sources[edge]
        places[end] = place = drawn_places[edge] if drawn_places else edge
        if types:
            end += types[place] == wanted
        else:
            end += not drops_loops or (ids[source] if ids else source) != own
    weights = data.weights
    for edge in range(first, end):
        scales[edge] = weights[places[edge]] if weights else np.float32(1)
    if bound.term.self_loops:
        listed[end] = node
        if bound.loop_weights:
            scales[end] = bound.loop_weights[node]
        else:
            scales[end] = data.loop_weights[own] if data.loop_weights else data.loop_weight[0]
    return end - first + bound.term.self_loops


@compiled
def locate_features(bound: Any, scratch: Any, first: int, degree: int) -> None:
    """Lists the addresses of one target's edges' features in `scratch.edge_rows`."""
    data = bound.term.edges
    rows = scratch.edge_rows
    loop = scratch.loop_row
    width = data.feature_width
    stored = degree - bound.term.self_loops
    for edge in range(stored):
        rows[edge] = data.features + 4 * width * scratch.edge_places[first + edge]
    if not bound.term.self_loops:
        return
    rows[stored] = loop
    share = 1 / max(1, stored) if data.loop_rule == MEAN_LOOP else 1.0
    for column in range(width):
        total = 0.0  # in float64, since a hub has many edges
        for edge in range(0 if data.loop_rule == CONSTANT_LOOP else stored):
            total += at(np.float32, rows[edge])[column]
        loop[column] = data.loop_fill[0] + share * total


@compiled
def add_to_scores(bound: Any, scratch: Any, degree: int, head: int, scores: Any) -> None:
    """Adds what the located features give four heads."""
    data = bound.term.edges
    padded_heads = (bound.term.product.heads + HEAD_GROUP - 1) & -HEAD_GROUP
    vectors = at(np.float32, data.projection + 4 * head)
    width = data.feature_width
    for edge in range(degree):
        features = at(np.float32, scratch.edge_rows[edge])
        own = HEAD_GROUP * edge
        a = scores[own]
        b = scores[own + 1]
        c = scores[own + 2]
        d = scores[own + 3]
        for column in range(width):
            value = features[column]
            row = column * padded_heads
            a = a + value * vectors[row]
            b = b + value * vectors[row + 1]
            c, d = c + value * vectors[row + 2], d + value * vectors[row + 3]
        scores[own] = a
        scores[own + 1] = b
        scores[own + 2] = c
        scores[own + 3] = d


@compiled
def add_to_sums(
    bound: Any, scratch: Any, degree: int, first_head: int, weights: Any, sums: int
) -> None:
    """Adds the located features' part of four heads' messages, which it projects once summed."""
    data, product = bound.term.edges, bound.term.product
    for head in range(first_head, min(first_head + HEAD_GROUP, product.heads)):
        out = at(np.float32, sums + 4 * head * product.head_width)
        for column in range(data.feature_width):
            total = 0.0
            row = column * product.heads + head
            for edge in range(degree):
                value = at(np.float32, scratch.edge_rows[edge])[column]
                total += value * weights[HEAD_GROUP * edge + head - first_head]
            projection = at(np.float32, data.projection + 4 * row * product.head_width)
            for place in range(product.head_width):
                out[place] += np.float32(total) * projection[place]
