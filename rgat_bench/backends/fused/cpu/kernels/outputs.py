"""The epilogue kernel, which finishes a task's targets while their sums are in cache."""

from rgat_bench.backends.fused.cpu.engines import VALUE_BYTES, Engine
from rgat_bench.backends.fused.cpu.kernels.attention import leaky_relu
from rgat_bench.backends.fused.cpu.kernels.code import F32, I32, Address, Code, Value, Variable
from rgat_bench.backends.fused.cpu.kernels.formats import magnitude, quantise_row, write_floats


def finish(
    code: Code,
    engine: Engine,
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
    lanes, size = engine.lanes, VALUE_BYTES[row_format]
    zeros, negative_slope = code.constant(0, F32, lanes), slope.load(F32)
    with code.loop(count) as row:
        values, stored = sums + row * stride, out + row * width * size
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
