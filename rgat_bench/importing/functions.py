"""Describes the torch functions that may stand between a module's convolutions.

Each takes the algebra and then the function's own arguments, with `TracedRows` in place of tensors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgat_bench.importing.algebra import Algebra, TracedRows, UnsupportedError, exact
from rgat_bench.network.description import RELU, Aggregator
from rgat_bench.network.rowwise import Constant, RowOperation

_FAR_FROM_ZERO = 30  # standard deviations
_SELU_HEIGHT, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


class Stack(NamedTuple):
    """Rows that `torch.stack` has put along a new axis, as `HeteroConv` does before it sums."""

    parts: list[TracedRows]
    axis: int


class Truncated(NamedTuple):
    """Rows that were cast to integers, which only an embedding may read."""

    rows: TracedRows


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


def _constant(value: object, rows: TracedRows) -> Constant:
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, Tensor) and value.ndim > 1 and (value == value.flatten(0, -2)[0]).all():
        value = value.flatten(0, -2)[0]  # such as zeros, which have been made for each node
    shapes = (), (1,), (1, 1), (rows.width,), (1, rows.width)
    if not (isinstance(value, Tensor) and value.shape in shapes):
        raise UnsupportedError("combines rows in a way that is not a sum or a fixed scale")
    return exact(value).flatten()


def _apply(algebra: Algebra, rows: TracedRows, name: str, *constants: Any) -> TracedRows:
    return algebra.apply(rows, RowOperation(name, *map(float, constants)))


def _activation(name: str, *constants: float) -> Callable[..., TracedRows]:
    return lambda algebra, rows, inplace=False: _apply(algebra, rows, name, *constants)


def _leaky_relu(
    algebra: Algebra, rows: TracedRows, negative_slope: float = 0.01, inplace: bool = False
) -> TracedRows:
    return _apply(algebra, rows, "leaky_relu", negative_slope)


def _prelu(algebra: Algebra, rows: TracedRows, weight: Tensor) -> TracedRows:
    return algebra.apply(rows, RowOperation("leaky_relu", _constant(weight, rows)))


def _elu(
    algebra: Algebra, rows: TracedRows, alpha: float = 1.0, inplace: bool = False
) -> TracedRows:
    return _apply(algebra, rows, "elu", alpha, 1)


def _celu(
    algebra: Algebra, rows: TracedRows, alpha: float = 1.0, inplace: bool = False
) -> TracedRows:
    return _apply(algebra, rows, "elu", alpha, 1 / alpha)


def _selu(algebra: Algebra, rows: TracedRows, inplace: bool = False) -> TracedRows:
    return algebra.affine(_elu(algebra, rows, _SELU_HEIGHT), _SELU_SCALE)


def _gelu(algebra: Algebra, rows: TracedRows, approximate: str = "none") -> TracedRows:
    return _apply(algebra, rows, "gelu_tanh" if approximate == "tanh" else "gelu")


def _hardtanh(
    algebra: Algebra,
    rows: TracedRows,
    min_val: float = -1,
    max_val: float = 1,
    inplace: bool = False,
) -> TracedRows:
    return _apply(algebra, rows, "clamp", min_val, max_val)


def _softmax(
    name: str, algebra: Algebra, rows: TracedRows, dim: int | None = None, **_: Any
) -> TracedRows:
    _require(dim in (None, 1, -1), f"takes a {name} across the nodes")
    return _apply(algebra, rows, name)


def _normalize(
    algebra: Algebra,
    rows: TracedRows,
    p: float = 2,
    dim: int = 1,
    eps: float = 1e-12,
    out: None = None,
) -> TracedRows:
    _require(p == 2 and dim in (1, -1), "normalises other than each row to a length of 1")
    return _apply(algebra, rows, "unit_length", eps)


def _norm(
    name: str,
    algebra: Algebra,
    rows: TracedRows,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = None,
) -> TracedRows:
    _require(tuple(normalized_shape) == (rows.width,), "normalises across the nodes")
    rows = _apply(algebra, rows, name, torch.finfo(torch.float32).eps if eps is None else eps)
    scale = 1.0 if weight is None else exact(weight)
    return algebra.affine(rows, scale, 0.0 if bias is None else exact(bias))


def _batch_norm(
    algebra: Algebra,
    rows: TracedRows,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> TracedRows:
    _require(not training, "normalises with the statistics of each batch")
    scale = (exact(running_var) + eps).rsqrt() * (1 if weight is None else exact(weight))
    mean = exact(running_mean)
    shift = 0 if bias is None else exact(bias)
    if (mean.square() > _FAR_FROM_ZERO**2 * (exact(running_var) + eps)).any():
        # Scaling first would round away the digits in which the rows differ.
        centred = algebra.apply(rows, RowOperation("affine", 1.0, -mean))
        return algebra.affine(centred, scale, shift)
    return algebra.affine(rows, scale, shift - scale * mean)


def _dropout(
    algebra: Algebra, rows: TracedRows, p: float = 0.5, training: bool = True, inplace: bool = False
) -> TracedRows:
    _require(not (training and p), "applies dropout in eval mode; pass `training=self.training`")
    return rows


def _add(algebra: Algebra, left: Any, right: Any, alpha: float = 1) -> TracedRows:
    if not isinstance(right, TracedRows):
        return algebra.affine(left, shift=alpha * _constant(right, left))
    right = right if alpha == 1 else algebra.affine(right, float(alpha))
    if not isinstance(left, TracedRows):
        return algebra.affine(right, shift=_constant(left, right))
    return algebra.add(left, right)


def _subtract(algebra: Algebra, left: Any, right: Any, alpha: float = 1) -> TracedRows:
    return _add(algebra, left, right, -alpha)


def _multiply(algebra: Algebra, left: Any, right: Any) -> TracedRows:
    if isinstance(left, TracedRows) and isinstance(right, TracedRows):
        return algebra.joined(Aggregator.TIMES, [left, right])
    rows, factor = (left, right) if isinstance(left, TracedRows) else (right, left)
    return algebra.affine(rows, _constant(factor, rows))


def _divide(algebra: Algebra, rows: TracedRows, divisor: Any) -> TracedRows:
    _require(isinstance(rows, TracedRows), "divides by a node's values")
    return algebra.affine(rows, 1 / _constant(divisor, rows))


def _matmul(algebra: Algebra, rows: TracedRows, matrix: Tensor) -> TracedRows:
    _require(
        isinstance(rows, TracedRows) and isinstance(matrix, Tensor), "multiplies across the nodes"
    )
    _require(matrix.ndim == 2, "multiplies by something other than a matrix")
    return algebra.linear(rows, matrix.T)


def _concatenate(algebra: Algebra, tensors: Sequence[TracedRows], dim: int = 0) -> TracedRows:
    _require(dim in (1, -1), "concatenates along the nodes")
    return algebra.concatenate(list(tensors))


def _sum(algebra: Algebra, stack: Stack, dim: int | None = None) -> TracedRows:
    is_stacked = isinstance(stack, Stack) and isinstance(dim, int) and dim % 3 == stack.axis
    _require(is_stacked, "takes a sum or mean across the nodes or the columns")
    return algebra.total(stack.parts)


def _mean(algebra: Algebra, stack: Stack, dim: int | None = None) -> TracedRows:
    total = _sum(algebra, stack, dim)
    return algebra.affine(total, 1 / len(stack.parts))


def _extreme(
    sign: float, algebra: Algebra, first: Any, dim: Any = None, other: TracedRows | None = None
) -> TracedRows | list[object]:
    """Takes two sets of rows, or a stack and its axis. A minimum is a maximum of the negatives."""
    is_stacked = isinstance(first, Stack) and isinstance(dim, int) and dim % 3 == first.axis
    parts = first.parts if is_stacked else [first, other or dim]
    _require(
        all(isinstance(each, TracedRows) for each in parts),
        "takes an extreme across the nodes or the columns",
    )
    if sign > 0:
        found = algebra.joined(Aggregator.AT_LEAST, parts)
    else:
        found = algebra.affine(
            algebra.joined(Aggregator.AT_LEAST, [algebra.affine(each, sign) for each in parts]),
            sign,
        )
    return [found, UnsupportedError("reads the places of a maximum")] if is_stacked else found


def _embedding(
    algebra: Algebra,
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *_: Any,
    **__: Any,
) -> TracedRows | Stack:
    _require(max_norm is None, "renormalises an embedding")
    if isinstance(weight, TracedRows):  # the table has a row for each node
        _require(
            isinstance(input, Tensor) and input.tolist() == list(range(len(input))),
            "picks nodes by their places",
        )
        return weight
    parts = algebra.look_up(input.rows if isinstance(input, Truncated) else input, weight)
    return Stack(parts, 1) if parts[1:] else parts[0]


def _addmm(
    algebra: Algebra,
    added: Any,
    rows: TracedRows,
    matrix: Tensor,
    beta: float = 1,
    alpha: float = 1,
) -> TracedRows:
    scaled = algebra.affine(added, float(beta)) if isinstance(added, TracedRows) else beta * added
    return _add(algebra, scaled, _matmul(algebra, rows, matrix), alpha)


def _lstm_step(
    algebra: Algebra,
    rows: TracedRows,
    states: Sequence[Any],
    weights: Sequence[Tensor],
    *options: Any,
) -> list[TracedRows]:
    """Takes one step, for a batch that has a row for each node. Its states may be constants."""
    _, layers, _, _, is_bidirectional, _ = options
    _require(layers == 1 and not is_bidirectional and len(weights) in (2, 4), "runs a deep LSTM")
    hidden, cell = states
    biases = [exact(each).chunk(4) for each in weights[2:]]

    def gate(number: int, activation: str) -> TracedRows:
        own, recurrent = (exact(each).chunk(4)[number] for each in weights[:2])
        total = algebra.linear(rows, own, biases[0][number] + biases[1][number] if biases else None)
        is_rows = isinstance(hidden, TracedRows)
        earlier = algebra.linear(hidden, recurrent) if is_rows else exact(hidden) @ recurrent.T
        return _apply(algebra, _add(algebra, total, earlier), activation)

    kept = _multiply(algebra, gate(1, "sigmoid"), cell)
    added = _multiply(algebra, gate(0, "sigmoid"), gate(2, "tanh"))
    algebra.stored(cell := algebra.add(kept, added))
    hidden = _multiply(algebra, gate(3, "sigmoid"), _apply(algebra, cell, "tanh"))
    return [hidden, hidden, cell]


def _unchanged(algebra: Algebra, value: object, *_: Any, **__: Any) -> object:
    return value


FUNCTIONS: dict[str, Callable[..., object]] = {
    "linear": lambda algebra, rows, weight, bias=None: algebra.linear(rows, weight, bias),
    "matmul": _matmul,
    "mm": _matmul,
    "relu": _activation("leaky_relu", RELU),
    "relu6": _activation("clamp", 0, 6),
    **{name: _activation(name) for name in ("sigmoid", "tanh", "silu")},
    "leaky_relu": _leaky_relu,
    "prelu": _prelu,
    "elu": _elu,
    "celu": _celu,
    "selu": _selu,
    "gelu": _gelu,
    "hardtanh": _hardtanh,
    **{name: partial(_softmax, name) for name in ("softmax", "log_softmax")},
    **{name: partial(_norm, name) for name in ("layer_norm", "rms_norm")},
    "normalize": _normalize,
    "batch_norm": _batch_norm,
    **dict.fromkeys(["dropout", "alpha_dropout"], _dropout),
    **dict.fromkeys(["add", "radd", "iadd"], _add),
    **dict.fromkeys(["sub", "isub"], _subtract),
    "rsub": lambda algebra, rows, other: _add(algebra, other, rows, alpha=-1),
    "neg": partial(_multiply, right=-1),
    **dict.fromkeys(["mul", "rmul", "imul"], _multiply),
    **dict.fromkeys(["div", "truediv", "itruediv"], _divide),
    **dict.fromkeys(["cat", "concat"], _concatenate),
    "stack": lambda algebra, tensors, dim=0: Stack(list(tensors), dim % 3),
    "sum": _sum,
    "mean": _mean,
    **dict.fromkeys(["max", "amax", "maximum"], partial(_extreme, 1.0)),
    **dict.fromkeys(["min", "amin", "minimum"], partial(_extreme, -1.0)),
    "embedding": _embedding,
    "addmm": _addmm,
    "lstm": _lstm_step,
    # These count only where the result has the shape and the values of the argument.
    **dict.fromkeys(
        ["to", "float", "double", "long", "int", "type_as", "cpu", "contiguous", "clone"],
        _unchanged,
    ),
    "detach": _unchanged,
}
"""The keys are the functions' names without underscores, so they cover the in-place forms too."""


MOVES = {
    *("view", "reshape", "squeeze", "unsqueeze", "flatten"),
    *("getitem", "select", "narrow", "chunk", "split", "unbind"),
}
"""These functions only move values about."""


def describe_move(
    algebra: Algebra, given: Any, shape: torch.Size, move: Callable[[Tensor], Any]
) -> list[object]:
    """Moves the numbers of the places, to see whether each result has some columns of every row."""
    places = torch.arange(shape.numel()).view(shape)
    if isinstance(moved := move(places), Tensor) and torch.equal(moved, places):
        return [given]
    rows = given.rows if isinstance(given, Truncated) else given
    rows = algebra.concatenate(rows.parts) if isinstance(rows, Stack) and rows.axis == 1 else rows
    _require(isinstance(rows, TracedRows), "rearranges the edges or a stack of rows")
    count = shape.numel() // rows.width
    found: list[object] = []
    for places in map(Tensor.squeeze, [moved] if isinstance(moved, Tensor) else moved):
        _require(places.ndim in (1, 2) and len(places) == count, "changes the shape of its rows")
        columns = places.reshape(count, -1) - rows.width * torch.arange(count)[:, None]
        is_by_column = (columns == columns[0]).all() and columns.max() < rows.width
        _require(is_by_column, "picks nodes by their places")
        selected = algebra.select(rows, columns[0].tolist())
        found.append(Truncated(selected) if isinstance(given, Truncated) else selected)
    return found


def describe_call(algebra: Algebra, name: str, arguments: tuple, named: dict[str, Any]) -> Any:
    _require(name in FUNCTIONS, f"calls {name}")
    named = {"dim" if key == "axis" else key: value for key, value in named.items()}
    try:
        return FUNCTIONS[name](algebra, *arguments, **named)
    except (TypeError, AttributeError, ZeroDivisionError):
        raise UnsupportedError(f"calls {name} in an unusual way") from None


def is_unchanged(name: str) -> bool:
    return FUNCTIONS.get(name) is _unchanged
