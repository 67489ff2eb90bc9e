"""R-GAT on padded inputs, in operations that PopTorch supports.

This file and `ipu_worker.py` also run in the Poplar SDK's Python 3.8, so they import only torch.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, linear


class PaddedRGAT(nn.Module):
    """Takes each node type's rows, and then the sources and the targets of each convolution.

    A layer computes only the first rows of each type, which hold the nodes that the next reads.
    Padding edges join the last of those rows, which no real edge reads.
    """

    def __init__(self, plan: dict[str, Any]) -> None:
        super().__init__()
        self.type_count = plan["type_count"]
        self.seed_type = plan["seed_type"]
        self.layers = nn.ModuleList(_Layer(layer) for layer in plan["layers"])
        self.weight = nn.Parameter(plan["weight"])
        self.bias = nn.Parameter(plan["bias"])

    def forward(self, *inputs: Tensor) -> Tensor:
        h = list(inputs[: self.type_count])
        start = self.type_count
        for layer in self.layers:
            end = start + 2 * len(layer.ends)  # type: ignore[arg-type]
            h = layer(h, inputs[start:end])
            start = end
        return linear(h[self.seed_type], self.weight, self.bias)


class _Layer(nn.Module):
    def __init__(self, plan: dict[str, Any]) -> None:
        super().__init__()
        self.slope = plan["activation_slope"]
        slope = plan["attention_slope"]
        self.rows = plan["rows"]
        self.ends = plan["ends"]
        self.biases = nn.Parameter(plan["biases"])
        self.convolutions = nn.ModuleList(_Convolution(slope, *w) for w in plan["weights"])

    def forward(self, h: list[Tensor], edges: tuple[Tensor, ...]) -> list[Tensor]:
        out = [self.biases[kind].expand(count, -1) for kind, count in enumerate(self.rows)]
        for number, convolution in enumerate(self.convolutions):
            source, target = self.ends[number]
            u = edges[2 * number].long()
            v = edges[2 * number + 1].long()
            out[target] = out[target] + convolution(h[source], h[target][: self.rows[target]], u, v)
        return out if self.slope == 1 else [leaky_relu(rows, self.slope) for rows in out]


class _Convolution(nn.Module):
    """Sums the raw rows for each head, and projects once per target."""

    def __init__(self, slope: float, weights: Tensor, left: Tensor, right: Tensor) -> None:
        super().__init__()
        self.weights, self.left, self.right = map(nn.Parameter, (weights, left, right))
        self.slope = slope

    def forward(self, sources: Tensor, targets: Tensor, u: Tensor, v: Tensor) -> Tensor:
        rows = sources.index_select(0, u)
        scores = linear(rows, self.left) + linear(targets, self.right).index_select(0, v)
        shares = _softmax_by_target(leaky_relu(scores.float(), self.slope), v, targets.shape[0])
        shares = shares.to(rows.dtype)
        heads = []
        for head in range(shares.shape[1]):
            total = _sum_by_target(rows * shares[:, head, None], v, targets.shape[0])
            heads.append(linear(total, self.weights[head]))
        return torch.cat(heads, 1)


def _softmax_by_target(scores: Tensor, v: Tensor, target_count: int) -> Tensor:
    zeros = scores.new_zeros(target_count, scores.shape[1])
    index = v[:, None].expand_as(scores)
    largest = zeros.scatter_reduce(0, index, scores, "amax", include_self=False)
    powers = (scores - largest.index_select(0, v)).exp()
    return powers / _sum_by_target(powers, v, target_count).index_select(0, v)


def _sum_by_target(values: Tensor, v: Tensor, target_count: int) -> Tensor:
    # PopTorch stores an expanded index in full unless a single scatter uses it.
    index = v[:, None].expand_as(values)
    return values.new_zeros(target_count, values.shape[1]).scatter_add(0, index, values)
