"""The innermost loops: five rows against four heads, which is twenty registers of work.

A group is five flat offsets into `rows`, whose width is a multiple of `LANES`. While one group is
worked on, the loops fetch the next from memory: three rows during `dots`, two during `mix`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor
from torch.nn.functional import pad

from rgat_bench.backends.fused_cpu.simd import (
    LANES,
    QUAD,
    lane_sum,
    larger_magnitude,
    load,
    load_quad,
    multiply_add,
    prefetch,
    quad_of,
    repeat,
    splat,
    store,
    vectors_of,
)

GROUP = 5  # the fan-out of the last hop, which draws most of the edges

Group = tuple[int, int, int, int, int]


@njit(inline="always")
def group_at(rows: np.ndarray, ids: np.ndarray, nodes: np.ndarray, first: Any, last: Any) -> Group:
    """The rows of `nodes[first:]`. Past `nodes[last]`, that one is repeated."""
    width = rows.shape[1]
    return (
        width * ids[nodes[min(first, last)]],
        width * ids[nodes[min(first + 1, last)]],
        width * ids[nodes[min(first + 2, last)]],
        width * ids[nodes[min(first + 3, last)]],
        width * ids[nodes[min(first + 4, last)]],
    )


@njit(fastmath=True, cache=True)
def dots(
    rows: np.ndarray, group: Group, ahead: Group, vectors: np.ndarray, out: np.ndarray, first: int
) -> None:
    """`out[first + i, h]` = vector h . row i. `vectors` is [quads, width / LANES, QUAD, LANES]."""
    width = rows.shape[1]
    for quad in range(len(vectors)):
        a = b = c = d = e = repeat(splat(0.0))
        for column in range(0, width, LANES):
            prefetch(rows, ahead[0] + column)
            prefetch(rows, ahead[1] + column)
            prefetch(rows, ahead[2] + column)
            v = load_quad(vectors, QUAD * (quad * width + column))
            a = multiply_add(repeat(load(rows, group[0] + column)), v, a)
            b = multiply_add(repeat(load(rows, group[1] + column)), v, b)
            c = multiply_add(repeat(load(rows, group[2] + column)), v, c)
            d = multiply_add(repeat(load(rows, group[3] + column)), v, d)
            e = multiply_add(repeat(load(rows, group[4] + column)), v, e)
        for row, sums in enumerate((a, b, c, d, e)):
            for head, lanes in enumerate(vectors_of(sums)):
                out[first + row, QUAD * quad + head] = lane_sum(lanes)


@njit(inline="always")
def _spread(weights: np.ndarray, row: int, head: int) -> Any:
    return quad_of(
        splat(weights[row, head]),
        splat(weights[row, head + 1]),
        splat(weights[row, head + 2]),
        splat(weights[row, head + 3]),
    )


@njit(fastmath=True, cache=True)
def mix(
    rows: np.ndarray,
    group: Group,
    ahead: Group,
    weights: np.ndarray,
    first: int,
    head: int,
    earlier: np.ndarray,
    out: np.ndarray,
    place: int,
) -> Any:
    """`out[place + h]` = the rows weighted by `weights[first:, head + h]`, for four heads.

    Past the first group, `earlier[head + h]` is added. Returns the lanes' largest magnitudes.
    """
    a, b = _spread(weights, first, head), _spread(weights, first + 1, head)
    c, d = _spread(weights, first + 2, head), _spread(weights, first + 3, head)
    e = _spread(weights, first + 4, head)
    largest = zeros = repeat(splat(0.0))
    step, stride = earlier.shape[1], out.shape[1]
    for column in range(0, rows.shape[1], LANES):
        prefetch(rows, ahead[3] + column)
        prefetch(rows, ahead[4] + column)
        sums, at = zeros, head * step + column
        if first:
            sums = quad_of(
                load(earlier, at),
                load(earlier, at + step),
                load(earlier, at + 2 * step),
                load(earlier, at + 3 * step),
            )
        sums = multiply_add(repeat(load(rows, group[0] + column)), a, sums)
        sums = multiply_add(repeat(load(rows, group[1] + column)), b, sums)
        sums = multiply_add(repeat(load(rows, group[2] + column)), c, sums)
        sums = multiply_add(repeat(load(rows, group[3] + column)), d, sums)
        sums = multiply_add(repeat(load(rows, group[4] + column)), e, sums)
        largest = larger_magnitude(largest, sums)
        w, x, y, z = vectors_of(sums)
        at = place * stride + column
        store(out, at, w)
        store(out, at + stride, x)
        store(out, at + 2 * stride, y)
        store(out, at + 3 * stride, z)
    return largest


def interleaved(vectors: Sequence[Tensor]) -> np.ndarray:
    """Several [heads, width] as `dots` takes them, each padded to whole quads."""
    padded = torch.cat([pad(part, (0, 0, 0, -len(part) % QUAD)) for part in vectors])
    return padded.view(len(padded) // QUAD, QUAD, -1, LANES).transpose(1, 2).contiguous().numpy()
