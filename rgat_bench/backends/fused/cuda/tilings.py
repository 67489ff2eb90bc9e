"""Lists each kernel's tile shapes, and times them for `--autotune`."""

import hashlib
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from triton import Config
from triton.testing import do_bench, do_bench_cudagraph

from rgat_bench import __version__
from rgat_bench.files.disk import write_atomically
from rgat_bench.files.folders import locked_cache
from rgat_bench.host.devices import is_gpu

_WARM_UP_MILLISECONDS, _TIMED_MILLISECONDS = 5, 20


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
# Each tile of columns converts 8-bit rows again, so those take wide tiles first.
_PROJECT_CONVERTED = (64, 256, 64, 4, 2)
_AGGREGATE_AND_PROJECT = [(64, 128, 64, 4, 2), (64, 128, 128, 8, 2), (128, 128, 64, 8, 2)]
_ATTEND_VALUES = 512
_AGGREGATE_VALUES_PER_WARP = 1024
_MAX_WARPS = 16


def scored_columns(head_width: int, dtype: torch.dtype) -> int:
    """`project` scores a head in parts of this many columns, whatever its tiling."""
    return min(head_width, _Tile(*_PROJECT[dtype.itemsize][0]).columns)


def for_project(
    dtype: torch.dtype, row_dtype: torch.dtype, columns: int, inputs: int
) -> list[Config]:
    ratio = max(1, row_dtype.itemsize // dtype.itemsize)
    wide = [_PROJECT_CONVERTED] if (row_dtype.itemsize, dtype.itemsize) == (1, 2) else []
    return [_Tile(*tile).fitted(columns, inputs, ratio) for tile in wide + _PROJECT[dtype.itemsize]]


def for_aggregate_and_project(columns: int, inputs: int) -> list[Config]:
    return [_Tile(*tile).fitted(columns, inputs, 1) for tile in _AGGREGATE_AND_PROJECT]


def for_aggregate(values: int) -> list[Config]:
    warps = (int(values * factor) // _AGGREGATE_VALUES_PER_WARP for factor in (1, 0.5, 2))
    return [Config({}, min(_MAX_WARPS, max(1, count))) for count in warps]


def for_attend(head_width: int) -> list[Config]:
    pairs = max(1, _ATTEND_VALUES // head_width)
    shapes = (pairs, 1), (max(1, pairs // 2), 1), (4 * pairs, 4)
    return [Config({"PAIRS": count}, warps) for count, warps in shapes]


@cache
def autotuned(kernel: triton.JITFunction, tilings: tuple[triton.Config, ...]) -> Any:
    """Its first launch at each size runs many times over, so that launch's output is wrong."""
    sizes = [name for name in kernel.arg_names if name.isupper() or name == "max_count"]
    key = [name for name in sizes if name not in tilings[0].kwargs]
    return triton.autotune(list(tilings), key, do_bench=_launch_times, cache_results=True)(kernel)


def fastest(device: str, work: str, ways: Mapping[str, Callable[[], None]]) -> str:
    """Names the fastest of the ways. `work` must say all that their speed depends on."""
    card = torch.cuda.get_device_name() if is_gpu(device) else device
    name = hashlib.sha256(f"{card} {__version__} {triton.__version__} {work}".encode()).hexdigest()
    with locked_cache("gpu-tuning") as folder:
        if not (folder / name).exists() or (folder / name).read_text(errors="replace") not in ways:
            write_atomically(folder / name, min(ways, key=lambda way: _replay_time(ways[way])))
        return (folder / name).read_text()


def _launch_times(launch: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
    return do_bench(launch, _WARM_UP_MILLISECONDS, _TIMED_MILLISECONDS, quantiles=quantiles)


def _replay_time(work: Callable[[], None]) -> float:
    """Times a CUDA graph of the work, as a batch runs it, so that launching costs nothing."""
    torch.cuda.synchronize()  # the timing has a stream of its own
    return do_bench_cudagraph(work, _TIMED_MILLISECONDS)
