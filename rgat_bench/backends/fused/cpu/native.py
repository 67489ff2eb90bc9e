"""Provides what compiled code needs and Numba lacks: atomic counters, a clock and system calls."""

import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rgat_bench.backends.fused.cpu.kernels.code import I32, I64, Address, Value, call

PYTHONS_CLOCK = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)
"""The clock that `time.monotonic` reads. On macOS, CLOCK_MONOTONIC also counts time asleep."""
yield_core = types.ExternalFunction("sched_yield", types.intc())
read_file, write_file = (
    types.ExternalFunction(name, types.int64(types.intc, types.int64, types.int64))
    for name in ("read", "write")
)


@intrinsic
def atomic_add(typing_context: Any, address: Any, amount: Any) -> Any:
    """Returns the earlier value. A thread that reads the new one sees all that this one wrote."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], I64.as_pointer())
        return builder.atomic_rmw("add", pointer, values[1], "seq_cst")

    return types.int64(types.int64, types.int64), generate


@intrinsic
def atomic_swap(typing_context: Any, address: Any, old: Any, new: Any) -> Any:
    """Writes the new value if the old one is still there, and says whether it was."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], I64.as_pointer())
        return builder.extract_value(builder.cmpxchg(pointer, *values[1:], "seq_cst"), 1)

    return types.boolean(types.int64, types.int64, types.int64), generate


@intrinsic
def atomic_read(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], I64.as_pointer())
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(types.int64), generate


@intrinsic
def touch(typing_context: Any, address: Any) -> Any:
    """Starts to load a line into the second-level cache. An address out of range is harmless."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        Address.of(Value(builder, values[0])).prefetch(level=2)

    return types.void(types.int64), generate


@intrinsic
def nanoseconds(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        slot = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
        call(builder, "clock_gettime", I32, I32(PYTHONS_CLOCK), slot)
        seconds, rest = cgutils.unpack_tuple(builder, builder.load(slot), 2)
        return builder.add(builder.mul(seconds, I64(10**9)), rest)

    return types.int64(), generate
