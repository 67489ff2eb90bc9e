"""Kernels that work on a layer's output rows."""

import numpy as np
from numba import njit, prange

from rgat_bench.backends.fused_cpu.rows import share, softmax
from rgat_bench.backends.fused_cpu.simd import LANES, load, multiply_add, prefetch, splat, store
from rgat_bench.models.rgat import ACTIVATION_SLOPE


@njit(parallel=True, cache=True)
def fill(out: np.ndarray, bias: np.ndarray) -> None:
    for row in prange(len(out)):
        for column in range(len(bias)):
            out[row, column] = bias[column]


@njit(parallel=True, fastmath=True, cache=True)
def activate(out: np.ndarray) -> None:
    for row in prange(len(out)):
        for column in range(out.shape[1]):
            x = out[row, column]
            out[row, column] = max(x, np.float32(ACTIVATION_SLOPE) * x)


@njit(cache=True)
def distinct(sources: np.ndarray, source_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes that send an edge, and each node's place among them."""
    places = np.zeros(source_count, np.int32)
    for source in sources:
        places[source] = 1
    senders = np.flatnonzero(places)
    for place, source in enumerate(senders):
        places[source] = place
    return senders, places


@njit(parallel=True, fastmath=True, cache=True)
def add_attended(
    projected: np.ndarray,
    source_scores: np.ndarray,
    places: np.ndarray,
    offsets: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    target_scores: np.ndarray,
    heads: int,
    most_edges: int,
    out: np.ndarray,
    threads: int,
) -> None:
    """Adds to each target the attention-weighted sum of its sources' projections."""
    width = out.shape[1]
    head_width = width // heads
    for thread in prange(threads):
        chosen = np.empty(most_edges, np.int64)
        ahead = np.empty(most_edges, np.int64)
        weights = np.empty((most_edges, source_scores.shape[1]), np.float32)
        for place in share(len(targets), np.int64(thread), threads):
            target = targets[place]
            first, degree = offsets[target], offsets[target + 1] - offsets[target]
            for edge in range(degree):
                chosen[edge] = places[sources[first + edge]]
                ahead[edge] = places[sources[min(first + degree + edge, len(sources) - 1)]]
                for head in range(weights.shape[1]):
                    weights[edge, head] = source_scores[chosen[edge], head]
            softmax(weights, degree, target_scores[target])
            upcoming = targets[min(place + 1, len(targets) - 1)]
            for head in range(heads):
                for column in range(head * head_width, (head + 1) * head_width, LANES):
                    prefetch(out, upcoming * width + column)
                    total = load(out, target * width + column)
                    for edge in range(degree):
                        prefetch(projected, ahead[edge] * width + column)
                        x = load(projected, chosen[edge] * width + column)
                        total = multiply_add(x, splat(weights[edge, head]), total)
                    store(out, target * width + column, total)
