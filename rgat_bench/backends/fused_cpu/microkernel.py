"""A matrix product for AVX-512 that adds straight into scattered output rows.

Its unit is a 32-bit word: one fp32, two bf16 or four int8 values, which one instruction multiplies
by as many weights and adds to one lane of an accumulator.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from rgat_bench.backends.fused_cpu.rows import share
from rgat_bench.backends.fused_cpu.simd import (
    FLOATS,
    LANES,
    WORDS,
    broadcast,
    call,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
    times,
)

# 6 x 4 accumulators, four vectors of weights and a broadcast fit in the 32 registers.
BLOCK_ROWS = 6
PANEL_COLUMNS = 4 * LANES
_BLOCKS_WORTH_THE_WEIGHTS = 4


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _dot(builder: Any, dtype: Any, total: Any, words: Any, weights: Any) -> Any:
    """One instruction. Its operands' declared types have changed between LLVM's versions."""
    llvm = binding.llvm_version_info[0]
    if dtype == types.uint8:
        name = "llvm.x86.avx512.vpdpbusd.512"
        operand = ir.VectorType(ir.IntType(8), 4 * LANES) if llvm >= 22 else WORDS
    elif dtype == types.int16:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        operand = ir.VectorType(_BFloat(), 2 * LANES) if llvm >= 16 else WORDS
    else:
        a, b = builder.bitcast(words, FLOATS), builder.bitcast(weights, FLOATS)
        return call(builder, "llvm.fma.v16f32", FLOATS, a, b, total)
    a, b = builder.bitcast(words, operand), builder.bitcast(weights, operand)
    return call(builder, name, total.type, total, a, b)


@intrinsic
def _multiply_block(
    typing_context: Any, tile: Any, start: Any, stride: Any, panel: Any, block: Any
) -> Any:
    """`block` = BLOCK_ROWS rows of the tile, `stride` elements apart from `start`, x the panel."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arrays = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 3, 4)
        )
        tile_data, panel_data, block_data = arrays
        index = args[1].type
        total_type = WORDS if tile.dtype == types.uint8 else FLOATS
        vectors = range(PANEL_COLUMNS // LANES)
        totals = [
            [cgutils.alloca_once_value(builder, total_type(None)) for _ in vectors]
            for _ in range(BLOCK_ROWS)
        ]
        rows = [
            builder.bitcast(
                builder.gep(
                    tile_data.data, [builder.add(args[1], builder.mul(args[2], index(row)))]
                ),
                WORDS.element.as_pointer(),
            )
            for row in range(BLOCK_ROWS)
        ]
        weights = builder.bitcast(panel_data.data, WORDS.as_pointer())
        with cgutils.for_range(builder, builder.extract_value(panel_data.shape, 0)) as loop:
            line = builder.gep(weights, [builder.mul(loop.index, index(len(vectors)))])
            loaded = [builder.load(builder.gep(line, [index(v)]), align=4) for v in vectors]
            for row, row_totals in zip(rows, totals, strict=True):
                word = broadcast(builder, builder.load(builder.gep(row, [loop.index])))
                for total, vector in zip(row_totals, loaded, strict=True):
                    builder.store(
                        _dot(builder, tile.dtype, builder.load(total), word, vector), total
                    )
        results = builder.bitcast(block_data.data, FLOATS.as_pointer())
        for place, total in enumerate(total for row_totals in totals for total in row_totals):
            value = builder.load(total)
            value = builder.sitofp(value, FLOATS) if total_type is WORDS else value
            builder.store(value, builder.gep(results, [index(place)]), align=4)

    return types.void(tile, types.int64, types.int64, panel, block), generate


@njit(parallel=True, fastmath=True, cache=True)
def multiply(
    tile: np.ndarray,
    tile_scales: np.ndarray,
    groups: int,
    panels: np.ndarray,
    column_scales: np.ndarray,
    column_shifts: np.ndarray,
    out: np.ndarray,
    out_rows: np.ndarray,
    keep: bool,
    threads: int,
) -> None:
    """Projects each head of tile rows `i * groups` onwards into `out[out_rows[i]]`.

    `groups` is 1 when the heads share a row. `keep` adds to what `out` holds. `panels` is
    [heads, panels of a head, words, PANEL_COLUMNS]. The tile must extend to whole blocks.
    """
    heads, head_panels = panels.shape[:2]
    width = out.shape[1]
    head_width = width // heads
    blocks = -(-len(out_rows) // BLOCK_ROWS)
    by_rows = blocks >= _BLOCKS_WORTH_THE_WEIGHTS * threads
    for thread in prange(threads):
        block = np.empty((BLOCK_ROWS, PANEL_COLUMNS), np.float32)
        # A thread keeps to the rows that it wrote or, if they are few, to a part of the weights.
        part = np.int64(thread)
        own = share(blocks, part, threads) if by_rows else range(blocks)
        work = heads * head_panels * len(own)
        # Blocks vary fastest, so a panel stays in this core's cache while the rows stream by.
        for item in range(work) if by_rows else share(work, part, threads):
            head, panel = divmod(item // len(own), head_panels)
            first = (own.start + item % len(own)) * BLOCK_ROWS
            count = min(BLOCK_ROWS, len(out_rows) - first)
            left = head * head_width + panel * PANEL_COLUMNS
            columns = min(PANEL_COLUMNS, head_width - panel * PANEL_COLUMNS)
            for row in range(count):
                for column in range(0, columns, LANES):
                    prefetch(out, out_rows[first + row] * width + left + column)
            tile_row = first * groups + head % groups
            stride = tile.shape[1]
            _multiply_block(tile, tile_row * stride, groups * stride, panels[head, panel], block)
            for row in range(count):
                for column in range(0, columns, LANES):
                    x = load(block, row * PANEL_COLUMNS + column)
                    if tile.itemsize == 1:
                        scales = load(column_scales, left + column)
                        x = multiply_add(x, scales, load(column_shifts, left + column))
                        x = times(x, splat(tile_scales[tile_row + row * groups]))
                    at = out_rows[first + row] * width + left + column
                    store(out, at, multiply_add(load(out, at), splat(1.0), x) if keep else x)
