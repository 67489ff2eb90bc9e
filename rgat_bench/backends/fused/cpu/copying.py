"""Adds chosen columns of a tile to the sums, for a term whose weights are a `Copy`."""

from typing import Any

import numpy as np

from rgat_bench.backends.fused.cpu.pointers import at, compiled
from rgat_bench.backends.fused.cpu.records import TILE_FORMATS

_FP32, _BF16, _FP16, _INT8 = map(TILE_FORMATS.index, ("fp32", "bf16", "fp16", "int8"))


@compiled
def copy_columns(product: Any, scratch: Any, count: int) -> None:
    for place in range(count):
        row = scratch.tile + place * product.tile_stride
        for number in range(product.run_count):
            run = product.runs[number]
            sums = at(np.float32, scratch.sum_rows[place] + 4 * run.target)
            scales = at(np.float32, product.run_scales + 4 * run.target)
            _add_run(product.tile_format, row, scratch.tile_scales[place], run, scales, sums)


@compiled
def _add_run(kind: int, row: int, row_scale: Any, run: Any, scales: Any, sums: Any) -> None:
    first = run.source
    length = run.length
    if kind == _FP32:
        for column in range(length):
            sums[column] += scales[column] * at(np.float32, row)[first + column]
    elif kind == _BF16:
        for column in range(length):
            bits = np.uint32(np.uint32(at(np.uint16, row)[first + column]) << 16)
            sums[column] += scales[column] * bits.view(np.float32)
    elif kind == _FP16:
        for column in range(length):
            sums[column] += scales[column] * _from_fp16(at(np.uint16, row)[first + column])
    else:
        flip = 0 if kind == _INT8 else 128  # uint8 holds the value plus 128
        for column in range(length):
            value = np.int8(at(np.uint8, row)[first + column] ^ flip)
            sums[column] += scales[column] * (row_scale * np.float32(value))


@compiled
def _from_fp16(bits: int) -> Any:
    """Numba has no such type. Moved into a float's place, the exponent is too small by 112."""
    is_finite = bits & 0x7C00 != 0x7C00
    moved = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13 | (0 if is_finite else 0x7F800000)
    return np.uint32(moved).view(np.float32) * np.float32(2.0**112)
