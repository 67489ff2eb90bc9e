"""Vectors of sixteen float32 values for Numba, which LLVM maps onto any CPU's registers.

A quad is four vectors side by side, one for each of four attention heads. Numba has no 16-bit
floats, so arrays of fp16 arrive as uint16 and arrays of bf16 as int16.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

LANES = 16
QUAD = 4
I32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
_VIEWS = {torch.float16: torch.uint16, torch.bfloat16: torch.int16}


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's memory as the kernels take it."""
    return tensor.view(_VIEWS.get(tensor.dtype, tensor.dtype)).numpy()


def cpu_features() -> set[str]:
    """The instruction sets that Numba compiles for, which NUMBA_CPU_FEATURES can narrow."""
    flags = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return {flag[1:] for flag in flags if flag.startswith("+")}


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"Vector{lanes}")
        self.lanes = lanes


_vector, _quad = _Vector(LANES), _Vector(QUAD * LANES)


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(FLOATS.element, numba_type.lanes))


def call(builder: Any, name: str, result: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, fastmath=fastmath)


def broadcast(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), None)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(WORDS, None))


def _instruction(result: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Makes a Numba intrinsic of `emit(builder, *values)`; an array arrives as (dtype, data).

    With no `result`, it has the type of its first argument.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = [
                (kind.dtype, context.make_array(kind)(context, builder, value).data)
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(
                    signature.args[0], cgutils.unpack_tuple(builder, args[0]), strict=True
                )
            ]
            return emit(builder, *values) or context.get_dummy_value()

        def declare(typing_context: Any, *args: Any) -> Any:
            return (args[0] if result is None else result)(
                types.StarArgTuple.from_types(args)
            ), generate

        return intrinsic(declare)

    return decorate


def _address(builder: Any, array: Any, offset: Any) -> Any:
    element = builder.gep(array[1], [offset])
    return builder.bitcast(element, ir.VectorType(array[1].type.pointee, LANES).as_pointer())


@_instruction(_vector)
def load(builder: Any, array: Any, offset: Any) -> Any:
    """Sixteen elements from a flat offset into a contiguous array, decoded."""
    stored = builder.load(_address(builder, array, offset), align=1)
    if array[0] == types.uint16:
        return builder.fpext(builder.bitcast(stored, _halves()), FLOATS)
    if array[0] == types.int16:
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), WORDS(16)), FLOATS)
    return builder.sitofp(stored, FLOATS) if array[0] == types.int8 else stored


@_instruction(types.void)
def store(builder: Any, array: Any, offset: Any, values: Any) -> None:
    """Rounds to the array's format. int8 values must be in range; uint8 holds them plus 128."""
    address = _address(builder, array, offset)
    stored = address.type.pointee
    if array[0] == types.uint16:
        values = builder.bitcast(builder.fptrunc(values, _halves()), stored)
    elif array[0] == types.int16:
        bits = builder.add(builder.bitcast(values, WORDS), WORDS(0x8000))
        values = builder.trunc(builder.lshr(bits, WORDS(16)), stored)
    elif array[0] in (types.int8, types.uint8):
        # Adding 1.5 * 2**23 leaves the nearest integer in the low bits.
        shift = 1.5 * 2**23 + (128 if array[0] == types.uint8 else 0)
        values = builder.trunc(builder.bitcast(builder.fadd(values, FLOATS(shift)), WORDS), stored)
    builder.store(values, address, align=1)


@_instruction(types.void)
def prefetch(builder: Any, array: Any, offset: Any) -> None:
    """Asks for an element's cache line. An offset out of range is harmless."""
    address = builder.bitcast(builder.gep(array[1], [offset]), cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


@_instruction(_vector)
def splat(builder: Any, value: Any) -> Any:
    if value.type != FLOATS.element:
        value = builder.fptrunc(value, FLOATS.element)
    return broadcast(builder, value)


@_instruction(_vector)
def times(builder: Any, a: Any, b: Any) -> Any:
    return builder.fmul(a, b)


@_instruction()
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


@_instruction()
def larger_magnitude(builder: Any, largest: Any, values: Any) -> Any:
    magnitudes = call(builder, f"llvm.fabs.v{values.type.count}f32", values.type, values)
    return builder.select(builder.fcmp_ordered(">", magnitudes, largest), magnitudes, largest)


@_instruction(types.float32)
def lane_sum(builder: Any, values: Any) -> Any:
    name, zero = "llvm.vector.reduce.fadd.v16f32", FLOATS.element(0)
    return call(builder, name, FLOATS.element, zero, values, fastmath=("reassoc",))


@_instruction(types.float32)
def lane_max(builder: Any, values: Any) -> Any:
    name = "llvm.vector.reduce.fmax.v16f32"
    return call(builder, name, FLOATS.element, values, fastmath=("nnan",))


@_instruction(_quad)
def load_quad(builder: Any, array: Any, offset: Any) -> Any:
    kind = ir.VectorType(FLOATS.element, QUAD * LANES)
    return builder.load(
        builder.bitcast(builder.gep(array[1], [offset]), kind.as_pointer()), align=4
    )


@_instruction(_quad)
def repeat(builder: Any, vector: Any) -> Any:
    return _pick(builder, vector, vector, [*range(LANES)] * QUAD)


@_instruction(_quad)
def quad_of(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    low, high = (_pick(builder, *pair, range(2 * LANES)) for pair in ((a, b), (c, d)))
    return _pick(builder, low, high, range(QUAD * LANES))


@_instruction(types.UniTuple(_vector, QUAD))
def vectors_of(builder: Any, quad: Any) -> Any:
    starts = range(0, QUAD * LANES, LANES)
    return cgutils.pack_array(
        builder, [_pick(builder, quad, quad, range(start, start + LANES)) for start in starts]
    )


def _pick(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def _halves() -> Any:
    return ir.VectorType(ir.HalfType(), LANES)
