"""Describes a copy, a slice or a part of a concatenation, in place of a matrix that does that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

COPY = "copy"
"""A backend that declares this operation gets a `Copy` as it is. Any other gets its matrix."""


@dataclass(frozen=True, eq=False)
class Copy:
    """Output `o` is `scales[o]` times input `columns[o]`. A scale of zero leaves it empty.

    It stands for weights [outputs, inputs], and `@`, `*` and slices work as they would on those.
    """

    columns: np.ndarray
    scales: Tensor
    inputs: int
    __array_ufunc__ = None  # so that a number of NumPy's leaves a product to `__rmul__`

    @classmethod
    def of(cls, columns: Sequence[int] | np.ndarray, inputs: int) -> "Copy":
        return cls(
            np.array(columns, np.int64), torch.ones(len(columns), dtype=torch.float64), inputs
        )

    @classmethod
    def whole(cls, width: int) -> "Copy":
        return cls.of(np.arange(width), width)

    @classmethod
    def into(cls, outputs: int, first: int, width: int) -> "Copy":
        """Puts a whole row among more outputs, from `first` on."""
        columns = np.arange(outputs) - first
        is_filled = (columns >= 0) & (columns < width)
        return cls(columns * is_filled, torch.from_numpy(is_filled).double(), width)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    @property
    def common_scale(self) -> float | None:
        """Is the factor, if this only multiplies every column by the same one."""
        is_in_place = np.array_equal(self.columns, np.arange(self.inputs))
        first = float(self.scales[0])
        return first if is_in_place and first and (self.scales == first).all() else None

    def matrix(self) -> Tensor:
        matrix = self.scales.new_zeros(self.shape)
        matrix[np.arange(len(self)), self.columns] = self.scales
        return matrix

    def joined_with(self, other: "Copy") -> "Copy | None":
        """Returns the sum of two copies, unless an output would then have two inputs."""
        is_own, is_others = (each.scales.numpy() != 0 for each in (self, other))
        if (is_own & is_others & (self.columns != other.columns)).any():
            return None
        columns = np.where(is_own, self.columns, other.columns)
        return Copy(columns, self.scales + other.scales, self.inputs)

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, outputs: slice) -> "Copy":
        return Copy(self.columns[outputs], self.scales[outputs], self.inputs)

    def __rmul__(self, factors: float | Tensor) -> "Copy":
        """Takes one factor, or a column with one for each output."""
        flat = factors.flatten() if isinstance(factors, Tensor) else factors
        return replace(self, scales=flat * self.scales)

    def __matmul__(self, other: "Weights") -> "Weights":
        if isinstance(other, Copy):
            scales = self.scales * other.scales[self.columns]
            return Copy(other.columns[self.columns], scales, other.inputs)
        return self.scales.view(-1, *[1] * (other.ndim - 1)) * other[self.columns]

    def __rmatmul__(self, matrix: Tensor) -> Tensor:
        product = matrix.new_zeros(len(matrix), self.inputs)
        return product.index_add(1, torch.from_numpy(self.columns), matrix * self.scales)


Weights = Tensor | Copy


def as_matrix(weights: Weights) -> Tensor:
    return weights.matrix() if isinstance(weights, Copy) else weights


def linear(rows: Tensor, weights: Weights, bias: Tensor | None = None) -> Tensor:
    """Is torch's `linear`, for either kind of weights."""
    if not isinstance(weights, Copy):
        return functional.linear(rows, weights, bias)
    copied = (rows[:, weights.columns] * weights.scales).masked_fill(weights.scales == 0, 0)
    return copied if bias is None else copied + bias
