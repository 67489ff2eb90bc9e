"""Finds, decodes and quantises rows.

A node's row is the one that the low half of its entry in `ids` names, or else the one with its
number. That row begins where `starts` says, or else at its place in `rows`, and is multiplied by
its entry in `scales`. Each of `ids`, `starts` and `scales` may be None.
"""

import triton
import triton.language as tl

from rgat_bench.graph.formats import FORMATS

START_UNIT = tl.constexpr(16)
"""`starts` counts in this many values, which tells the compiler that every row is aligned."""
_LARGEST_INT8 = tl.constexpr(FORMATS["int8"].scaled_to)
_LARGEST_FP8 = tl.constexpr(FORMATS["fp8"].scaled_to)


@triton.jit
def decode(stored: tl.tensor) -> tl.tensor:
    """fp8 arrives as bytes, because GPUs before Ada have no instruction that converts it."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        values = bits.to(tl.float16, bitcast=True) * 256.0
    else:
        values = stored
    return values


@triton.jit
def convert(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The GPU converts integers slowly, so a byte goes into the mantissa of fp16's 1,024."""
    if stored.dtype == tl.int8 and dtype == tl.float16:
        bits = stored.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480
        values = bits.to(tl.float16, bitcast=True) - 1152.0
    else:
        values = decode(stored)
    return values.to(dtype)


@triton.jit
def quantise(values: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Returns the rows in an 8-bit format, and a column of their scales."""
    # A maximum would skip a NaN. An infinite scale spoils the row's products, as it should.
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    largest = tl.maximum(tl.max(sizes, 1, keep_dims=True), 1e-30)
    if dtype == tl.int8:
        scales = largest / _LARGEST_INT8
        scaled = tl.floor(values * (1 / scales) + 0.5)
    else:
        scales = largest / _LARGEST_FP8
        scaled = values * (1 / scales)
    return scaled.to(dtype), scales


@triton.jit
def row_of(nodes: tl.tensor, ids: tl.tensor) -> tl.tensor:
    if ids is not None:
        nodes = tl.load(ids + nodes).to(tl.int32)
    return nodes.to(tl.int64)


@triton.jit
def start_of(row: tl.tensor, starts: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    return row * INPUTS if starts is None else tl.load(starts + row) * START_UNIT


@triton.jit
def locate(
    keys: tl.tensor,
    node_count: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    first_scales: tl.tensor,
    starts: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Gives each sampled node its entries in `starts` and `scales`, wherever its row lies.

    Each row of `parts` has a part's first position, and how far its rows and its scales lie from
    the first part's.
    """
    count = tl.load(node_count)
    for first in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        nodes = first + tl.arange(0, BLOCK)
        live = nodes < count
        position = tl.load(positions + row_of(tl.minimum(nodes, count - 1), keys))
        part = parts + tl.zeros_like(nodes)
        for later in tl.static_range(1, PARTS):
            part += 3 * (position >= tl.load(parts + 3 * later)).to(tl.int32)
        row = position - tl.load(part)
        tl.store(starts + nodes, tl.load(part + 1) + row * (INPUTS // START_UNIT), mask=live)
        if scales is not None:
            tl.store(scales + nodes, tl.load(first_scales + tl.load(part + 2) + row), mask=live)
