"""Kernels that finish a task's rows while their sums are in cache: activations, norms, storing."""

import math
from collections.abc import Callable

from rgat_bench.backends.fused.cpu.instruction_sets import VALUE_BYTES, InstructionSet
from rgat_bench.backends.fused.cpu.kernels.attention import MIN_EXPONENT, exp, leaky_relu
from rgat_bench.backends.fused.cpu.kernels.code import (
    F32,
    I32,
    Address,
    Code,
    Value,
    Variable,
    call,
)
from rgat_bench.backends.fused.cpu.kernels.formats import magnitude, quantise_row, write_floats

# Abramowitz and Stegun's formula 7.1.26 gives erf within 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_SERIES = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


def operate(
    code: Code,
    isa: InstructionSet,
    name: str,
    sums: Address,
    stride: Value,
    count: Value,
    width: Value,
    constants: Address,
) -> None:
    """`constants` has three rows: a mask that is 0 in the padding, and the operation's two."""
    with code.loop(count) as number:
        row = _Row(code, isa.lanes, sums + number * stride, width, constants)
        change = _ELEMENTWISE[name] if name in _ELEMENTWISE else _OVER_THE_ROW[name](row)
        with code.loop(width, isa.lanes) as column:
            mask, first, second = (row.constant(n, column) for n in range(3))
            changed = change(row.load(column), first, second)
            (row.values + 4 * column).store((mask > 0).choose(changed, 0))


class _Row:
    def __init__(
        self, code: Code, lanes: int, values: Address, width: Value, constants: Address
    ) -> None:
        self.values = values
        self._code = code
        self._lanes = lanes
        self._width = width
        self._constants = constants

    def load(self, column: Value) -> Value:
        return (self.values + 4 * column).load(F32, self._lanes)

    def constant(self, number: int, column: Value) -> Value:
        return (self._constants + 4 * (number * self._width + column)).load(F32, self._lanes)

    def total(self, of: Callable[[Value], Value]) -> Value:
        return self._reduce(of, Value.__add__, 0).total()

    def mean(self, of: Callable[[Value], Value]) -> Value:
        return self.total(of) / self.total(lambda x: x.like(1))

    def largest(self) -> Value:
        return self._reduce(lambda x: x, Value.at_least, -math.inf).largest()

    def _reduce(self, of: Callable[[Value], Value], join: Callable, neutral: float) -> Value:
        joined = Variable(self._code.constant(neutral, F32, self._lanes))
        with self._code.loop(self._width, self._lanes) as column:
            masked = (self.constant(0, column) > 0).choose(of(self.load(column)), neutral)
            joined.value = join(joined.value, masked)
        return joined.value


def _power(x: Value) -> Value:
    return exp(x.at_most(-MIN_EXPONENT))


def _power_minus_one(x: Value) -> Value:
    """Near zero the difference would cancel, so Taylor's series takes over."""
    series = x.like(0)
    for order in range(7, 0, -1):
        series = (series + 1 / math.factorial(order)) * x
    return (x * x < 0.1).choose(series, _power(x) - 1)


def _intrinsic(name: str, x: Value) -> Value:
    kind = f"v{x.lanes}f32" if x.lanes else "f32"
    return x.derive(call(x.builder, f"llvm.{name}.{kind}", x.type, x.ir))


def _sigmoid(x: Value) -> Value:
    return x.like(1) / (_power(x * -1) + 1)


def _tanh(x: Value) -> Value:
    """Near zero the difference would cancel, so Taylor's series takes over."""
    square = x * x
    series = x * (square * (square * (square * (-17 / 315) + 2 / 15) - 1 / 3) + 1)
    return (square < 0.03).choose(series, _sigmoid(x * 2) * 2 - 1)


def _gelu(x: Value) -> Value:
    distance = _intrinsic("fabs", x) * math.sqrt(0.5)
    t = x.like(1) / (distance * _ERF_SCALE + 1)
    series = x.like(0)
    for coefficient in _ERF_SERIES:
        series = (series + coefficient) * t
    tail = series * _power(distance * distance * -1) * 0.5
    return x * (x < 0).choose(tail, x.like(1) - tail)


def _layer_norm(row: _Row) -> Callable[..., Value]:
    mean = row.mean(lambda x: x)
    variance = row.mean(lambda x: (x - mean) * (x - mean))
    return lambda x, epsilon, _: (x - mean) / _intrinsic("sqrt", epsilon + variance)


def _rms_norm(row: _Row) -> Callable[..., Value]:
    mean_square = row.mean(lambda x: x * x)
    return lambda x, epsilon, _: x / _intrinsic("sqrt", epsilon + mean_square)


def _unit_length(row: _Row) -> Callable[..., Value]:
    length = _intrinsic("sqrt", row.total(lambda x: x * x))
    return lambda x, epsilon, _: x / x.like(length).at_least(epsilon)


def _softmax(row: _Row) -> Callable[..., Value]:
    largest = row.largest()
    total = row.total(lambda x: _power(x - largest))
    return lambda x, *_: _power(x - largest) / total


def _log_softmax(row: _Row) -> Callable[..., Value]:
    largest = row.largest()
    logarithm = _intrinsic("log", row.total(lambda x: _power(x - largest)))
    return lambda x, *_: x - largest - logarithm


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "affine": lambda x, scale, shift: shift.plus_product(x, scale),
    "leaky_relu": lambda x, slope, _: leaky_relu(x, slope),
    "elu": lambda x, height, rate: (x > 0).choose(x, height * _power_minus_one(x * rate)),
    "clamp": lambda x, low, high: x.at_least(low).at_most(high),
    "sigmoid": lambda x, *_: _sigmoid(x),
    "tanh": lambda x, *_: _tanh(x),
    "silu": lambda x, *_: x * _sigmoid(x),
    "gelu": lambda x, *_: _gelu(x),
    "gelu_tanh": lambda x, *_: x * _sigmoid((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi)),
}
_OVER_THE_ROW = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "unit_length": _unit_length,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
}
ROW_KERNELS = {*_ELEMENTWISE, *_OVER_THE_ROW}
"""These row operations have a kernel."""


def finish(
    code: Code,
    isa: InstructionSet,
    row_format: str,
    sums: Address,
    stride: Value,
    count: Value,
    width: Value,
    bias: Address,
    slope: Address,
    out: Address,
    out_scales: Address,
) -> None:
    """Adds the bias, activates and stores each row, and zeroes the sums for the next task."""
    lanes = isa.lanes
    size = VALUE_BYTES[row_format]
    zeros = code.constant(0, F32, lanes)
    negative_slope = slope.load(F32)
    with code.loop(count) as row:
        values = sums + row * stride
        stored = out + row * width * size
        largest = Variable(code.constant(0, I32, lanes))
        with code.loop(width, lanes) as column:
            total = (values + 4 * column).load(F32, lanes) + (bias + 4 * column).load(F32, lanes)
            activated = leaky_relu(total, negative_slope)
            if row_format == "int8":
                largest.value = largest.value.at_least(magnitude(activated))
                (values + 4 * column).store(activated)
            else:
                write_floats(row_format, stored + size * column, activated)
        if row_format == "int8":
            scale = quantise_row(code, row_format, values, width, largest, stored)
            (out_scales + 4 * row).store(scale)
        with code.loop(width, lanes) as column:
            (values + 4 * column).store(zeros)
