"""Defines the activations and norms, each of which changes a node's row without reading others."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

Constant = Tensor | float
"""One number, or one for each column."""


class RowOperation(NamedTuple):
    name: str
    """A key of `ROW_OPERATIONS`, which gives the two constants their meaning."""
    first: Constant = 0.0
    second: Constant = 0.0

    def __call__(self, rows: Tensor) -> Tensor:
        return ROW_OPERATIONS[self.name](rows, self.first, self.second)


ROW_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "affine": lambda x, scale, shift: x * scale + shift,
    "leaky_relu": lambda x, slope, _: x.where(x > 0, x * slope),
    "elu": lambda x, height, rate: x.where(x > 0, height * (x.clamp(max=0) * rate).expm1()),
    "clamp": lambda x, low, high: x.clamp(min=low).clamp(max=high),
    "sigmoid": lambda x, *_: x.sigmoid(),
    "tanh": lambda x, *_: x.tanh(),
    "silu": lambda x, *_: functional.silu(x),
    "gelu": lambda x, *_: functional.gelu(x),
    "gelu_tanh": lambda x, *_: functional.gelu(x, approximate="tanh"),
    "layer_norm": lambda x, epsilon, _: functional.layer_norm(x, x.shape[1:], eps=epsilon),
    "rms_norm": lambda x, epsilon, _: x * (x.square().mean(1, keepdim=True) + epsilon).rsqrt(),
    "unit_length": lambda x, epsilon, _: functional.normalize(x, eps=epsilon),
    "softmax": lambda x, *_: x.softmax(1),
    "log_softmax": lambda x, *_: x.log_softmax(1),
}
