"""Lists each kernel's tile shapes. A run takes the first, and `--autotune` times them all.

The first shapes for 16 and 32 bits were measured on an H100. Every first shape fits the 99 KB of
shared memory of all GPUs since Ampere, and Triton leaves out any other that does not fit.
"""

import math
from typing import NamedTuple

import torch
from triton import Config


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def fitted(self, columns: int, inputs: int, row_value_ratio: int) -> Config:
        shape = {
            "ROWS": self.rows,
            "COLUMNS": math.gcd(self.columns, columns),
            "DEPTH": math.gcd(self.depth // row_value_ratio, inputs),
        }
        return Config(shape, self.warps, self.stages)


# The key is bytes per value.
_PROJECT = {
    1: [(128, 128, 128, 4, 3), (128, 128, 128, 8, 4), (256, 128, 128, 8, 3), (128, 256, 128, 8, 3)],
    2: [(128, 128, 64, 4, 3), (128, 128, 64, 8, 4), (256, 128, 64, 8, 3), (128, 256, 64, 8, 3)],
    4: [(64, 64, 32, 4, 3), (128, 64, 32, 4, 3), (128, 128, 32, 8, 3)],
}
_AGGREGATE_AND_PROJECT = [(64, 128, 64, 4, 2), (64, 128, 128, 8, 2), (128, 128, 64, 8, 2)]
_ATTEND_VALUES, _AGGREGATE_VALUES_PER_WARP, _MAX_WARPS = 512, 1024, 16


def scored_columns(head_width: int, dtype: torch.dtype) -> int:
    """`project` scores a head in parts of this many columns, whatever its tiling."""
    return min(head_width, _Tile(*_PROJECT[dtype.itemsize][0]).columns)


def for_project(
    dtype: torch.dtype, row_dtype: torch.dtype, columns: int, inputs: int
) -> list[Config]:
    ratio = max(1, row_dtype.itemsize // dtype.itemsize)
    return [_Tile(*tile).fitted(columns, inputs, ratio) for tile in _PROJECT[dtype.itemsize]]


def for_aggregate_and_project(columns: int, inputs: int) -> list[Config]:
    return [_Tile(*tile).fitted(columns, inputs, 1) for tile in _AGGREGATE_AND_PROJECT]


def for_aggregate(values: int) -> list[Config]:
    warps = (int(values * factor) // _AGGREGATE_VALUES_PER_WARP for factor in (1, 0.5, 2))
    return [Config({}, min(_MAX_WARPS, max(1, count))) for count in warps]


def for_attend(head_width: int) -> list[Config]:
    pairs = max(1, _ATTEND_VALUES // head_width)
    shapes = (pairs, 1), (max(1, pairs // 2), 1), (4 * pairs, 4)
    return [Config({"PAIRS": count}, warps) for count, warps in shapes]
