"""Mends Triton's interpreter where it differs from a GPU, by using torch's own conversions.

It rounds to fp8 and bf16 wrongly where a carry reaches the exponent, reads fp8's NaN as 480, and
takes bf16 for an integer format when it multiplies matrices or converts integers.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_NARROW = {tl.bfloat16: (torch.bfloat16, np.int16), tl.float8e4nv: (torch.float8_e4m3fn, np.int8)}
_FLOATS = _NARROW | {tl.float16: (torch.float16, np.int16), tl.float32: (torch.float32, np.int32)}
_create_dot = interpreter.InterpreterBuilder.create_dot


def _convert(values, source, target, rounding=None):
    tensor = torch.from_numpy(np.array(values).view(_FLOATS[source][1])).view(_FLOATS[source][0])
    converted = tensor.float().to(_FLOATS[target][0])
    bits = converted.view(getattr(torch, f"int{target.primitive_bitwidth}")).numpy()
    return bits.view(f"uint{target.primitive_bitwidth}")


def _dot(builder, a, b, *rest):
    def widened(matrix):
        if matrix.dtype not in _NARROW:
            return matrix
        values = _convert(matrix.data, matrix.dtype, tl.float32).view(np.float32)
        return interpreter.TensorHandle(values, tl.float32)

    return _create_dot(builder, widened(a), widened(b), *rest)


def _from_integers(builder, values, target):
    if target.scalar == tl.bfloat16:
        values = builder.cast_impl(values, tl.float32)
    return builder.cast_impl(values, target)


def mend():
    interpreter._convert_float = _convert
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter.InterpreterBuilder.create_si_to_fp = _from_integers
