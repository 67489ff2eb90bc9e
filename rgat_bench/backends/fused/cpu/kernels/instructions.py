"""The vector instructions that LLVM would not find by itself, each beside its plain equivalent."""

from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir

from rgat_bench.backends.fused.cpu.engines import VALUE_BYTES, Engine
from rgat_bench.backends.fused.cpu.kernels.code import F16, F32, I8, I16, I32, Value, Vector, call
from rgat_bench.backends.fused.cpu.kernels.formats import bf16_bits

_LLVM = binding.llvm_version_info[0]
_GROUP_BYTES = 16  # x86 interleaves and packs within each 16 bytes of a register


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def dot(engine: Engine, operand: str, total: Value, a: Value, b: Value) -> Value:
    """Adds to each lane the dot product of a's and b's words. With uint8 in `a`, `b` has int8."""
    if operand == "fp32":
        return total.plus_product(a.view(F32), b.view(F32))
    if operand == "uint8" and engine.saturates_pairs:
        pairs = _add_byte_pairs(engine, a.view(I8), b.view(I8))
        return dot(engine, "int16", total, pairs, pairs.like(1))
    if engine.lowered:
        return plain_dot(operand, total, a, b)
    bits = 32 * total.lanes
    if operand == "int16":
        name = "avx512.pmaddw.d.512" if bits == 512 else "avx2.pmadd.wd"
        return total + _x86(name, total.type, a.view(I16), b.view(I16))
    # The operands' declared types have changed between LLVM's versions.
    if operand == "uint8":
        name, element = f"avx512.vpdpbusd.{bits}", I8 if _LLVM >= 22 else I32
    else:
        name, element = f"avx512bf16.dpbf16ps.{bits}", _BFloat() if _LLVM >= 16 else I32
    return _x86(name, total.type, total, a.view(element), b.view(element))


def _add_byte_pairs(engine: Engine, a: Value, b: Value) -> Value:
    """Multiplies unsigned by signed bytes, and adds each pair of products with saturation."""
    if not engine.lowered:
        name = "avx512.pmaddubs.w.512" if engine.lanes == 16 else "avx2.pmadd.ub.sw"
        return _x86(name, Vector(I16, a.lanes // 2), a, b)
    products = (a.to(I32) & 255) * b.to(I32)
    pairs = products.pick(range(0, a.lanes, 2)) + products.pick(range(1, a.lanes, 2))
    return pairs.at_least(-(2**15)).at_most(2**15 - 1).to(I16)


def plain_dot(operand: str, total: Value, a: Value, b: Value) -> Value:
    signed = "int8" if operand == "uint8" else operand
    for x, y in zip(_unpacked(operand, a), _unpacked(signed, b), strict=True):
        total += x * y
    return total


def _unpacked(operand: str, words: Value) -> list[Value]:
    """Returns a vector of each word's first value, a vector of its second value, and so on."""
    bits, words = 8 * VALUE_BYTES[operand], words.view(I32)
    values = [words << (32 - bits - low) >> (32 - bits) for low in range(0, 32, bits)]
    if operand == "bf16":
        return [(value << 16).view(F32) for value in values]
    if operand == "fp16":
        return [value.to(I16).view(F16).to(F32) for value in values]
    return [value & 255 for value in values] if operand == "uint8" else values


def interleave(a: Value, b: Value, element: Any) -> list[Value]:
    """Alternates a's and b's elements: the low halves of each 16 bytes, and then the high ones."""
    a, b = a.view(element), b.view(element)
    size = _GROUP_BYTES * 8 // element.width
    return [
        a.pick(
            (
                side + lane
                for group in range(half, a.lanes, size)
                for lane in range(group, group + size // 2)
                for side in (0, a.lanes)
            ),
            b,
        )
        for half in (0, size // 2)
    ]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Turns one, two or four rows into vectors whose words each hold a column."""
    if len(rows) == 4:
        pairs = zip(interleave(*rows[:2], I8), interleave(*rows[2:], I8), strict=True)  # type: ignore[call-arg]
        return [words for low, high in pairs for words in interleave(low, high, I16)]
    return interleave(rows[0], rows[1], I16) if len(rows) == 2 else list(rows)


def narrow(engine: Engine, a: Value, b: Value) -> Value:
    """Joins two vectors as integers of half the size, saturating, and undoes `interleave`."""
    element, name = (I16, "packssdw") if a.element == I32 else (I8, "packsswb")
    if not engine.lowered:
        name = f"avx512.{name}.512" if engine.lanes == 16 else f"avx2.{name}"
        return _x86(name, Vector(element, 2 * a.lanes), a, b)
    size, limit = _GROUP_BYTES * 8 // a.element.width, 1 << (element.width - 1)
    lanes = (
        side + lane
        for group in range(0, a.lanes, size)
        for side in (0, a.lanes)
        for lane in range(group, group + size)
    )
    return a.pick(lanes, b).at_least(-limit).at_most(limit - 1).to(element)


def join_as_bf16(engine: Engine, a: Value, b: Value) -> Value:
    """Rounds two vectors of floats to one of bf16, in which a's values come first."""
    if engine.lowered:
        return bf16_bits(a.pick(range(2 * a.lanes), b)).to(I16)
    element = _BFloat() if _LLVM >= 16 else I16
    return _x86("avx512bf16.cvtne2ps2bf16.512", Vector(element, 2 * a.lanes), b, a)


def times_fraction(engine: Engine, values: Value, fraction: Value) -> Value:
    """Multiplies int16 values by `fraction / 32768`, and rounds."""
    fraction = values.like(fraction)
    if engine.lowered:
        return (values.to(I32) * fraction.to(I32) + (1 << 14) >> 15).to(I16)
    name = "avx512.pmul.hr.sw.512" if engine.lanes == 16 else "avx2.pmul.hr.sw"
    return _x86(name, values.type, values, fraction)


def _x86(name: str, result: Any, *values: Value) -> Value:
    first = values[0]
    return first.derive(call(first.builder, f"llvm.x86.{name}", result, *(v.ir for v in values)))
