"""Multiplies tiles by weights that are packed once, in the fastest way that this CPU has."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgat_bench.backends.folded import round_up, widened
from rgat_bench.backends.fused_cpu import microkernel
from rgat_bench.backends.fused_cpu.simd import as_array, cpu_features
from rgat_bench.datasets.features import FeatureTable

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_MICROKERNEL_NEEDS = {"fp32": "avx512f", "bf16": "avx512bf16", "int8": "avx512vnni"}
_MATRIX_UNITS = {"bf16": {"amx-bf16"}, "fp16": {"amx-fp16"}, "int8": {"amx-int8"}}
_FAST_WITH = {
    "bf16": {"avx512bf16", "amx-bf16", "bf16"},
    "fp16": {"avx512fp16", "amx-fp16", "fullfp16"},
    "int8": {"avx512vnni", "amx-int8"},
}


class Tile(NamedTuple):
    """Rows waiting to be projected, in the products' format."""

    rows: Tensor
    array: np.ndarray  # the same memory
    scales: np.ndarray


class Projection(ABC):
    """One relation's weights, given as [heads, head width, inputs]."""

    engine: str

    def __init__(self, weights: Tensor, dtype: torch.dtype, threads: int) -> None:
        self._heads, self._head_width, self._inputs = weights.shape
        self._threads = threads
        encoded = FeatureTable(weights.flatten(0, 1)).converted(dtype)
        self._scales = torch.empty(0) if encoded.scales is None else encoded.scales
        self._pack(encoded.rows.unflatten(0, weights.shape[:2]))

    @staticmethod
    def tile_dtype(dtype: torch.dtype) -> torch.dtype:
        return dtype

    @abstractmethod
    def _pack(self, weights: Tensor) -> None: ...

    @abstractmethod
    def apply(self, tile: Tile, groups: int, out: np.ndarray, rows: np.ndarray, keep: bool) -> None:
        """Projects `groups` tile rows (one, or one a head) into each of `out[rows]`.

        `keep` adds to what `out` holds.
        """


class MicrokernelProjection(Projection):
    engine = "AVX-512 microkernel"

    @staticmethod
    def tile_dtype(dtype: torch.dtype) -> torch.dtype:
        # VNNI multiplies unsigned by signed bytes.
        return torch.uint8 if dtype == torch.int8 else dtype

    def _pack(self, weights: Tensor) -> None:
        # Takes back the 128 that makes int8 tiles unsigned.
        shifts = -128 * weights.flatten(0, 1).sum(1, dtype=torch.float32)
        self._shifts = (shifts[: len(self._scales)] * self._scales).numpy()
        columns = round_up(self._head_width, microkernel.PANEL_COLUMNS)
        words = widened(weights.view(torch.int32).transpose(1, 2), columns)
        panels = words.unflatten(2, (-1, microkernel.PANEL_COLUMNS)).transpose(1, 2)
        self._panels = panels.contiguous().numpy()

    def apply(self, tile: Tile, groups: int, out: np.ndarray, rows: np.ndarray, keep: bool) -> None:
        weights = self._panels, self._scales.numpy(), self._shifts
        microkernel.multiply(
            tile.array, tile.scales, groups, *weights, out, rows, keep, self._threads
        )


class TorchProjection(Projection):
    """For CPUs without AVX-512, and for those with AMX, which torch drives through oneDNN."""

    engine = "torch"

    def _pack(self, weights: Tensor) -> None:
        self._weights = weights.flatten(0, 1).T.contiguous()
        self._by_head = weights.transpose(1, 2).contiguous()
        self._multiply = int8_product()

    def apply(self, tile: Tile, groups: int, out: np.ndarray, rows: np.ndarray, keep: bool) -> None:
        count = len(rows)
        # oneDNN compiles a kernel for each shape, so few shapes are used.
        padded = round_up(count, TILE_MULTIPLE)
        inputs = tile.rows[: padded * groups, : self._inputs].unflatten(0, (padded, groups))
        weights = self._by_head if groups > 1 else self._weights[None]
        if inputs.dtype == torch.int8:
            parts = [self._multiply(inputs[:, g].contiguous(), weights[g]) for g in range(groups)]
            row_scales = torch.from_numpy(tile.scales[: count * groups]).view(count, groups, 1)
            products = (torch.stack(parts, 1)[:count] * row_scales).flatten(1) * self._scales
        else:
            products = torch.bmm(inputs.transpose(0, 1), weights)[:, :count]
            products = products.transpose(0, 1).float().flatten(1)
        write = Tensor.index_add_ if keep else Tensor.index_copy_
        write(torch.from_numpy(out), 0, torch.from_numpy(rows), products)


TILE_MULTIPLE = 8 * microkernel.BLOCK_ROWS


def int8_product() -> Callable[[Tensor, Tensor], Tensor]:
    """torch's integer product came to CPUs in 2.4, and is slow without their int8 instructions."""
    if torch.__version__ >= "2.4" and "int8" in fast_dtypes():
        return torch._int_mm
    return lambda a, b: a.float() @ b.float()


def new_tile(rows: int, width: int, dtype: torch.dtype) -> Tile:
    # One spare cache line a row keeps a block's rows out of each other's cache sets.
    tensor = torch.zeros(rows, width + 64 // dtype.itemsize, dtype=dtype)
    return Tile(tensor, as_array(tensor), np.zeros(rows, np.float32))


def projection_for(dtype: str) -> type[Projection]:
    features = cpu_features()
    if _MICROKERNEL_NEEDS.get(dtype) in features and not _MATRIX_UNITS.get(dtype, set()) & features:
        return MicrokernelProjection
    return TorchProjection


def fast_dtypes() -> list[str]:
    """The number formats that this CPU has instructions for."""
    return ["fp32", *(dtype for dtype, flags in _FAST_WITH.items() if flags & cpu_features())]


def can_convert_fp16() -> bool:
    return not _IS_X86 or "f16c" in cpu_features()
