"""Provides what the driver needs and Numba lacks: raw addresses, atomic counters and a clock."""

import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rgat_bench.backends.fused.cpu.kernels.code import I32, I64, call

yield_core = types.ExternalFunction("sched_yield", types.intc())


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def pointer(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return pointer


bytes_at, floats_at = _pointer_to(types.uint8), _pointer_to(types.float32)
int32s_at, int64s_at = _pointer_to(types.int32), _pointer_to(types.int64)


@intrinsic
def start_of(typing_context: Any, array: Any) -> Any:
    """Returns the address of an array's first element."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, I64)

    return types.int64(array), generate


@intrinsic
def atomic_add(typing_context: Any, address: Any, amount: Any) -> Any:
    """Returns the earlier value. A thread that reads the new one sees all that this one wrote."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], I64.as_pointer())
        return builder.atomic_rmw("add", pointer, values[1], "seq_cst")

    return types.int64(types.int64, types.int64), generate


@intrinsic
def atomic_read(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], I64.as_pointer())
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(types.int64), generate


@intrinsic
def nanoseconds(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        slot = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
        call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), slot)
        seconds, rest = cgutils.unpack_tuple(builder, builder.load(slot), 2)
        return builder.add(builder.mul(seconds, I64(10**9)), rest)

    return types.int64(), generate
