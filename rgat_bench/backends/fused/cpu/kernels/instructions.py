"""The instructions that LLVM would not find by itself, each beside its plain equivalent."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from llvmlite import binding, ir

from rgat_bench.backends.fused.cpu.instruction_sets import LINE, VALUE_BYTES, InstructionSet
from rgat_bench.backends.fused.cpu.kernels.code import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    Address,
    Code,
    Value,
    Vector,
    call,
)
from rgat_bench.backends.fused.cpu.kernels.code import call as call_llvm
from rgat_bench.backends.fused.cpu.kernels.formats import bf16_bits

_LLVM = binding.llvm_version_info[0]
_GROUP_BYTES = 16  # x86 interleaves and packs within this many, and they are one of Arm's registers
TILE_ROWS = 16
TILE_BYTES = TILE_ROWS * LINE
_REGISTERS = 8
_DOTS = {"int8": "tdpbssd", "bf16": "tdpbf16ps", "fp16": "tdpfp16ps"}
# The configuration holds a palette, each register's bytes per row, and each register's row count.
_WIDTHS_AT, _HEIGHTS_AT = 16, 48


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


_ARM_DOTS = {
    "int8": ("sdot.v4i32.v16i8", I8),
    "uint8": ("usdot.v4i32.v16i8", I8),
    "bf16": ("bfdot.v4f32.v8bf16", _BFloat()),
}


def dot(isa: InstructionSet, operand: str, total: Value, a: Value, b: Value) -> Value:
    """Adds to each lane the dot product of a's and b's words. With uint8 in `a`, `b` has int8."""
    if operand == "fp32":
        return total.plus_product(a.view(F32), b.view(F32))
    if operand == "uint8" and isa.saturates_pairs:
        pairs = _add_byte_pairs(isa, a.view(I8), b.view(I8))
        return dot(isa, "int16", total, pairs, pairs.like(1))
    if isa.lowered:
        return plain_dot(operand, total, a, b)
    if isa.is_arm:
        return _arm_dot(operand, total, a, b)
    if operand == "int16":
        return total + _x86(isa.intrinsics["add_word_pairs"], total.type, a.view(I16), b.view(I16))
    # The operands' declared types have changed between LLVM's versions.
    if operand == "uint8":
        name = isa.intrinsics["dot_bytes"]
        element = I8 if _LLVM >= 22 else I32
    else:
        name = "avx512bf16.dpbf16ps.512"
        element = _BFloat() if _LLVM >= 16 else I32
    return _x86(name, total.type, total, a.view(element), b.view(element))


def _arm_dot(operand: str, total: Value, a: Value, b: Value) -> Value:
    name, element = _ARM_DOTS[operand]
    # The instructions can repeat one word of their last operand, and `a` is what kernels repeat.
    operands = (a, b) if operand == "uint8" else (b, a)
    return _arm(name, total.type, total, *(each.view(element) for each in operands))


def _add_byte_pairs(isa: InstructionSet, a: Value, b: Value) -> Value:
    """Multiplies unsigned by signed bytes, and adds each pair of products with saturation."""
    if not isa.lowered:
        return _x86(isa.intrinsics["add_byte_pairs"], Vector(I16, a.lanes // 2), a, b)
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
    bits = 8 * VALUE_BYTES[operand]
    words = words.view(I32)
    values = [words << (32 - bits - low) >> (32 - bits) for low in range(0, 32, bits)]
    if operand == "bf16":
        return [(value << 16).view(F32) for value in values]
    if operand == "fp16":
        return [value.to(I16).view(F16).to(F32) for value in values]
    return [value & 255 for value in values] if operand == "uint8" else values


def interleave(a: Value, b: Value, element: Any) -> list[Value]:
    """Alternates a's and b's elements: the low halves of each 16 bytes, and then the high ones."""
    a = a.view(element)
    b = b.view(element)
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


def narrow(isa: InstructionSet, a: Value, b: Value) -> Value:
    """Joins two vectors as integers of half the size, saturating, and undoes `interleave`."""
    element = I16 if a.element == I32 else I8
    if not (isa.lowered or isa.is_arm):  # LLVM finds Arm's instruction by itself
        name = isa.intrinsics[f"narrow_to_{element.width}"]
        return _x86(name, Vector(element, 2 * a.lanes), a, b)
    size = _GROUP_BYTES * 8 // a.element.width
    limit = 1 << (element.width - 1)
    lanes = (
        side + lane
        for group in range(0, a.lanes, size)
        for side in (0, a.lanes)
        for lane in range(group, group + size)
    )
    return a.pick(lanes, b).at_least(-limit).at_most(limit - 1).to(element)


def join_as_bf16(isa: InstructionSet, a: Value, b: Value) -> Value:
    """Rounds two vectors of floats to one of bf16, in which a's values come first."""
    if isa.lowered or isa.is_arm:
        return bf16_bits(a.pick(range(2 * a.lanes), b)).to(I16)
    element = _BFloat() if _LLVM >= 16 else I16
    return _x86("avx512bf16.cvtne2ps2bf16.512", Vector(element, 2 * a.lanes), b, a)


def times_fraction(isa: InstructionSet, values: Value, fraction: Value) -> Value:
    """Multiplies int16 values by `fraction / 32768`, and rounds."""
    fraction = values.like(fraction)
    if isa.lowered:
        return (values.to(I32) * fraction.to(I32) + (1 << 14) >> 15).to(I16)
    if isa.is_arm:
        return _arm("sqrdmulh.v8i16", values.type, values, fraction)
    return _x86(isa.intrinsics["times_fraction"], values.type, values, fraction)


def _intrinsic(family: str, name: str, result: Any, *values: Value) -> Value:
    first = values[0]
    return first.derive(
        call(first.builder, f"llvm.{family}.{name}", result, *(v.ir for v in values))
    )


_x86 = partial(_intrinsic, "x86")
_arm = partial(_intrinsic, "aarch64.neon")


class TileUnit:
    """Drives eight registers of 16 rows of 64 bytes. Each thread configures its own."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._configuration = code.memory(LINE)
        self._configuration.store(code.constant(0, I8, LINE))
        self._configuration.store(code.constant(1, I8))
        (self._configuration + _WIDTHS_AT).store(code.constant(LINE, I16, _REGISTERS))
        (self._configuration + _HEIGHTS_AT).store(code.constant(TILE_ROWS, I8, _REGISTERS))
        self._configure()

    def _configure(self) -> None:
        self._emit("ldtilecfg", self._configuration.ir)

    def zero(self, register: int) -> None:
        self._emit("tilezero", I8(register))

    def load(self, register: int, address: Address, stride: Value, reused: bool) -> None:
        """Loads a tile. Unless it is `reused`, a hint lets the L1 cache evict it early."""
        name = "tileloadd64" if reused else "tileloaddt164"
        self._emit(name, I8(register), address.ir, stride.ir)

    def store(self, register: int, address: Address, stride: Value) -> None:
        self._emit("tilestored64", I8(register), address.ir, stride.ir)

    def dot(self, operand: str, total: int, rows: int, weights: int) -> None:
        self._emit(_DOTS[operand], I8(total), I8(rows), I8(weights))

    def release(self) -> None:
        """Spares the operating system from saving the registers at each context switch."""
        self._emit("tilerelease")

    def _emit(self, name: str, *arguments: object) -> None:
        call_llvm(self._code.builder, f"llvm.x86.{name}", ir.VoidType(), *arguments)


class LoweredTileUnit(TileUnit):
    """Keeps the registers in memory, and takes their heights from the same configuration."""

    def _configure(self) -> None:
        self._registers = self._code.memory(_REGISTERS * TILE_BYTES)

    def zero(self, register: int) -> None:
        with self._code.loop(TILE_ROWS) as row:
            self._row(register, row).store(self._code.constant(0, I8, LINE))

    def load(self, register: int, address: Address, stride: Value, reused: bool) -> None:
        with self._code.loop(self._height(register)) as row:
            self._row(register, row).store((address + row * stride).load(I8, LINE))

    def store(self, register: int, address: Address, stride: Value) -> None:
        with self._code.loop(self._height(register)) as row:
            (address + row * stride).store(self._row(register, row).load(I8, LINE))

    def dot(self, operand: str, total: int, rows: int, weights: int) -> None:
        code = self._code
        lanes = LINE // 4
        with code.loop(self._height(total)) as row, code.loop(self._height(weights)) as word:
            sums = self._row(total, row).load(I32 if operand == "int8" else F32, lanes)
            a = (self._row(rows, row) + 4 * word).load(I32).repeated(lanes)
            b = self._row(weights, word).load(I32, lanes)
            self._row(total, row).store(plain_dot(operand, sums, a, b))

    def release(self) -> None:
        pass

    def _row(self, register: int, row: Value) -> Address:
        return self._registers + register * TILE_BYTES + row * LINE

    def _height(self, register: int) -> Value:
        return (self._configuration + _HEIGHTS_AT + register).load(I8).to(I64)
