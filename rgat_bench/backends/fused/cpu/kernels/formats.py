"""Reads and writes vectors of each number format."""

import math

from rgat_bench.backends.fused.cpu.instruction_sets import CHUNK, VALUE_BYTES
from rgat_bench.backends.fused.cpu.kernels.code import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Address,
    Code,
    Value,
    Variable,
)

TINY = 1e-35
"""Stands in for a largest magnitude of zero. 255 divided by it is still finite."""
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float's low bits


def padded(width: Value) -> Value:
    return (width + (CHUNK - 1)) & -CHUNK


def stored_column(column: Value, width: Value) -> Value:
    """Returns where to read a column of the padded width, so that no read passes the row's end.

    The last chunk moves back to end where the row does. It then repeats some columns, whose
    weights are zero. A row narrower than a chunk must be copied to a padded place first.
    """
    return (column < (width & -CHUNK)).choose(column, column - (padded(width) - width))


def read_words(arithmetic: str, row_format: str, row: Address, column: Value, lanes: int) -> Value:
    """Loads one register of the row's values, as operands of that arithmetic."""
    address = row + column * VALUE_BYTES[row_format]
    if arithmetic == "fp32":
        return read_floats(row_format, address, lanes)
    if arithmetic == "int16":
        return address.load(I8, 2 * lanes).to(I16).view(I32)
    return address.load(I32, lanes)


def read_floats(row_format: str, address: Address, lanes: int) -> Value:
    if row_format == "bf16":
        return (address.load(I16, lanes).to(I32) << 16).view(F32)
    return address.load({"fp32": F32, "fp16": F16, "int8": I8}[row_format], lanes).to(F32)


def write_floats(row_format: str, address: Address, values: Value) -> None:
    """Rounds to the format. Values for an integer format must be in int8's range."""
    if row_format in ("fp32", "fp16"):
        address.store(values.to(F32 if row_format == "fp32" else F16))
    elif row_format == "bf16":
        address.store(bf16_bits(values).to(I16))
    else:
        rounded = (values + (_ROUNDER + 128 * (row_format == "uint8"))).view(I32)
        address.store(rounded.to(I8))


def bf16_bits(values: Value) -> Value:
    """Rounds to bf16's bits. A NaN is not rounded, since the carry could turn it into a zero."""
    bits = values.view(I32)
    return (values <= math.inf).choose(bits + 0x8000, bits) >> 16


def magnitude(values: Value) -> Value:
    """Returns integers ordered as the magnitudes are. NaN is largest, so it reaches the scale."""
    if values.is_float:
        return values.view(I32) & 0x7FFFFFFF
    return (values < 0).choose(values.like(0) - values, values)


def quantise_row(
    code: Code, row_format: str, values: Address, width: Value, largest: Variable, out: Address
) -> Value:
    """Scales a row of floats to int8's range, given its largest magnitudes. Returns the scale."""
    peak = largest.value.largest().view(F32).at_least(TINY)
    factor = peak.like(127) / peak
    lanes = 2 * largest.value.lanes
    with code.loop(width, lanes) as column:
        scaled = (values + 4 * column).load(F32, lanes) * factor
        write_floats(row_format, out + column * VALUE_BYTES[row_format], scaled)
    return peak / 127
