"""Gives Numba's code a prefetch instruction."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Starts to load `array[index]` of a contiguous array. An index out of range is harmless."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        item = builder.gep(context.make_array(array)(context, builder, values[0]).data, values[1:])
        for_reading, every_cache, is_data = map(ir.IntType(32), (0, 3, 1))
        arguments = builder.bitcast(item, cgutils.voidptr_t), for_reading, every_cache, is_data
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, arguments)

    return types.void(array, types.int64), generate
